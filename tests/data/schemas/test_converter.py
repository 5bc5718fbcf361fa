"""`--converter`, and the loading of a user's function."""

import json
from pathlib import Path

import pytest
import yaml

import glmtune
from glmtune import InputError

from support import runs, tiny
from support.data.reading import Reader

NESTED = Path(__file__).parents[2] / "cases" / "nested_layout.jsonl"
MOSS = """
def convert(record):
    messages = [{"role": "system", "content": record["meta_instruction"]}]
    for turn in record["chat"].values():
        for role, name in (("user", "Human"), ("assistant", "MOSS")):
            messages.append({"role": role, "content": turn[name].partition(": ")[2].rpartition("<")[0]})
    return {"messages": messages}
"""
SWAP = "def convert(record):\n    return {'prompt': record['y'], 'response': record['x']}\n"


@pytest.fixture
def read(tmp_path):
    return Reader(tmp_path)


@pytest.fixture
def converter(tmp_path):
    def write(source):
        (tmp_path / "mine.py").write_text(source, encoding="utf-8")
        return f"{tmp_path / 'mine.py'}:convert"

    return write


def targets(result):
    return [span["text"] for row in result["rows"] for span in row["spans"] if span["target"]]


def test_the_refusal_names_the_converter_and_a_converter_reads_it(cli, llama, converter):
    refused = cli("inspect", "--model", llama, "--data", NESTED)
    assert refused.status == 2 and "--converter FILE.py:NAME" in refused.err
    noisy = converter(MOSS + "    \nprint('loaded')\n")
    done = cli("inspect", "--model", llama, "--data", NESTED, "--converter", noisy, "--json")
    assert targets(done.json) == ["In early spring.<|im_end|>"]
    assert "You are a gardener." in done.json["rows"][0]["spans"][0]["text"]


def test_it_sees_plain_values_and_may_return_them(read, converter):
    source = "def convert(r):\n    return {'prompt': repr(r), 'response': {'sum': r['n'] + r['x'][0], 'pair': (1, 2)}}"
    assert read('{"n": 2, "x": [0.50, null, true]}', converter=converter(source)) == [
        ["u:{'n': 2, 'x': [0.5, None, True]}", 'a*{"sum": 2.5, "pair": [1, 2]}']
    ]


@pytest.mark.parametrize(
    "body", ["return [{'q': 'a', 'a': n} for n in r['ns']]", "yield from ({'q': 'a', 'a': n} for n in r['ns'])"]
)
def test_it_may_give_several_records_or_none(read, converter, body):
    assert read([{"ns": []}, {"ns": [1, 2]}], converter=converter(f"def convert(r):\n    {body}")) == [
        ["u:a", "a*1"],
        ["u:a", "a*2"],
    ]
    assert (read.lines, list(read.report.skipped)) == (["2", "2"], ["the converter returned nothing"])


def test_a_converter_that_returns_nothing_is_named(llama, converter):
    with pytest.raises(InputError, match=r"(?s)no targets.*the converter returned nothing"):
        glmtune.inspect(model=llama, data=NESTED, converter=converter("def convert(record):\n    pass"))


@pytest.mark.parametrize(
    "content",
    ['["a", "b"]\n["c", "d"]', '[["a", "b"], ["c", "d"]]', '[{"t": "a"}, {"t": "b"}]\n[{"t": "c"}, {"t": "d"}]'],
)
def test_records_may_be_lists(read, converter, content):
    source = """
def convert(record):
    texts = [each["t"] if isinstance(each, dict) else each for each in record]
    return [{"role": role, "content": text} for role, text in zip(("user", "assistant"), texts)]
"""
    assert read(content, converter=converter(source)) == [["u:a", "a*b"], ["u:c", "a*d"]]


@pytest.mark.parametrize("content", ["x,y\na,b\nc,d\n", "Title\n\nx;y\na;b\nc;d\n", ",x,y\n0,a,b\n1,c,d\n"])
def test_a_table_with_an_unknown_header(read, converter, content):
    assert read(content, "d.csv", converter=converter(SWAP)) == [["u:b", "a*a"], ["u:d", "a*c"]]


def test_it_makes_documents_too(read, converter):
    source = "def convert(record):\n    return {'text': record['text'].upper()}"
    assert read("a\nb\n", "d.txt", task="pretrain", converter=converter(source)) == ["A", "B"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (SWAP, r"d.json:2: the converter failed: .*mine.py:2 raised KeyError: 'y'"),
        ("import json\ndef convert(r):\n    yield json.loads('{')", r"d.json:1: .*mine.py:3 raised JSONDecodeError"),
        ("def convert(r):\n    raise SystemExit(0)", "mine.py:2 raised SystemExit"),
        ("def convert(r):\n    return 'text'", "d.json:1: the converter returned 'text', which is not a record"),
        ("def convert(r):\n    return {'q': 'a', 'a': {1}}", "d.json:1: .*holds a set"),
        ("def convert(r):\n    return r", r"as converted\): its columns, 'x', 'y', are not a layout"),
        ("def convert(r)\n    pass", "--converter cannot be loaded: .*mine.py:1 raised SyntaxError"),
        ("\nimport not_installed", "mine.py:2 raised ModuleNotFoundError"),
        ("def converts(r):\n    pass", "(?s)has no function convert.*Did you mean converts"),
    ],
)
def test_a_converters_error_is_named(read, converter, source, message):
    with pytest.raises(InputError, match=message):
        read([{"x": "a", "y": "b"}, {"x": "c"}], converter=converter(source))


@pytest.mark.parametrize(
    ("name", "message"), [("mine.py", "a Python file and a function"), ("no.py:f", "no such file")]
)
def test_a_wrong_name_is_refused(llama, name, message):
    with pytest.raises(InputError, match=message):
        glmtune.inspect(model=llama, data=NESTED, converter=name)


def test_the_store_follows_the_converters_text(llama, converter, tmp_path):
    data = tiny.write_jsonl(tmp_path / "d.jsonl", [{"x": "a", "y": "b", "z": "c"}])
    for column, expected in (("x", "a"), ("z", "c")):
        result = glmtune.inspect(model=llama, data=data, converter=converter(SWAP.replace("'x'", repr(column))))
        assert targets(result) == [f"{expected}<|im_end|>"]


def test_a_run_converts_its_evaluation_data_and_records_where_the_converter_is(llama, converter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    absolute = converter(SWAP)
    for name, count in (("train", 3), ("held", 2)):
        Path(f"{name}.json").write_text(json.dumps([{"x": f"{name} {n}", "y": "b"} for n in range(count)]))
    job = {"data": "train.json", "eval_data": "held.json", "converter": "mine.py:convert"}
    glmtune.train(model=llama, output="run", sample_replies=0, max_steps=1, **job)
    assert len(runs.losses(tmp_path / "run")) == 1
    assert yaml.safe_load(Path("run/run.yaml").read_text())["converter"] == absolute
    monkeypatch.chdir("run")
    result = glmtune.inspect("run.yaml")
    assert (result["examples"], result["eval_examples"]) == (3, 2)
