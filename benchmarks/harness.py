"""Run glmtune in a process of its own, and measure it from outside. Imports no torch, to stay out of the figures."""

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import yaml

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


def measure(command, environment=None, log_name="last.log"):
    """Its standard output, its peak resident bytes and its seconds."""
    WORK.mkdir(parents=True, exist_ok=True)
    started, log, command = time.perf_counter(), WORK / log_name, list(map(str, command))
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
    return glmtune(*_training(model, data, flags))


def train_on_ranks(count, model, data, flags):
    """Start each rank as torchrun would, but as a child of this process. Returns the result and each rank's peak."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "OMP_NUM_THREADS": "1"}
    place |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(count))
    command = [sys.executable, "-m", "glmtune", *_training(model, data, flags), "--json"]

    def run(rank):
        own = dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
        return measure(command, os.environ | place | own, f"rank-{rank}.log")

    with ThreadPoolExecutor(count) as pool:
        outputs, peaks, _ = zip(*pool.map(run, range(count)), strict=True)
    return json.loads(outputs[0]), peaks


def _training(model, data, flags):
    return "train", "--model", model, "--data", data, "--output", WORK / "run", "--overwrite", *flags.split()


def logged(metric):
    """Each step's value in the last run."""
    rows = map(json.loads, (WORK / "run" / "metrics.jsonl").read_text().splitlines())
    return [row[metric] for row in rows if metric in row]


def last_plan():
    return yaml.safe_load((WORK / "run" / "run.yaml").read_text(encoding="utf-8"))["plan"]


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
