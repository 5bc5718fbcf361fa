"""Reproduce the sample order of megatron-core's GPTDataset and BlendedDataset."""

import math
from array import array
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glmtune.core.errors import InputError
from glmtune.data.pretraining.streams import Documents, Ids

_BLOCK_ENTRIES = 1024
_BLOCKS_AT_ONCE = 1024
_BLEND_MARGIN = 1.005


class MegatronStream:
    def __init__(self, sequences: Documents, length: int, samples: int | None, seed: int) -> None:
        """Plan `samples` samples, or one epoch if None. Shuffling is lazy."""
        self._sequences, self._length, self._seed = sequences, length, seed
        tokens = sequences.tokens
        self.epochs = 1 if samples is None else max(-(-(samples * length + 1) // tokens), 1)
        self._count = (self.epochs * tokens - 1) // length
        self._before_last = ((self.epochs - 1) * tokens - 1) // length
        threshold = int(0.8 * ((tokens - 1) // length))
        self.separate_final_epoch = self.epochs > 1 and (samples or 0) - self._before_last < threshold
        self.entries = self.epochs * len(sequences.lengths)
        self._sample_dtype = np.dtype(np.uint32 if self._count < 2**32 - 2 else np.int64)

    def __len__(self) -> int:
        return self._count

    @property
    def index_bytes(self) -> int:
        return 4 * self.entries + 8 * self.entries // _BLOCK_ENTRIES + self._sample_dtype.itemsize * self._count

    def window(self, index: int) -> list[Ids]:
        order, shuffle = self.indices
        position = int(shuffle[index]) * self._length
        # Megatron stores where each sample begins. A total for each block of the order is enough to find it.
        block = int(np.searchsorted(self._block_ends, position, side="right"))
        first, position = block * _BLOCK_ENTRIES, position - (int(self._block_ends[block - 1]) if block else 0)
        ends = np.cumsum(self._sequences.lengths[order[first : first + _BLOCK_ENTRIES]])
        place = int(np.searchsorted(ends, position, side="right"))
        start = position - (int(ends[place - 1]) if place else 0)
        return self._sequences.pieces(map(int, order[first + place :]), start, self._length + 1)

    @cached_property
    def indices(self) -> tuple[NDArray[np.int32], NDArray[Any]]:
        """Megatron's document index and shuffle index."""
        random, count = np.random.RandomState(self._seed), len(self._sequences.lengths)
        order = np.tile(np.arange(count, dtype=np.int32), self.epochs)
        shuffle = np.arange(self._count, dtype=self._sample_dtype)
        for whole, cut in ((order, self.entries - count), (shuffle, self._before_last)):
            for part in (whole[:cut], whole[cut:]) if self.separate_final_epoch else (whole,):
                random.shuffle(part)
        return order, shuffle

    @cached_property
    def _block_ends(self) -> NDArray[np.int64]:
        order, step = self.indices[0], _BLOCK_ENTRIES * _BLOCKS_AT_ONCE
        parts = (self._sequences.lengths[order[start : start + step]] for start in range(0, len(order), step))
        sums = [np.add.reduceat(part, np.arange(0, len(part), _BLOCK_ENTRIES)) for part in parts]
        return np.cumsum(np.concatenate(sums))


class MegatronBlend:
    def __init__(
        self, parts: Sequence[Documents], weights: Sequence[float], length: int, samples: int | None, seed: int
    ) -> None:
        """Blend by `weights`, which need `samples`, or else one epoch of each part by size."""
        wanted: Sequence[int | None] = [samples] if len(parts) == 1 else [None] * len(parts)
        if weights:
            assert samples is not None
            weights = _normalised(weights)
            targets = [math.ceil(samples * weight) for weight in weights]
            wanted = [math.ceil(target * _BLEND_MARGIN) for target in targets]
        self.streams = [MegatronStream(part, length, count, seed) for part, count in zip(parts, wanted, strict=True)]
        sizes = [len(stream) for stream in self.streams]
        self._count = sum(targets) if weights else sum(sizes) if len(parts) == 1 else min(sum(sizes), samples or 2**63)
        self._weights = _normalised(weights or sizes) if self._count else []
        self._leaves_when_spent = samples is None
        self._sources, self._items, self._drawn = array("h"), array("q"), [0] * len(parts)

    def __len__(self) -> int:
        return self._count

    @property
    def index_bytes(self) -> int:
        return sum(stream.index_bytes for stream in self.streams) + 10 * self._count * (len(self.streams) > 1)

    def locate(self, index: int) -> tuple[int, int]:
        """Return a sample's part and its index there, replaying all earlier draws."""
        if len(self.streams) == 1:
            return 0, index
        drawn, sizes = self._drawn, [len(stream) for stream in self.streams]
        for at in range(len(self._sources), index + 1):
            errors = [
                -math.inf if self._leaves_when_spent and count == size else weight * max(at, 1) - count
                for weight, count, size in zip(self._weights, drawn, sizes, strict=True)
            ]
            source = errors.index(max(errors))
            if drawn[source] == sizes[source]:
                raise InputError(
                    f"Sample {at} of the blend is past the end of --data number {source + 1}, as in Megatron.",
                    "Give --data-weights, or lower --max-steps.",
                )
            self._sources.append(source)
            self._items.append(drawn[source])
            drawn[source] += 1
        return self._sources[index], self._items[index]


def _normalised(weights: Sequence[float]) -> list[float]:
    values = np.array(weights, dtype=np.float64)
    return (values / values.sum()).tolist()
