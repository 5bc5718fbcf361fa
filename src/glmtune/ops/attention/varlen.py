"""The attention rule for a whole micro-batch in one or two calls of FlashAttention's variable-length kernel."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from glmtune.core.batch import Segment, send
from glmtune.core.errors import first_line
from glmtune.ops.attention.segments import KeysValues, SegmentAttention, visible_rows
from glmtune.ops.precision import without_tf32

log = logging.getLogger(__name__)

_TOLERANCE = {torch.bfloat16: 2e-2, torch.float16: 3e-3}
"""Of the norm, against the plain path in float32."""


@dataclass(frozen=True)
class Call:
    """The segments that are all causal, or all two-way. Each is one of the kernel's sequences."""

    causal: bool
    query_rows: Tensor | None
    """None for all of them, as they are."""
    key_rows: Tensor | None
    """Among the prefix and then the tokens."""
    query_bounds: Tensor
    key_bounds: Tensor
    most_queries: int
    most_keys: int


class VarlenAttention(SegmentAttention):
    def __init__(self, segments: Sequence[Segment], prefix: Sequence[KeysValues], device: torch.device) -> None:
        super().__init__(segments, prefix, as_on=torch.device("cuda"))
        self._calls, self._token_order = _index(segments, self._prefix_length, device)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, **settings: Any) -> Tensor:
        window = settings.get("window")
        if window and window >= max(call.most_keys for call in self._calls) - self._prefix_length:
            window = None
        if settings.get("softcap") or (window and self._prefix):  # The kernel's window would hide the prefix.
            return super().__call__(layer, query, key, value, **settings)
        query, *seen = (each.to(value.dtype).transpose(0, 1) for each in (query, key, value))
        if self._prefix:
            learnt = (each.to(value.dtype).transpose(0, 1) for each in self._prefix[layer])
            seen = [torch.cat(pair) for pair in zip(learnt, seen, strict=True)]
        outputs = []
        for call in self._calls:
            inputs = _rows(query, call.query_rows), *(_rows(each, call.key_rows) for each in seen)
            outputs.append(flash(inputs, call, settings.get("scale"), settings.get("dropout", 0.0), window))
        return outputs[0] if self._token_order is None else _rows(torch.cat(outputs), self._token_order)


def flash(inputs: Sequence[Tensor], call: Call, scale: float | None, dropout: float, window: int | None) -> Tensor:
    """Not through `varlen_attn`, which has no dropout, and in torch 2.11 no grouped keys."""
    edges = {"window_size_left": window - 1, "window_size_right": 0} if window and call.causal else {}
    # Told of one query each, the kernel would take a path that is meant for decoding.
    bounds = call.query_bounds, call.key_bounds, max(call.most_queries, 2), call.most_keys
    kernel = torch.ops.aten._flash_attention_forward
    return kernel(*inputs, *bounds, dropout, call.causal, False, scale=scale, **edges)[0]


def may_suit(device: torch.device, dtype: torch.dtype, shapes: Sequence[tuple[int, int]]) -> bool:
    """`shapes` are the network's `key_value_shapes`. A card that is not here is taken to be a recent one."""
    if device.type != "cuda" or dtype not in _TOLERANCE or shapes[::2] != shapes[1::2]:
        return False
    is_recent = not torch.cuda.is_available() or torch.cuda.get_device_capability(device)[0] >= 8
    return is_recent and all(size % 8 == 0 and size <= 256 for _, size in shapes)


@cache
def passes_check(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether the kernel runs here, and gives the plain path's result and gradients. If not, says so."""
    try:
        difference = _difference(device, dtype, head_size)
        if difference <= _TOLERANCE[dtype]:
            return True
        fault = f"it differs from plain attention by {difference:.1%}"
    except (RuntimeError, NotImplementedError, AttributeError) as error:
        fault = first_line(error)
    log.warning("Variable-length attention is off (%s). Attention by segment is as right, but slower.", fault)
    return False


@torch.enable_grad()
@without_tf32()
def _difference(device: torch.device, dtype: torch.dtype, head_size: int) -> float:
    segments = [Segment(37, causal=False), Segment(150, parent=0), Segment(1, parent=0), Segment(20, parent=1)]
    tokens, generator = sum(segment.length for segment in segments), torch.Generator().manual_seed(0)
    shapes = [(tokens, 4), (4, tokens), (2, tokens), (2, tokens), (2, 5), (2, 5)]
    upstream, *drawn = (torch.randn(*shape, head_size, generator=generator).to(device, dtype) for shape in shapes)
    results = []
    for is_plain in (False, True):
        inputs = [each.to(torch.float32 if is_plain else dtype, copy=True).requires_grad_() for each in drawn]
        prefix = [(inputs[3], inputs[4])]
        attention = SegmentAttention(segments, prefix) if is_plain else VarlenAttention(segments, prefix, device)
        output = attention(0, *inputs[:3])
        results.append([output.detach(), *torch.autograd.grad(output, inputs, upstream.to(output.dtype))])
    return float(
        torch.stack([(ours - plain).norm() / plain.norm() for ours, plain in zip(*results, strict=True)]).max()
    )


def _index(segments: Sequence[Segment], prefix_length: int, device: torch.device) -> tuple[list[Call], Tensor | None]:
    """The calls, and where each token is among their joined outputs."""
    seen = visible_rows(segments, prefix_length)
    own = [rows[-segment.length :] - prefix_length for segment, rows in zip(segments, seen, strict=True)]

    def chosen_rows(parts: list[NDArray[Any]], among: int) -> Tensor | None:
        rows = np.concatenate(parts)
        return None if np.array_equal(rows, np.arange(among)) else send(rows, device)

    calls, order, tokens = [], [], sum(map(len, own))
    for causal in sorted({segment.causal for segment in segments}):
        members = [index for index, segment in enumerate(segments) if segment.causal == causal]
        queries, keys = [own[index] for index in members], [seen[index] for index in members]
        lengths = [[0, *map(len, parts)] for parts in (queries, keys)]
        query_bounds, key_bounds = (send(np.cumsum(each, dtype=np.int32), device) for each in lengths)
        query_rows, key_rows = chosen_rows(queries, tokens), chosen_rows(keys, prefix_length + tokens)
        calls.append(Call(causal, query_rows, key_rows, query_bounds, key_bounds, *map(max, lengths)))
        order += queries
    return calls, send(np.argsort(np.concatenate(order)), device) if len(calls) > 1 else None


def _rows(heads: Tensor, rows: Tensor | None) -> Tensor:
    if rows is None:
        return heads if heads.stride(-1) == 1 else heads.contiguous()
    # Unlike index_select's, this backward pass adds up a row's copies in float32, and in a fixed order.
    return functional.embedding(rows, heads.flatten(1)).unflatten(1, heads.shape[1:])
