"""Checks that need processes of their own: a collective, and training jobs. As a script, a rank of the former."""

import faulthandler
import json
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from glmtune.commands.check.bench import Bench
from glmtune.commands.check.catalogue import Outcome, verdict
from glmtune.core.errors import RunError
from glmtune.core.system.sizes import show_size
from glmtune.devices.memory import CUDA_CONTEXT
from glmtune.distributed.context import start_process_group

_VALUES = 2**22
_SIZES = {"hidden_size": 128, "intermediate_size": 512, "head_dim": 32, "vocab_size": 16384, "initializer_range": 0.05}
_MOST_OVER_PREDICTION = 0.05
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 5e-2}


def collective(bench: Bench) -> Outcome:
    """An all-reduce between all the cards, or between two processes on the CPU."""
    on_gpu = bench.device.type == "cuda"
    if (size := torch.cuda.device_count() if on_gpu else 2) < 2:
        return Outcome("skipped", "only one card is visible")
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}  # As under --nproc.
    command = [sys.executable, "-P", "-m", __name__, bench.device.type, bench.scratch / "store", bench.time_limit, size]
    ranks = [_started([*command, rank], loopback) for rank in range(size)]
    with ThreadPoolExecutor(size) as pool:
        try:
            for each in as_completed(pool.submit(_output, process, f"Rank {n}") for n, process in enumerate(ranks)):
                each.result()
        finally:  # The others would wait for one that has failed.
            for process in ranks:
                process.kill()
    backend = "NCCL" if on_gpu and distributed.is_nccl_available() else "gloo"
    return verdict(True, f"an all-reduce between {size} {'cards' if on_gpu else 'processes'} by {backend} is right")


def memory(bench: Bench) -> Outcome:
    summary, _ = _trained(bench, 1)
    outside = CUDA_CONTEXT if bench.device.type == "cuda" else 0  # torch's allocator does not count it.
    predicted, used = summary["predicted_peak_bytes"], summary["peak_bytes"] + outside
    detail = f"a training job was predicted to take {show_size(predicted)}, and took {show_size(used)}"
    detail += f" ({predicted / used - 1:+.1%})" + f", with {show_size(outside)} assumed for CUDA" * bool(outside)
    return verdict(
        used <= predicted * (1 + _MOST_OVER_PREDICTION), detail, predicted_peak_bytes=predicted, peak_bytes=used
    )


def two_processes(bench: Bench) -> Outcome:
    if bench.device.type == "cuda" and torch.cuda.device_count() < 2:
        return Outcome("skipped", "only one card is visible")
    alone, together = (torch.tensor(_trained(bench, processes)[1]) for processes in (1, 2))
    error, limit = float((together / alone - 1).abs().max()), _TOLERANCES[bench.dtype]
    return verdict(
        error <= limit, f"losses and gradient norms differ from one process's by {error:.1e} (limit {limit:.0e})"
    )


def _trained(bench: Bench, processes: int) -> tuple[dict[str, Any], list[float]]:
    """The summary of a short `glmtune train`, and its losses and gradient norms. It runs only once."""
    from glmtune.commands.check.tiny import WORDS  # Not in the collective's ranks, which need no transformers.

    data, run, chance = bench.scratch / "data.jsonl", bench.scratch / f"run-{processes}", random.Random(0)
    if not (run / "summary.json").exists():
        texts = [" ".join(chance.choices(WORDS, k=60 + 5 * number)) for number in range(8)]
        data.write_text("".join(json.dumps({"prompt": text[:40], "response": text}) + "\n" for text in texts))
        command = [sys.executable, "-P", "-m", "glmtune", "train", "--model", bench.model("glm4", **_SIZES)]
        command += ["--data", data, "--output", run, "--device", bench.device.type, "--dtype", bench.dtype_name]
        command += f"--nproc {processes} --batch-size 4 --max-steps 2 --sample-replies 0 --overwrite --json".split()
        _output(_started(command, {}), "Training")
    summary = json.loads((run / "summary.json").read_text(encoding="utf-8"))
    steps = map(json.loads, (run / "metrics.jsonl").read_text(encoding="utf-8").splitlines())
    return summary, [step[name] for step in steps for name in ("loss", "grad_norm") if name in step]


def _started(command: list[Any], settings: dict[str, str]) -> subprocess.Popen[str]:
    return subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        env=settings | dict(os.environ),
    )


def _output(process: subprocess.Popen[str], name: str) -> None:
    output, errors = process.communicate()
    if process.returncode:
        said = output if output.startswith('{"error"') else " ".join(errors.strip().splitlines()[-3:])
        raise RunError(f"{name} ended with status {process.returncode}: {said.strip()[:600]}")


def _all_reduce(device_type: str, store: Path, time_limit: float, size: int, rank: int) -> None:
    faulthandler.dump_traceback_later(min(2 * time_limit, 3600), exit=True)  # In case no one is left to end it.
    if device_type == "cuda":
        torch.cuda.set_device(rank)
    start_process_group(distributed.FileStore(str(store), size), rank, size, torch.device(device_type))
    pattern = torch.arange(_VALUES, device=device_type).remainder(251).float()
    distributed.all_reduce(total := pattern * (rank + 1))
    if not torch.equal(total, pattern * (size * (size + 1) // 2)):
        sys.exit("The sum is wrong.")


if __name__ == "__main__":
    _all_reduce(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4]), int(sys.argv[5]))
