"""Which of the cache's slots are in use, and which prefixes the others still hold."""

from bisect import bisect_left, insort
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from glmtune.ops.attention.kv_cache import CachePath, KVCache, RecurrentStates, Slots

_NO_SLOTS: Slots = np.zeros(0, dtype=np.int64)


@dataclass(frozen=True, order=True)
class Prefix:
    """All that decides the keys and values of a sequence's first tokens. In sorted order, like ones are neighbours."""

    model: int
    bidirectional: int
    token_bytes: int
    tokens: bytes

    @classmethod
    def of(cls, model: int, bidirectional: int, tokens: NDArray[np.int32]) -> "Prefix":
        return cls(model, bidirectional, tokens[0].nbytes, tokens.tobytes())

    def __len__(self) -> int:
        return len(self.tokens) // self.token_bytes

    def cut_to(self, length: int) -> "Prefix":
        return Prefix(self.model, self.bidirectional, self.token_bytes, self.tokens[: length * self.token_bytes])

    def in_common(self, other: "Prefix") -> int:
        """How many leading tokens have the same keys and values in both."""
        if (self.model, self.bidirectional) != (other.model, other.bidirectional):
            return 0
        size = min(len(self.tokens), len(other.tokens))
        differs = np.frombuffer(self.tokens, np.uint8, size) != np.frombuffer(other.tokens, np.uint8, size)
        length = (int(differs.argmax()) if differs.any() else size) // self.token_bytes
        return length if length >= self.bidirectional else 0  # Each of those tokens depends on them all.


class PrefixCache:
    """Lends out the slots of a `KVCache`. Prefixes stay in it, the least recently used giving way when room is needed.

    A recurrent model can resume only from a snapshot of its states, so there a prefix is reused only if it has one.
    """

    def __init__(self, capacity: int, most_prefixes: int, most_snapshots: int) -> None:
        self.cache = KVCache(capacity)
        self._most_prefixes, self._most_snapshots = most_prefixes, most_snapshots
        self._users = np.zeros(capacity, dtype=np.int32)  # For each slot, how many running requests need it.
        self._keepers = np.zeros(capacity, dtype=np.int32)  # And how many kept prefixes have it.
        self._kept: dict[Prefix, Slots] = {}  # The least recently used first.
        self._sorted: list[Prefix] = []
        self._snapshots: dict[Prefix, RecurrentStates] = {}

    def longest(self, wanted: Prefix) -> tuple[int, Slots]:
        """The most tokens of `wanted` that are kept, and their slots, after those of any P-tuning prefix."""
        place = bisect_left(self._sorted, wanted)
        neighbours = [each for each in self._sorted[max(place - 1, 0) : place + 1] if each.model == wanted.model]
        if not neighbours:
            return 0, _NO_SLOTS
        best = max(neighbours, key=wanted.in_common)
        length, slots = wanted.in_common(best), self._kept[best]
        return length, slots[: len(slots) - len(best) + length]

    def longest_snapshot(self, wanted: Prefix) -> tuple[int, Slots, RecurrentStates | None]:
        """Like `longest`, among the prefixes that have a snapshot, which it also returns."""
        best = max((each for each in self._snapshots if wanted.in_common(each) == len(each)), key=len, default=None)
        if best is None:
            return 0, _NO_SLOTS, None
        self._kept[best], self._snapshots[best] = self._kept.pop(best), self._snapshots.pop(best)  # Now the latest.
        return len(best), self._kept[best], self._snapshots[best]

    def take(self, reused: Slots, count: int) -> Slots | None:
        """Hold `reused` and `count` new slots until `release`. Return them all, or None if there is no room."""
        self._users[reused] += 1
        if np.count_nonzero(self._users == 0) < count:
            self.release(reused)
            return None
        missing = count - np.count_nonzero((self._users | self._keepers) == 0)
        for prefix in list(self._kept) if missing > 0 else ():
            if missing > 0 and not self._users[self._kept[prefix]].all():
                slots = self._forget(prefix)
                missing -= np.count_nonzero((self._users[slots] | self._keepers[slots]) == 0)
        # The lowest, so that a CPU touches no more memory than it must.
        new = np.flatnonzero((self._users | self._keepers) == 0)[:count]
        self._users[new] += 1
        return np.concatenate([reused, new])

    def release(self, slots: Slots) -> None:
        self._users[slots] -= 1

    def keep(self, prefix: Prefix, path: CachePath, has_snapshot: bool = False, is_reply: bool = False) -> None:
        """Remember where `prefix` is. Its slots and states must be filled before any sequence that reuses them runs."""
        if prefix in self._kept:
            if prefix in self._snapshots and not has_snapshot:
                return
            self._forget(prefix)
        self._kept[prefix] = path.slots
        self._keepers[path.slots] += 1
        insort(self._sorted, prefix)
        if has_snapshot:
            if len(self._snapshots) == self._most_snapshots:
                del self._snapshots[next(iter(self._snapshots))]
            new = {prefix: path.states}
            # Most replies are never continued, so theirs must not push out those that prompts have in common.
            self._snapshots = new | self._snapshots if is_reply else self._snapshots | new
        if len(self._kept) > self._most_prefixes:
            self._forget(next(iter(self._kept)))

    def forget_all(self) -> None:
        self._kept, self._sorted, self._snapshots = {}, [], {}
        self._keepers[:] = 0

    def _forget(self, prefix: Prefix) -> Slots:
        del self._sorted[bisect_left(self._sorted, prefix)]
        self._snapshots.pop(prefix, None)
        self._keepers[slots := self._kept.pop(prefix)] -= 1
        return slots
