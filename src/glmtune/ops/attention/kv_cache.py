"""The key-value cache of generation: a pool of slots, one for each token, which sequences can have in common."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Slots = NDArray[np.int64]
RecurrentStates = dict[int, tuple[Tensor, Tensor]]
"""By layer, a recurrent layer's convolution tail and state. The tensors are replaced, never changed."""


class KVCache:
    """Keys and values for `capacity` tokens. A layer's memory is allocated whole at its first use, and never moves."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}
        """By layer, the keys and the values, each [groups, slots, size]. The two sizes may differ."""

    def store(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Write [groups, tokens, size] keys and values to `slots`, without autograd. Return the whole layer."""
        if layer not in self.layers:
            self.layers[layer] = self._allocate(keys), self._allocate(values)
        all_keys, all_values = self.layers[layer]
        return all_keys.index_copy_(1, slots, keys), all_values.index_copy_(1, slots, values)

    def _allocate(self, like: Tensor) -> Tensor:
        return like.new_empty(len(like), self.capacity, like.shape[2])


@dataclass(frozen=True, eq=False)
class CachePath:
    """Where a cache holds all that a segment sees."""

    cache: KVCache
    slots: Slots
    """Those of the P-tuning prefix, then of the earlier tokens, then of the segment's own, which the pass fills."""
    states: RecurrentStates = field(default_factory=dict)
    """The states that the segment starts from, if not its parent's. The pass leaves the final ones here."""


def snapshots_for(sequences: int) -> int:
    """How many prefixes' recurrent states are kept for reuse, beside those of a batch of `sequences`."""
    return sequences // 4 + 1
