"""From the heartbeats seen so far, whether a process has died or the job has stalled, and which process it is."""

import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

from glmtune.launch.heartbeat_store import Beat, Failure

_GRACE_TO_START = 10.0
_RESUME = "The same command resumes from the last checkpoint."


class LivenessCheck:
    """Only this machine's clock is used, so the nodes' clocks need not agree."""

    def __init__(self, size: int, own_rank: int) -> None:
        self._size, self._own_rank = size, own_rank
        self.beats: dict[int, Beat] = {}
        self._heard = dict.fromkeys(range(size), time.monotonic() + _GRACE_TO_START)
        self._moved = time.monotonic()
        self._neighbours: dict[int, psutil.Process] = {}
        self._processor_seconds: dict[int, float] = {}

    def hear(self, beats: Iterable[Beat]) -> None:
        for beat in beats:
            before = self.beats.get(beat.rank)
            if before is None and (process := beat.process()):
                self._neighbours[beat.rank] = process
            if before is None or beat.count > before.count:
                self._heard[beat.rank], self.beats[beat.rank] = time.monotonic(), beat
                if before is None or beat.moves != before.moves:
                    self._moved = time.monotonic()

    def excuse(self, seconds: float) -> None:
        """This process could not listen for so long, so that silence was not the others'."""
        now = time.monotonic()
        self._heard = {rank: min(heard + seconds, max(heard, now)) for rank, heard in self._heard.items()}
        self._moved = min(self._moved + seconds, now)

    def verdict(self, timeout: float) -> Failure | None:
        if found := self.lost(timeout):
            return found
        if time.monotonic() - self._moved > timeout and len(self.beats) == self._size:
            beats = self.beats.values()
            stuck = min(beats, key=lambda beat: (beat.is_waiting, beat.step, beat.rank))
            what = "waits, as all the others do," if stuck.is_waiting else "has stalled"
            return self.blame(stuck.rank, f"{what} with no progress for {timeout:g} s (--stall-timeout)")
        return None

    def lost(self, timeout: float) -> Failure | None:
        """A process that has died, or has been silent for `timeout`."""
        now = time.monotonic()
        for rank, process in list(self._neighbours.items()):
            if not _is_alive(process):
                return self.blame(rank, "died")
            if now - self._heard[rank] > 1 and self._is_working(rank):  # A library that holds Python's lock.
                self._heard[rank] = self._moved = now
        silent = [rank for rank in range(self._size) if now - self._heard[rank] > timeout and rank != self._own_rank]
        # If the store has gone with its host, everyone falls silent at once. Its host is rank 0.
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

    def kill_stopped_neighbours(self) -> None:
        """They cannot end themselves, and a launcher's SIGTERM would not reach them."""
        for rank, process in list(self._neighbours.items()):
            with suppress(psutil.Error):
                if rank != self._own_rank and (
                    process.status() == psutil.STATUS_STOPPED or time.monotonic() - self._heard[rank] > 5
                ):
                    process.kill()

    def _is_working(self, rank: int) -> bool:
        """Whether it computes, or waits for a disk."""
        with suppress(psutil.Error):
            if self._neighbours[rank].status() == psutil.STATUS_DISK_SLEEP:
                return True
            now, before = sum(self._neighbours[rank].cpu_times()[:2]), self._processor_seconds.get(rank)
            self._processor_seconds[rank] = now
            return before is not None and now - before > 0.05
        return False


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
