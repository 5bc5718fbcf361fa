"""A result remembers its columns and labels, so that `eval` and `predict` need only the weights and the data."""

import shutil

import pytest
import yaml

import glmtune
from glmtune.core.storage.manifest import read_manifest
from glmtune.data.labels import labels_of

from support import build, tiny, unplanned

ROWS = [
    {"title": word, "body": "the cat", "before": [["a", "b"]], "team": ["red", "blue"][number % 2]}
    for number, word in enumerate(tiny.WORDS[:8])
]
COLUMNS = {"prompt_column": ["title", "body"], "response_column": "team", "history_column": "before"}


@pytest.fixture(scope="module")
def run(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tickets")
    job = {"model": str(llama), "data": str(tiny.write_jsonl(folder / "rows.jsonl", ROWS)), "max_steps": 1}
    (folder / "train.yaml").write_text(yaml.safe_dump(job | COLUMNS | {"output": str(folder / "run")}))
    with pytest.MonkeyPatch.context() as patch:
        unplanned.take_all_shortcuts(patch)
        glmtune.train(folder / "train.yaml")
    return folder


def test_eval_needs_only_the_adapter_and_the_data(run, data, tmp_path):
    adapter, rows = run / "run" / "final", run / "rows.jsonl"
    named = glmtune.evaluate(adapter=adapter, data=rows, **COLUMNS)
    assert glmtune.evaluate(adapter=adapter, data=rows) == named
    assert glmtune.evaluate(adapter=adapter, data=rows, prompt_column="body")["loss"] != named["loss"]
    assert glmtune.evaluate(run / "train.yaml", data=data) == glmtune.evaluate(adapter=adapter, data=data)
    unlabelled = tiny.write_jsonl(tmp_path / "new.jsonl", [{"title": "a", "body": "b", "before": []}])
    with pytest.raises(glmtune.InputError, match=r"(?s)no column 'team'.*glmtune predict"):
        glmtune.evaluate(adapter=adapter, data=unlabelled)


def test_predict_gives_evals_replies_from_an_adapter_a_training_file_or_an_export(run, tmp_path):
    adapter, short = run / "run" / "final", {"max_new_tokens": 4}
    glmtune.evaluate(adapter=adapter, data=run / "rows.jsonl", predictions=tmp_path / "eval.jsonl", **short)
    expected = [row["prediction"] for row in tiny.read_jsonl(tmp_path / "eval.jsonl")]
    new = tiny.write_jsonl(tmp_path / "new.jsonl", [{key: row[key] for key in row if key != "team"} for row in ROWS])
    glmtune.export(adapter=adapter, output=tmp_path / "merged")
    assert read_manifest(tmp_path / "merged").labels == ["blue", "red"]
    own = tmp_path / "predict.yaml"
    own.write_text(yaml.safe_dump({"adapter": str(adapter), "data": str(new), "output": str(tmp_path / "out.jsonl")}))
    files = {"data": new, "output": tmp_path / "out.jsonl"}
    for given in ({"config": own}, {"config": run / "train.yaml", **files}, {"model": tmp_path / "merged", **files}):
        glmtune.predict(**given, **short, overwrite=True)
        assert [row["prediction"].rstrip("\ufffd") for row in tiny.read_jsonl(tmp_path / "out.jsonl")] == expected
    with pytest.raises(glmtune.InputError, match=r"--data is missing: .* is a training file"):
        glmtune.predict(run / "train.yaml", output=tmp_path / "out.jsonl")


def test_a_result_without_columns_takes_those_of_its_training_file(run, tmp_path):
    shutil.copytree(run / "run", tmp_path / "run")
    tiny.edit_json(tmp_path / "run" / "final" / "glmtune.json", columns={}, labels=[], checksums={}, files={})
    given = {"data": run / "rows.jsonl", "output": tmp_path / "out.csv", "max_new_tokens": 1}
    assert glmtune.predict(tmp_path / "run" / "run.yaml", **given)["failed"] == 0


def test_a_converter_that_a_result_names_is_never_run(llama, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "open('ran', 'w').close()\nf = lambda r: {'prompt': r['title'], 'response': r['team']}\n"
    (tmp_path / "convert.py").write_text(source)
    glmtune.train(model=llama, data=run / "rows.jsonl", converter="convert.py:f", max_steps=1, output="run")
    (tmp_path / "ran").unlink()
    for command, more in ((glmtune.predict, {"output": "out.csv"}), (glmtune.evaluate, {})):
        with pytest.raises(glmtune.InputError, match=r"--converter convert\.py:f"):
            command(adapter="run/final", data=run / "rows.jsonl", **more)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("replies", "labels"),
    [
        (["yes", "no", "<think>Hm.</think>\n\nyes"], ["no", "yes"]),
        ([*tiny.WORDS, *tiny.WORDS], sorted(tiny.WORDS)),
        ([*tiny.WORDS, "cat"], []),
        (["yes", "yes", "two\nlines"], []),
    ],
)
def test_only_short_replies_that_repeat_are_recorded_as_labels(replies, labels):
    assert labels_of([build.conversation("?", reply) for reply in replies], None) == labels
