"""Install each tool into an environment of its own, run it on a prepared job, and time it from outside."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from importlib.metadata import version

from harness import HERE, WORK, measure


@dataclass(frozen=True)
class Contender:
    name: str
    script: tuple[str, ...] = ()
    """In rivals/, with its flags."""
    packages: tuple[str, ...] = ()
    """Without any, it runs in this environment."""
    is_stock: bool = False
    """Whether it loads the model and the starting adapter itself, as those with packages do."""


_TRL = ("trl==1.20.0", "peft==0.22.0", "transformers==5.27.1")
GLMTUNE = Contender("glmtune")
PADDED = Contender("a plain padded loop", ("padded_loop.py",))
UNPADDED = Contender("transformers and peft, one example at a time", ("unpadded_loop.py",), is_stock=True)
BUCKETED = Contender("transformers and peft, in buckets by length", ("bucketed_loop.py",), is_stock=True)
TRL_ONE_BY_ONE = Contender("TRL, batch 1, accumulated", ("with_trl.py",), _TRL)
TRL_WHOLE_BATCH = Contender("TRL, whole batch, gradient checkpointing", ("with_trl.py", "--whole-batch"), _TRL)
UNPADDED_DPO = Contender("transformers and peft, one sequence at a time", ("unpadded_dpo.py",), is_stock=True)
TRL_PAIR_BY_PAIR = Contender("TRL, one pair at a time, accumulated", ("preferences_with_trl.py",), _TRL)
TRL_ALL_REPLIES = Contender(
    "TRL, whole batch, gradient checkpointing", ("preferences_with_trl.py", "--whole-batch"), _TRL
)
LLAMA_FACTORY = Contender("LLaMA-Factory, batch 1, accumulated", ("with_llamafactory.py",), ("llamafactory==0.9.5",))


@dataclass
class Run:
    steps: list[dict]
    seconds: float
    first_step: float
    """Seconds from the start of the process to the start of the first step."""
    peak_bytes: int
    shared_tokens: int
    predicted_bytes: int | None


def run(contender, job):
    """Every contender writes metrics.jsonl and a summary as glmtune does."""
    output, options = job / "output", job / "options.json"
    shutil.rmtree(output, ignore_errors=True)
    shutil.rmtree(job / "cache", ignore_errors=True)
    if contender.script:
        script, *flags = contender.script
        command = [interpreter(contender.packages), HERE / "rivals" / script, job, *flags]
    else:
        flags = (f"--{name}={value}" for name, value in json.loads(options.read_text()).items())
        command = [sys.executable, "-m", "glmtune", "train", *flags, "--output", output]
    metrics, ended, logged = output / "metrics.jsonl", threading.Event(), []

    def watch():
        while not ended.wait(0.05) and not (metrics.is_file() and metrics.stat().st_size):
            pass
        logged.append(time.perf_counter())

    thread, started = threading.Thread(target=watch, daemon=True), time.perf_counter()
    thread.start()
    private = {"GLMTUNE_CACHE": str(job / "cache"), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    _, resident, _ = measure(command, os.environ | private)
    ended.set()
    thread.join()
    steps = [json.loads(line) for line in metrics.read_text().splitlines()]
    summary = json.loads((output / "summary.json").read_text())
    on_gpu = json.loads(options.read_text())["device"] == "cuda"
    first_step = logged[0] - started - steps[0]["seconds"]
    peak = summary["peak_bytes"] if on_gpu else resident
    return Run(
        steps,
        summary["train_seconds"],
        first_step,
        peak,
        summary.get("shared_tokens", 0),
        summary.get("predicted_peak_bytes"),
    )


def interpreter(packages):
    if not packages:
        return sys.executable
    folder = WORK / "environments" / packages[0].replace("==", "-")
    python, done = folder / "bin" / "python", folder / "installed"
    if not done.exists():
        print(f"Installing {', '.join(packages)} into {folder}.", file=sys.stderr, flush=True)
        same_torch = f"torch=={version('torch').partition('+')[0]}"
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        measure([python, "-m", "pip", "install", same_torch, *packages])
        # PyPI's builds of these fail to import beside a CPU build of torch, and text needs neither.
        measure([python, "-m", "pip", "uninstall", "--yes", "torchvision", "torchaudio"])
        done.touch()
    return python
