"""Run the checks in a child process, which is replaced if one crashes it or hangs. Nothing here imports torch."""

import json
import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import psutil

from glmtune.commands.check.catalogue import ALWAYS, CHECKS, Outcome
from glmtune.commands.check.privacy import anonymous
from glmtune.core.config.options import CheckOptions
from glmtune.core.errors import InputError, nearest

log = logging.getLogger(__name__)

_WORKER = "glmtune.commands.check.worker"
_SECONDS_TO_DIE = 10


def run(options: CheckOptions) -> dict[str, Any]:
    waiting, device, checks = _chosen(options.only), options.device, list[dict[str, Any]]()
    with tempfile.TemporaryDirectory(prefix="glmtune-check-", ignore_cleanup_errors=True) as scratch:
        while waiting:
            job = {"names": waiting, "device": device, "dtype": options.dtype, "time_limit": options.time_limit}
            with closing(_outcomes(job, Path(scratch))) as outcomes:
                started = time.monotonic()
                for outcome in outcomes:
                    name, *waiting = waiting
                    checks.append(_entry(name, outcome, time.monotonic() - started))
                    started = time.monotonic()
                    if name == "device" and outcome.status == "failed":
                        device = "cpu"
                        break
    return {"passed": all(each["status"] != "failed" for each in checks), "checks": checks}


def _chosen(only: list[str]) -> list[str]:
    for name in only:
        if name not in CHECKS:
            guess = nearest(name, CHECKS)
            remedy = f"Did you mean {guess}?" if guess else f"The checks are {', '.join(CHECKS)}."
            raise InputError(f"--only {name[:200]}: there is no such check.", remedy)
    return [name for name in CHECKS if not only or name in (*ALWAYS, *only)]


def _entry(name: str, outcome: Outcome, seconds: float) -> dict[str, Any]:
    log.info("%s: %s", name, outcome.status)
    remedy = CHECKS[name].remedy if outcome.status == "failed" else None
    return {"name": name, **asdict(outcome)} | {
        "detail": anonymous(outcome.detail),
        "remedy": remedy,
        "seconds": round(seconds, 1),
    }


def _outcomes(job: dict[str, Any], scratch: Path) -> Generator[Outcome, None, None]:
    """One child's outcomes: at least one, and fewer than the job's checks if it had to end."""
    private = {"GLMTUNE_CACHE": str(scratch / "cache"), "HF_HUB_OFFLINE": "1", "TMPDIR": str(scratch)}
    errors, lines = scratch / "errors.log", SimpleQueue[bytes]()
    with errors.open("wb") as stderr:
        # -P: a file in the working directory must not shadow a library.
        command = [sys.executable, "-P", "-m", _WORKER, json.dumps(job), str(scratch)]
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=stderr, env=os.environ | private
        )

    def read() -> None:
        assert child.stdout
        with child.stdout:
            for line in child.stdout:
                lines.put(line)
        lines.put(b"")

    threading.Thread(target=read, daemon=True).start()
    try:
        for _ in job["names"]:
            try:
                line = lines.get(timeout=min(job["time_limit"], threading.TIMEOUT_MAX))
            except Empty:
                yield Outcome("failed", f"No result within {job['time_limit']:g} s (--time-limit).")
                return
            if not line:
                said = errors.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2][-300:]
                yield Outcome("failed", f"Its process ended with status {child.wait()}. {said}".strip())
                return
            outcome, can_go_on = json.loads(line)
            yield Outcome(**outcome)
            if not can_go_on:
                return
    finally:
        _end(child)


def _end(child: subprocess.Popen[bytes]) -> None:
    """Kill the child and whatever it has started. One that is stuck inside a driver is not waited for."""
    if child.poll() is None:
        with suppress(psutil.Error):
            for process in psutil.Process(child.pid).children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()
        child.kill()
    with suppress(subprocess.TimeoutExpired):
        child.wait(_SECONDS_TO_DIE)
