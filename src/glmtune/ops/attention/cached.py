"""Attention that keeps its keys and values in a `KVCache`, and sees those of earlier passes."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glmtune.core.batch import Segment, send
from glmtune.ops.attention.decoding import DECODING, GatheredDecoding
from glmtune.ops.attention.kv_cache import CachePath, Slots
from glmtune.ops.attention.segments import MASKED_QUERIES, KeysValues, SegmentAttention, Selection, Settings

KEYS_IN_A_CALL = 2
"""A decoding call attends to at most this many times the cache's capacity, counting padding and shared keys."""


class CachedAttention(SegmentAttention):
    """Attention for one pass of generation. A segment sees the slots of its path, which earlier segments may fill.

    The one-token segments that open the micro-batch, which are the sequences being decoded, attend in one call.
    """

    def __init__(
        self,
        segments: Sequence[Segment],
        paths: Sequence[CachePath],
        device: torch.device,
        prefix: Sequence[KeysValues] = (),
    ) -> None:
        super().__init__(segments, prefix)
        self.paths, self._cache, self._device = paths, paths[0].cache, device
        own = [path.slots[-segment.length :] for segment, path in zip(segments, paths, strict=True)]
        self._own_slots = send(np.concatenate(own), device)
        # The P-tuning prefix is stored with a sequence's first token.
        before = (path.slots[: -len(new)] for path, new in zip(paths, own, strict=True)) if prefix else ()
        distinct = {slots[0]: slots for slots in before if len(slots) == self._prefix_length}
        self._prefix_slots = [send(slots, device) for slots in distinct.values()]
        self._decoded = sum(1 for _ in takewhile(lambda segment: segment.length == 1, segments))
        if self._decoded == 1 and _is_one_run(paths[0].slots):  # A view of the cache serves it.
            self._decoded = 0
        self._calls: dict[object, list[tuple[slice, GatheredDecoding]]] = {}
        self._places: dict[int, slice | Tensor] = {}

    @property
    def longest_path(self) -> int:
        return max(len(path.slots) for path in self.paths) - self._prefix_length

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, **named: Any) -> Tensor:
        selection: Selection | None = named.pop("selection", None)
        settings, query = Settings.of(query, **named), query.to(value.dtype)
        for slots in self._prefix_slots:
            self._cache.store(layer, slots, *(each.to(value.dtype) for each in self._prefix[layer]))
        held = self._cache.store(layer, self._own_slots, key.to(value.dtype), value)
        outputs = [
            attend(query[:, rows], *held, settings, selection and selection.of(rows))
            for rows, attend in self._decoding_calls(settings.window, len(query) // len(key), value.dtype)
        ]
        end = self._decoded
        for index, segment in enumerate(self.segments[end:], end):
            rows = slice(end, end := end + segment.length)
            keys, values = self._along_path(index, held)
            # Behind a longer cached prefix, the causal edge takes a mask. Blocks keep it from being quadratic.
            is_masked = segment.causal and keys.shape[1] > 2 * segment.length
            for start in range(rows.start, end, size := MASKED_QUERIES if is_masked else segment.length):
                block = slice(start, min(start + size, end))
                seen = keys.shape[1] - (end - block.stop)
                inputs = query[:, block], keys[:, :seen], values[:, :seen]
                chosen = selection and selection.of(block)
                outputs.append(self._attend_segment(*inputs, segment.causal, settings, chosen))
                self._masks.clear()
        return outputs[0].contiguous() if len(outputs) == 1 else torch.cat(outputs)

    def along_paths(
        self, layer: int, key: Tensor, value: Tensor, prefix: KeysValues | None = None
    ) -> Iterator[KeysValues]:
        held = self._cache.store(layer, self._own_slots, key, value)
        return (self._along_path(index, held) for index in range(len(self.segments)))

    def _along_path(self, index: int, held: KeysValues) -> KeysValues:
        if index not in self._places:
            slots = self.paths[index].slots
            self._places[index] = slice(slots[0], slots[-1] + 1) if _is_one_run(slots) else send(slots, self._device)
        if isinstance(places := self._places[index], slice):
            return held[0][:, places], held[1][:, places]
        return held[0].index_select(1, places), held[1].index_select(1, places)

    def _decoding_calls(
        self, window: int | None, heads_in_a_group: int, dtype: torch.dtype
    ) -> list[tuple[slice, GatheredDecoding]]:
        """The sequences of each call, with its kernel. Layers of one kind share them, and so their indices."""
        if self._decoded and (kind := (window, heads_in_a_group, dtype)) not in self._calls:
            seen = [self._in_window(path.slots, window) for path in self.paths[: self._decoded]]
            kernel = DECODING.choose(self._device, dtype, ((heads_in_a_group,),))
            size = KEYS_IN_A_CALL * self._cache.capacity // max(map(len, seen))
            parts = (slice(start, min(start + size, len(seen))) for start in range(0, len(seen), size))
            self._calls[kind] = [(rows, kernel(seen[rows], self._device)) for rows in parts]
        return self._calls[kind] if self._decoded else []

    def _in_window(self, slots: Slots, window: int | None) -> Slots:
        if not window or len(slots) <= self._prefix_length + window:
            return slots
        return np.concatenate([slots[: self._prefix_length], slots[-window:]])


def _is_one_run(slots: Slots) -> bool:
    return bool((np.diff(slots) == 1).all())
