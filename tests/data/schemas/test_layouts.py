"""Each record layout gives the right conversation. Sample files are in `cases/`."""

import json
from pathlib import Path

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import glmtune
from glmtune import InputError
from glmtune.data.formats.json_files import parse
from glmtune.data.schemas.values import as_written

from support import tiny
from support.data.reading import Reader

CASES = Path(__file__).parents[2] / "cases"
OVEN = {"name": "set_oven", "arguments": {"degrees": 90}}
CALLED = 'a*set_oven\n{"degrees": 90}'


@pytest.fixture
def read(tmp_path):
    return Reader(tmp_path)


def user(content="q", **more):
    return {"role": "user", "content": content, **more}


def reply(content="r", **more):
    return {"role": "assistant", "content": content, **more}


def chat(*messages, **more):
    return {"messages": list(messages), **more}


def reasonings(read):
    return [message.reasoning for message in read.found[0].messages if message.role == "assistant"]


@pytest.mark.parametrize(
    ("case", "options", "context", "targets"),
    [
        ("loss_flag", {}, ["十三。", "再算一遍。"], ["十二。"]),
        ("question_dropped", {}, ["The red kite belongs to the baker.\nWho owns the kite?"], ["The baker."]),
        ("pair_turns", {}, ["绿茶用多热的水？", "红茶呢？"], ["八十度左右。", "可以用沸水。"]),
        ("prompt_lists", {}, ["user\nSpell 'cat' backwards.<"], ["tac"]),
        ("typed_parts", {}, ["user\nGive a word for 'big'.<"], ["Huge."]),
        ("bare_message_lines", {}, ["Opposite of cold?", "Opposite of up?"], ["Hot.", "Down."]),
        ("reply_first", {}, ["the dough must rest.", "For how long?"], ["An hour."]),
        ("common_columns", {}, ["user\n上联：春风入户<"], ["下联：喜气盈门"]),
        (
            "list_column",
            {"prompt_column": ["abst", "keyword"], "response_column": "label"},
            ['本文比较两种灌溉方法。\n["灌溉", "节水"]'],
            ["1"],
        ),
    ],
)
def test_a_sample_file_gives_its_targets(llama, case, options, context, targets, caplog):
    rows = glmtune.inspect(model=llama, data=CASES / f"{case}.jsonl", **options)["rows"]
    spans = [span for row in rows for span in row["spans"]]
    assert [span["text"] for span in spans if span["target"]] == [f"{text}<|im_end|>" for text in targets]
    untrained = "".join(span["text"] for span in spans if not span["target"])
    assert all(text in untrained for text in context)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("form", ["parquet", "arrow"])
def test_nulls_that_arrow_adds_to_structs_are_dropped(read, tmp_path, form):
    table = pyarrow.parquet.read_table(CASES / "parquet_nulls.parquet")
    table = table.append_column("chat_template_kwargs", pyarrow.array([{"a": False}, {"b": 1}]))
    write = pyarrow.parquet.write_table if form == "parquet" else pyarrow.feather.write_feather
    write(table, tmp_path / f"d.{form}")
    assert [messages[-1] for messages in read.path(tmp_path / f"d.{form}")] == [
        'a*next_ferry\n{"pier": "south"}',
        'a*set_oven\n{"degrees": 150}',
    ]
    schemas = [json.loads(each.messages[0].tools)[0]["function"]["parameters"] for each in read.found]
    assert [list(schema["properties"]) for schema in schemas] == [["pier"], ["degrees"]]
    assert [each.template_kwargs for each in read.found] == ['{"a": false}', '{"b": 1}']


def test_a_hub_dataset_reads_as_its_json_does(read, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    calls = [OVEN, {"name": "next_ferry", "arguments": {"pier": "east"}}]
    records = [chat(user(), reply("", tool_calls=[{"function": call}]), tools=[call]) for call in calls]
    (folder := tmp_path / "set").mkdir()
    expected = read.path(tiny.write_jsonl(folder / "train.jsonl", records)), [each.messages for each in read.found]
    assert (read.path(f"hf:{folder}"), [each.messages for each in read.found]) == expected


def test_a_real_null_is_kept(read, tmp_path):
    called = chat(user(), reply(None, tool_calls=[{"name": "f", "arguments": {"x": None}}]))
    assert read([called]) == [["u:q", 'a*f\n{"x": null}']]
    mapped = pyarrow.array([[("x", None), ("y", 2)]], pyarrow.map_(pyarrow.string(), pyarrow.int8()))
    pyarrow.parquet.write_table(pyarrow.table({"prompt": [[1, None]], "response": mapped}), tmp_path / "d.parquet")
    assert read.path(tmp_path / "d.parquet") == [["u:[1, null]", 'a*{"x": null, "y": 2}']]


@pytest.mark.parametrize("name", ["loss", "train", "training", "weight", "loss_weight", "loss_scale"])
def test_a_loss_flag_decides_whether_a_reply_is_trained(read, name):
    for off, on in [(False, True), (0, 1), (0.0, 1.0), ("False", None)]:
        record = chat(user(**{name: off}), reply("a", **{name: off}), user(), reply("b", **{name: on}))
        assert read([record]) == [["u:q", "a:a", "u:q", "a*b"]]
        assert "not used" not in read.notes
    with pytest.raises(InputError, match=f"d.json:1: message 2 has the {name} 0.5, not 0 or 1"):
        read([chat(user(), reply(**{name: 0.5}))])


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "p", "input": "i", "response": "r"}, ["u:p\ni", "a*r"]),
        ({"prompt": "p", "context": "c", "response": "r"}, ["u:c\np", "a*r"]),
        ({"question": "p", "input": "i", "context": "c", "answer": "r"}, ["u:c\np\ni", "a*r"]),
        ({"instruction": "p", "input": "i", "context": "c", "output": "r"}, ["u:c\np\ni", "a*r"]),
        ({"instruction": "i", "question": "p", "answer": "r"}, ["u:i\np", "a*r"]),
        ({"instruction": "i", "source": "s", "target": "r"}, ["u:i\ns", "a*r"]),
        ({"context": "c", "question": "p", "target": "r"}, ["u:c\np", "a*r"]),
        ({"source": "wiki", "input": "p", "target": "r"}, ["u:p", "a*r"]),
        ({"prompt": f"Say {'long ' * 5}", "input": "long " * 5, "response": "r"}, [f"u:Say {'long ' * 5}", "a*r"]),
        ({"prompt": "good or bad?", "input": "good", "response": "r"}, ["u:good or bad?\ngood", "a*r"]),
        ({"instruction": "p", "input": [], "output": "r"}, ["u:p", "a*r"]),
        *(
            ({prompt: "p", answer: "r"}, ["u:p", "a*r"])
            for prompt, answer in map(
                str.split,
                ["Q A", "inputs targets", "input_text target_text", "problem solution", "src tgt", "Human Assistant"],
            )
        ),
        ({"conversation": [{"system": "s", "input": "p", "output": "r"}]}, ["s:s", "u:p", "a*r"]),
        ({"dialog": [["p", "r"], ["q", "s"]]}, ["u:p", "a*r", "u:q", "a*s"]),
        ({"turns": [{"user": "p"}, {"bot": "r"}]}, ["u:p", "a*r"]),
        (chat({"Human": "p", "Assistant": "r", "loss": False}, {"q": "q", "a": "s"}), ["u:p", "a:r", "u:q", "a*s"]),
        ({"prompt": [user(), reply("a"), user()], "completion": [reply()]}, ["u:q", "a:a", "u:q", "a*r"]),
        ({"prompt": [user()], "completion": "r", "system": "s"}, ["s:s", "u:q", "a*r"]),
        ({"prompt": "q", "completion": [user(), reply()]}, ["u:q", "a*r"]),
        ({"prompt": "q", "completion": reply()}, ["u:q", "a*r"]),
        ({"prompt": json.dumps([user()]), "completion": str([reply()])}, ["u:q", "a*r"]),
        ({"prompt": json.dumps([user()]), "completion": "r"}, [f"u:{json.dumps([user()])}", "a*r"]),
        ({"prompt": "p", "response": "r", "history": [user(), reply("a")]}, ["u:q", "a:a", "u:p", "a*r"]),
        (chat(reply("hello"), user(), reply(), system="s"), ["s:s", "a:hello", "u:q", "a*r"]),
        (chat(reply(), system="s"), ["s:s", "a*r"]),
        (chat(user(), reply("a", masked=True), user(), reply(masked=False)), ["u:q", "a:a", "u:q", "a*r"]),
        ({"prompt": {"城": ["京"]}, "response": False}, ['u:{"城": ["京"]}', "a*false"]),
        ({"prompt": "p", "response": []}, ["u:p", "a*[]"]),
        ({"prompt": "p", "response": [{"role": "user", "age": 3}]}, ["u:p", 'a*[{"role": "user", "age": 3}]']),
        (chat(user(), reply({"ok": True})), ["u:q", 'a*{"ok": true}']),
        (chat(user(), reply([{"type": "PER", "text": "Li"}])), ["u:q", 'a*[{"type": "PER", "text": "Li"}]']),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
def test_layouts(read, record, expected):
    assert read([record]) == [expected]
    assert not read.warnings


def test_numbers_in_json_replies_stay_as_written(read):
    assert read('{"prompt": "p", "response": {"a": [1.50, 1e5, "1.50"]}}') == [["u:p", 'a*{"a": [1.50, 1e5, "1.50"]}']]


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=8,
    )
)
def test_a_list_is_written_as_pythons_json_writes_it(value):
    assert as_written(parse(json.dumps([value])), "x") == json.dumps([value], ensure_ascii=False)


def test_a_column_has_one_role(read):
    record = {"instruction": "p", "Input": "i", "reasoning": "t"}
    assert read([record], response_column="Input") == [["u:p", "a*i"]]
    assert read([record], response_column="reasoning") == [["u:p\ni", "a*t"]]
    assert reasonings(read) == [""]


def test_initials_are_a_header_only_at_the_top(read):
    assert read("Q,A\np,r\n", "d.csv") == [["u:p", "a*r"]]
    assert read("prompt,response\nq,a\n", "d.csv") == [["u:q", "a*a"]]
    with pytest.raises(InputError, match="not a layout"):
        read("Q,A,B,right\np,x,y,B\n", "d.csv")


DIALOGUES = [[user("a"), reply("b")], [user("c"), reply("d")]]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(DIALOGUES),
        json.dumps(DIALOGUES, indent=2),
        "\r\n".join(map(json.dumps, DIALOGUES)),
        "\n".join(json.dumps(dialogue, indent=2) for dialogue in DIALOGUES),
        json.dumps(chat(*DIALOGUES[0])) + "\n" + json.dumps(DIALOGUES[1]),
        "\n".join(json.dumps([chat(*dialogue)]) for dialogue in DIALOGUES),
    ],
    ids=["array", "indented array", "lines", "indented lists", "mixed", "joined arrays"],
)
def test_records_that_are_lists_of_messages(read, content):
    assert read(content) == [["u:a", "a*b"], ["u:c", "a*d"]]


def test_one_list_of_messages_is_one_record_unless_it_is_a_log(read):
    assert read(json.dumps(DIALOGUES[0])) == [["u:a", "a*b"]]
    assert read(json.dumps(DIALOGUES[0]), text_column="content") == ["a", "b"]
    with pytest.raises(InputError, match=r"(?s)'thread'.*--converter"):
        read(json.dumps([user(thread=1), reply(thread=2)]))


def test_a_broken_line_among_lists_of_messages_can_be_skipped(read):
    first, second = map(json.dumps, DIALOGUES)
    assert len(read(f"{first}\n{second[:-5]}\n{second}", skip_bad_records=True)) == 2


def test_arguments_that_were_encoded_twice(read):
    assert read.path(CASES / "quoted_arguments.jsonl")[0][-1] == CALLED
    twice = json.dumps(json.dumps(OVEN))
    record = chat(user(), {"from": "function_call", "value": twice}, tools=json.dumps(json.dumps([json.dumps(OVEN)])))
    assert read([record])[0][-1] == CALLED
    assert json.loads(read.found[0].messages[0].tools) == [OVEN]
    assert read([chat(user(), reply(None, tool_calls=json.dumps([{"function": OVEN}])))]) == [["u:q", CALLED]]


@pytest.mark.parametrize(
    "parts",
    [
        [
            {"type": "reasoning", "value": "t"},
            {"type": "text", "value": "r"},
            {"type": "tool_call", "value": json.dumps(OVEN)},
        ],
        [
            {"type": "thinking", "thinking": "t", "signature": "x"},
            {"type": "text", "text": "r"},
            {"type": "tool_use", "id": "1", "name": "set_oven", "input": {"degrees": 90}},
        ],
        [
            {"type": "thinking", "thinking": [{"type": "text", "text": "t"}]},
            {"type": "text", "text": "r"},
            {"type": "tool_call", "tool_call": OVEN},
        ],
    ],
    ids=["LLaMA-Factory", "Anthropic", "Mistral's reasoning"],
)
def test_typed_parts(read, parts):
    assert read([chat(user(), reply(parts))]) == [["u:q", CALLED.replace("*", "*r\n")]]
    assert reasonings(read) == ["t"]


def test_anthropics_results_and_tools(read):
    calls = [{"type": "tool_use", "id": name, "name": name, "input": {}} for name in "ab"]
    results = [
        {"type": "tool_result", "tool_use_id": "b", "content": [{"type": "text", "text": "of b"}]},
        {"type": "tool_result", "tool_use_id": "a", "content": "of a"},
        {"type": "text", "text": "go on"},
    ]
    frame = {"system": [{"type": "text", "text": "s"}], "tools": [{"name": "a", "input_schema": {"type": "object"}}]}
    assert read([chat(user(), reply(calls), user(results), reply(), **frame)]) == [
        ["s:s", "u:q", "a*a\n{}\nb\n{}", "o:of a", "o:of b", "u:go on", "a*r"]
    ]
    assert json.loads(read.found[0].messages[0].tools) == [{"name": "a", "parameters": {"type": "object"}}]


def test_the_sample_file_with_reasoning(read):
    assert read.path(CASES / "reasoning_field.jsonl") == [["u:Half of 38?", "a*19."]]
    assert reasonings(read) == ["30 gives 15 and 8 gives 4."]


@pytest.mark.parametrize("name", ["reasoning_content", "reasoning", "thinking", "Complex_CoT"])
def test_reasoning_on_a_message_or_in_a_column(read, name):
    options = {"reasoning_column": name} if name == "Complex_CoT" else {}
    for record, expected in [
        (chat(user(), reply(**{name: "t"}), user(), reply(**{name: None})), ["t", ""]),
        (chat(user(), reply(), user(), reply(), **{name: "t"}), ["", "t"]),
        (chat(user(), reply(), reply(None, tool_calls=[OVEN]), **{name: "t"}), ["t", ""]),
        ({"question": "q", name: ["t", "u"], "answer": "r", "history": [["a", "b"]]}, ["", "t\nu"]),
    ]:
        read([record], **options)
        assert reasonings(read) == expected
        assert "not used" not in read.notes


def test_reasoning_needs_a_call_or_an_answer_after_it(read):
    assert read([chat(user(), reply(None, thinking="t", tool_calls=[OVEN]))]) == [["u:q", CALLED]]
    assert read([chat(user(), reply(None, thinking="t"), reply(None, tool_calls=[OVEN]))]) == [["u:q", "a*", CALLED]]
    assert read([chat(user(), reply("", thinking="t")), {"prompt": "q", "response": "", "thinking": "t"}]) == []


def test_generation_settings_are_not_reasoning(read):
    for setting in ("on", True, {"effort": "high"}):
        read([{"prompt": "q", "response": "<think>t</think>r", "reasoning": setting}])
        assert (read.found[0].messages[1].content, reasonings(read), read.warnings) == ("<think>t</think>r", [""], "")
    read([{"prompt": "q", "response": "r", "reasoning": "t"}], reasoning_column="")
    assert reasonings(read) == [""]


def test_a_reasoning_column_that_is_not_there(read, llama, tmp_path, cli):
    records = [{"prompt": "q", "response": "r"}, {"prompt": "q", "response": "r", "my_cot": "t"}]
    assert len(read(records, reasoning_column="my_cot")) == 2
    with pytest.raises(InputError, match=r"(?s)no column 'my_cto'.*Did you mean 'my_cot'"):
        read(records, reasoning_column="my_cto")
    plain = tiny.write_jsonl(tmp_path / "plain.jsonl", records[:1])
    done = cli("inspect", "--model", llama, "--data", plain, "--data", plain, "--reasoning-column", "my_cot")
    assert done.status == 0 and "Warning: No record has the --reasoning-column 'my_cot'" in done.err


def test_template_arguments(read):
    cells = ['"{""enable_thinking"": false, ""n"": 2}"', "\"{'enable_thinking': False, 'n': 2}\"", "", "{}"]
    read("prompt,response,chat_template_kwargs\n" + "".join(f"q,r,{cell}\n" for cell in cells), "d.csv")
    expected = '{"enable_thinking": false, "n": 2}'
    assert [each.template_kwargs for each in read.found] == [expected, expected, "", ""]
    read([chat(user(), reply(), user(), chat_template_kwargs=json.loads(expected))])
    assert read.found[0].template_kwargs == expected


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (chat(user([{"type": "image_url", "image_url": {}}]), reply()), "message 1 .* 'image_url'.* text only"),
        (chat(user(), reply([{"type": "audio", "value": "a.wav"}])), "message 2 .* 'audio'.* text only"),
        (chat(user([{"type": "tool_result", "content": [{"type": "image", "source": {}}]}])), "'image'.* text only"),
        (chat(user([{"image": "a.png"}, {"text": "What?"}]), reply()), "message 1 .* 'image'.* text only"),
        (chat(user(["What?", {"type": "video"}]), reply()), "message 1 .* 'video'.* text only"),
        (chat(user(images=["aGk="]), reply()), "'messages.images' holds .* text only"),
        (chat(user(), reply(), images=[{"bytes": None, "path": "a.png"}]), "'images' holds .* text only"),
        (chat(user("<image>\nWhat?"), reply(), image_url="a.png"), "'image_url' holds .* text only"),
        (chat(user("Picture 1: <img>a/b.jpg</img>"), reply()), "<img>.* text only"),
        ({"question": "q", "answer": "a", "audio_path": "a.wav"}, "'audio_path' holds .* text only"),
        ({"prompt": [{"type": "image"}], "response": "a"}, "'prompt' has a part of type 'image'"),
        (chat(user([{"type": "smell", "value": "a"}]), reply()), "type 'smell'"),
        (chat(user([{"type": "reasoning", "value": "a"}]), reply()), "only a reply may"),
        (chat(user(), reply([{"type": "text", "text": "a", "train": False}, {"type": "text", "text": "b"}])), "whole"),
        (chat(user(), reply(train_detail=[{"begin_offset": 0}])), "whole or not at all"),
        (chat(user(), reply(loss=False, weight=1)), "another that does not"),
        (chat(user(), reply(reasoning="a", thinking="b")), "--reasoning-column"),
        (chat(user(), reply(reasoning="a"), thinking="b"), "one reasoning in a column"),
        (chat(user(), reply(), chat_template_kwargs=[1]), "'chat_template_kwargs' is not a JSON object"),
        (chat(user(), reply(), chat_template_kwargs="{off"), "'chat_template_kwargs' is not a JSON object"),
        (chat({"speaker": "a"}), "no 'role' .*--converter"),
        ({"conversation": [{"human": "a", "assistant": None}]}, "turn 1's 'assistant' is null"),
        ({"prompt": [user(), {"role": "robot"}], "completion": "r"}, "role 'robot'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_refused_with_its_cause(read, record, cause):
    with pytest.raises(InputError, match=f"d.json:1: .*{cause}"):
        read([record])


@pytest.mark.parametrize(
    ("more", "remedy"),
    [
        ({"passage": "The baker has it."}, "--prompt-column"),
        ({"optionA": "The baker"}, "--prompt-column"),
        ({"choices": ["x", "y"]}, "--prompt-column"),
        ({"参考资料": "x"}, "--prompt-column"),
        ({"solution": "x"}, "--response-column 'solution'"),
        ({"Complex_CoT": "x"}, "--reasoning-column 'Complex_CoT'"),
        ({"scanned_image": ["a.png"]}, "text only"),
        ({"loss_weight": 0}, '"loss": false'),
        ({"enable_thinking": False}, "chat_template_kwargs"),
        ({"question_id": 1, "answer_type": "x", "source": "x", "num_options": 2, "题目编号": 1, "kind": "x"}, None),
        ({"images": [], "video": None, "audio": "", "image_url": "a.png"}, None),
        ({"passage": "", "solution": None, "weight": 1}, None),
        ({"problem": "Who has the kite?", "text": "Q: Who has the kite? A: The baker"}, None),
    ],
    ids=str,
)
def test_an_unused_field_gives_a_warning(read, more, remedy):
    record = {"question": "Who has the kite?", "answer": "The baker"}
    assert read([record, record | more]) == [["u:Who has the kite?", "a*The baker"]] * 2
    assert f"Columns not used: {', '.join(more)}." in read.notes
    assert all(words in read.warnings for words in (*more, "d.json:2", remedy)) if remedy else not read.warnings


def test_a_placeholder_without_its_image_is_a_warning_and_markup_is_not(read):
    read([chat(user("What does <image> mean in SVG?"), reply())])
    assert not read.warnings
    read([chat(user("<image>\nWhat is this?"), reply())])
    assert "placeholder such as <image>" in read.warnings


def test_a_messages_field_that_is_left_out_is_a_warning_at_every_start(cli, llama, tmp_path):
    data = tiny.write_jsonl(tmp_path / "d.jsonl", [chat(user(id=1), reply(thoughts="t"))])
    for _ in range(2):
        [warning] = [
            line for line in cli("inspect", "--model", llama, "--data", data).err.split("\n") if "Warn" in line
        ]
        assert "'messages.thoughts' looks like reasoning" in warning and "--reasoning-column 'thoughts'" in warning
