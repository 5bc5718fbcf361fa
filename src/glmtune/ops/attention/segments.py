"""The attention mask: a token sees the P-tuning prefix, its segment's ancestors, and its own segment."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from glmtune.core.batch import Segment
from glmtune.ops.attention.kv_cache import KVCache

# cuDNN, the first choice on recent GPUs, compiles for 0.13 s at each new length.
_ALL_BUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

KeysValues = tuple[Tensor, Tensor]
"""Keys and values, each [groups, tokens, head size]."""

Attention = Callable[..., Tensor]
"""A function with the signature of `SegmentAttention.__call__`."""


class SegmentAttention:
    """Attention for one micro-batch, called by every layer.

    Without `caches` it has no side effects, as gradient checkpointing requires. A segment that has a cache attends
    to it and appends to it.
    """

    def __init__(
        self,
        segments: Sequence[Segment],
        prefix: Sequence[KeysValues] = (),
        caches: Mapping[int, KVCache] | None = None,
        target_device: torch.device | None = None,
    ) -> None:
        """`target_device` is the device to choose kernels for, if the tensors are elsewhere, as in a dry run."""
        self._target_device = target_device
        self.segments = segments
        self._prefix = prefix
        self._prefix_length = prefix[0][0].shape[1] if prefix else 0
        self.caches = caches or {}
        # The backward pass keeps every mask it was given, so layers share them.
        self._masks: dict[tuple[int, int, int | None, torch.dtype], Tensor] = {}

    def __call__(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        scale: float | None = None,
        dropout: float = 0.0,
        window: int | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        """Take [heads or groups, tokens, head size] inputs, and return [tokens, heads, head size]."""
        dtype = value.dtype  # Under autocast, RoPE may have upcast the other two.
        lengths = [segment.length for segment in self.segments]
        # One split has one backward node; a slice for each segment would each allocate a full-size gradient.
        queries, keys, values = (tensor.to(dtype).split(lengths, dim=1) for tensor in (query, key, value))
        prefix = (self._prefix[layer][0].to(dtype), self._prefix[layer][1].to(dtype)) if self._prefix else None

        seen: list[KeysValues] = []
        outputs = []
        for index, segment in enumerate(self.segments):
            cache = self.caches.get(index)
            before = prefix if segment.parent is None else seen[segment.parent]
            visible = keys[index], values[index]
            if before is not None and not (cache and cache.length(layer)):
                visible = torch.cat([before[0], visible[0]], dim=1), torch.cat([before[1], visible[1]], dim=1)
            if cache:
                visible = cache.append(layer, *visible)
            seen.append(visible)
            output = self._attend(queries[index], *visible, segment.causal, scale, dropout, window, softcap)
            outputs.append(output.transpose(0, 1))
        return torch.cat(outputs)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        causal: bool,
        scale: float | None,
        dropout: float,
        window: int | None,
        softcap: float | None,
    ) -> Tensor:
        """Attend for one segment. Its tokens are the last keys, so a causal mask is aligned bottom right."""
        own, total = query.shape[1], key.shape[1]
        earlier = total - own
        if window is not None and total - self._prefix_length <= window:
            window = None
        if softcap is not None:
            mask = self._causal_mask(own, total, window, query) if causal else None
            return _soft_capped(query, key, value, mask, scale, dropout, softcap)
        if own == 1:  # Decoding: a group's heads are rows of one query, so that the cache is read in place.
            mask = None if window is None or not causal else self._causal_mask(own, total, window, query)
            return _sdpa(_by_group(query, key), key, value, mask, False, scale, dropout).reshape(len(query), 1, -1)
        # On CUDA, grouped keys with a mask, in float32 or on an older GPU fall back to the quadratic kernel.
        if (self._target_device or query.device).type != "cpu":
            key, value = _repeat_kv(key, query), _repeat_kv(value, query)
        if not causal:
            return _sdpa(query, key, value, None, False, scale, dropout)
        if window is None and earlier <= own:
            # SDPA's own causal mask is aligned top left. Padded queries shift it for less work than a mask,
            # and keep memory linear in a long example behind a short prefix.
            shifted = functional.pad(query, (0, 0, earlier, 0)) if earlier else query
            return _sdpa(shifted, key, value, None, True, scale, dropout)[:, earlier:]
        return _sdpa(query, key, value, self._causal_mask(own, total, window, query), False, scale, dropout)

    def _causal_mask(self, own: int, total: int, window: int | None, like: Tensor) -> Tensor:
        """Return an additive [own, total] mask. A sliding window never hides the prefix."""
        shape = own, total, window, like.dtype
        if shape not in self._masks:
            columns = torch.arange(total, device=like.device)
            rows = columns[total - own :, None]
            hidden = columns > rows
            if window is not None:
                hidden |= (columns <= rows - window) & (columns >= self._prefix_length)
            self._masks[shape] = like.new_zeros(own, total).masked_fill_(hidden, -torch.inf)
        return self._masks[shape]


def visible_rows(segments: Sequence[Segment], prefix_length: int) -> list[NDArray[np.int64]]:
    """Return the indices of the keys that each segment sees, its own last. The prefix is numbered first."""
    seen: list[NDArray[np.int64]] = []
    end = prefix_length
    for segment in segments:
        before = np.arange(prefix_length, dtype=np.int64) if segment.parent is None else seen[segment.parent]
        seen.append(np.concatenate([before, np.arange(end, end := end + segment.length)]))
    return seen


def _sdpa(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float | None, dropout: float
) -> Tensor:
    grouped = key.shape[0] != query.shape[0]
    with sdpa_kernel(_ALL_BUT_CUDNN) if query.is_cuda else nullcontext():
        return functional.scaled_dot_product_attention(
            query[None], key[None], value[None], mask, dropout, causal, scale=scale, enable_gqa=grouped
        ).squeeze(0)


def _soft_capped(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None, dropout: float, cap: float
) -> Tensor:
    """Attend with soft-capped scores. No fused kernel does that, so all the scores are materialised."""
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    by_head = (*query.shape[:2], -1)
    # Scaled first, since the unscaled scores can overflow in half precision.
    scores = torch.tanh((_by_group(query * (scale / cap), key) @ key.mT).view(by_head)) * cap
    if mask is not None:
        scores = scores + mask
    weights = functional.dropout(scores.softmax(dim=-1, dtype=torch.float32).to(value.dtype), dropout)
    return (_by_group(weights, value) @ value).view(by_head)


def _by_group(heads: Tensor, groups: Tensor) -> Tensor:
    """Reshape [heads, tokens, size] to [groups, heads in a group x tokens, size]."""
    return heads.reshape(len(groups), -1, heads.shape[-1])


def _repeat_kv(groups: Tensor, query: Tensor) -> Tensor:
    # Not repeat_interleave: its backward pass adds in no fixed order on CUDA.
    return groups[:, None].expand(-1, query.shape[0] // groups.shape[0], -1, -1).flatten(0, 1)
