"""`SegmentAttention` for a whole micro-batch in one or two calls of FlashAttention's variable-length kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from glmtune.compat.torch import flash_attention_backward, flash_attention_forward
from glmtune.core.batch import Segment, send
from glmtune.ops.attention.segments import SegmentAttention, of_one_size, visible_rows
from glmtune.ops.capability import AMPERE, capability
from glmtune.ops.kernels import Sizes


@dataclass(frozen=True)
class Call:
    """One kernel call, for the segments that are all causal or all bidirectional. Each is one of its sequences."""

    causal: bool
    query_rows: Tensor | None
    """The tokens that are this call's queries. None means all, in order."""
    key_rows: Tensor | None
    """Its keys, numbered through the P-tuning prefix and then the tokens."""
    query_bounds: Tensor
    key_bounds: Tensor
    most_queries: int
    most_keys: int


class VarlenAttention(SegmentAttention):
    _indices: tuple[list[Call], Tensor | None] | None = None

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, **settings: Any) -> Tensor:
        calls, token_order = self._indices = self._indices or _index(self.segments, self._prefix_length, query.device)
        window = settings.get("window")
        if window and window >= max(call.most_keys for call in calls) - self._prefix_length:
            window = None
        size, sinks = value.shape[-1], settings.get("sinks")
        is_special = settings.get("softcap") or settings.get("selection") or not takes(key.shape[-1], size)
        if is_special or (window and self._prefix):  # The kernel's window would hide the prefix.
            return super().__call__(layer, query, key, value, **settings)
        query, *seen = (each.to(value.dtype).transpose(0, 1) for each in (query, key, value))
        if self._prefix:
            learnt = (each.to(value.dtype).transpose(0, 1) for each in self._prefix[layer])
            seen = [torch.cat(pair) for pair in zip(learnt, seen, strict=True)]
        options = settings.get("scale") or query.shape[-1] ** -0.5, settings.get("dropout", 0.0), window
        query, *seen = of_one_size(query, *seen)
        outputs = []
        for call in calls:
            inputs = _rows(query, call.query_rows), *(_rows(each, call.key_rows) for each in seen)
            outputs.append(
                flash(inputs, call, *options) if sinks is None else _WithSinks.apply(*inputs, sinks, call, *options)
            )
        output = outputs[0] if token_order is None else _rows(torch.cat(outputs), token_order)
        return output if output.shape[-1] == size else output[..., :size]


def flash(inputs: Sequence[Tensor], call: Call, scale: float | None, dropout: float, window: int | None) -> Tensor:
    """Call FlashAttention directly: torch's `varlen_attn` has no dropout, and in torch 2.11 no grouped keys."""
    arguments, named = _arguments(call, scale, dropout, window)
    return flash_attention_forward(*inputs, *arguments, False, **named)[0]


class _WithSinks(torch.autograd.Function):
    """A sink only adds to the softmax's denominator, whose logarithm the kernel returns.

    The kernel's backward pass rebuilds the probabilities from that logarithm, so the corrected one makes it exact.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, *options: Any) -> Tensor:
        ctx.arguments, ctx.named = _arguments(*options)
        output, of_keys, *random_state, _ = flash_attention_forward(
            query, key, value, *ctx.arguments, False, **ctx.named
        )
        log_sum = torch.logaddexp(of_keys, sinks.float()[:, None])  # [heads, tokens]
        output.mul_((of_keys - log_sum).exp_().T[..., None])
        ctx.save_for_backward(sinks, query, key, value, output, log_sum, *random_state)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        sinks, query, key, value, output, log_sum, *random_state = ctx.saved_tensors
        gradients = flash_attention_backward(
            gradient.contiguous(), query, key, value, output, log_sum, *ctx.arguments, *random_state, **ctx.named
        )
        of_sinks = None
        if ctx.needs_input_grad[3]:
            shares = (sinks.float()[:, None] - log_sum).exp_()
            of_sinks = -(shares * (gradient.float() * output).sum(dim=-1).T).sum(dim=1).to(sinks.dtype)
        return *gradients, of_sinks, None, None, None, None


def _arguments(call: Call, scale: float | None, dropout: float, window: int | None) -> tuple[Any, dict[str, Any]]:
    """The arguments that the kernel's forward and backward passes share, by position and by name."""
    edges = {"window_size_left": window - 1, "window_size_right": 0} if window and call.causal else {}
    # Told of one query each, the kernel would take a path that is meant for decoding.
    bounds = call.query_bounds, call.key_bounds, max(call.most_queries, 2), call.most_keys
    return (*bounds, dropout, call.causal), {"scale": scale, **edges}


def takes(key_size: int, value_size: int) -> bool:
    """Whether the kernel takes these head sizes. The smaller is padded to the larger."""
    return max(key_size, value_size) <= 256 and (key_size != value_size or key_size % 8 == 0)


def suits(device: torch.device, head_sizes: Sizes) -> bool:
    """Whether the kernel serves any layer of these sizes."""
    return capability(device) >= AMPERE and any(takes(key, value) for key, value, *_ in head_sizes)


def _index(segments: Sequence[Segment], prefix_length: int, device: torch.device) -> tuple[list[Call], Tensor | None]:
    """Plan the kernel calls, and where each token is among their joined outputs."""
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
