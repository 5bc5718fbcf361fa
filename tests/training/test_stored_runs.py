"""Runs that an earlier release stored still open and resume. Never regenerate `stored/`: add to it."""

import json
import shutil
from pathlib import Path

import pytest

import glmtune

from support import runs

pytestmark = pytest.mark.planned


STORED = Path(__file__).parents[1] / "stored"


def open_copy(stored, run, tmp_path, monkeypatch):
    """Some of the runs gave the one model another chat template."""
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))
    if (template := Path("templates", f"{run}.jinja")).exists():
        shutil.copy(template, "model/chat_template.jinja")
    return json.loads(Path("expected.json").read_text())[run]


@pytest.mark.parametrize("method", ["lora", "ptuning", "full", "switch"])
@pytest.mark.parametrize("stored", sorted(STORED.iterdir()), ids=lambda path: path.name)
def test_it_opens_and_goes_on(stored, method, tmp_path, monkeypatch):
    expected = open_copy(stored, method, tmp_path, monkeypatch)
    final = {"model" if method == "full" else "adapter": f"{method}/final"}
    assert glmtune.evaluate(**final, data="data.jsonl")["loss"] == pytest.approx(expected["final_loss"], abs=1e-5)

    before = Path(method, "metrics.jsonl").read_text()
    glmtune.train(**expected["options"], max_steps=5, output=method)
    assert Path(method, "metrics.jsonl").read_text().startswith(before)  # Its timings too: it resumed.
    assert runs.losses(Path(method)) == pytest.approx(expected["losses_of_five_steps"], abs=1e-4)


def test_a_run_from_before_the_thinking_switch_keeps_the_templates_default_on_every_resume(tmp_path, monkeypatch):
    expected = open_copy(STORED / "format-1", "switch", tmp_path, monkeypatch)
    for steps in (3, 5):
        glmtune.train(**expected["options"], max_steps=steps, output="switch")
    assert runs.losses(Path("switch")) == pytest.approx(expected["losses_of_five_steps"], abs=1e-4)


def test_a_run_whose_tokens_were_wrong_says_why_it_cannot_go_on_and_its_result_opens(tmp_path, monkeypatch):
    expected = open_copy(STORED / "format-1", "opened", tmp_path, monkeypatch)
    before = Path("opened/run.yaml").read_text()
    with pytest.raises(glmtune.InputError, match=r"(?s)cannot be resumed.*release 1.*now corrected.*--adapter"):
        glmtune.train(**expected["options"], max_steps=5, output="opened")
    assert Path("opened/run.yaml").read_text() == before
    assert glmtune.evaluate(adapter="opened/final", data="data.jsonl")["examples"] == 5
