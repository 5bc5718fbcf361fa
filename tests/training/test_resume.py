"""However a run ends, the same command finishes it with the result of an uninterrupted one."""

import errno
import json
import os
import resource
import shutil
import signal
import sys
import time

import pytest

import glmtune
from glmtune.builders.tasks.base import Task
from glmtune.engines.native import NativeEngine

from support import build, runs, tiny
from support.processes import forks


@pytest.fixture
def job(llama, data):
    """A job with three steps an epoch."""
    recipe = {"batch_size": 4, "max_steps": 6, "learning_rate": 1e-2, "save_steps": 2, "eval_steps": 2}
    return {"model": str(llama), "data": str(data), "eval_data": str(data), **recipe}


@pytest.fixture
def interrupt(monkeypatch):
    """A function that runs a job which gets Ctrl-C as it enters the given step or evaluation."""

    def run(job, method="step", call=5):
        owner = Task if method == "evaluate" else NativeEngine
        original, calls = getattr(owner, method), iter(range(1, 100))

        def signalled(*arguments):
            if next(calls) == call:
                signal.raise_signal(signal.SIGINT)
            return original(*arguments)

        with monkeypatch.context() as patch, pytest.raises(glmtune.Stopped):
            patch.setattr(owner, method, signalled)
            glmtune.train(**job)

    return run


def snapshot(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("options", "stride", "resumes_copies"),
    [({"lora_dropout": 0.1, "keep_checkpoints": 1}, 23, True), ({"method": "full"}, 7, False)],
    ids=["lora", "full"],
)
def test_kill_9_at_every_change_to_the_disk(job, options, stride, resumes_copies, tmp_path):
    job |= options | {"max_steps": 4, "sample_tokens": 2}
    command = [sys.executable, "-m", "support.processes.crash", tmp_path, json.dumps(job), stride]
    status, _, err = forks.Command(command, tmp_path).finish(timeout=900)
    assert status == 0, err
    copies, victims = list(tmp_path.glob("copy-*")), list(tmp_path.glob("killed-*"))
    assert len(copies) > 60 and len(victims) > 60 / stride
    for victim in victims:  # A copy stands for a kill at the same change.
        if (copy := tmp_path / victim.name.replace("killed", "copy")).exists():
            assert snapshot(copy).keys() == snapshot(victim).keys()
    if resumes_copies:
        victims += {frozenset(snapshot(copy).items()): copy for copy in copies}.values()
    assert any(list(folder.glob("checkpoints/.glmtune-scratch-new/*")) for folder in victims)
    for folder in victims:
        glmtune.train(**job, output=folder)
        runs.assert_same_run(folder, tmp_path / "whole")
        assert not list(folder.glob("**/.glmtune-scratch-*"))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("method", build.DENSE_METHODS)
@pytest.mark.parametrize("family", ["gpt2", "chatglm"])
def test_every_method_resumes_exactly(job, interrupt, model_folder, family, method, dtype, tmp_path):
    model = shutil.copytree(model_folder(family), tmp_path / "model")
    if family == "gpt2":
        tiny.edit_json(model / "config.json", resid_pdrop=0.1, attn_pdrop=0.1)
    job |= {
        "model": model,
        "dtype": dtype,
        "prefix_dropout": 0.1,
        "model_dropout": True,
        "save_steps": 100,
        **build.METHODS[method],
    }
    glmtune.train(**job, output=tmp_path / "whole")
    interrupt(job | {"output": tmp_path / "run"})
    assert runs.checkpoints(tmp_path / "run") == ["step-000004"]
    glmtune.train(**job, output=tmp_path / "run")
    runs.assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_an_interrupted_evaluation_is_made_up(job, interrupt, tmp_path):
    glmtune.train(**job, output=tmp_path / "whole")
    interrupt(job | {"output": tmp_path / "run"}, "evaluate", 2)
    glmtune.train(**job, output=tmp_path / "run")
    runs.assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops_and_a_second_process_is_refused(cli, job, number, tmp_path):
    job |= {"max_steps": 10**6, "save_steps": 10**6, "output": (run := tmp_path / "run")}
    metrics = run / "metrics.jsonl"
    first = forks.Command([sys.executable, "-m", "glmtune", "train", *runs.flags(job)], tmp_path)
    try:
        while first.is_running() and not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.05)
        second = cli("train", *runs.flags(job), "--overwrite")
    finally:
        os.kill(first.pid, number)
    status, _, err = first.finish()
    assert (second.status, "Another glmtune process" in second.err) == (2, True)
    assert status == 128 + number
    assert "same command" in err and "Traceback" not in err
    assert runs.checkpoints(run) == [f"step-{len(runs.losses(run)):06}"]


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_write_that_fails_leaves_the_last_checkpoint_whole(job, interrupt, method, tmp_path):
    job |= {"method": method, "keep_checkpoints": 1}
    glmtune.train(**job, output=tmp_path / "whole")
    job["output"] = tmp_path / "run"
    interrupt(job, call=3)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(glmtune.RunError, match=r"(?s)Could not write.*same command"):
            glmtune.train(**job)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert runs.checkpoints(tmp_path / "run") == ["step-000002"]
    glmtune.train(**job)
    runs.assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_a_disk_that_reports_being_full_late_is_noticed(job, interrupt, monkeypatch, tmp_path):
    interrupt(job | {"output": tmp_path}, call=3)
    sync = os.fsync

    def full(descriptor):
        if os.fstat(descriptor).st_size > 20_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(glmtune.RunError, match="No space left"):
        glmtune.train(**job, output=tmp_path)
    assert runs.checkpoints(tmp_path) == ["step-000002"]


def test_a_damaged_checkpoint_and_a_torn_log_fall_back(cli, job, interrupt, tmp_path):
    glmtune.train(**job, output=tmp_path / "whole")
    job["output"] = run = tmp_path / "run"
    interrupt(job)
    (run / "checkpoints" / "step-000004" / "optimizer.safetensors").write_bytes(b"")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    outcome = cli("train", *runs.flags(job))
    assert "step-000004 is incomplete" in outcome.err and "Resuming after step 2" in outcome.err
    runs.assert_same_run(run, tmp_path / "whole")


def test_the_plan_may_change_and_the_files_may_move(job, interrupt, tmp_path):
    glmtune.train(**job, output=tmp_path / "whole")
    interrupt(job | {"output": tmp_path / "run"})
    moved = {
        "output": (tmp_path / "run").rename(tmp_path / "moved"),
        "data": shutil.copy(job["data"], tmp_path / "renamed.json"),
        "model": shutil.copytree(job["model"], tmp_path / "model"),
    }
    glmtune.train(**job | moved, micro_batch_tokens=1, loss_chunk_tokens=1, recompute=True)
    assert runs.losses(tmp_path / "moved") == pytest.approx(runs.losses(tmp_path / "whole"), rel=1e-5)


def test_a_finished_run_is_left_alone_or_made_longer(job, tmp_path):
    job |= {"schedule": "constant"}
    glmtune.train(**job, output=tmp_path / "whole")
    job["output"] = tmp_path / "run"
    assert glmtune.train(**job | {"max_steps": 4}) == glmtune.train(**job | {"max_steps": 4})
    assert glmtune.train(**job)["tokens"] == sum(row.get("tokens", 0) for row in runs.logged(tmp_path / "whole"))
    runs.assert_same_run(tmp_path / "run", tmp_path / "whole")
    with pytest.raises(glmtune.InputError, match="can only be made longer"):
        glmtune.train(**job | {"max_steps": 5})


def test_another_recipe_is_refused_by_name_and_nothing_is_lost(job, tmp_path):
    job |= {"output": tmp_path / "run", "data": shutil.copy(job["data"], tmp_path / "d.jsonl")}
    glmtune.train(**job)
    before = snapshot(tmp_path / "run")
    other_model = tiny.write_causal(tmp_path / "other", "llama", seed=1)
    changes = {"learning_rate": 0.5, "seed": 1, "batch_size": 2, "lora_rank": 2, "method": "full", "model": other_model}
    for name, value in changes.items():
        with pytest.raises(glmtune.InputError, match=f"(?s)another recipe.*--{name.replace('_', '-')}"):
            glmtune.train(**job | {name: value})
    with pytest.raises(glmtune.InputError, match="no such file"):
        glmtune.train(**job | {"data": "typo.json"}, overwrite=True)
    with pytest.raises(glmtune.InputError, match="inside the run folder"):
        glmtune.train(**job, adapter=tmp_path / "run" / "final", overwrite=True)
    job["data"].write_text(job["data"].read_text().replace("cat", "mat", 1))
    with pytest.raises(glmtune.InputError, match=r"--data .*tokens have changed"):
        glmtune.train(**job)
    assert snapshot(tmp_path / "run") == before


def test_overwrite_removes_only_what_glmtune_wrote(job, tmp_path):
    run = tmp_path / "run"
    glmtune.train(**job, output=run)
    theirs = [run / place / "notes.txt" for place in (".", "final", "checkpoints", "checkpoints/step-000006")]
    for path in theirs:
        path.write_text("mine")
    job |= {"method": "ptuning", "max_steps": 2}
    glmtune.train(**job, output=run, overwrite=True)
    glmtune.train(**job, output=tmp_path / "fresh")
    runs.assert_same_run(run, tmp_path / "fresh")
    assert all(path.read_text() == "mine" for path in theirs)
    assert not list(run.glob("**/adapter_*"))


@pytest.mark.parametrize("name", ["run.yaml", "final/model.bin", "metrics.jsonl"])
def test_someone_elses_files_are_never_replaced(job, name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(glmtune.InputError, match="not a glmtune run"):
        glmtune.train(**job, output=tmp_path, overwrite=True)
    assert (tmp_path / name).read_text() == "mine"
