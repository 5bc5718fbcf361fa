"""A dead or stalled rank ends the whole job, and the same command resumes it, under every launcher."""

import json
import sys
import time
from pathlib import Path

import pytest

import glmtune

from support import build, many, runs, tiny
from support.processes import forks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and loopback interface")

TIMEOUT = 5
GLMTUNE = [sys.executable, "-m", "glmtune"]


@pytest.fixture(scope="module")
def job(llama, data):
    job = {"model": llama, "data": data, "eval_data": data, "batch_size": 4, "max_steps": 5, "save_steps": 2}
    return job | {
        "learning_rate": 0.01,
        "adam_epsilon": 1e-3,
        "loss_chunk_tokens": 16,
        "sample_tokens": 2,
        "device": "cpu",
    }


@pytest.fixture(scope="module")
def uninterrupted(job, tmp_path_factory):
    glmtune.train(**job, output=(folder := tmp_path_factory.mktemp("uninterrupted")))
    return folder


@pytest.fixture
def start(job, tmp_path_factory):
    """A function that starts the job under a launcher."""

    def run(launcher, output, *more, job=job, fault="", spawn=False, **settings):
        environment = many.environment(FAULT=fault, **settings)
        command = [*launcher, "train", *runs.flags(job), "--output", output, "--json", *more]
        return forks.Command(command, tmp_path_factory.mktemp("logs"), environment, spawn)

    return run


@pytest.mark.parametrize(
    ("launcher", "fault", "engine", "message"),
    [
        ("own", "kill", "fsdp", "Rank 1 was killed"),
        ("own", "stop", "ddp", "Rank 1 has stalled"),
        ("own", "raise", "fsdp", "Rank 1 failed at step 3, while training: ZeroDivisionError"),
        ("own", "hang", "fsdp", "Rank 1 has stalled"),
        ("torchrun", "stop", "fsdp", "Rank 1 has stalled"),
        ("torchrun", "kill", "ddp", "Rank 1 died"),
    ],
)
def test_a_fault_in_one_rank_ends_them_all(start, job, uninterrupted, launcher, fault, engine, message, tmp_path):
    command, more = (GLMTUNE, ["--nproc", 2]) if launcher == "own" else ([*many.torchrun(2), "-m", "glmtune"], [])
    more += ["--engine", engine, "--stall-timeout", TIMEOUT]
    status, _, err = start(command, tmp_path, *more, fault=fault).finish()
    assert time.time() - (tmp_path / "metrics.jsonl").stat().st_mtime < TIMEOUT + 15
    assert (status, err.count("\nError: "), message in err) == (1, 1, True), err
    assert "at step 3, while training" in err
    assert all(f"Rank {rank} on" in (tmp_path / "stacks.txt").read_text() for rank in (0, 1))
    # These ranks are new interpreters, whose slow imports must not be taken for a stall.
    on_two = {"nproc": 2, "engine": engine, "stall_timeout": TIMEOUT}
    glmtune.train(**job, output=tmp_path, **(on_two if fault == "raise" else {}))
    many.assert_close_run(tmp_path, uninterrupted)


def test_killing_the_launcher_ends_the_workers(start, tmp_path):
    assert start(GLMTUNE, tmp_path, "--nproc", 2, fault="kill-launcher").finish()[0] == -9


def test_a_signal_to_one_rank_saves_and_stops_them_all(start, job, uninterrupted, tmp_path):
    status, _, err = start(GLMTUNE, tmp_path, "--nproc", 2, fault="terminate").finish()
    assert (status, "Stopped after step 3 of 5, and saved" in err) == (143, True), err
    glmtune.train(**job, output=tmp_path)
    many.assert_close_run(tmp_path, uninterrupted)


def test_running_out_of_memory_restarts_with_a_smaller_plan(start, uninterrupted, tmp_path):
    more = "--nproc", 2, "--engine", "fsdp", "--overwrite"
    status, _, err = start(GLMTUNE, tmp_path, *more, fault="memory").finish()
    assert (status, "with a smaller plan" in err, "Resuming after step 2" in err) == (0, True, True), err
    many.assert_close_run(tmp_path, uninterrupted)


def test_a_refusal_is_shown_once_and_leaves_nothing(start, job, tmp_path):
    (typo := tmp_path / "typo.json").write_text('[{"prompt": "a",]')  # Only the ranks read it.
    status, out, err = start(GLMTUNE, tmp_path / "run", "--nproc", 2, job=job | {"data": typo}).finish()
    assert (status, err.count("typo.json"), "typo.json" in json.loads(out)["error"]) == (2, 1, True), err
    assert not (tmp_path / "run").exists()


def test_two_nodes_share_neither_a_cache_nor_a_run_folder(start, uninterrupted, tmp_path):
    rendezvous = "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={many.free_port()}"
    nodes = [
        start(
            [*many.torchrun(1, *rendezvous, f"--node-rank={node}"), "-m", "glmtune"],
            tmp_path / f"run-{node}",
            GLMTUNE_CACHE=str(tmp_path / f"cache-{node}"),
        )
        for node in (0, 1)
    ]
    (status, out, err), other = (node.finish() for node in nodes)
    assert (status, other[:2]) == (0, (0, "")), err + other[2]
    assert json.loads(out)["steps"] == 5
    many.assert_close_run(tmp_path / "run-0", uninterrupted)


@pytest.mark.parametrize("launcher", ["deepspeed", "accelerate"])
def test_other_launchers(start, uninterrupted, launcher, tmp_path):
    port, zero = many.free_port(), tmp_path / "zero.json"
    zero.write_text(json.dumps({"train_batch_size": "auto", "zero_optimization": {"stage": 2}}))
    flags = {
        "deepspeed": f"--num_accelerators 2 --master_addr 127.0.0.1 --master_port {port} --module",
        "accelerate": f"launch --multi_gpu --num_processes 2 --main_process_port {port} -m",
    }
    command = [sys.executable, Path(sys.executable).with_name(launcher), *flags[launcher].split(), "glmtune"]
    more = ["--deepspeed", zero] if launcher == "deepspeed" else []
    status, _, err = start(command, tmp_path / "run", *more, spawn=launcher == "accelerate").finish()
    assert (status, "on 2 processes" in err, "ZeRO 2" in err) == (0, True, launcher == "deepspeed"), err
    many.assert_close_run(tmp_path / "run", uninterrupted)


def test_glm10b_in_tensor_parallel_with_any_validation_set(model_folder, tmp_path):
    """Ranks that disagreed on whether there is a validation set would hang at the first evaluation."""
    jobs = {}
    for count in (0, 1, 5):
        (folder := tmp_path / f"data-{count}").mkdir()
        for split, size in (("train", 6), ("val", count))[: 1 + bool(count)]:
            for kind, column in (("source", "prompt"), ("target", "response")):
                (folder / f"{split}.{kind}").write_text("".join(row[column] + "\n" for row in tiny.records(size)))
        jobs[count] = {
            "model": model_folder("glm10b"),
            "data": folder,
            "max_steps": 4,
            "eval_steps": 2,
            "batch_size": 2,
        }
        jobs[count] |= build.METHODS["full"] | {"adam_epsilon": 1e-3}
    split = [("train", job | {"tensor_parallel": 2, "output": tmp_path / f"split-{n}"}) for n, job in jobs.items()]
    many.run_jobs(2, split, tmp_path)
    for count, job in jobs.items():
        assert (glmtune.train(**job, output=tmp_path / f"alone-{count}")["eval_loss"] is None) == (count == 0)
        many.assert_close_run(tmp_path / f"split-{count}", tmp_path / f"alone-{count}")
