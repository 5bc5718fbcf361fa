"""A training file given to the commands that use a model."""

import json
import shutil
from datetime import date
from pathlib import Path

import pytest
import yaml

import glmtune
from glmtune.commands import train
from glmtune.core.config.command_options import command_options
from glmtune.core.config.options import ChatOptions, EvalOptions, ExportOptions, ServeOptions
from glmtune.data.batching.order import held_out

from support import tiny

RECORDS = [record | {"prompt": f"{n} {record['prompt']}"} for n, record in enumerate(tiny.records(16))]
CORPUS = {"task": "pretrain", "data": "corpus.jsonl", "max_length": 16}


@pytest.fixture
def job(llama, tmp_path, monkeypatch):
    """A function that writes train.yaml in a project folder, which becomes the working directory."""
    Path(tmp_path, "project", "splits").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    files = {"a": RECORDS[:10], "b": RECORDS[10:13], "splits/train": RECORDS[:10], "splits/val": RECORDS[10:12]}
    files |= {"splits/test": RECORDS[12:], "corpus": [{"text": record["prompt"]} for record in RECORDS]}
    for name, records in files.items():
        tiny.write_jsonl(Path(f"{name}.jsonl"), records)

    def write(**changes):
        values = {"model": str(llama), "data": "a.jsonl", "max_steps": 1, "learning_rate": 0.05, "sample_replies": 0}
        values = {name: value for name, value in (values | {"output": "run"} | changes).items() if value is not None}
        Path("train.yaml").write_text(yaml.safe_dump(values))
        return "train.yaml"

    return write


def same(loss):
    return pytest.approx(loss, abs=1e-6)


@pytest.mark.parametrize(
    ("stated", "flags", "scored"),
    [
        ({"eval_data": "b.jsonl"}, {}, "b.jsonl"),
        ({"eval_data": "b.jsonl", "method": "full", "system": "red"}, {}, "b.jsonl"),
        ({"eval_fraction": 0.3, "seed": 7}, {}, "3 records"),
        ({"eval_data": "b.jsonl", "system": "red"}, {"eval_fraction": 0.2, "seed": 3, "system": "cat"}, "seed 3"),
        ({"data": "2 a.jsonl 1 b.jsonl", "eval_fraction": 0.2}, {}, "3 records"),
        ({"data": "splits"}, {"max_length": 24}, "val.jsonl"),
        (CORPUS | {"split": "2,1,1"}, {}, "validation share"),
        (CORPUS | {"eval_fraction": 0.25}, {}, "last 25%"),
        (CORPUS | {"split": "2,1,1", "eval_data": "splits/../corpus.jsonl", "data": "text.txt"}, {}, "corpus.jsonl"),
    ],
)
def test_eval_repeats_the_runs_own_evaluation(job, stated, flags, scored):
    Path("text.txt").write_text("the cat\n" * 8)
    summary = glmtune.train(job(**stated), **flags)
    for config in ("train.yaml", "run/run.yaml"):
        result = glmtune.evaluate(config, seed=99)
        assert (result["loss"], result["held_out"]) == (same(summary["eval_loss"]), True)
        assert scored in result["scored"]


def test_eval_names_the_records_and_notices_changed_data(job, cli):
    glmtune.train(job(eval_fraction=0.3, seed=7))
    places = [f"a.jsonl:{line}" for line, is_held in enumerate(held_out(10, 0.3, 7), start=1) if is_held]
    outcome = cli("eval", "train.yaml", "--predictions", "p.json", "--max-new-tokens", 1, "--json")
    assert outcome.json["records"] == [row["record"] for row in json.loads(Path("p.json").read_text())] == places
    assert ", ".join(places) in outcome.err and "the adapter run/final" in outcome.err
    tiny.write_jsonl(Path("a.jsonl"), RECORDS)
    outcome = cli("eval", "train.yaml", "--json")
    assert outcome.json["held_out"] is None and "changed since training" in outcome.err


def test_eval_has_the_date_of_the_run(job, llama, monkeypatch):
    model = shutil.copytree(llama, Path("dated"))
    template = model / "chat_template.jinja"
    template.write_text("{{ strftime_now('%Y') }}" + template.read_text())
    with monkeypatch.context() as patch:
        patch.setattr(train, "date", type("Past", (date,), {"today": staticmethod(lambda: date(1999, 1, 1))}))
        summary = glmtune.train(job(model="dated", eval_data="b.jsonl"))
    assert glmtune.evaluate("train.yaml")["loss"] == same(summary["eval_loss"])
    assert glmtune.evaluate(adapter="run/final", data="b.jsonl")["loss"] != same(summary["eval_loss"])


@pytest.mark.parametrize("stated", [{}, {"eval_data": "a.jsonl"}, CORPUS, CORPUS | {"split": "1"}])
def test_training_data_is_not_passed_off_as_evaluation_data(job, cli, stated):
    outcome = cli("eval", job(**stated), "--json")
    assert outcome.json["held_out"] is False and "training data" in outcome.json["scored"]
    assert "Warning: Nothing was held out" in outcome.err and "Evaluation data" not in outcome.err


def test_a_test_split_is_scored_where_there_is_no_validation_split(job):
    Path("splits/val.jsonl").unlink()
    result = glmtune.evaluate(job(data="splits"))
    assert (result["examples"], result["held_out"]) == (4, True)
    assert "test share" in glmtune.evaluate(job(**CORPUS, split="3,0,1"))["scored"]


def test_flags_override_the_run(job, llama):
    glmtune.train(job(eval_fraction=0.3))
    assert glmtune.evaluate("train.yaml", data="b.jsonl") == glmtune.evaluate(adapter="run/final", data="b.jsonl")
    both = glmtune.evaluate("train.yaml", compare_base=True)
    assert glmtune.evaluate("train.yaml", model=llama)["loss"] == same(both["base"]["loss"]) != both["loss"]
    assert command_options(ChatOptions, "train.yaml", {"adapter": "run/best"}).adapter == "run/best"
    assert command_options(ChatOptions, job(adapter="run/best"), {}).adapter == "run/best"
    assert command_options(EvalOptions, job(**CORPUS, split="2,1,1", output="new"), {"data": "b.txt"}).split is None


def test_a_file_for_other_commands_keeps_its_meaning(job, llama):
    Path("eval.yaml").write_text(f"model: {llama}\ndata: splits\nseed: 1\nbatch_size: 2")
    assert glmtune.evaluate("eval.yaml") == glmtune.evaluate(model=llama, data="splits/test.jsonl")
    Path("export.yaml").write_text("adapter: old/final\ndata: b.jsonl\noutput: merged\noverwrite: true")
    options = command_options(ExportOptions, "export.yaml", {})
    assert (options.adapter, options.output, options.overwrite) == ("old/final", "merged", True)
    # To `eval` the same keys may be a run that goes on from an adapter, so its data is not taken for unseen.
    assert command_options(EvalOptions, "export.yaml", {}).finds_held_out


@pytest.mark.parametrize(("method", "option"), [("lora", "adapter"), ("full", "model")])
def test_the_result_replaces_the_starting_point(job, cli, method, option):
    glmtune.train(job(method=method, output="first"))
    config = job(method=method, overwrite=True, dtype="float32", **{option: "first/final"})
    chat = ["chat", config, "--prompt", "a cat", "--max-new-tokens", 6]
    assert f"trained in run yet, so this uses the untuned starting point: the {option} first/final" in cli(*chat).err
    glmtune.train(config)
    outcome = cli(*chat, "--json")
    assert f"the run's result: the {option} run/final" in outcome.err
    assert outcome.json == glmtune.chat(**{option: "run/final"}, prompt="a cat", max_new_tokens=6)
    served = command_options(ServeOptions, config, {})
    assert (
        served.adapter == ["run/final"] if option == "adapter" else (served.model, served.adapter) == ("run/final", [])
    )

    refused = cli("export", config)
    assert refused.status == 2 and "is the run folder" in refused.err
    glmtune.export(config, output="merged")
    tuned = glmtune.evaluate(config, data="b.jsonl")["loss"]
    assert glmtune.evaluate(model="merged", data="b.jsonl")["loss"] == pytest.approx(tuned, abs=1e-4)
    assert "already holds an export" in cli("export", config, "--output", "merged").err  # `overwrite` is training's.


def test_an_unfinished_run_says_what_is_used_instead(job, llama, caplog):
    glmtune.train(job())
    Path("run/summary.json").unlink()
    assert command_options(ChatOptions, "train.yaml", {}).adapter == "run/final"
    assert "has not finished again" in caplog.text
    shutil.rmtree("run/final")
    options = command_options(ChatOptions, "train.yaml", {})
    assert (options.model, options.adapter) == (str(llama), None)
    assert "has not finished, so" in caplog.text and "--adapter run/checkpoints/step-000001" in caplog.text


def test_a_project_that_has_moved_finds_its_result_and_its_data(job, tmp_path, monkeypatch):
    summary = glmtune.train(job(eval_fraction=0.3))
    monkeypatch.chdir(Path.cwd().rename(tmp_path / "moved"))
    assert glmtune.evaluate("train.yaml")["loss"] == same(summary["eval_loss"])
    assert command_options(ChatOptions, "run/run.yaml", {}).adapter == "run/final"


def test_a_converter_that_only_the_run_names_is_not_run(job, caplog):
    glmtune.train(job())
    record = Path("run/run.yaml")
    record.write_text(yaml.safe_dump(yaml.safe_load(record.read_text()) | {"converter": "theirs.py:convert"}))
    assert getattr(command_options(EvalOptions, "train.yaml", {}), "converter", None) is None
    assert "--converter theirs.py:convert" in caplog.text


def test_an_export_that_is_named_like_a_file_says_that_it_is_a_folder(caplog):
    command_options(ExportOptions, None, {"output": "model.gguf"})
    assert "will be a folder, not a .gguf file. For GGUF, add --format gguf." in caplog.text
