"""`predict` answers every record as `chat` would, and copies its row."""

import csv
import json
import re
import shlex
import shutil
import tracemalloc
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

import glmtune
from glmtune.builders.setup import Setup
from glmtune.core.storage.manifest import read_manifest
from glmtune.core.storage.table_formats import JsonLines
from glmtune.generation import generator
from glmtune.generation.continuation import Reply
from glmtune.prediction import predictor
from glmtune.prediction.answers import Answer
from glmtune.prediction.predictor import Predictor

from support import build, tiny
from support.data.workbooks import workbook

ROOT = Path(__file__).resolve().parents[2]
PROMPTS = ["the cat sat", "你好 世界", "why is one red", "a dog"]
WRITTEN = '<think>\nHm.\n</think>\n\nWait.\n<tool_call>\n{"name": "f", "arguments": {"x": 2}}\n</tool_call>'


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


@pytest.fixture
def predict(llama, tmp_path):
    """Predict on a file of this name and content. Returns the output's path, and keeps the result."""

    def run(name, content, output, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        given = {"model": llama, "max_new_tokens": 3, "overwrite": True} | options
        run.result = glmtune.predict(data=tmp_path / name, output=tmp_path / output, **given)
        return tmp_path / output

    return run


@pytest.fixture
def echo(monkeypatch):
    """Answer each prompt with its own text, for tests of what is read and written."""

    def answer(self, model, records, cache_tokens):
        for number, record in records:
            if record.conversation:
                yield number, Answer(record.conversation.messages[-1].content)

    monkeypatch.setattr(Predictor, "answer", answer)


@pytest.mark.parametrize(
    ("family", "device"),
    [("llama", "cpu"), ("chatglm", "cpu"), ("glm10b", "cpu"), pytest.param("llama", "cuda", marks=pytest.mark.gpu)],
)
def test_each_prediction_is_what_chat_says_alone(family, device, model_folder, predict):
    options = {"model": model_folder(family), "max_new_tokens": 5, "device": device, "dtype": "float32"}
    records = [{"id": number, "prompt": text, "response": "one"} for number, text in enumerate(PROMPTS[:3])]
    output = predict("in.jsonl", "\n".join(map(json.dumps, records)), "out.jsonl", batch_size=2, **options)
    replies = [glmtune.chat(prompt=text, **options)["reply"] for text in PROMPTS[:3]]
    assert tiny.read_jsonl(output) == [
        each | {"prediction": reply} for each, reply in zip(records, replies, strict=True)
    ]
    assert predict.result["examples"] == 3 <= predict.result["generated_tokens"] <= 15
    assert sorted(path.name for path in output.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_a_csv_keeps_its_cells_and_none_becomes_a_formula(predict, echo, caplog):
    content = ",问题,note,note,prediction\n007, 你好 ,=1+1,-5,old\n008,@x,,,\n".encode("gb18030")
    output = predict("in.csv", content, "out.csv", encoding="gbk")
    assert output.read_bytes().startswith(b"\xef\xbb\xbf")
    assert read_csv(output) == [
        ["", "问题", "note", "note", "prediction", "prediction_2"],
        ["007", " 你好 ", "'=1+1", "-5", "old", "你好"],
        ["008", "'@x", "", "", "", "'@x"],
    ]
    assert "The new one is 'prediction_2'" in caplog.text


def test_a_workbook_keeps_its_numbers_dates_and_text(predict, echo):
    row = ["007", 7, 0.123456789012, datetime(2024, 1, 31), True, None, "a"]
    content = workbook({"B2": "000", "C2": "0%", "D2": "yyyy/mm/dd"}, data=[[*"uvwxyz", "prompt"], row])
    [_, cells] = openpyxl.load_workbook(predict("in.xlsx", content, "out.xlsx")).active.iter_rows()
    assert [cell.value for cell in cells] == [*row, "a"]
    assert cells[1].number_format == "000"
    [written] = tiny.read_jsonl(predict("in.xlsx", content, "out.jsonl"))
    assert list(written.values()) == ["007", "007", row[2], "2024/01/31", True, None, "a", "a"]


def test_a_formula_that_was_never_calculated_is_copied_as_text(predict, echo):
    content = workbook(data=[["prompt", "sum"], ["a", "=1+1"]])
    [_, cells] = openpyxl.load_workbook(predict("in.xlsx", content, "out.xlsx")).active.iter_rows()
    assert (cells[1].value, cells[1].data_type) == ("=1+1", "s")


def test_a_bias_for_no_token_is_refused_before_any_work(predict, monkeypatch):
    monkeypatch.delattr(Setup, "load")
    with pytest.raises(glmtune.InputError, match="last token is 383"):
        predict("in.csv", "prompt\na\n", "out.csv", logit_bias={384: 1})


def test_a_job_in_which_the_model_fails_on_every_record_is_a_failure(predict, monkeypatch, tmp_path):
    next_logits = generator.next_logits
    monkeypatch.setattr(generator, "next_logits", lambda *given: next_logits(*given) * float("nan"))
    with pytest.raises(glmtune.RunError, match="failed on every record"):
        predict("in.csv", "prompt\na\nb\n", "out.csv")
    assert ["not finite" in row[-1] for row in read_csv(tmp_path / "out.csv")] == [False, True, True]


def test_json_keeps_its_numbers_as_written(predict, echo):
    line = '{"prompt": "a", "price": 1.50, "id": 12345678901234567890123, "n": 1, "tags": [1e3, {"b": null}]'
    assert predict("in.jsonl", line + "}", "out.jsonl").read_text() == line + ', "prediction": "a"}\n'
    expected = ["a", 1.5, "12345678901234567890123", 1, '[1e3, {"b": null}]', "a"]
    [written] = pyarrow.parquet.read_table(predict("in.jsonl", line + "}", "out.parquet")).to_pylist()
    assert list(written.values()) == expected
    assert [*openpyxl.load_workbook(predict("in.jsonl", line + "}", "out.xlsx")).active.values][1] == tuple(expected)


def test_parquet_keeps_its_types(predict, echo, tmp_path):
    values = {"day": date(2024, 1, 31), "at": datetime(2024, 1, 31, tzinfo=UTC), "sum": Decimal("1.50"), "raw": b"\xff"}
    table = pyarrow.Table.from_pylist([{"prompt": "a", "meta": {"x": [1], "y": None}, **values}])
    table = table.append_column("small", pyarrow.array([1], pyarrow.int8()))
    table = table.append_column("json", pyarrow.ListArray.from_arrays([0, 1], pyarrow.array(["{}"], pyarrow.json_())))
    pyarrow.parquet.write_table(table, tmp_path / "made.parquet")
    content, table = (tmp_path / "made.parquet").read_bytes(), pyarrow.parquet.read_table(tmp_path / "made.parquet")
    assert pyarrow.parquet.read_table(predict("in.parquet", content, "out.parquet")).drop("prediction") == table
    [written] = tiny.read_jsonl(predict("in.parquet", content, "out.jsonl"))
    assert [written[name] for name in values] == ["2024-01-31", "2024-01-31T00:00:00+00:00", 1.5, "/w=="]
    assert len([*openpyxl.load_workbook(predict("in.parquet", content, "out.xlsx")).active.values]) == 2


def test_a_record_that_fails_keeps_its_row_with_the_reason(predict, echo, caplog):
    lines = ['{"prompt": "a"}', "{broken", '{"prompt": "", "id": 3}', json.dumps({"prompt": "cat " * 99})]
    content = "\n".join([*lines, '{"prompt": "b"}'])
    header, *rows = read_csv(predict("in.jsonl", content, "out.csv", max_length=40))
    assert header == ["prompt", "id", "prediction", "error"]
    assert [row[1:3] for row in rows] == [["", "a"], ["", ""], ["3", ""], ["", ""], ["", "b"]]
    reasons = ["^$", "in.jsonl:2: not valid JSON", "in.jsonl:3: an empty prompt", "limit of 40 tokens", "^$"]
    assert all(re.search(reason, row[3]) for reason, row in zip(reasons, rows, strict=True))
    assert (predict.result["examples"], predict.result["failed"]) == (5, 3)
    assert "3 of 5 records failed" in caplog.text
    predict("in.jsonl", content, "out.csv", max_length=40, overflow="truncate")
    assert (predict.result["failed"], predict.result["truncated"]) == (2, 1)
    for options, cause in (({"overflow": "error"}, "in.jsonl:4"), ({"skip_bad_records": False}, "in.jsonl:2")):
        with pytest.raises(glmtune.InputError, match=cause):
            predict("in.jsonl", content, "new.csv", max_length=40, **options)
    with pytest.raises(glmtune.InputError, match=r"No record can be answered: .*an empty prompt"):
        predict("in.jsonl", lines[2], "new.csv")


def test_memory_does_not_grow_with_the_file(predict, echo, monkeypatch):
    """It is measured once all rows are read, and as each is written."""
    held = []

    def measuring(function):
        return lambda *given: held.append(tracemalloc.get_traced_memory()[0]) or function(*given)

    monkeypatch.setattr(Setup, "load", measuring(lambda setup, plan: SimpleNamespace(plan=plan)))
    monkeypatch.setattr(JsonLines, "line", measuring(JsonLines.line))
    predict("in.jsonl", '{"prompt": "a"}', "out.jsonl")  # For the imports.
    content = (json.dumps({"prompt": "a", "note": "x" * 100_000}) + "\n").encode() * 80
    tracemalloc.start()
    try:
        assert predict("in.jsonl", content, "out.jsonl").stat().st_size > len(content)
    finally:
        tracemalloc.stop()
    assert 0 < max(held) < len(content) / 4


def test_reasoning_and_calls_have_their_own_columns_and_the_prompt_is_trainings(template_model, predict, monkeypatch):
    tools = [{"name": "f", "parameters": {"type": "object", "properties": {"x": {"type": "integer"}}}}]
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"x": 1}}]}
    messages = [{"role": "user", "content": "why"}, call, {"role": "tool", "content": "two"}]
    record = json.dumps({"tools": tools, "messages": [*messages, {"role": "assistant", "content": "red"}]})
    options = {"model": template_model("Qwen3"), "thinking": "on", "max_length": 2000}
    prompts = []

    def complete(model, requests, *limits, generator):
        for request in requests:
            prompts.append(request.prompt.input_ids.tolist())
            request.reply = Reply(template.encode_texts([WRITTEN])[0], stopped=True)
            yield request

    (template := build.template_of(options["model"])).allow_special_tokens()
    monkeypatch.setattr(predictor, "complete", complete)
    output = predict("in.jsonl", record, "out.csv", **options)
    header, row = read_csv(output)
    assert header[2:] == ["prediction", "reasoning", "tool_calls"]
    assert row[2:] == ["Wait.", "Hm.", '[{"name": "f", "arguments": {"x": 2}}]']
    [trained] = glmtune.inspect(data=output.with_name("in.jsonl"), **options)["rows"][-1:]
    assert trained["input_ids"][: len(prompts[0])] == prompts[0]
    assert "red" in template.decode(trained["input_ids"][len(prompts[0]) :])


def test_answers_are_bound_to_labels_or_a_schema(predict):
    content = "\n".join(["prompt", *PROMPTS])
    rows = tiny.read_jsonl(predict("in.csv", content, "out.jsonl", label=["是", "no way"], max_new_tokens=12))
    assert {row["prediction"] for row in rows} <= {"是", "no way"}
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    wrapped = json.dumps({"name": "verdict", "schema": schema | {"additionalProperties": False}})
    rows = tiny.read_jsonl(predict("in.csv", content, "out.jsonl", json_schema=wrapped, max_new_tokens=24))
    assert all(json.loads(row["prediction"]) in ({"ok": True}, {"ok": False}) for row in rows)
    rows = tiny.read_jsonl(predict("in.csv", content, "out.jsonl", json_schema=schema, max_new_tokens=2))
    assert all(row["prediction"] is None and "--max-new-tokens" in row["error"] for row in rows)
    with pytest.raises(glmtune.InputError, match="record no labels"):
        predict("in.csv", content, "out.jsonl", trained_labels=True)


def test_a_whole_label_needs_no_room_for_the_stop_token(predict):
    for labels, wanted in ((["7", "8"], {"7", "8"}), (["7", "78"], {None})):
        [row] = tiny.read_jsonl(predict("in.csv", "prompt\na\n", "out.jsonl", label=labels, max_new_tokens=1))
        assert row["prediction"] in wanted


def test_a_marker_within_a_bound_answer_is_text(predict):
    schema = {"const": {"a": "b</think>c"}}
    [row] = tiny.read_jsonl(predict("in.csv", "prompt\na\n", "out.jsonl", json_schema=schema, max_new_tokens=40))
    assert json.loads(row["prediction"]) == schema["const"]


@pytest.mark.planned
def test_a_job_that_cannot_fit_is_refused_and_leaves_nothing(predict, tmp_path):
    with pytest.raises(glmtune.InputError, match="--memory-limit"):
        predict("in.csv", "prompt\na\n", "out.csv", memory_limit="20MiB")
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]


def test_the_walk_through_runs_as_typed(llama, cli, tmp_path, monkeypatch):
    page = (ROOT / "docs" / "predict.md").read_text(encoding="utf-8").partition("## What is read")[0]
    blocks = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).replace("\\\n", "")
    commands = [shlex.split(line)[1:] for line in blocks.splitlines() if line.startswith("glmtune")]
    assert [command[0] for command in commands] == ["train", "eval", "predict"]
    shutil.copytree(ROOT / "examples" / "tickets", tmp_path / "examples" / "tickets")
    monkeypatch.chdir(tmp_path)
    commands[0] += ["--model", llama, "--epochs", "0.1"]
    commands[1] += ["--max-new-tokens", "2"]
    _, scored, predicted = (cli(*command, "--json").json for command in commands)
    assert scored["examples"] == 32 and 0 <= scored["metrics"]["macro_f1"] <= 1
    labels = read_manifest(Path("out/tickets/final")).labels
    header, *rows = openpyxl.load_workbook(predicted["output"]).active.values
    assert labels == ["account", "billing", "delivery", "product"]
    assert [list(row[:2]) for row in (header, *rows)] == read_csv(Path("examples/tickets/new.csv"))
    assert header[2:] == ("prediction",) and {row[2] for row in rows} <= set(labels)
