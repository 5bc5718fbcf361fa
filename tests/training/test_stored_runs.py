"""Runs that an earlier release stored still open and resume. Never regenerate `stored/`: add to it."""

import json
import shutil
from pathlib import Path

import pytest

import glmtune

from support import runs

pytestmark = pytest.mark.planned

STORED = Path(__file__).parents[1] / "stored"
RUNS = {
    "format-1": ["lora", "ptuning", "full", "switch"],
    "release-1": ["lora", "dora", "int8", "ptuning", "freeze", "full", "pretrain"],
}


def open_copy(stored, run, tmp_path, monkeypatch):
    """Work in a copy of the stored folder, with the run's chat template. Return what is expected of the run."""
    monkeypatch.chdir(shutil.copytree(STORED / stored, tmp_path / "copy"))
    if (template := Path("templates", f"{run}.jinja")).exists():
        shutil.copy(template, "model/chat_template.jinja")
    return json.loads(Path("expected.json").read_text())[run]


@pytest.mark.parametrize(("stored", "method"), [(stored, run) for stored, names in RUNS.items() for run in names])
def test_a_stored_run_loads_and_resumes(stored, method, tmp_path, monkeypatch):
    expected = open_copy(stored, method, tmp_path, monkeypatch)
    final = {"model" if method in ("full", "freeze") else "adapter": f"{method}/final"}
    assert glmtune.evaluate(**final, data="data.jsonl")["loss"] == pytest.approx(expected["final_loss"], abs=1e-5)

    before = Path(method, "metrics.jsonl").read_text()
    glmtune.train(**expected["options"], max_steps=5, output=method)
    assert Path(method, "metrics.jsonl").read_text().startswith(before)  # Its timings too: it resumed.
    assert runs.losses(Path(method)) == pytest.approx(expected["losses_of_five_steps"], abs=1e-4)


def test_a_stored_export_loads(tmp_path, monkeypatch):
    expected = open_copy("release-1", "lora", tmp_path, monkeypatch)
    loss = glmtune.evaluate(model="export", data="data.jsonl")["loss"]
    assert loss == pytest.approx(expected["final_loss"], abs=1e-5)


def test_prepare_writes_the_corpus_that_release_1_wrote(tmp_path, monkeypatch):
    open_copy("release-1", "pretrain", tmp_path, monkeypatch)
    glmtune.prepare(model="model", data="texts.jsonl", output="new")
    for suffix in (".bin", ".idx"):
        assert Path(f"new{suffix}").read_bytes() == Path(f"corpus{suffix}").read_bytes()


def test_a_run_from_before_the_thinking_switch_keeps_the_templates_default_on_every_resume(tmp_path, monkeypatch):
    expected = open_copy("format-1", "switch", tmp_path, monkeypatch)
    for steps in (3, 5):
        glmtune.train(**expected["options"], max_steps=steps, output="switch")
    assert runs.losses(Path("switch")) == pytest.approx(expected["losses_of_five_steps"], abs=1e-4)


def test_a_run_whose_tokens_were_wrong_says_why_it_cannot_resume_and_its_result_loads(tmp_path, monkeypatch):
    expected = open_copy("format-1", "opened", tmp_path, monkeypatch)
    before = Path("opened/run.yaml").read_text()
    with pytest.raises(glmtune.InputError, match=r"(?s)cannot be resumed.*release 1.*now corrected.*--adapter"):
        glmtune.train(**expected["options"], max_steps=5, output="opened")
    assert Path("opened/run.yaml").read_text() == before
    assert glmtune.evaluate(adapter="opened/final", data="data.jsonl")["examples"] == 5
