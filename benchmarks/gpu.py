"""All that needs a GPU, within ten minutes on an H100 and with no network. Exits 1 unless every part passes.

Each part is a process with a time limit. The results go into one JSON file, which is written again after every part.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
from harness import HERE, WORK, model, records, uneven_records

from glmtune.commands.check.privacy import anonymous

SECONDS, SHARE_FOR_SPEED = 570, 0.45
SPEED_TARGET, WARM_UP_STEPS = 2.0, 2
SECONDS_FOR_A_TEST = 200
# As in gpu_memory.py: the model, tokens in an example, batch size, the limit in GiB, and the other options.
FULL = {
    "memory": {
        "dense": ("glm4-wide", 1024, 8, 24, ""),
        "mixture": ("moe-wide", 1024, 8, 16, "--lora-experts"),
        "dense-tight": ("glm4-wide", 1024, 8, 9, ""),
        "dense-int4": ("glm4-wide", 1024, 4, 12, "--quantize int4"),
    },
    "speed": {"gpu-glm4": ("glm4-9b", 320), "gpu-moe": ("moe-wide", 320)},
    "tests": ["-m", "gpu", "-n", min(max((os.cpu_count() or 1) // 2, 1), 8)],
    "check": ["--device", "cuda"],
    "device": {"device": "cuda", "dtype": "bfloat16"},
}
SMALL = {
    "memory": {"dense": ("tiny", 64, 2, 2, ""), "mixture": ("tiny-moe", 64, 2, 2, "--lora-experts")},
    "speed": {"gpu-glm4": ("tiny", 8)},
    "tests": ["tests/ops/test_chunked_head.py", "-n", 1],
    "check": ["--device", "cpu", "--only", "packing"],
    "device": {"device": "cpu", "dtype": "float32", "batch_size": 2},
}


def write_models(setting):
    jobs = setting["memory"].values()
    for name in dict.fromkeys(job[0] for job in (*jobs, *setting["speed"].values())):
        model(name)
    for tokens in {job[1] for job in jobs}:
        records(24, tokens)
    for _, count in setting["speed"].values():
        uneven_records(count)
    return {"passed": True}


def memory(setting, name):
    import gpu_memory

    found = gpu_memory.measured(setting["memory"][name], name, setting["device"]["device"])
    return {"passed": abs(found["error"]) <= gpu_memory.TARGET, **found}


def streaming(setting):
    """The dense job with its weights streamed, and its losses beside those that it had with them resident."""
    import gpu_memory

    *job, flags = setting["memory"]["dense"]
    found = gpu_memory.measured((*job, f"{flags} --stream-weights"), "streamed", setting["device"]["device"])
    difference = max(abs(a / b - 1) for a, b in zip(found["losses"], gpu_memory.losses("dense"), strict=True))
    passed = difference <= 1e-2 and abs(found["error"]) <= gpu_memory.TARGET
    return {"passed": passed, "loss_difference": difference, **found}


def speed_of(setting, name):
    """The first steps compile kernels and fill the allocators, so the ratio is of the others."""
    import contenders
    import speed

    job, (weights, count) = speed.JOBS[name], setting["speed"][name]
    job = replace(job, model=weights, records=count, options=job.options | setting["device"] | {"sample_replies": 0})
    folder, options, work = speed.prepared(name, job, None)
    runs = {each: [contenders.run(each, folder)] for each in (contenders.GLMTUNE, *job.rivals)}
    figures = {
        each.name: {
            "warm_seconds": sum(step["seconds"] for step in run.steps[WARM_UP_STEPS:]),
            "seconds": run.seconds,
            "peak_bytes": run.peak_bytes,
            "predicted_bytes": run.predicted_bytes,
            "losses": [step["loss"] for step in run.steps],
        }
        for each, [run] in runs.items()
    }
    ours, theirs = (each["warm_seconds"] for each in figures.values())
    faults = list(speed.disagreements(runs, speed.TOLERANCES[options["device"]]))
    found = {"ratio": theirs / ours, "target": SPEED_TARGET, "tokens": work["tokens"], "disagreements": faults}
    return {"passed": not faults and theirs / ours >= SPEED_TARGET, **found, "runs": figures}


PARTS = {"models": write_models, "memory": memory, "streaming": streaming, "speed": speed_of}


def last_object(output):
    with suppress(ValueError, IndexError):
        return json.loads(output.splitlines()[-1])
    return {}


def tally_of_tests(output):
    """From the lines that pytest prints as it goes, so that a run that was ended counts too."""
    outcomes = re.findall(r"^\[gw\d+\] \[ *\d+%\] (\w+) (.+?) *$", output, re.MULTILINE)
    collected = re.search(r"workers? \[(\d+) items?\]", output)
    counts = Counter(outcome.lower() for outcome, _ in outcomes)
    return {
        "passed": counts["passed"] > 0,
        "collected": collected and int(collected[1]),
        "counts": counts,
        "failed": [test for outcome, test in outcomes if outcome in ("FAILED", "ERROR")],
        "reasons": [anonymous(line) for line in output.partition("short test summary info")[2].splitlines()[1:-1]],
    }


class Session:
    def __init__(self, results, is_small):
        self._results, self._is_small, self._lock = results, is_small, threading.Lock()
        self.started, self.parts = time.monotonic(), {}
        self.running = set()

    def own(self, seconds, *words):
        command = [__file__, *["--small"] * self._is_small, "--part", *words]
        self.run("-".join(words), command, seconds)

    def run(self, name, arguments, until, read=last_object):
        """Run a part until at most `until` seconds into the session, and record how it went."""
        began, status = time.monotonic(), None
        out, err = (WORK / f"gpu-{name}.{stream}" for stream in ("out", "err"))
        settings = {"HF_HUB_OFFLINE": "1", "CI": "", "COLUMNS": "400", "PYTHONUNBUFFERED": "1"}
        with out.open("w") as stdout, err.open("w") as stderr:
            if (left := self.started + until - began) > 0:
                command = [sys.executable, *map(str, arguments)]
                process = psutil.Popen(
                    command, stdout=stdout, stderr=stderr, cwd=HERE.parent, env=os.environ | settings
                )
                self.running.add(process)
                with suppress(psutil.TimeoutExpired):
                    status = process.wait(left)
                end(process)
                self.running.discard(process)
        found = read(out.read_text(errors="replace"))
        passed = found.pop("passed", False)
        outcome = "out of time" if status is None else "failed" if status else "passed" if passed else "missed"
        part = {"outcome": outcome, "seconds": round(time.monotonic() - began, 1), **found}
        if outcome in ("failed", "out of time"):
            part["log"] = [anonymous(line) for line in err.read_text(errors="replace").splitlines()[-30:]]
        with self._lock:
            self.parts[name] = part
            whole = {"version": 1, "setting": "small, on a CPU" if self._is_small else "full", "parts": self.parts}
            self._results.write_text(json.dumps(whole, indent=1))
            shown = "".join(f", {key} {found[key]:.3f}" for key in ("ratio", "error") if type(found.get(key)) is float)
            print(f"{name}: {outcome} in {part['seconds']:.0f} s{shown}", flush=True)


def end(process):
    with suppress(psutil.Error):
        for each in [*process.children(recursive=True), process]:
            with suppress(psutil.Error):
                each.kill()


def run_all(session, setting, seconds):
    """What is not timed shares the card, since reserved memory is each process's own. Then speed has it alone."""
    shared = seconds * (1 - SHARE_FOR_SPEED)
    limits = "-o", f"faulthandler_timeout={SECONDS_FOR_A_TEST}", "-o", "faulthandler_exit_on_timeout=true"
    pytest = ["-m", "pytest", "-v", "--color=no", "--dist=worksteal", *limits, *setting["tests"]]
    first, *others = setting["memory"]

    def resident_then_streamed():
        session.own(shared, "memory", first)
        session.own(shared, "streaming")

    with ThreadPoolExecutor(2) as pool, ThreadPoolExecutor(2) as jobs:
        try:
            started = [
                pool.submit(session.run, "check", ["-m", "glmtune", "check", "--json", *setting["check"]], shared),
                pool.submit(session.run, "tests", pytest, shared, tally_of_tests),
            ]
            session.own(shared, "models")
            started.append(jobs.submit(resident_then_streamed))
            started += [jobs.submit(session.own, shared, "memory", name) for name in others]
            for each in started:
                each.result()
        except KeyboardInterrupt:
            session.started -= seconds  # So that no other part starts.
            for process in list(session.running):
                end(process)
            raise
    for name in setting["speed"]:
        session.own(seconds, "speed", name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--small", action="store_true", help="tiny models on the CPU, where a missed target is no fault"
    )
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for all the parts together")
    parser.add_argument("--results", type=Path, default=WORK / "gpu-results.json")
    parser.add_argument("--part", nargs="+", help=argparse.SUPPRESS)
    chosen = parser.parse_args()
    setting = SMALL if chosen.small else FULL
    if chosen.part:
        print(json.dumps(PARTS[chosen.part[0]](setting, *chosen.part[1:])))
        sys.exit()
    has_a_gpu = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    if not chosen.small and subprocess.run([sys.executable, "-c", has_a_gpu]).returncode:
        parser.exit(2, "torch finds no GPU. `glmtune check` says why; --small runs this script on the CPU.\n")
    for folder in (WORK, chosen.results.parent):
        folder.mkdir(parents=True, exist_ok=True)
    run_all(session := Session(chosen.results, chosen.small), setting, chosen.seconds)
    print(f"The results are in {chosen.results}, after {time.monotonic() - session.started:.0f} s.")
    sys.exit(any(part["outcome"] not in ("passed", *["missed"] * chosen.small) for part in session.parts.values()))
