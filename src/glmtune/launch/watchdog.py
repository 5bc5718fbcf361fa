"""The supervisor's part in every process, so that it works under any launcher and across nodes."""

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

_PERIOD = 0.25
_SECONDS_TO_FIND_THE_CAUSE, _SILENCE_AFTER_A_BROKEN_LINK = 6.0, 4.0
_SIGNS_OF_A_BROKEN_LINK = ("gloo", "NCCL", "Connection reset", "Connection closed")


class Watchdog:
    """One thread talks to the store, which may hang with its host. Another judges, and can always end the process."""

    def __init__(
        self,
        heartbeats: HeartbeatStore,
        world: DistributedContext,
        on_gpu: bool,
        timeout: float,
        output: str | None,
        shows: bool,
    ) -> None:
        """`shows` is false where our own launcher reads the failure from the board."""
        self._heartbeats, self._world, self._timeout, self._output, self._shows = (
            heartbeats,
            world,
            timeout,
            output,
            shows,
        )
        self._monitor, self._watch = HeartbeatMonitor(world, on_gpu), LivenessCheck(world.size, world.rank)
        self._failure: Failure | None = None
        self._proposed: Failure | None = None
        self._finished, self._ending = threading.Event(), threading.Lock()
        has_launcher = any(name in os.environ for name in ("TORCHELASTIC_RUN_ID", "CROSS_RANK"))
        self._launcher = os.getppid() if has_launcher else None
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._talk, self._judge)]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._finished.set()
        self._world.has_moved_on.set()
        for thread in self._threads:
            thread.join(2)

    def conclude(self, error: BaseException) -> GlmtuneError | None:
        """This process has failed. Returns the job's first real error if this is the one to show it."""
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A launcher sends it as soon as any process ends.
        self._ending.acquire()
        is_echo = isinstance(error, RuntimeError) and (
            isinstance(error, DistError) or any(sign in str(error) for sign in _SIGNS_OF_A_BROKEN_LINK)
        )
        # Most of our own errors come to every process, and the first one's words are the right ones.
        defers = not self._world.is_main and isinstance(error, GlmtuneError) and not isinstance(error, NeedsSmallerPlan)
        deadline = time.monotonic() + (_SECONDS_TO_FIND_THE_CAUSE if is_echo else 2 if defers else 0)
        cause = None
        while not (self._failure or cause) and time.monotonic() < deadline:
            time.sleep(_PERIOD / 2)
            cause = self._watch.lost(_SILENCE_AFTER_A_BROKEN_LINK) if is_echo else None
        self.failure = self._settle(cause or self._describe(error, names_rank=defers or is_echo))
        shown = self._wind_up(self.failure)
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
        what = str(error) if isinstance(error, GlmtuneError) else f"{type(error).__name__}: {first_line(error)}"
        stacks = f"{failed}:\n{''.join(traceback.format_exception(error))}\n{self._watch.stacks()}"
        smaller = error.options if isinstance(error, NeedsSmallerPlan) else None
        return Failure(1, f"{failed}: {what}", world.rank, stacks, world.step, smaller)

    def _talk(self) -> None:
        while not self._finished.is_set():
            self._world.has_moved_on.clear()
            beat = self._monitor.beat()
            self._watch.hear([beat])
            try:
                self._heartbeats.post_beat(beat)
                self._watch.hear(self._heartbeats.beats())
                self._failure = (
                    self._heartbeats.post_failure(self._proposed) if self._proposed else self._heartbeats.failure()
                )
            except RuntimeError:  # The store has gone with its host, whose silence will tell.
                return
            self._world.has_moved_on.wait(_PERIOD)

    def _judge(self) -> None:
        woke = time.monotonic()
        while not self._finished.wait(_PERIOD):
            slept, woke = time.monotonic() - woke, time.monotonic()
            if slept > 1:  # A library held Python's lock, as some do while they read or write.
                self._watch.excuse(slept)
            if self._launcher and os.getppid() != self._launcher:
                self._watch.kill_stopped_neighbours()
                os._exit(1)
            if found := self._failure or self._watch.verdict(self._timeout):
                # The working thread may be about to end, or to fail by itself and tidy up on its way out.
                if self._finished.wait(1.0 if found.status == 1 else 3.0) or not self._ending.acquire(blocking=False):
                    return
                failure = self._settle(found)
                if shown := self._wind_up(failure):
                    say(f"Error: {shown}")
                os._exit(failure.status)

    def _settle(self, own: Failure) -> Failure:
        self._proposed, deadline = own, time.monotonic() + 2
        while not self._failure and time.monotonic() < deadline:
            time.sleep(_PERIOD / 4)
        # Without a store there is no agreeing, so the lowest rank that can be left shows its own view.
        return self._failure or replace(own, author=min(1, self._world.rank))

    def _wind_up(self, failure: Failure) -> GlmtuneError | None:
        if not self._shows:
            return None
        shown = failure.as_error(self._output) if failure.author == self._world.rank else None
        with suppress(KeyboardInterrupt):
            time.sleep(1 if shown else 2)  # So that all hear of it, and no launcher ends the one that shows it.
        self._watch.kill_stopped_neighbours()
        return shown
