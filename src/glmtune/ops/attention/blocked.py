"""`SegmentAttention` on a CPU, for examples of ordinary length: a block of queries at a time, by plain matmuls.

Up to 512 keys, SDPA's CPU kernel also computes the half of the scores that the causal edge hides. It would keep its
output too, and a copy of the keys and values that a segment shares.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from glmtune.compat.torch import softmax_backward
from glmtune.core.batch import Segment
from glmtune.ops.attention.segments import KeysValues, SegmentAttention, visible_rows

_MOST_KEYS = 1024
"""With more keys than this, a block's scores leave the cache and SDPA is faster."""
QUERIES_IN_A_BLOCK = 64


Moves = list[tuple[slice, slice]]
"""Pairs of rows in the path buffer, and the same rows among the P-tuning prefix and the tokens."""


@dataclass(frozen=True)
class _Span:
    """Queries that see the first `keys` rows of the path: a buffer with the keys from the tree's root to them."""

    queries: range
    keys: int
    causal: bool
    entering: Moves
    """The keys that the span before this one did not see."""
    leaving: Moves
    """The keys that the span after this one does not see."""

    def blocks(self) -> Iterator[tuple[slice, int]]:
        """Cut the queries into blocks, each with how many of the keys it sees."""
        end = self.queries.stop
        count = -(-len(self.queries) // QUERIES_IN_A_BLOCK)
        size = -(-len(self.queries) // count)
        for start in self.queries[::size]:
            stop = min(start + size, end)
            yield slice(start, stop), self.keys - (end - stop) * self.causal


class BlockedAttention(SegmentAttention):
    def __init__(self, segments: Sequence[Segment], prefix: Sequence[KeysValues], **settings: Any) -> None:
        super().__init__(segments, prefix, **settings)
        self.spans = _spans(segments, self._prefix_length)
        self._most_keys = max(span.keys for span in self.spans)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, **settings: Any) -> Tensor:
        has_window = self._most_keys - self._prefix_length > (settings.get("window") or _MOST_KEYS)
        is_special = any(settings.get(name) is not None for name in ("softcap", "sinks", "selection"))
        if self._most_keys > _MOST_KEYS or has_window or settings.get("dropout") or is_special:
            return super().__call__(layer, query, key, value, **settings)
        if self._prefix:
            key, value = (torch.cat(pair, dim=1) for pair in zip(self._prefix[layer], (key, value), strict=True))
        # A group's heads share their keys, so they are rows of one matmul: [groups, tokens, heads in a group, size].
        grouped = query.unflatten(0, (len(key), -1)).transpose(1, 2)
        mixed = _Blocked.apply(grouped, key, value, self.spans, settings.get("scale") or query.shape[-1] ** -0.5)
        return mixed.transpose(0, 1).flatten(1, 2)


class _Blocked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, spans: list[_Span], scale: float) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.spans, ctx.scale = spans, scale
        groups, tokens, heads, _ = query.shape
        mixed, edge = query.new_empty(tokens, groups, heads, value.shape[-1]).transpose(0, 1), _causal_edge(query)
        for span, keys, values in _along_the_path(spans, key, value):
            for rows, seen in span.blocks():
                weights = _weights(query[:, rows], keys[:, :seen], scale, edge if span.causal else None)
                mixed[:, rows] = torch.bmm(weights, values[:, :seen]).unflatten(1, (-1, heads))
        return mixed

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        query, key, value = ctx.saved_tensors
        edge = _causal_edge(query)
        grad_query, grad_key, grad_value = torch.empty_like(query), torch.zeros_like(key), torch.zeros_like(value)
        grad_keys, grad_values = _path(ctx.spans, key).zero_(), _path(ctx.spans, value).zero_()
        for span, keys, values in _along_the_path(ctx.spans, key, value):
            for rows, seen in span.blocks():
                queries, grad_mixed = query[:, rows].contiguous(), gradient[:, rows].flatten(1, 2)
                weights = _weights(queries, keys[:, :seen], ctx.scale, edge if span.causal else None)
                grad_values[:, :seen].add_(torch.bmm(weights.mT, grad_mixed))
                grad_weights = torch.bmm(grad_mixed, values[:, :seen].mT)
                grad_scores = softmax_backward(grad_weights, weights, 2, weights.dtype)
                grad_query[:, rows] = torch.bmm(grad_scores, keys[:, :seen]).view_as(queries)
                grad_keys[:, :seen].add_(torch.bmm(grad_scores.mT, queries.flatten(1, 2)), alpha=ctx.scale)
            for on_the_path, rows in span.leaving:
                for whole, path in ((grad_key, grad_keys), (grad_value, grad_values)):
                    whole[:, rows].add_(path[:, on_the_path])
                    path[:, on_the_path].zero_()
        return grad_query.mul_(ctx.scale), grad_key, grad_value, None, None


def _spans(segments: Sequence[Segment], prefix_length: int) -> list[_Span]:
    """Turn segments into spans. A causal segment and the child that follows it are one span."""
    found: list[tuple[int, bool, NDArray[np.int64]]] = []
    for index, (segment, rows) in enumerate(zip(segments, visible_rows(segments, prefix_length), strict=True)):
        goes_on = segment.parent == index - 1 and segment.causal and segments[index - 1].causal
        found.append((segment.length + (found.pop()[0] if goes_on else 0), segment.causal, rows))
    kept = [0, *(_in_common(one[2], other[2]) for one, other in pairwise(found)), 0]
    spans, end = [], 0
    for (length, causal, rows), (before, after) in zip(found, pairwise(kept), strict=True):
        queries = range(end, end := end + length)
        spans.append(_Span(queries, len(rows), causal, _moves(rows, before), _moves(rows, after)))
    return spans


def _in_common(one: NDArray[np.int64], other: NDArray[np.int64]) -> int:
    """The length of two paths' common prefix. Paths that have parted never meet again."""
    return int(np.count_nonzero(one[: len(other)] == other[: len(one)]))


def _moves(rows: NDArray[np.int64], start: int) -> Moves:
    ends = sorted({start, *(np.flatnonzero(np.diff(rows[start:]) != 1) + start + 1).tolist(), len(rows)})
    return [(slice(first, end), slice(int(rows[first]), int(rows[end - 1]) + 1)) for first, end in pairwise(ends)]


def _path(spans: list[_Span], like: Tensor) -> Tensor:
    return like.new_empty(len(like), max(span.keys for span in spans), like.shape[-1])


def _along_the_path(spans: list[_Span], key: Tensor, value: Tensor) -> Iterator[tuple[_Span, Tensor, Tensor]]:
    keys, values = _path(spans, key), _path(spans, value)
    for span in spans:
        for on_the_path, rows in span.entering:
            keys[:, on_the_path], values[:, on_the_path] = key[:, rows], value[:, rows]
        yield span, keys, values


def _causal_edge(like: Tensor) -> Tensor:
    return like.new_full((QUERIES_IN_A_BLOCK, QUERIES_IN_A_BLOCK), -torch.inf).triu_(1)[:, None]


def _weights(queries: Tensor, keys: Tensor, scale: float, edge: Tensor | None) -> Tensor:
    """The attention probabilities, [KV heads, queries x heads in a group, keys]."""
    groups, count, heads, _ = queries.shape
    scores = queries.new_empty(groups, count * heads, keys.shape[1])
    scores.baddbmm_(queries.flatten(1, 2), keys.mT, beta=0, alpha=scale)
    if edge is not None:
        scores.unflatten(1, (count, heads))[..., -count:].add_(edge[:count, :, :count])
    return torch.softmax(scores, dim=2, out=scores)
