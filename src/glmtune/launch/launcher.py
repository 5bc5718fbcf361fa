"""`--nproc`: start the ranks as torchrun does, wait for them, and leave none behind."""

import logging
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from subprocess import Popen
from typing import Any

import psutil
from torch.distributed import TCPStore
from torch.distributed.elastic.multiprocessing.subprocess_handler import get_subprocess_handler

from glmtune.core.config.in_memory import worker_environment
from glmtune.core.errors import Stopped
from glmtune.core.system.cores import usable_cores
from glmtune.core.system.launcher_environment import OWN_LAUNCHER
from glmtune.launch.callback_relay import CallbackRelay
from glmtune.launch.heartbeat_store import Failure, HeartbeatStore, describe_exit
from glmtune.launch.liveness import LivenessCheck
from glmtune.training.signals import StopSignal
from glmtune.training.user_callbacks import Listener

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_WORKER = "glmtune.commands.worker"
_SECONDS_TO_EXIT = 3.0
_MOST_RESTARTS = 8


def launch(
    command: str, options: dict[str, Any], processes: int, stall_timeout: float, listener: Listener | None = None
) -> dict[str, Any]:
    """Run a command and return rank 0's result. If memory runs out, restart with a smaller plan."""
    for restarts in range(_MOST_RESTARTS + 1):
        outcome = _attempt({"command": command, "options": options}, processes, stall_timeout, listener)
        if not isinstance(outcome, Failure):
            return outcome
        if not outcome.smaller_plan or restarts == _MOST_RESTARTS:
            break
        log.warning(
            "%s\nStarting again from the last checkpoint, with a smaller plan.", outcome.message.splitlines()[0]
        )
        options = (
            options | outcome.smaller_plan | ({"overwrite": False} if outcome.step and "overwrite" in options else {})
        )
    assert isinstance(outcome, Failure)
    raise outcome.as_error(options.get("output"))


def _attempt(
    job: dict[str, Any], processes: int, stall_timeout: float, listener: Listener | None
) -> dict[str, Any] | Failure:
    server = socket.create_server((_LOOPBACK, 0))  # The store's own socket would listen on every interface.
    port, wait = server.getsockname()[1], timedelta(seconds=60)
    libuv = sys.platform != "win32"  # torch's builds for Windows lack it.
    store = TCPStore(_LOOPBACK, port, is_master=True, timeout=wait, master_listen_fd=server.detach(), use_libuv=libuv)
    heartbeats, workers = HeartbeatStore(store, processes), list[Popen[bytes]]()
    level = logging.getLogger("glmtune").getEffectiveLevel()
    heartbeats.post("job", job | {"log_level": level, "has_callbacks": listener is not None})
    pause = partial(CallbackRelay(heartbeats).answer, listener) if listener else time.sleep
    with StopSignal() as stop, tempfile.TemporaryDirectory(prefix="glmtune-", ignore_cleanup_errors=True) as scratch:
        try:
            for rank in range(processes):
                environment = _environment(rank, processes, port) | {OWN_LAUNCHER: scratch} | worker_environment()
                # -P: a file in the working directory must not shadow a library.
                handler = get_subprocess_handler(sys.executable, ("-P", "-m", _WORKER), environment, "", "", rank)
                workers.append(handler.proc)
            failure = _supervise(heartbeats, workers, stop, stall_timeout, pause)
            deadline = time.monotonic() + _SECONDS_TO_EXIT  # A refused job tidies up.
            while failure and failure.status != 1 and _running(workers) and time.monotonic() < deadline:
                time.sleep(0.05)
        finally:
            _kill(workers)
    return failure or heartbeats.read("result")


def _supervise(
    heartbeats: HeartbeatStore,
    workers: list[Popen[bytes]],
    stop: StopSignal,
    stall_timeout: float,
    pause: Callable[[float], None],
) -> Failure | None:
    liveness, forwarded = LivenessCheck(len(workers), -1), False
    stopped_since: dict[int, float] = {}
    while True:
        codes = [worker.poll() for worker in workers]  # First: a worker posts its failure before it ends.
        if failure := heartbeats.failure():
            return failure
        if all(code == 0 for code in codes) or (any(codes) and heartbeats.read("result")):
            return None
        liveness.record(heartbeats.beats())
        for rank, code in enumerate(codes):
            if code and stop.number:
                raise Stopped("Stopped before training began.", signal_number=stop.number)
            if code:
                time.sleep(0.3)  # Wait for the others' last heartbeats.
                liveness.record(heartbeats.beats())
                return liveness.blame(rank, describe_exit(code))
            # The watchdogs detect stalls, but not before they start, or if every rank is stopped.
            if code is not None or psutil.Process(workers[rank].pid).status() != psutil.STATUS_STOPPED:
                stopped_since.pop(rank, None)
            elif time.monotonic() - stopped_since.setdefault(rank, time.monotonic()) > stall_timeout:
                return liveness.blame(
                    rank, f"has stalled: it has been stopped for {stall_timeout:g} s (--stall-timeout)"
                )
        if stop.number and not forwarded:
            forwarded = True
            for worker in _running(workers):
                worker.send_signal(signal.SIGTERM if os.name == "nt" else stop.number)
        pause(0.1)


def _environment(rank: int, processes: int, port: int) -> dict[str, str]:
    defaults = {"OMP_NUM_THREADS": max(usable_cores() // processes, 1), "TORCH_CPP_LOG_LEVEL": "ERROR"}
    defaults |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    settings = {
        **{name: value for name, value in defaults.items() if name not in os.environ},
        **{"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": processes, "LOCAL_WORLD_SIZE": processes},
        **{"MASTER_ADDR": _LOOPBACK, "MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": True},
        "TORCHELASTIC_RUN_ID": os.getpid(),
    }
    return {name: str(value) for name, value in settings.items()}


def _running(workers: list[Popen[bytes]]) -> list[Popen[bytes]]:
    return [worker for worker in workers if worker.poll() is None]


def _kill(workers: list[Popen[bytes]]) -> None:
    """Kill the workers and whatever they have started."""
    for worker in workers:
        with suppress(ProcessLookupError, PermissionError):
            worker.kill() if sys.platform == "win32" else os.killpg(worker.pid, signal.SIGKILL)
    for worker in workers:
        worker.wait()
