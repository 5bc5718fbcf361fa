"""The attention mask: a token sees the P-tuning prefix, its segment's ancestors, and its own segment."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from glmtune.compat.torch import is_fake
from glmtune.core.batch import Segment
from glmtune.ops.attention.kv_cache import CachePath

# cuDNN, the first choice on recent GPUs, compiles for 0.13 s at each new length.
_ALL_BUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
MASKED_QUERIES = 1024
"""Under a window or a selection, queries attend in blocks of this many, so that no mask is quadratic in the length."""
SCORES_AT_ONCE = 2**25
"""Where no kernel avoids a mask or the scores, a block of queries has at most this many of their elements."""
_FEWEST_QUERIES = 16
_ALIGNMENT = 8
"""The fused kernels on a GPU need a head size that is a multiple of this."""

KeysValues = tuple[Tensor, Tensor]
"""Keys and values, each [groups, tokens, head size]."""

Attention = Callable[..., Tensor]
"""A function with the signature of `SegmentAttention.__call__`."""

_Masks = dict[tuple[int, int, int | None, int, torch.dtype], Tensor]


class Selection(NamedTuple):
    """The keys that each token attends to, in sparse attention."""

    places: Tensor
    """[tokens, budget]: places along the token's path from the root of the tree. An unused entry is -1."""
    dense_length: int
    """On a path of up to this many tokens every key is chosen, so the places are not read."""

    def of(self, tokens: slice) -> "Selection":
        return Selection(self.places[tokens], self.dense_length)


class Settings(NamedTuple):
    scale: float
    dropout: float = 0.0
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    """A score for each head, which joins the softmax and has no value."""

    @classmethod
    def of(cls, query: Tensor, scale: float | None = None, **others: Any) -> "Settings":
        return cls(query.shape[-1] ** -0.5 if scale is None else scale, **others)


class SegmentAttention:
    """Attention for one micro-batch, called by every layer. It has no side effects, as checkpointing requires."""

    paths: Sequence[CachePath] = ()
    """In generation, each segment's place in the cache."""

    def __init__(
        self,
        segments: Sequence[Segment],
        prefix: Sequence[KeysValues] = (),
        target_device: torch.device | None = None,
    ) -> None:
        """`target_device` is the device to choose kernels for, if the tensors are elsewhere, as in a dry run."""
        self._target_device = target_device
        self.segments = segments
        self._prefix = prefix
        self._prefix_length = prefix[0][0].shape[1] if prefix else 0
        # The backward pass keeps every mask it was given, so layers share them.
        self._masks: _Masks = {}

    @property
    def longest_path(self) -> int:
        """The most tokens that any token sees, without the P-tuning prefix."""
        ends: list[int] = []
        for segment in self.segments:
            ends.append(segment.length + (0 if segment.parent is None else ends[segment.parent]))
        return max(ends)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, **named: Any) -> Tensor:
        """Take [heads or groups, tokens, head size] inputs, and return [tokens, heads, the values' head size].

        The `named` arguments are a `selection`, and any of the fields of `Settings`.
        """
        selection: Selection | None = named.pop("selection", None)
        dtype, settings = value.dtype, Settings.of(query, **named)  # Under autocast, RoPE may have upcast the others.
        prefix = (self._prefix[layer][0].to(dtype), self._prefix[layer][1].to(dtype)) if self._prefix else None
        queries = query.to(dtype).split([segment.length for segment in self.segments], dim=1)
        outputs, end = [], 0
        paths = self.along_paths(layer, key.to(dtype), value, prefix)
        for segment, own, visible in zip(self.segments, queries, paths, strict=True):
            rows = slice(end, end := end + segment.length)
            chosen = selection and selection.of(rows)
            outputs.append(self._attend_segment(own, *visible, segment.causal, settings, chosen))
        return torch.cat(outputs)

    def along_paths(
        self, layer: int, key: Tensor, value: Tensor, prefix: KeysValues | None = None
    ) -> Iterator[KeysValues]:
        """Yield each segment's keys and values behind its ancestors'. A cache would keep them under `layer`."""
        lengths = [segment.length for segment in self.segments]
        # One split has one backward node; a slice for each segment would each allocate a full-size gradient.
        keys, values = key.split(lengths, dim=1), value.split(lengths, dim=1)
        seen: list[KeysValues] = []
        for index, segment in enumerate(self.segments):
            before = prefix if segment.parent is None else seen[segment.parent]
            visible = keys[index], values[index]
            if before is not None:
                visible = torch.cat([before[0], visible[0]], dim=1), torch.cat([before[1], visible[1]], dim=1)
            seen.append(visible)
            yield visible

    def _attend_segment(
        self, query: Tensor, key: Tensor, value: Tensor, causal: bool, settings: Settings, selection: Selection | None
    ) -> Tensor:
        if selection and key.shape[1] > selection.dense_length:
            return self._attend_to_chosen(query, key, value, selection.places, settings).transpose(0, 1)
        return self._attend(query, key, value, causal, settings).transpose(0, 1)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, causal: bool, settings: Settings) -> Tensor:
        """Attend for one segment. Its tokens are the last keys, so a causal mask is aligned bottom right."""
        own, total, spared = query.shape[1], key.shape[1], self._prefix_length
        window = self._window(total, causal, settings)
        if window and own > (size := max(window, MASKED_QUERIES)):
            keys, values = (_in_windows(each, own, size, window, spared) for each in (key, value))
            blocks = zip(query.split(size, dim=1), keys, values, strict=True)
            return torch.cat([self._attend(*block, causal, settings) for block in blocks], dim=1)
        # No fused kernel caps the scores, and the CPU's has no dropout.
        has_scores = own > 1 and (settings.softcap is not None or (settings.dropout and self._is_for_cpu(query)))
        size = max(SCORES_AT_ONCE // (total * (2 * len(query) if has_scores else 1)), _FEWEST_QUERIES)
        if has_scores or (own > size and causal and (window or total > 2 * own)):
            return self._attend_in_blocks(query, key, value, causal, settings, size)
        return self._attend_at_once(query, key, value, causal, settings, self._masks)

    def _attend_in_blocks(
        self, query: Tensor, key: Tensor, value: Tensor, causal: bool, settings: Settings, size: int
    ) -> Tensor:
        """Take `size` queries at a time. The backward pass recomputes each block, so no mask or score is kept."""

        def attend(queries: Tensor, key: Tensor, value: Tensor, seen: int) -> Tensor:
            return self._attend_at_once(queries, key[:, :seen], value[:, :seen], causal, settings, {})

        outputs, end = [], key.shape[1] - query.shape[1]
        if is_fake(query) and (skipped := query.shape[1] - 2 * size) > 0:  # The last blocks take the most memory.
            outputs.append(value.new_empty(len(query), skipped, value.shape[-1]))
            query, end = query[:, skipped:], end + skipped
        for queries in query.split(size, dim=1):
            end += queries.shape[1]
            block, is_training = (queries, key, value, end if causal else key.shape[1]), torch.is_grad_enabled()
            outputs.append(checkpoint(attend, *block, use_reentrant=False) if is_training else attend(*block))
        return torch.cat(outputs, dim=1)

    def _attend_at_once(
        self, query: Tensor, key: Tensor, value: Tensor, causal: bool, settings: Settings, masks: _Masks
    ) -> Tensor:
        own, total, spared = query.shape[1], key.shape[1], self._prefix_length
        window = self._window(total, causal, settings)
        if settings.softcap is not None or own == 1:
            is_masked = causal and (own > 1 or window)
            mask = _causal_mask(masks, own, total, window, spared, query) if is_masked else None
            return _attend_in_place(query, key, value, mask, settings)
        size = value.shape[-1]
        query, key, value = self._for_fused_kernel(query, key, value, settings)
        spared, total = spared + key.shape[1] - total, key.shape[1]
        if not causal:
            output = _sdpa(query, key, value, None, False, settings)
        elif window is None and (earlier := total - own) <= own:
            # SDPA's own causal mask is aligned top left. Padded queries shift it for less work than a mask,
            # and keep memory linear in a long example behind a short prefix.
            shifted = functional.pad(query, (0, 0, earlier, 0)) if earlier else query
            output = _sdpa(shifted, key, value, None, True, settings)[:, earlier:]
        else:
            output = _sdpa(query, key, value, _causal_mask(masks, own, total, window, spared, query), False, settings)
        return output if output.shape[-1] == size else output[..., :size]

    def _attend_to_chosen(
        self, query: Tensor, key: Tensor, value: Tensor, places: Tensor, settings: Settings
    ) -> Tensor:
        """Sparse attention for one segment. The backward pass builds each block's mask again, so none is kept."""
        assert not self._prefix and settings.sinks is None and settings.softcap is None and settings.window is None
        own, earlier, size = query.shape[1], key.shape[1] - query.shape[1], value.shape[-1]
        if own == 1:
            return _attend_in_place(query, key, value, _mask_of(places, key), settings)
        query, key, value = self._for_fused_kernel(query, key, value, settings)

        def attend(queries: Tensor, key: Tensor, value: Tensor, places: Tensor, seen: int) -> Tensor:
            return _sdpa(queries, key[:, :seen], value[:, :seen], _mask_of(places, key[:, :seen]), False, settings)

        outputs = []
        for queries, chosen in zip(query.split(MASKED_QUERIES, dim=1), places.split(MASKED_QUERIES), strict=True):
            block = queries, key, value, chosen, (earlier := earlier + len(chosen))
            is_training = torch.is_grad_enabled()
            outputs.append(checkpoint(attend, *block, use_reentrant=False) if is_training else attend(*block))
        return torch.cat(outputs, dim=1)[..., :size]

    def _for_fused_kernel(self, query: Tensor, key: Tensor, value: Tensor, settings: Settings) -> Sequence[Tensor]:
        """Reshape the inputs so that SDPA does not fall back to its quadratic kernel. Sinks become the first key."""
        if settings.sinks is not None:
            query, key, value = _with_sink_key(query, key, value, settings.sinks.float() / settings.scale)
        query, key, value = of_one_size(query, key, value)
        # On CUDA, grouped keys with a mask, in float32 or on an older GPU fall back too.
        if not self._is_for_cpu(query):
            key, value = _repeat_kv(key, query), _repeat_kv(value, query)
        return query, key, value

    def _is_for_cpu(self, query: Tensor) -> bool:
        return (self._target_device or query.device).type == "cpu"

    def _window(self, keys: int, causal: bool, settings: Settings) -> int | None:
        """The sliding window, if it hides any of this many keys."""
        return settings.window if causal and settings.window and keys - self._prefix_length > settings.window else None


def _causal_mask(masks: _Masks, own: int, total: int, window: int | None, spared: int, like: Tensor) -> Tensor:
    """Return an additive [own, total] mask, kept in `masks`. A sliding window never hides the first `spared` keys."""
    shape = own, total, window, spared, like.dtype
    if shape not in masks:
        columns = torch.arange(total, device=like.device)
        rows = columns[total - own :, None]
        hidden = columns > rows
        if window is not None:
            hidden |= (columns <= rows - window) & (columns >= spared)
        masks[shape] = like.new_zeros(own, total).masked_fill_(hidden, -torch.inf)
    return masks[shape]


def visible_rows(segments: Sequence[Segment], prefix_length: int) -> list[NDArray[np.int64]]:
    """Return the indices of the keys that each segment sees, its own last. The prefix is numbered first."""
    seen: list[NDArray[np.int64]] = []
    end = prefix_length
    for segment in segments:
        before = np.arange(prefix_length, dtype=np.int64) if segment.parent is None else seen[segment.parent]
        seen.append(np.concatenate([before, np.arange(end, end := end + segment.length)]))
    return seen


def of_one_size(*heads: Tensor) -> Sequence[Tensor]:
    """Pad queries, keys and values with zeros to one head size, which the fused kernels need."""
    sizes = {each.shape[-1] for each in heads}
    if len(sizes) == 1:
        return heads
    size = _aligned(max(sizes))
    return [each if each.shape[-1] == size else functional.pad(each, (0, size - each.shape[-1])) for each in heads]


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _with_sink_key(query: Tensor, key: Tensor, value: Tensor, products: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Put a key first whose value is zero, and whose product with each of a head's queries is `products[head]`."""
    size, extra = key.shape[-1], _aligned(key.shape[-1] + 2) - key.shape[-1]
    # A second column holds what half precision rounds off the first.
    rounded = products.to(query.dtype)
    columns = torch.stack([rounded, (products - rounded).detach().to(query.dtype)], dim=-1)
    columns = functional.pad(columns, (0, extra - 2))[:, None].expand(-1, query.shape[1], -1)
    sink = functional.pad(key.new_ones(len(key), 1, extra), (size, 0))
    key = torch.cat([sink, functional.pad(key, (0, extra))], dim=1)
    return torch.cat([query, columns], dim=-1), key, functional.pad(value, (0, 0, 1, 0))


def _in_windows(seen: Tensor, own: int, size: int, window: int, spared: int) -> Iterator[Tensor]:
    """For each block of `size` queries, the keys or values that it sees: the prefix, a window's worth, and its own."""
    prefix, before, rest = seen.split([spared, seen.shape[1] - spared - own, own], dim=1)
    for block in rest.split(size, dim=1):
        yield torch.cat([prefix, before[:, max(before.shape[1] - window + 1, 0) :], block], dim=1)
        before = block


def _mask_of(places: Tensor, key: Tensor) -> Tensor:
    """Return an additive [queries, keys] mask that shows only the keys at `places`."""
    total = key.shape[1]
    # Unused entries fall in a spare column. Aligned rows save SDPA a copy on a GPU.
    mask = key.new_full((len(places), _aligned(total + 1)), -torch.inf)
    return mask.scatter_(1, places.long().remainder(total + 1), 0.0)[:, :total]


def _sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, settings: Settings) -> Tensor:
    return batched_sdpa(query[None], key[None], value[None], mask, causal, settings).squeeze(0)


def batched_sdpa(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, settings: Settings
) -> Tensor:
    """SDPA on [batch, heads or groups, tokens, head size] inputs. Of `settings`, it applies the scale and dropout."""
    grouped = key.shape[1] != query.shape[1]
    with sdpa_kernel(_ALL_BUT_CUDNN) if query.is_cuda else nullcontext():
        return functional.scaled_dot_product_attention(
            query, key, value, mask, settings.dropout, causal, scale=settings.scale, enable_gqa=grouped
        )


def _attend_in_place(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, settings: Settings) -> Tensor:
    """Attend without copying the keys: a group's heads are rows of one query. All the scores may be materialised.

    This is for one query, whose keys are in a cache, and for soft-capped scores, which no fused kernel computes.
    """
    by_head, cap = (*query.shape[:2], -1), settings.softcap
    if cap is None and settings.sinks is None:
        return _sdpa(_by_group(query, key), key, value, mask, False, settings).reshape(by_head)
    # Scaled first, since the unscaled scores can overflow in half precision.
    scores = (_by_group(query * (settings.scale / (cap or 1)), key) @ key.mT).view(by_head)
    if cap is not None:
        scores = torch.tanh(scores) * cap
    if mask is not None:
        scores = scores + mask
    if settings.sinks is None:
        weights = scores.softmax(dim=-1, dtype=torch.float32)
    else:
        sinks = settings.sinks.float()[:, None, None].expand(*by_head)
        weights = torch.cat([sinks, scores.float()], dim=-1).softmax(dim=-1)[..., 1:]
    weights = functional.dropout(weights.to(value.dtype), settings.dropout)
    return (_by_group(weights, value) @ value).view(by_head)


def _by_group(heads: Tensor, groups: Tensor) -> Tensor:
    """Reshape [heads, tokens, size] to [groups, heads in a group x tokens, size]."""
    return heads.reshape(len(groups), -1, heads.shape[-1])


def _repeat_kv(groups: Tensor, query: Tensor) -> Tensor:
    # Not repeat_interleave: its backward pass adds in no fixed order on CUDA.
    return groups[:, None].expand(-1, query.shape[0] // groups.shape[0], -1, -1).flatten(0, 1)
