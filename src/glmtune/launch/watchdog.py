"""End the job when a rank fails. Every rank has a watchdog, so it works under any launcher."""

import os
import signal
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import replace

from torch.distributed import DistError

from glmtune.core.errors import GlmtuneError, InputError, Stopped, first_line
from glmtune.core.system.messages import say
from glmtune.devices.out_of_memory import NeedsSmallerPlan
from glmtune.distributed.context import DistributedContext
from glmtune.launch.heartbeat_monitor import HeartbeatMonitor
from glmtune.launch.heartbeat_store import Failure, HeartbeatStore
from glmtune.launch.liveness import LivenessCheck
from glmtune.training.batch_source import BatchFailed

_PERIOD = 0.25
_SECONDS_TO_FIND_THE_CAUSE, _SILENCE_AFTER_A_BROKEN_LINK = 6.0, 4.0
_SIGNS_OF_A_BROKEN_LINK = ("gloo", "NCCL", "Connection reset", "Connection closed")


class Watchdog:
    """One thread exchanges heartbeats, and may hang with the store. Another checks them, and can always exit."""

    def __init__(
        self,
        heartbeats: HeartbeatStore,
        world: DistributedContext,
        on_gpu: bool,
        timeout: float,
        output: str | None,
        prints: bool,
    ) -> None:
        """`prints` is false under our own launcher, which prints the failure itself."""
        self._heartbeats, self._world, self._timeout = heartbeats, world, timeout
        self._output, self._prints = output, prints
        self._monitor, self._liveness = HeartbeatMonitor(world, on_gpu), LivenessCheck(world.size, world.rank)
        self._failure: Failure | None = None
        self._proposed: Failure | None = None
        self._finished, self._ending = threading.Event(), threading.Lock()
        has_launcher = any(name in os.environ for name in ("TORCHELASTIC_RUN_ID", "CROSS_RANK"))
        self._launcher = os.getppid() if has_launcher else None
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._exchange, self._check)]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._finished.set()
        self._world.has_moved_on.set()
        for thread in self._threads:
            thread.join(2)

    def conclude(self, error: BaseException) -> GlmtuneError | None:
        """Report this rank's error. Return the job's root cause if this rank is to print it."""
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A launcher sends it as soon as any process ends.
        self._ending.acquire()
        is_echo = isinstance(error, RuntimeError) and (
            isinstance(error, DistError) or any(sign in str(error) for sign in _SIGNS_OF_A_BROKEN_LINK)
        )
        # Most of our own errors reach every rank, and rank 0 has the best message.
        defers = not self._world.is_main and isinstance(error, GlmtuneError) and not isinstance(error, NeedsSmallerPlan)
        deadline = time.monotonic() + (_SECONDS_TO_FIND_THE_CAUSE if is_echo else 2 if defers else 0)
        cause = None
        while not (self._failure or cause) and time.monotonic() < deadline:
            time.sleep(_PERIOD / 2)
            cause = self._liveness.find_lost(_SILENCE_AFTER_A_BROKEN_LINK) if is_echo else None
        self.failure = self._agree_on(cause or self._describe(error, names_rank=defers or is_echo))
        shown = self._shut_down(self.failure)
        self.stop()
        return shown

    def _describe(self, error: BaseException, names_rank: bool) -> Failure:
        world = self._world
        failed = f"Rank {world.rank} failed at step {world.step}, while {world.phase}"
        if isinstance(error, Stopped | KeyboardInterrupt):
            return Failure(
                128 + getattr(error, "signal_number", signal.SIGINT), str(error) or "Interrupted.", world.rank
            )
        if isinstance(error, InputError):
            return Failure(2, f"Rank {world.rank}: {error}" if names_rank else str(error), world.rank)
        if isinstance(error, BatchFailed):  # It names its own place, and is no more this rank's than another's.
            return Failure(1, str(error), world.rank)
        what = str(error) if isinstance(error, GlmtuneError) else f"{type(error).__name__}: {first_line(error)}"
        stacks = f"{failed}:\n{''.join(traceback.format_exception(error))}\n{self._liveness.stacks()}"
        smaller = error.options if isinstance(error, NeedsSmallerPlan) else None
        return Failure(1, f"{failed}: {what}", world.rank, stacks, world.step, smaller)

    def _exchange(self) -> None:
        while not self._finished.is_set():
            self._world.has_moved_on.clear()
            beat = self._monitor.beat()
            self._liveness.record([beat])
            try:
                self._heartbeats.post_beat(beat)
                self._liveness.record(self._heartbeats.beats())
                self._failure = (
                    self._heartbeats.post_failure(self._proposed) if self._proposed else self._heartbeats.failure()
                )
            except RuntimeError:  # The store's host has died, which its silence will show.
                return
            self._world.has_moved_on.wait(_PERIOD)

    def _check(self) -> None:
        woke = time.monotonic()
        while not self._finished.wait(_PERIOD):
            slept, woke = time.monotonic() - woke, time.monotonic()
            if slept > 1:  # A library held the GIL, as some do while they read or write.
                self._liveness.discount_pause(slept)
            if self._launcher and os.getppid() != self._launcher:
                self._liveness.kill_stopped_ranks()
                os._exit(1)
            if found := self._failure or self._liveness.check(self._timeout):
                # The worker thread may be about to finish, or to fail by itself and clean up.
                if self._finished.wait(1.0 if found.status == 1 else 3.0) or not self._ending.acquire(blocking=False):
                    return
                failure = self._agree_on(found)
                if shown := self._shut_down(failure):
                    say(f"Error: {shown}")
                os._exit(failure.status)

    def _agree_on(self, own: Failure) -> Failure:
        self._proposed, deadline = own, time.monotonic() + 2
        while not self._failure and time.monotonic() < deadline:
            time.sleep(_PERIOD / 4)
        # Without a store the ranks cannot agree, so the lowest that may survive prints its own view.
        return self._failure or replace(own, author=min(1, self._world.rank))

    def _shut_down(self, failure: Failure) -> GlmtuneError | None:
        if not self._prints:
            return None
        shown = failure.as_error(self._output) if failure.author == self._world.rank else None
        with suppress(KeyboardInterrupt):
            time.sleep(1 if shown else 2)  # Or a launcher might kill the rank that prints it.
        self._liveness.kill_stopped_ranks()
        return shown
