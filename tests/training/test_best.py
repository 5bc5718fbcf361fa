"""Keeping the best weights, and stopping early."""

import math
import shutil

import pytest
import torch
from safetensors.torch import load_file

import glmtune
from glmtune.builders.tasks.base import Task
from glmtune.training.checkpoint.run_folder import RunFolder

from support import runs, tiny

LOSSES = {1: 3.0, 2: 3.5, 3: 2.0, 4: math.nan, 5: 2.0, 6: 2.5, 7: 1.0, 8: 4.0}


class Killed(BaseException):
    pass


@pytest.fixture
def job(llama, data):
    recipe = {"batch_size": 2, "max_steps": 8, "learning_rate": 1e-2, "save_steps": 2, "eval_steps": 1}
    return {"model": llama, "data": data, "eval_data": data, "keep_checkpoints": 1, "sample_replies": 0, **recipe}


@pytest.fixture
def scripted(monkeypatch):
    """A function that trains for real, with the evaluation losses of LOSSES."""

    def train(job, killed_at_row=None):
        log_metrics = RunFolder.log_metrics

        def evaluate(*_):
            return {"loss": LOSSES[len(runs.losses(job["output"]))]}

        def log_or_die(folder, row):
            if killed_at_row and row["step"] == killed_at_row[0] and killed_at_row[1] in row:
                raise Killed
            log_metrics(folder, row)

        with monkeypatch.context() as patch:
            patch.setattr(Task, "evaluate", evaluate)
            patch.setattr(RunFolder, "log_metrics", log_or_die)
            return glmtune.train(**job)

    return train


def outcome(summary):
    return [summary[name] for name in ("steps", "best_step", "best_eval_loss", "stopped_early")]


def weights(folder):
    return load_file(folder / "adapter_model.safetensors")


def test_the_best_weights_give_the_lowest_loss(job, tmp_path):
    held_out = tiny.write_jsonl(tmp_path / "held.jsonl", [{"prompt": "你好", "response": "世界 zebra quiz"}])
    summary = glmtune.train(**job | {"eval_data": held_out}, method="full", keep_best=True, output=tmp_path)
    losses = [row["eval_loss"] for row in runs.logged(tmp_path) if "eval_loss" in row]
    assert outcome(summary) == [8, losses.index(min(losses)) + 1, min(losses), False] and min(losses) < losses[-1]
    assert glmtune.evaluate(model=tmp_path / "best", data=held_out)["loss"] == pytest.approx(min(losses), abs=1e-5)


def test_stopping_early_survives_being_killed(job, scripted, tmp_path):
    job |= {"patience": 3, "schedule": "constant"}
    whole = tmp_path / "whole"
    assert outcome(scripted(job | {"output": whole})) == [6, 3, 2.0, True]
    kept = scripted(job | {"output": tmp_path / "short", "max_steps": 3})
    assert outcome(kept) == [3, 3, 2.0, False]
    torch.testing.assert_close(weights(whole / "best"), weights(tmp_path / "short" / "final"), rtol=0, atol=0)
    # With best/ ahead of the checkpoint; with some patience spent; with the deciding evaluation owed.
    for row in [(3, "eval_loss"), (5, "loss"), (6, "eval_loss")]:
        job["output"] = run = tmp_path / f"killed-{row[0]}"
        with pytest.raises(Killed):
            scripted(job, row)
        assert outcome(scripted(job)) == [6, 3, 2.0, True]
        runs.assert_same_run(run, whole)
        torch.testing.assert_close(weights(run / "best"), weights(whole / "best"), rtol=0, atol=0)


def test_a_run_that_stopped_early_stays_stopped_until_it_has_more_patience(job, scripted, tmp_path):
    job |= {"patience": 3, "save_steps": 100, "output": tmp_path}
    assert scripted(job) == scripted(job)
    assert runs.checkpoints(tmp_path) == ["step-000006"]
    assert outcome(scripted(job | {"patience": 4})) == [8, 7, 1.0, False]
    with pytest.raises(glmtune.InputError, match="inside the run folder"):
        glmtune.train(**job, adapter=tmp_path / "best", overwrite=True)
    assert "best_step" not in scripted(job | {"patience": None, "keep_best": False, "max_steps": 1, "overwrite": True})
    assert not (tmp_path / "best").exists()


def test_losses_on_other_data_are_not_compared(job, scripted, tmp_path, caplog):
    job |= {"patience": 3, "output": tmp_path}
    assert outcome(scripted(job | {"max_steps": 5})) == [5, 3, 2.0, False]
    other = tiny.write_jsonl(tmp_path / "other.jsonl", tiny.records(3))
    assert outcome(scripted(job | {"max_steps": 6, "eval_data": other})) == [6, 6, 2.5, False]
    assert "evaluation data has changed" in caplog.text


@pytest.mark.parametrize("option", [{"keep_best": True}, {"patience": 1}])
def test_both_need_evaluation_data(job, option, tmp_path):
    with pytest.raises(glmtune.InputError, match="--eval-data or --eval-fraction"):
        glmtune.train(**job | {"eval_data": None}, **option, output=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, True),
        ({"method": "ptuning", "prefix_length": 2}, True),
        ({"eval_data": None, "eval_fraction": 0.2}, True),
        ({"keep_best": False, "patience": 2}, True),  # As release 1 recorded --patience.
        ({"keep_best": False}, False),
        ({"method": "full"}, False),
        ({"eval_data": None}, False),
    ],
)
def test_by_default_an_evaluated_adapter_keeps_its_best(job, options, kept, tmp_path):
    summary = glmtune.train(**job | {"max_steps": 1} | options, output=tmp_path)
    assert (tmp_path / "best").exists() == ("best_step" in summary) == kept


def test_training_and_whatever_loads_final_say_when_best_beats_it(job, scripted, tmp_path, caplog, cli):
    scripted(job | {"output": tmp_path, "max_steps": 3})
    assert "beats" not in caplog.text + cli("eval", tmp_path / "run.yaml").err
    scripted(job | {"output": tmp_path, "max_steps": 6})
    said = f"{tmp_path / 'best'} beats {tmp_path / 'final'}: its evaluation loss, at step 3, is 2.0000, against 2.5000"
    assert said in caplog.text
    chat = ["chat", "--prompt", "a", "--max-new-tokens", 1]
    assert said in cli("eval", tmp_path / "run.yaml").err
    assert said in cli(*chat, "--adapter", tmp_path / "final").err
    assert "beats" not in cli(*chat, "--adapter", tmp_path / "best").err


def test_a_run_that_began_without_best_resumes_and_loses_nothing(job, scripted, tmp_path, caplog):
    job |= {"schedule": "constant", "max_steps": 6}
    scripted(job | {"output": tmp_path / "whole"})
    job["output"] = run = tmp_path / "run"
    with pytest.raises(Killed):
        scripted(job | {"keep_best": False}, (5, "loss"))
    copied = weights(shutil.copytree(run / "checkpoints" / "step-000004", run / "best"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(LOSSES, 5, 2.25)
        assert outcome(scripted(job)) == [6, 5, 2.25, False]
    assert "Step 3 had a still lower evaluation loss, 2.0000" in caplog.text
    torch.testing.assert_close(weights(run / "final"), weights(tmp_path / "whole" / "final"), rtol=0, atol=0)
    torch.testing.assert_close(weights(run / "best-before-step-5"), copied, rtol=0, atol=0)
