"""The reference's log-probabilities for DPO and KTO: one number for each reply, kept in the run folder."""

import hashlib
import io
import json
import logging
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from glmtune.core.errors import RunError, Stopped, first_few, first_line
from glmtune.core.example import Example, Group
from glmtune.core.storage.files import write_atomically
from glmtune.core.system.progress import Progress
from glmtune.data.dataset import LazySequence
from glmtune.distributed.context import DistributedContext, Poll
from glmtune.objectives.base import Scorer
from glmtune.training.signals import StopRequested, StopSignal

log = logging.getLogger(__name__)

_FORMAT_VERSION = 1
_GROUPS_AT_ONCE = 64
_SECONDS_BETWEEN_SAVES = 60.0


class ReferenceLogprobs:
    """Gives an example's summed log-probability under the starting weights. It knows an example by its tokens."""

    def __init__(self, world: DistributedContext) -> None:
        self._world = world
        self._sums: dict[int, float] = {}
        self._first_step: set[int] = set()
        self._path: Path | None = None
        self._start = ""
        self.seconds = 0.0
        """The time that computing them has taken, in earlier attempts too."""

    def __call__(self, example: Example) -> float:
        return math.nan if (digest := _digest(example)) in self._first_step else self._sums[digest]

    def leave_to_first_step(self, groups: Sequence[Group]) -> None:
        """Give NaN for these, if they have not been scored: the first step runs the starting weights anyway."""
        self._first_step = set(self._unscored([example for group in groups for example in group]))

    def keep_in(self, path: Path, start: object, fresh: bool) -> None:
        """Save to `path`. Unless `fresh`, take what it holds, if that came from the weights that `start` describes."""
        self._path, self._start = path, json.dumps([_FORMAT_VERSION, start])
        if not fresh:
            self._sums, self.seconds = self._world.from_main("for the reference", lambda: self._read(path))

    def missing(self, groups: Sequence[Group]) -> Sequence[Group]:
        """The groups with an example that has not been scored."""
        if not self._sums:
            return groups
        places = [place for place, group in enumerate(groups) if self._unscored(group)]
        return LazySequence(len(places), lambda index: groups[places[index]])

    def compute(self, groups: Sequence[Group], scorer: Callable[[Poll], Scorer]) -> None:
        """Score the groups with the starting weights. Every rank must call it. A stop keeps what is done."""
        self._world.begin("scoring with the reference")
        origin, saved = time.perf_counter() - self.seconds, self.seconds
        with StopSignal() as stop, Progress("reference", len(groups)) as progress:
            try:
                for first in range(0, len(groups), _GROUPS_AT_ONCE):
                    self._world.agree_to_go_on(stop.poll)
                    together = groups[first : first + _GROUPS_AT_ONCE]
                    self._add(self._unscored([each for group in together for each in group]), scorer(stop.poll))
                    self.seconds = time.perf_counter() - origin
                    progress.update(first + len(together))
                    if self.seconds - saved > _SECONDS_BETWEEN_SAVES:
                        self._save()
                        saved = self.seconds
            except StopRequested:
                self._save()
                kept = "Run the same command to go on." if self._path else ""
                raise Stopped("Stopped while scoring with the reference.", kept, stop.number) from None
        self._save()

    def _unscored(self, examples: Sequence[Example]) -> dict[int, Example]:
        return {digest: each for each in examples if (digest := _digest(each)) not in self._sums}

    def _add(self, examples: dict[int, Example], score: Scorer) -> None:
        logprobs = score(list(examples.values())) if examples else []
        sums = {digest: float(each.sum(dtype=torch.float64)) for digest, each in zip(examples, logprobs, strict=True)}
        if bad := dict.fromkeys(examples[digest].origin for digest, total in sums.items() if not math.isfinite(total)):
            raise RunError(
                f"The reference's log-probability is not finite for {first_few(bad)}.",
                "Check those records, or change float16 for --dtype bfloat16 or float32.",
            )
        self._sums |= sums

    def _save(self) -> None:
        if self._path and self._world.is_main:
            digests, sums = np.fromiter(self._sums, np.uint64), np.fromiter(self._sums.values(), np.float64)
            np.savez(content := io.BytesIO(), start=self._start, digests=digests, sums=sums, seconds=self.seconds)
            try:
                write_atomically(self._path, content.getvalue())
            except OSError as error:
                raise RunError(
                    f"Could not write {self._path}: {first_line(error)}",
                    "Free some disk space, then run the same command.",
                ) from error

    def _read(self, path: Path) -> tuple[dict[int, float], float]:
        try:
            with np.load(path, allow_pickle=False) as stored:  # The zip format checks each array's CRC.
                if stored["start"].item() == self._start:
                    sums = zip(stored["digests"].tolist(), stored["sums"].tolist(), strict=True)
                    return dict(sums), float(stored["seconds"])
        except FileNotFoundError:
            pass
        except Exception:  # Damage shows in many ways, and all that it costs is time.
            log.warning("%s is damaged, so the reference is computed again.", path)
        return {}, 0.0


def _digest(example: Example) -> int:
    digest = hashlib.blake2b(example.bidirectional.to_bytes(4), digest_size=8)
    for values in (example.input_ids, example.target_ids, example.positions):
        digest.update(values.astype("<i4").tobytes())
    return int.from_bytes(digest.digest())
