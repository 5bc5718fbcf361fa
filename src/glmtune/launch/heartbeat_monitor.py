"""Make this rank's heartbeats, which tell a slow worker thread from a stuck one."""

import logging
import sys
import threading
import time
import traceback
from contextlib import suppress

import psutil

from glmtune.core.storage import checksums, files
from glmtune.distributed.context import DistributedContext
from glmtune.launch.heartbeat_store import Heartbeat

log = logging.getLogger(__name__)

_BUSY_SHARE = 0.05
_SIGNS_OF_WAITING = ("torch/distributed/", "torch/autograd/", "deepspeed/comm/")
# Code that waits for a disk, a download or a file lock, never for other ranks.
_SIGNS_OF_IO = (files.__file__, checksums.__file__, "/shutil.py", "/filelock/", "/huggingface_hub/", "/modelscope_hub/")
_WARN_AFTER_SECONDS = 120.0


class HeartbeatMonitor:
    """Watches the thread that created it."""

    def __init__(self, world: DistributedContext, on_gpu: bool) -> None:
        self._world, self._on_gpu = world, on_gpu
        self._thread, self._process = threading.get_ident(), psutil.Process()
        self._clock = time.pthread_getcpuclockid(self._thread) if sys.platform == "linux" else None
        self._task = psutil.Process(threading.get_native_id()) if sys.platform == "linux" else None
        self._io_began: float | None = None
        self._count = self._progress = 0
        self._signs: object = None
        self._seconds = self._cpu_seconds(), time.monotonic()

    def beat(self) -> Heartbeat:
        world = self._world
        frames = traceback.StackSummary.extract(traceback.walk_stack(sys._current_frames()[self._thread]))
        signs = world.ticks, [(frame.filename, frame.lineno) for frame in frames], self._disk_bytes()
        seconds = self._cpu_seconds(), time.monotonic()
        is_busy = seconds[0] - self._seconds[0] > _BUSY_SHARE * (seconds[1] - self._seconds[1])
        # A thread that waits for a GPU spins, so its CPU time tells nothing.
        progress = signs != self._signs or (is_busy and not (self._on_gpu and world.phase != "reading the data"))
        waits_for_io = not progress and self._waits_for_io(frames)
        self._warn_of_long_wait(waits_for_io)
        self._progress += progress or waits_for_io
        self._signs, self._seconds, self._count = signs, seconds, self._count + 1
        is_waiting = any(sign in frame.filename for frame in frames[:2] for sign in _SIGNS_OF_WAITING)
        stack = "".join(reversed(frames.format()))
        return Heartbeat(world.rank, self._count, self._progress, world.step, world.phase, stack, is_waiting)

    def _waits_for_io(self, frames: traceback.StackSummary) -> bool:
        """An fsync can take minutes without a byte being counted, and ending the job would lose the save."""
        if any(sign in f.filename or sign in f.filename.replace("\\", "/") for f in frames for sign in _SIGNS_OF_IO):
            return True
        with suppress(psutil.Error):
            return self._task is not None and self._task.status() == psutil.STATUS_DISK_SLEEP
        return False

    def _warn_of_long_wait(self, waits_for_io: bool) -> None:
        now = time.monotonic()
        self._io_began = (self._io_began or now) if waits_for_io else None
        if self._io_began and now - self._io_began > _WARN_AFTER_SECONDS:
            self._io_began = now
            log.warning(
                "Rank %d is still waiting for a disk or a download, while %s.", self._world.rank, self._world.phase
            )

    def _cpu_seconds(self) -> float:
        return time.process_time() if self._clock is None else time.clock_gettime(self._clock)

    def _disk_bytes(self) -> int:
        with suppress(AttributeError, psutil.Error, ValueError):  # Not every system counts them.
            counters = self._process.io_counters()
            return counters.read_bytes + counters.write_bytes
        return 0
