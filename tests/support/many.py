"""Jobs on several processes."""

import gc
import json
import multiprocessing
import os
import socket
import sys
from pathlib import Path

import pytest
import torch

import glmtune
from glmtune.commands import train

from support import onednn, runs, unplanned

TESTS = Path(__file__).resolve().parents[1]
_SLOW_IMPORTS = ["peft", "pytest", "torch._dynamo", "torch.distributed.fsdp", "glmtune.commands.train"]


def environment(**more):
    paths = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo"} | more


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def torchrun(processes, *more):
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}", *(more or meeting)]


def run_jobs(processes, jobs, folder):
    """Each job is a function of glmtune and its arguments, and perhaps `planned` or `onednn`. Returns their results.

    The processes are forks of one that has made the slow imports, and get what a launcher would tell them.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_SLOW_IMPORTS)
    settings = environment(WORLD_SIZE=str(processes), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    ranks = [context.Process(target=_run_rank, args=(rank, settings, jobs, folder)) for rank in range(processes)]
    for rank in ranks:
        rank.start()
    try:
        for rank in ranks:
            rank.join(timeout=900)
    finally:
        for rank in ranks:
            rank.kill()
    for number, rank in enumerate(ranks):
        assert rank.exitcode == 0, (folder / f"rank-{number}.log").read_text()[-6000:]
    return json.loads((folder / "results.json").read_text())


def _run_rank(rank, settings, jobs, folder):
    gc.freeze()  # A collection in a fork would copy every page.
    os.environ.update(settings, RANK=str(rank), LOCAL_RANK=str(rank))
    with (folder / f"rank-{rank}.log").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    results = []
    for name, options in jobs:
        with pytest.MonkeyPatch.context() as patch:
            if options.pop("planned", False):
                patch.setattr(train, "_SHARE_WORTH_A_TRIAL", 0)  # As on a GPU.
            else:
                unplanned.take_the_fastest_plan(patch)
            if options.pop("onednn", False):
                onednn.take_for_every_product(patch)
            results.append(getattr(glmtune, name)(**options))
    if rank == 0:
        (folder / "results.json").write_text(json.dumps(results))


def assert_close_run(run, reference, weights=1e-5):
    for row, expected in zip(runs.logged(run), runs.logged(reference), strict=True):
        assert row == pytest.approx(expected, rel=1e-4)
    assert runs.final_weights(reference)
    torch.testing.assert_close(runs.final_weights(run), runs.final_weights(reference), rtol=0, atol=weights)
