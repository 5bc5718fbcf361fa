"""Choose each step's examples from the recipe alone, so that resuming needs no saved position."""

from bisect import bisect_right
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from glmtune.core.errors import InputError

_PACKED_AT_ONCE = 1000


def steps_per_epoch(examples: int, batch_size: int) -> int:
    """Count an epoch's steps, including a short last one."""
    return -(-examples // batch_size)


def step_indices(step: int, examples: int, batch_size: int, seed: int | None) -> list[int]:
    """Return the example indices of a step, counted from 1. With no seed they are in order."""
    epoch, position = divmod(step - 1, steps_per_epoch(examples, batch_size))
    if seed is None:
        return list(range(examples)[position * batch_size : (position + 1) * batch_size])
    return _shuffled(examples, seed, epoch)[position * batch_size : (position + 1) * batch_size].tolist()


def first_epoch_neighbours(examples: int, batch_size: int, seed: int | None) -> NDArray[np.int64]:
    """For each example, the one before it in its step of the first epoch. A step's first example gets its last.

    An example that is alone in its step gets the one of the step before. With no seed they are in order.
    """
    places = np.arange(examples, dtype=np.int64)
    order = places if seed is None else _shuffled(examples, seed, 0)
    last = np.minimum(places + batch_size, examples) - 1
    neighbours = np.empty_like(order)
    neighbours[order] = order[np.where((places % batch_size == 0) & (last > places), last, places - 1)]
    return neighbours


def packs_of(lengths: list[int], most_tokens: int) -> list[list[int]]:
    """Group the examples' indices as LLaMA-Factory does: in each thousand, a pack takes the longest that still fits."""
    packs: list[list[int]] = []
    for first in range(0, len(lengths), _PACKED_AT_ONCE):
        left, room = sorted(range(len(lengths))[first : first + _PACKED_AT_ONCE], key=lengths.__getitem__), -1
        while left:
            if not (fitting := bisect_right(left, room, key=lengths.__getitem__)):
                packs.append([])
                fitting, room = len(left), most_tokens
            packs[-1].append(left.pop(fitting - 1))
            room -= lengths[packs[-1][-1]]
    return packs


def seeded(seed: int, *counts: int) -> np.random.RandomState:
    """Return a RandomState, whose stream (unlike Generator's) is stable across NumPy releases."""
    return np.random.RandomState([seed, *(word for count in counts for word in divmod(count, 2**32))])


def endless_shuffle(count: int, seed: int, source: int) -> Callable[[int], int]:
    """Return an index mapping that reshuffles `count` items every epoch."""
    order = lru_cache(maxsize=2)(lambda epoch: seeded(seed, source, epoch).permutation(count))
    return lambda index: int(order(index // count)[index % count])


def held_out_count(records: int, amount: float) -> int:
    """How many records are held out. `amount` is a fraction, or from 1 up a number of records."""
    return max(1, round(amount * records if amount < 1 else amount))


def held_out(records: int, fraction: float, seed: int) -> NDArray[np.bool_]:
    """Return the mask of held-out records. No dialogue is divided."""
    count = held_out_count(records, fraction)
    if count >= records:
        raise InputError(
            f"--eval-{'fraction' if fraction < 1 else 'size'} {fraction} of {records} records leaves none to train on.",
            "Lower it, or add records.",
        )
    held = np.zeros(records, dtype=np.bool_)
    held[np.random.RandomState(seed).permutation(records)[:count]] = True
    return held


@lru_cache(maxsize=1)
def _shuffled(examples: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.RandomState([seed, epoch % 2**32]).permutation(examples)
