"""Attention for a batch of sequences that each have one new token, and whose keys lie anywhere in a `KVCache`."""

import warnings
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from glmtune.core.batch import send
from glmtune.ops.attention.kv_cache import Slots
from glmtune.ops.attention.segments import Selection, Settings, batched_sdpa
from glmtune.ops.kernels import Draw, Kernel, Operation, Sizes

_MOST_HEADS_READ_IN_PLACE = 8
"""With more heads in a group, one copy of its keys costs less than reading them again for each head."""


class GatheredDecoding:
    """Copies each sequence's keys into a padded batch, for one call of SDPA."""

    def __init__(self, rows: Sequence[Slots], device: torch.device) -> None:
        """`rows` has the slots that each sequence attends to."""
        self._rows, self._device = rows, device
        self._lengths = np.array([len(row) for row in rows], dtype=np.int64)

    @cached_property
    def _padded(self) -> tuple[Tensor, Tensor]:
        """The slots, [sequences, keys], and which are real. Padding repeats a real one: unused memory may hold NaN."""
        is_real = np.arange(self._lengths.max()) < self._lengths[:, None]
        slots = np.repeat([[row[0]] for row in self._rows], is_real.shape[1], axis=1)
        slots[is_real] = np.concatenate(self._rows)
        return send(slots, self._device), send(is_real, self._device)

    def __call__(
        self, query: Tensor, keys: Tensor, values: Tensor, settings: Settings, selection: Selection | None = None
    ) -> Tensor:
        """Take [heads, sequences, size] queries and a layer of the cache. Return [sequences, heads, value size]."""
        slots, is_seen = self._padded
        if selection and slots.shape[1] > (most := selection.dense_length):
            places = selection.places.long()
            is_sparse = is_seen[:, most, None]
            slots = slots.gather(1, places.clamp(min=0)).where(is_sparse, slots[:, :most])
            is_seen = (places >= 0).where(is_sparse, is_seen[:, :most])
        # A group's heads are rows of one query: [sequences, groups, heads in a group, size].
        query = query.transpose(0, 1).unflatten(1, (len(keys), -1))
        keys, values = (
            each.index_select(1, slots.flatten()).unflatten(1, slots.shape).transpose(0, 1) for each in (keys, values)
        )
        is_seen, cap = is_seen[:, None, None], settings.softcap
        # SDPA's fallback for unequal sizes would copy the keys again, in float32.
        if cap is None and settings.sinks is None and keys.shape[-1] == values.shape[-1]:
            return batched_sdpa(query, keys, values, is_seen, False, settings).flatten(1, 2)
        # Scaled first, since the unscaled scores can overflow in half precision.
        scores = ((query * (settings.scale / (cap or 1))).transpose(0, 1) @ keys.transpose(0, 1).mT).float()
        scores = (scores if cap is None else scores.tanh_().mul_(cap)).transpose(0, 1).where(is_seen, -torch.inf)
        if settings.sinks is not None:
            sinks = settings.sinks.float().view(1, *query.shape[1:3], 1).expand(len(scores), -1, -1, -1)
            scores = torch.cat([scores, sinks], dim=-1)
        weights = scores.softmax(dim=-1)[..., : slots.shape[1]].to(values.dtype)
        return (weights.transpose(0, 1) @ values.transpose(0, 1)).transpose(0, 1).flatten(1, 2)


class InPlaceDecoding(GatheredDecoding):
    """Reads the keys where they are, with no padding: the scores are a sparse matrix of heads by slots."""

    def __init__(self, rows: Sequence[Slots], device: torch.device) -> None:
        super().__init__(rows, device)
        self._patterns: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {}

    def __call__(
        self, query: Tensor, keys: Tensor, values: Tensor, settings: Settings, selection: Selection | None = None
    ) -> Tensor:
        if selection:
            return super().__call__(query, keys, values, settings, selection)
        if (shape := (len(query), *keys.shape[:2])) not in self._patterns:
            self._patterns[shape] = self._pattern(*shape)
        pattern, owners = self._patterns[shape]
        bounds, cap = pattern.crow_indices(), settings.softcap
        queries, scale = query.transpose(0, 1).flatten(0, 1), settings.scale / (cap or 1)
        scores = torch.sparse.sampled_addmm(pattern, queries, keys.flatten(0, 1).T, beta=0, alpha=scale).values()
        if cap is not None:
            scores.tanh_().mul_(cap)
        most = torch.segment_reduce(scores, "max", offsets=bounds, unsafe=True)
        weights = scores.sub_(most.index_select(0, owners)).exp_()
        totals = torch.segment_reduce(weights, "sum", offsets=bounds, unsafe=True)
        if settings.sinks is not None:
            totals += (settings.sinks.repeat(query.shape[1]) - most).exp_()
        mixed = functional.embedding_bag(
            pattern.col_indices(), values.flatten(0, 1), bounds[:-1], mode="sum", per_sample_weights=weights
        )
        return mixed.div_(totals[:, None]).unflatten(0, (-1, len(query)))

    def _pattern(self, heads: int, groups: int, capacity: int) -> tuple[Tensor, Tensor]:
        """The scores that are needed, as [sequences x heads, groups x slots], and the row that each is in."""
        starts = (np.arange(heads) // (heads // groups) * capacity)[:, None]
        columns = torch.from_numpy(np.concatenate([(starts + np.sort(row)).ravel() for row in self._rows]))
        lengths = torch.from_numpy(self._lengths.repeat(heads))
        bounds, size = functional.pad(lengths.cumsum(0), (1, 0)), (len(lengths), groups * capacity)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            pattern = torch.sparse_csr_tensor(bounds, columns, torch.zeros(len(columns)), size, check_invariants=False)
        return pattern, torch.repeat_interleave(lengths.int())


DecodingKernel = Callable[[Sequence[Slots], torch.device], GatheredDecoding]


def _trial(kernel: DecodingKernel, draw: Draw, sizes: Sizes) -> list[Tensor]:
    query, keys, values = draw(4, 3, 16), draw(2, 50, 16), draw(2, 50, 8)
    attend = kernel([np.arange(30), np.array([7]), np.array([0, 1, 2, 49, 40])], query.device)
    cases = Settings(0.25), Settings(0.25, softcap=2.0, sinks=draw(4))
    return [attend(query, keys, values, settings) for settings in cases]


IN_PLACE: Kernel[DecodingKernel] = Kernel(
    "Attention in the cache",
    InPlaceDecoding,
    "cpu",
    {torch.float32: 1e-5},
    lambda device, sizes: all(heads <= _MOST_HEADS_READ_IN_PLACE for (heads,) in sizes),
)
DECODING: Operation[DecodingKernel] = Operation(GatheredDecoding, _trial, [IN_PLACE])
"""Its `sizes` hold the number of heads in a group."""
