"""Records, frames and datasets passed from Python are read as the same records in a file are."""

import csv
import json
import subprocess
import sys
from datetime import datetime
from decimal import Decimal

import datasets
import numpy as np
import pandas as pd
import pyarrow
import pytest
import yaml

import glmtune
from glmtune.data.formats.json_files import parse
from glmtune.data.in_memory.containers import records_in
from glmtune.data.store.cache import cache_folder

from support import runs, tiny

RECORDS = tiny.records(10)


def fields(container):
    return [record.fields for record in records_in(container, "data")]


def test_every_container_trains_and_resumes_as_the_file_does(llama, data, tmp_path, monkeypatch):
    job = {"model": llama, "batch_size": 4, "max_steps": 2, "learning_rate": 1e-2}
    glmtune.train(**job, data=data, eval_data=data, output=tmp_path / "file")
    monkeypatch.setenv("GLMTUNE_CACHE", str(tmp_path / "cache"))
    frame = pd.DataFrame(RECORDS, index=range(90, 80, -1))
    dataset = datasets.Dataset.from_list(RECORDS[::-1]).select(range(9, -1, -1)).with_format("numpy")
    for name, given in {"list": RECORDS, "frame": frame, "dataset": dataset}.items():
        glmtune.train(**job, data=given, eval_data=given, output=tmp_path / name)
        runs.assert_same_run(tmp_path / name, tmp_path / "file")

    record = tmp_path / "list" / "run.yaml"
    assert yaml.safe_load(record.read_text())["data"] == ["<data>"]
    assert not [path for path in cache_folder().rglob("*") if path.is_file() and b"the cat" in path.read_bytes()]
    assert not list((cache_folder() / "records").iterdir())
    with pytest.raises(glmtune.InputError, match="tokens have changed"):
        glmtune.train(record, data=RECORDS[1:], eval_data=RECORDS, max_steps=3)
    with pytest.raises(glmtune.InputError, match="<eval_data> stands for records that were passed from Python"):
        glmtune.evaluate(record)
    assert glmtune.train(record, data=frame, eval_data=iter(RECORDS), max_steps=3)["steps"] == 3
    assert runs.losses(tmp_path / "list")[:2] == runs.losses(tmp_path / "file")


def test_a_list_may_mix_paths_and_containers(llama, data):
    dialogue = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "sat"}]
    assert glmtune.inspect(model=llama, data=[data, pd.DataFrame(RECORDS[:2]), RECORDS[:3]])["examples"] == 15
    assert glmtune.inspect(model=llama, data=[dialogue, dialogue])["examples"] == 2
    numbered = pd.DataFrame([["the cat", "sat"]])
    assert glmtune.inspect(model=llama, data=numbered, prompt_column=0, response_column=1)["examples"] == 1


def test_a_frames_values_are_those_that_went_into_it():
    frame = pd.DataFrame(
        {
            "id": ["007", "b"],
            "label": [1, None],
            "nullable": pd.array([None, 2], dtype="Int64"),
            "score": np.array([0.1, 2], dtype=np.float32),
            "day": pd.to_datetime(["2024-01-02", None]),
            "time": pd.to_datetime(["2024-01-02 03:04", "2024-01-02 00:00"]),
            "kind": pd.Categorical(["x", None]),
            7: [np.array([1, 2]), {"on": np.True_, "gap": pd.NA, "cost": Decimal("1.50")}],
        }
    ).set_index("id")
    assert fields(frame) == parse(
        """[{"id": "007", "label": 1, "nullable": null, "score": 0.1, "day": "2024-01-02",
             "time": "2024-01-02 03:04:00", "kind": "x", "7": [1, 2]},
            {"id": "b", "label": null, "nullable": 2, "score": 2.0, "day": null,
             "time": "2024-01-02 00:00:00", "kind": null, "7": {"on": true, "gap": null, "cost": 1.50}}]"""
    )
    assert fields([{"a": np.datetime64("2024-01-02"), "b": np.datetime64("NaT"), "c": float("nan")}]) == [
        {"a": "2024-01-02", "b": None, "c": None}
    ]


def test_arrow_adds_no_keys_to_objects_and_a_transform_is_applied():
    records = [{"arguments": {"city": "Xi'an"}}, {"arguments": {"days": 2}}]
    dataset = datasets.Dataset.from_list(records)
    assert fields(dataset) == fields(pyarrow.Table.from_pylist(records)) == parse(json.dumps(records))
    assert fields(dataset.with_transform(lambda batch: {"x": ["y"] * len(batch["arguments"])})) == [{"x": "y"}] * 2


def containing_itself():
    record = dict(RECORDS[0])
    record["self"] = record
    return record


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([*RECORDS[:2], {"prompt": "a", "response": object()}], r"data\[2\].*of type object, not text"),
        ([RECORDS[0], 5], r"data\[1\].*of type int, not a dict"),
        ([RECORDS[0], containing_itself()], r"data\[1\].*nested too deeply"),
        (pd.DataFrame([RECORDS[0], {"response": "a"}], index=["x", "y"]), r"data\[1\] \(index 'y'\)"),
        (pd.DataFrame([["a", "b"]], columns=["prompt", "prompt"]), "several columns named 'prompt'"),
        (pd.DataFrame(RECORDS)[:0], "<data> has no records"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(RECORDS)), r"as in dataset\['train'\]"),
        (pd.Series(["Why?", "How?"]), "A string is always a path"),
        (RECORDS[0], "Put one record in a list"),
    ],
)
def test_a_refusal_names_the_place(llama, given, message):
    with pytest.raises(glmtune.InputError, match=message):
        glmtune.inspect(model=llama, data=given)
    assert not list((cache_folder() / "records").glob("*"))


def test_a_frame_is_copied_into_predicts_output(llama, tmp_path):
    frame = pd.DataFrame({"prompt": ["the cat"], "id": "007", "when": datetime(2024, 1, 2, 3), "model": [object()]})
    glmtune.predict(model=llama, data=frame, output=tmp_path / "out.csv", max_new_tokens=2)
    [row] = csv.DictReader((tmp_path / "out.csv").read_text(encoding="utf-8-sig").splitlines())
    assert list(row.values())[:4] == ["the cat", "007", "2024-01-02T03:00:00", "<object>"]


def test_records_import_no_heavy_library_and_a_killed_call_is_tidied_up(llama):
    script = """
import os, sys, glmtune
job = {"model": sys.argv[1], "data": [{"prompt": "a", "response": "b"}]}
with glmtune._call(glmtune._options.InspectOptions, None, job):
    os._exit(bool(sys.modules.keys() & {"torch", "pandas", "datasets", "pyarrow"}))"""
    subprocess.run([sys.executable, "-c", script, llama], check=True)
    assert list((cache_folder() / "records").glob("*/data.records"))
    glmtune.inspect(model=llama, data=RECORDS)
    assert not list((cache_folder() / "records").iterdir())
