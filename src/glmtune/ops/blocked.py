"""The attention rule on a CPU, for examples of ordinary length: a block of queries at a time, by plain products.

Up to 512 keys, SDPA's CPU kernel also computes the half of the scores that the causal edge hides. It would keep its
output too, and a copy of the keys and values that a segment shares.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from glmtune.core.batch import Segment
from glmtune.ops.attention import KeysValues, SegmentAttention, visible_rows

_MOST_KEYS = 1024
"""With more, a block's scores leave the cache and SDPA is faster."""
_QUERIES_IN_A_BLOCK = 96


@dataclass(frozen=True)
class _Span:
    queries: range
    keys: slice | Tensor
    """Among the prefix and then the tokens."""
    causal: bool

    def blocks(self, keys: int) -> Iterator[tuple[slice, int]]:
        """Of the queries, each with how many of the keys it sees."""
        end = self.queries.stop
        count = -(-len(self.queries) // _QUERIES_IN_A_BLOCK)
        size = -(-len(self.queries) // count)
        for start in self.queries[::size]:
            stop = min(start + size, end)
            yield slice(start, stop), keys - (end - stop) * self.causal


class BlockedAttention(SegmentAttention):
    def __init__(self, segments: Sequence[Segment], prefix: Sequence[KeysValues]) -> None:
        super().__init__(segments, prefix)
        seen = visible_rows(segments, self._prefix_length)
        self._most_keys = max(map(len, seen))
        self._spans = []
        for segment, rows in zip(segments, seen, strict=True):
            first, end = int(rows[0]), int(rows[-1]) + 1
            queries = range(end - self._prefix_length - segment.length, end - self._prefix_length)
            keys = slice(first, end) if end - first == len(rows) else torch.from_numpy(rows)
            self._spans.append(_Span(queries, keys, segment.causal))
            if len(rows) == self._most_keys:  # It alone shows a rehearsal what they all need.
                self._widest = _Span(queries[-_QUERIES_IN_A_BLOCK:], keys, segment.causal)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, **settings: Any) -> Tensor:
        has_window = self._most_keys - self._prefix_length > (settings.get("window") or _MOST_KEYS)
        if self._most_keys > _MOST_KEYS or has_window or settings.get("dropout") or settings.get("softcap"):
            return super().__call__(layer, query, key, value, **settings)
        if self._prefix:
            key, value = (torch.cat(pair, dim=1) for pair in zip(self._prefix[layer], (key, value), strict=True))
        # A group's heads share their keys, so they are rows of one product: [groups, tokens, heads in a group, size].
        grouped = query.unflatten(0, (len(key), -1)).transpose(1, 2)
        spans = [self._widest] if is_fake(query) else self._spans
        mixed = _Blocked.apply(grouped, key, value, spans, settings.get("scale") or query.shape[-1] ** -0.5)
        return mixed.transpose(0, 1).flatten(1, 2)


class _Blocked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, spans: list[_Span], scale: float) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.spans, ctx.scale = spans, scale
        groups, tokens, heads, _ = query.shape
        mixed, edge = query.new_empty(tokens, groups, heads, value.shape[-1]).transpose(0, 1), _causal_edge(query)
        for span in spans:
            keys, values = _visible(key, span), _visible(value, span)
            for rows, seen in span.blocks(keys.shape[1]):
                weights = _weights(query[:, rows], keys[:, :seen], scale, edge if span.causal else None)
                mixed[:, rows] = torch.bmm(weights, values[:, :seen]).unflatten(1, (-1, heads))
        return mixed

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        query, key, value = ctx.saved_tensors
        edge = _causal_edge(query)
        of_query, of_key, of_value = torch.empty_like(query), torch.zeros_like(key), torch.zeros_like(value)
        for span in ctx.spans:
            keys, values = _visible(key, span), _visible(value, span)
            is_view = isinstance(span.keys, slice)
            of_keys = of_key[:, span.keys] if is_view else torch.zeros_like(keys)
            of_values = of_value[:, span.keys] if is_view else torch.zeros_like(values)
            for rows, seen in span.blocks(keys.shape[1]):
                queries, of_mixed = query[:, rows].contiguous(), gradient[:, rows].flatten(1, 2)
                weights = _weights(queries, keys[:, :seen], ctx.scale, edge if span.causal else None)
                of_values[:, :seen].add_(torch.bmm(weights.mT, of_mixed))
                of_weights = torch.bmm(of_mixed, values[:, :seen].mT)
                of_scores = torch._softmax_backward_data(of_weights, weights, 2, weights.dtype)
                of_query[:, rows] = torch.bmm(of_scores, keys[:, :seen]).view_as(queries)
                of_keys[:, :seen].add_(torch.bmm(of_scores.mT, queries.flatten(1, 2)), alpha=ctx.scale)
            if not is_view:
                of_key.index_add_(1, span.keys, of_keys)
                of_value.index_add_(1, span.keys, of_values)
        return of_query.mul_(ctx.scale), of_key, of_value, None, None


def _visible(heads: Tensor, span: _Span) -> Tensor:
    return heads[:, span.keys] if isinstance(span.keys, slice) else heads.index_select(1, span.keys)


def _causal_edge(like: Tensor) -> Tensor:
    return like.new_full((_QUERIES_IN_A_BLOCK, _QUERIES_IN_A_BLOCK), -torch.inf).triu_(1)[:, None]


def _weights(queries: Tensor, keys: Tensor, scale: float, edge: Tensor | None) -> Tensor:
    """[groups, queries x heads in a group, keys]"""
    groups, count, heads, _ = queries.shape
    scores = queries.new_empty(groups, count * heads, keys.shape[1])
    scores.baddbmm_(queries.flatten(1, 2), keys.mT, beta=0, alpha=scale)
    if edge is not None:
        scores.unflatten(1, (count, heads))[..., -count:].add_(edge[:count, :, :count])
    return torch.softmax(scores, dim=2, out=scores)
