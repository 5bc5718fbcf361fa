"""Run glmtune in a process of its own, and measure it from outside. Imports no torch, to stay out of the figures."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
WORK = Path(os.environ.get("GLMTUNE_BENCHMARKS", HERE.parent / "build" / "benchmarks"))
PUBLISHED = {
    "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
MIB, GIB = 2**20, 2**30


@dataclass
class Measured:
    result: dict
    peak_bytes: int
    seconds: float


def measure(command, environment=None):
    """Its standard output, its peak resident bytes and its seconds."""
    WORK.mkdir(parents=True, exist_ok=True)
    started, log, command = time.perf_counter(), WORK / "last.log", list(map(str, command))
    with log.open("w") as errors:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, env=environment)
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed:\n{log.read_text()}")
    return output, usage.ru_maxrss * 1024, time.perf_counter() - started


def python(*arguments):
    output, *figures = measure([sys.executable, *arguments])
    return Measured(json.loads(output), *figures)


def glmtune(*arguments):
    return python("-m", "glmtune", *arguments, "--json")


def train(model, data, flags=""):
    return glmtune("train", "--model", model, "--data", data, "--output", WORK / "run", "--overwrite", *flags.split())


def logged_losses():
    rows = map(json.loads, (WORK / "run" / "metrics.jsonl").read_text().splitlines())
    return [row["loss"] for row in rows if "loss" in row]


def model(name):
    return PUBLISHED.get(name) or _made(name, name)


def records(count, words, prompt_share=0.5):
    return _made(json.dumps([count, words, prompt_share]), f"{count}x{words}-{prompt_share}.jsonl")


def uneven_records(count):
    return _made(json.dumps([count, 120, 0.3, 0.6]), f"{count}-uneven.jsonl")


def _made(what, name):
    path, staging = WORK / name, WORK / f"unfinished-{name}"
    if not path.exists():
        WORK.mkdir(parents=True, exist_ok=True)
        measure([sys.executable, HERE / "synthetic.py", what, staging])
        staging.rename(path)
    return path
