"""Models, adapters and data sets come from ModelScope, and a run finds them there again."""

import json
import shutil

import pytest
import yaml

import glmtune
from glmtune.data.sources import find_source
from glmtune.hubs.choice import chosen_hub
from glmtune.models.loading.folder import ModelFolder

from support.hubs import hub as huggingface
from support.hubs import modelscope

NAME = "someone/tiny-1.5"
SCRIPT = {"tiny-1.5.py": "raise SystemExit", "license.py": "1 / 0", "plugins/requirements.txt": "plugin"}
JOB = {"batch_size": 2, "schedule": "constant", "warmup_steps": 0, "learning_rate": 0.01, "sample_replies": 0}


@pytest.mark.parametrize(
    ("variable", "value", "hub"),
    [
        ("USE_MODELSCOPE_HUB", "True", "modelscope"),
        ("USE_MODELSCOPE_HUB", "0", "huggingface"),
        ("USE_HF", "0", "modelscope"),
        ("USE_HF", "1", "huggingface"),
    ],
)
def test_the_peers_variables_choose_the_hub_unless_it_is_given(ms, monkeypatch, variable, value, hub):
    monkeypatch.setenv(variable, value)
    assert (chosen_hub(), chosen_hub("huggingface")) == (hub, "huggingface")


def test_a_run_remembers_its_hub_and_revision(ms, llama, data, monkeypatch, tmp_path):
    ms.push(NAME, llama, "v1", files=SCRIPT)  # It has no master, so nothing else can be found.
    ms.push("someone/chats", kind="datasets", files={"train.jsonl": data.read_text(encoding="utf-8")} | SCRIPT)
    job = JOB | {"model": NAME, "data": "hf:someone/chats", "output": "run"}
    with monkeypatch.context() as patch:
        patch.setenv("USE_MODELSCOPE_HUB", "1")
        glmtune.train(**job, revision="v1", max_steps=1)
    record = yaml.safe_load((tmp_path / "run/run.yaml").read_text())
    assert (record["hub"], record["revision"]) == ("modelscope", "v1")
    assert len(ms.downloads) == len(set(ms.downloads))
    assert not SCRIPT.keys() & set(ms.downloads)

    shutil.rmtree(tmp_path / "modelscope")
    resumed = glmtune.train(**job, max_steps=2)
    local = glmtune.train(**JOB, model=llama, data=data, max_steps=2, output="local")
    assert resumed["loss"] == local["loss"]
    asked = {"prompt": "Hello", "max_new_tokens": 4}
    reply = glmtune.chat(adapter="local/final", **asked)
    assert glmtune.chat(adapter="run/final", **asked) == glmtune.chat("run/run.yaml", **asked) == reply

    ms.push("someone/tuned", tmp_path / "run/final", "v2")
    glmtune.export(adapter="someone/tuned@v2", hub="modelscope", output="export")
    assert glmtune.chat(model="export", **asked) == reply
    ms.is_down = True
    assert glmtune.chat(adapter="run/final", **asked) == reply
    assert glmtune.inspect("run/run.yaml")["examples"] == 10
    assert glmtune.evaluate(adapter="run/final", data="hf:someone/chats")["examples"] == 10
    assert {headers["User-Agent"].count(";") for headers in ms.headers} == {1}  # Only the two versions.


def test_a_run_from_hugging_face_goes_on_from_modelscope(ms, llama, data, monkeypatch, tmp_path):
    ms.push(NAME, llama)
    job = JOB | {"model": NAME, "data": data, "output": "run"}
    with huggingface.standing_in(monkeypatch, tmp_path / "hf") as other:
        other.push(NAME, llama)
        glmtune.train(**job, max_steps=1)
        monkeypatch.setenv("USE_MODELSCOPE_HUB", "1")
        other.push("someone/tuned", tmp_path / "run/final")
        assert glmtune.inspect(adapter="someone/tuned", hub="huggingface", data=data)["examples"] == 10
        assert glmtune.inspect(adapter="run/final", data=data)["examples"] == 10
        assert not ms.headers
    assert glmtune.inspect(adapter="run/final", data=data, hub="modelscope")["examples"] == 10
    assert glmtune.inspect("run/run.yaml", hub="modelscope")["examples"] == 10
    assert glmtune.train(**job, max_steps=2, hub="modelscope")["steps"] == 2


def test_the_cache_is_shared_checked_and_kept_fresh(ms, llama, tmp_path):
    ms.push(NAME, llama, files={"../outside.json": "{}"})
    older = shutil.copytree(llama, tmp_path / "modelscope/cache/hub/models/someone/tiny-1___5")
    (older / "config.json").write_text("{}")
    folder = ModelFolder(NAME, revision="main", hub="modelscope")
    assert (folder.weight_files, ms.downloads) == ([older / "model.safetensors"], ["config.json"])
    ms.push(NAME, llama, files={"config.json": '{"newer": 1}'})
    assert ModelFolder(NAME, hub="modelscope").config == {"newer": 1}
    ms.push(NAME, llama, "v1")
    assert ModelFolder(NAME, revision="v1", hub="modelscope").path != older


def test_refusals_name_the_remedy(ms, llama, monkeypatch):
    ms.push(NAME, llama)
    with pytest.raises(glmtune.InputError, match=r"(?s)its revision v9.*ZhipuAI"):
        ModelFolder(NAME, revision="v9", hub="modelscope")
    with pytest.raises(glmtune.InputError, match="OWNER/NAME"):
        ModelFolder(NAME, revision="../../up", hub="modelscope")
    ms.private.add(NAME)
    with pytest.raises(glmtune.InputError, match="MODELSCOPE_API_TOKEN"):
        ModelFolder(NAME, hub="modelscope")
    monkeypatch.setenv("MODELSCOPE_API_TOKEN", modelscope.TOKEN)
    folder = ModelFolder(NAME, hub="modelscope")
    ms.is_down = True
    with pytest.raises(glmtune.InputError, match=r"Part of --model .* ModelScope cannot be reached"):
        assert folder.weight_files


CARD = """---
configs:
- config_name: zh
  data_files: [{split: train, path: zh/*.jsonl}, {split: validation, path: [held.jsonl]}]
- {config_name: en, data_files: en/**/*.jsonl}
---
"""
DESCRIPTION = json.dumps({"default": {"train": {"meta": "a.csv", "file": ""}, "test": {"meta": "b.csv"}}})
LAYOUTS = {
    "card": {"README.md": CARD} | dict.fromkeys(["zh/1.jsonl", "zh/old/2.jsonl", "held.jsonl", "en/3.jsonl"], "{}"),
    "older": {"older.json": DESCRIPTION, "a.csv": "a", "b.csv": "b", "dataset_infos.json": "{}"},
    "blank": {"blank.json": '{"default": {"train": {"meta": ""}}}', "all.jsonl": "{}", "README.md": "# Blank"},
    "single": {"single.json": '[{"prompt": "a"}]'},
    "named": dict.fromkeys(["x/train-0.parquet", "x/train-1.parquet", "x/dev.parquet", "y/train.parquet"], "PAR1"),
    "scripted": {"scripted.py": "1 / 0", "README.md": "---\n[\n---"},
    "remote": {"remote.json": DESCRIPTION},
}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("card:zh", ["zh/1.jsonl"]),
        ("card:zh@validation", ["held.jsonl"]),
        ("card:en", ["en/3.jsonl"]),
        ("card/zh", ["zh/1.jsonl", "zh/old/2.jsonl"]),
        ("card", "no subset 'default'. It has zh, en"),
        ("older", ["a.csv"]),
        ("older@test", ["b.csv"]),
        ("older@dev", "no split 'dev'"),
        ("blank", ["all.jsonl"]),
        ("single", ["single.json"]),
        ("named:x", ["x/train-0.parquet", "x/train-1.parquet"]),
        ("named:x@validation", ["x/dev.parquet"]),
        ("named:z", "no subset 'z'"),
        ("scripted", "never runs"),
        ("remote", "its records are in a.csv"),
    ],
)
def test_a_data_sets_files_are_chosen_by_subset_and_split(ms, name, expected):
    for layout, files in LAYOUTS.items():
        ms.push(f"someone/{layout}", kind="datasets", files=files)
    if isinstance(expected, str):
        with pytest.raises(glmtune.InputError, match=expected):
            find_source(f"ms:someone/{name}", ["train"])
        return
    files = find_source(f"ms:someone/{name}", ["train"]).files
    assert [file.name.split("/", 2)[2] for file in files] == expected
    assert {path for path in ms.downloads if not path.endswith((".md", ".json"))} <= set(expected)


def test_part_of_a_data_set_is_not_taken_for_the_whole_offline(ms):
    ms.push("someone/named", kind="datasets", files=LAYOUTS["named"])
    find_source("ms:someone/named:x", ["train"])
    ms.is_down = True
    assert len(find_source("ms:someone/named:x", ["train"]).files) == 2
    with pytest.raises(glmtune.InputError, match="cannot be reached"):
        find_source("ms:someone/named", ["train"])
