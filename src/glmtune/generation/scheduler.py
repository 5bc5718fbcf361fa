"""Decide which requests run, and give their tokens slots in the cache. A common prefix gets its slots once."""

from collections import deque
from dataclasses import dataclass, field
from itertools import islice, pairwise

import numpy as np

from glmtune.generation.continuation import Chunk, Continuation, snapshot
from glmtune.generation.prefix_cache import Prefix, PrefixCache
from glmtune.generation.request import Request
from glmtune.methods.tuned import TunedModel
from glmtune.ops.attention.kv_cache import CachePath, Slots, snapshots_for

_FEWEST_PREFIXES, _PREFIXES_FOR_A_ROW = 256, 4
"""How many prefixes are kept at most. Each has its own list of slots, which the memory plan does not count."""
_WORTH_A_SNAPSHOT = 16
"""The fewest tokens that a snapshot of recurrent states must save."""


@dataclass(eq=False)
class Row:
    """A request in the generator, waiting or running."""

    request: Request
    model: TunedModel
    is_isolated: bool = False
    """Whether it shares no prefix and starts in a pass of its own, to show whether a failure was its own."""
    sequences: list[Continuation] = field(default_factory=list)
    """While it runs, its one sequence, or its beams."""
    slots: Slots = field(default_factory=lambda: np.zeros(0, dtype=np.int64))
    """All that it holds, of which the first `used` are filled."""
    used: int = 0

    @property
    def slots_needed(self) -> int:
        return self.model.prefix_length + self.request.cache_tokens

    @property
    def ids(self) -> list[int]:
        """The tokens that it resumes after. Beams start again, since none of their text has been shown."""
        return list(self.request.sampler.ids) if self.request.sampler else []

    @property
    def prefix(self) -> Prefix:
        return Prefix.of(id(self.model), self.request.prompt.bidirectional, self.request.inputs(self.ids))


class Scheduler:
    """Starts requests in their order of arrival, when a row is free and the cache has room for their longest reply."""

    def __init__(self, rows: int, capacity: int) -> None:
        self.waiting: deque[Row] = deque()
        self.running: list[Row] = []
        self.resize(rows, capacity)

    def resize(self, rows: int, capacity: int) -> None:
        """Replace the cache with an empty one. Running requests wait again."""
        if self.running:
            self.preempt(self.running)
        self.rows, self.capacity = rows, capacity
        self.prefixes = PrefixCache(capacity, max(_FEWEST_PREFIXES, _PREFIXES_FOR_A_ROW * rows), snapshots_for(rows))

    def schedule(self) -> None:
        """Give each running sequence, and as many waiting ones as fit, their chunks for the next step."""
        for row in self.running:
            self._extend(row)
        self._snapshots_left = snapshots_for(self.rows)
        while self.waiting and len(self.running) < self.rows:
            if not self.running and self.waiting[0].slots_needed > self.capacity:
                self.resize(self.rows, self.waiting[0].slots_needed)
            if not self._start(self.waiting[0]):
                break
            self.running.append(self.waiting.popleft())

    def keep_reply(self, row: Row) -> None:
        """Keep a row's prompt and reply as a prefix, which the dialogue's next turn may begin with."""
        if row.request.sampler and not row.is_isolated:
            path = row.sequences[0].path
            prefix = row.prefix.cut_to(len(path.slots) - row.model.prefix_length)
            kept = CachePath(path.cache, path.slots, snapshot(path.states))
            self.prefixes.keep(prefix, kept, has_snapshot=bool(path.states), is_reply=True)

    def remove(self, row: Row) -> None:
        if row.sequences:
            self.running.remove(row)
            self.prefixes.release(row.slots)
            row.sequences = []
        else:
            self.waiting.remove(row)

    def preempt(self, rows: list[Row]) -> None:
        """Put running rows first in the queue again, and forget all prefixes, which they may have half computed."""
        for row in rows[::-1]:
            self.remove(row)
            self.waiting.appendleft(row)
            if row.request.beam_search:
                row.request.beam_search.restart()
        self.prefixes.forget_all()

    def _extend(self, row: Row) -> None:
        parents = [sequence.path for sequence in row.sequences]
        for sequence, parent in zip(row.sequences, parents, strict=True):
            sequence.path = CachePath(parent.cache, np.append(parent.slots, row.slots[row.used]), dict(parent.states))
            sequence.uncached = [
                Chunk(row.request.generated_inputs(sequence.ids, len(sequence.ids) - 1), sequence.path)
            ]
            row.used += 1
        for parent in parents:  # So that each layer's old states are freed as the pass replaces them.
            parent.states.clear()

    def _start(self, row: Row) -> bool:
        request, prefix, learnt = row.request, row.prefix, row.model.prefix_length
        reusable = prefix.cut_to(len(prefix) - 1)  # The last token is computed for its logits.
        start, reused, states, forks = 0, row.slots[:0], None, set[int]()
        if not row.is_isolated:
            start, reused = self.prefixes.longest(reusable)
            if row.model.network.recurrent:
                common = start
                start, reused, states = self.prefixes.longest_snapshot(reusable)
                forks = self._forks(reusable, start, common)
        if (slots := self.prefixes.take(reused, row.slots_needed - len(reused))) is None:
            return False
        tokens, bidirectional, chunks = request.inputs(row.ids), prefix.bidirectional, []
        for first, end in pairwise(sorted({start, max(start, bidirectional), *forks, len(prefix)})):
            path = CachePath(self.prefixes.cache, slots[: learnt + end])
            chunks.append(Chunk(tokens[first:end], path, end > bidirectional, states, end in forks))
            states = path.states
            if not row.is_isolated and (end in forks or end == len(prefix)):
                self.prefixes.keep(prefix.cut_to(end), path, end in forks)
        self._snapshots_left -= len(forks)
        row.sequences, row.slots, row.used = [Continuation(row.ids, path, chunks)], slots, len(path.slots)
        request.cached_tokens = min(start, len(request.prompt))
        return True

    def _forks(self, prefix: Prefix, start: int, common: int) -> set[int]:
        """Where to keep recurrent states: the first and last places where a kept or waiting prompt branches off."""
        lengths = [common, *(prefix.in_common(row.prefix) for row in islice(self.waiting, 1, self.rows + 1))]
        worthwhile = sorted(length for length in lengths if length >= start + _WORTH_A_SNAPSHOT)
        return set((worthwhile[-1:] + worthwhile[:1])[: self._snapshots_left])
