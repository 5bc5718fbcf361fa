"""Run jobs on several ranks, and compare them with one process."""

import json
import os
import socket
import sys
from pathlib import Path

import pytest
import torch

import glmtune
from glmtune.commands import train

from support import onednn, runs, unplanned
from support.processes import forks

TESTS = Path(__file__).resolve().parents[1]


def environment(**more):
    paths = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo"} | more


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def torchrun(processes, *more):
    rendezvous = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}", *(more or rendezvous)]


def run_jobs(processes, jobs, folder):
    """Run jobs in turn on forked ranks, which get a launcher's environment, and return their results.

    A job is the name of a glmtune function and its arguments, which may also hold `planned` or `onednn`.
    """
    settings = environment(WORLD_SIZE=str(processes), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    logs = [folder / f"rank-{rank}.log" for rank in range(processes)]
    ranks = [
        forks.fork(_run_rank, (rank, jobs, folder), settings | {"RANK": str(rank), "LOCAL_RANK": str(rank)}, log, log)
        for rank, log in enumerate(logs)
    ]
    try:
        for rank in ranks:
            rank.join(timeout=900)
    finally:
        for rank in ranks:
            rank.kill()
    for rank, log in zip(ranks, logs, strict=True):
        assert rank.exitcode == 0, log.read_text()[-6000:]
    return json.loads((folder / "results.json").read_text())


def _run_rank(rank, jobs, folder):
    results = []
    for name, options in jobs:
        with pytest.MonkeyPatch.context() as patch:
            if options.pop("planned", False):
                patch.setattr(train, "_SHARE_WORTH_A_TRIAL", 0)  # As on a GPU.
            else:
                unplanned.take_all_shortcuts(patch)
            if options.pop("onednn", False):
                onednn.use_for_every_matmul(patch)
            results.append(getattr(glmtune, name)(**options))
    if rank == 0:
        (folder / "results.json").write_text(json.dumps(results))


def assert_close_run(run, reference, weights=1e-5):
    for row, expected in zip(runs.logged(run), runs.logged(reference), strict=True):
        assert row == pytest.approx(expected, rel=1e-4)
    assert runs.final_weights(reference)
    torch.testing.assert_close(runs.final_weights(run), runs.final_weights(reference), rtol=0, atol=weights)
