"""Decide from the heartbeats whether a rank has died or stalled, and which."""

import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

from glmtune.launch.heartbeat_store import Failure, Heartbeat

_GRACE_TO_START = 10.0
_RESUME = "The same command resumes from the last checkpoint."


class LivenessCheck:
    """Times the heartbeats by the local clock, so the nodes' clocks need not agree."""

    def __init__(self, world_size: int, own_rank: int) -> None:
        self._world_size, self._own_rank = world_size, own_rank
        self.beats: dict[int, Heartbeat] = {}
        self._heard = dict.fromkeys(range(world_size), time.monotonic() + _GRACE_TO_START)
        self._progressed = time.monotonic()
        self._local_ranks: dict[int, psutil.Process] = {}
        self._cpu_seconds: dict[int, float] = {}

    def record(self, beats: Iterable[Heartbeat]) -> None:
        for beat in beats:
            before = self.beats.get(beat.rank)
            if before is None and (process := beat.process()):
                self._local_ranks[beat.rank] = process
            if before is None or beat.count > before.count:
                self._heard[beat.rank], self.beats[beat.rank] = time.monotonic(), beat
                if before is None or beat.progress != before.progress:
                    self._progressed = time.monotonic()

    def discount_pause(self, seconds: float) -> None:
        """Do not count as silence the time for which this process itself was paused."""
        now = time.monotonic()
        self._heard = {rank: min(heard + seconds, max(heard, now)) for rank, heard in self._heard.items()}
        self._progressed = min(self._progressed + seconds, now)

    def check(self, timeout: float) -> Failure | None:
        if found := self.find_lost(timeout):
            return found
        if time.monotonic() - self._progressed > timeout and len(self.beats) == self._world_size:
            beats = self.beats.values()
            stuck = min(beats, key=lambda beat: (beat.is_waiting, beat.step, beat.rank))
            what = "waits, as all the others do," if stuck.is_waiting else "has stalled"
            return self.blame(stuck.rank, f"{what} with no progress for {timeout:g} s (--stall-timeout)")
        return None

    def find_lost(self, timeout: float) -> Failure | None:
        """Find a rank that has died, or has sent no heartbeat for `timeout`."""
        now = time.monotonic()
        for rank, process in list(self._local_ranks.items()):
            if not _is_alive(process):
                return self.blame(rank, "died")
            if now - self._heard[rank] > 1 and self._is_working(rank):  # A library holds the GIL.
                self._heard[rank] = self._progressed = now
        silent = [
            rank for rank in range(self._world_size) if now - self._heard[rank] > timeout and rank != self._own_rank
        ]
        # If all fall silent at once, the store has died with its host, rank 0.
        return self.blame(silent[0], f"has stalled or died: no heartbeat for {timeout:g} s") if silent else None

    def blame(self, rank: int, what: str) -> Failure:
        beat = self.beats.get(rank)
        place = f"It was last seen {beat.place}." if beat else "It had not finished starting."
        furthest = max(list(self.beats.values()), key=lambda each: each.step, default=None)
        if beat and furthest and furthest.step > beat.step:  # A heartbeat can be a moment old.
            place += f" The others are {furthest.place}."
        return Failure(1, f"Rank {rank} {what}. {place}\n{_RESUME}", self._own_rank, self.stacks())

    def stacks(self) -> str:
        beats = sorted(list(self.beats.items()))  # noqa: C414  Another thread adds to it.
        return "\n".join(f"Rank {rank} on {beat.host}, last seen {beat.place}:\n{beat.stack}" for rank, beat in beats)

    def kill_stopped_ranks(self) -> None:
        """Kill this machine's stopped or silent ranks, which would ignore a SIGTERM."""
        for rank, process in list(self._local_ranks.items()):
            with suppress(psutil.Error):
                if rank != self._own_rank and (
                    process.status() == psutil.STATUS_STOPPED or time.monotonic() - self._heard[rank] > 5
                ):
                    process.kill()

    def _is_working(self, rank: int) -> bool:
        """Whether a local rank computes or waits for a disk."""
        with suppress(psutil.Error):
            if self._local_ranks[rank].status() == psutil.STATUS_DISK_SLEEP:
                return True
            now, before = sum(self._local_ranks[rank].cpu_times()[:2]), self._cpu_seconds.get(rank)
            self._cpu_seconds[rank] = now
            return before is not None and now - before > 0.05
        return False


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
