"""The delta rule for one span, in float32: matmuls inside all of its chunks at once, and a scan from chunk to chunk."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from glmtune.core.batch import send
from glmtune.ops.recurrent.layout import Span
from glmtune.ops.recurrent.rule import DeltaInputs, unit_heads

_LEAST_LOG = -30.0
"""A factor below 1e-13 counts for nothing in float32, and far smaller ones are subnormal, which slows a CPU down."""


def run_span(span: Span, inputs: DeltaInputs, imported: Tensor) -> tuple[Tensor, Tensor]:
    """Take the span's own tokens and its `imports`, stacked. Return its outputs and its `exports`, stacked."""
    places = send(span.places, imported.device)
    # Each is [chunks, heads, chunk size, size]. A token of zeros leaves a state as it is, so that is the padding.
    query, key, value, decay, beta = (_in_chunks(each, places, span) for each in inputs)
    query, key = unit_heads(query, key, value.shape[1])
    scores, overlaps = (_scalar_scores if decay.shape[-1] == 1 else _channel_scores)(query, key, decay)
    # What a token writes depends on what the earlier ones in its chunk wrote, which is a triangular system.
    identity = torch.eye(span.chunk_size, device=key.device, dtype=key.dtype)
    solution = torch.linalg.solve_triangular(beta * overlaps, identity, upper=False, unitriangular=True) * beta.mT
    from_start = _factor(decay.cumsum(dim=-2))
    to_end, kept = key * _factor(_sums_after(decay)), from_start[..., -1:, :].mT
    states, writes = _Scan.apply(span, imported, solution @ value, solution @ (key * from_start), to_end, kept)
    outputs = (query * from_start) @ states + scores @ writes
    outputs = outputs.to(inputs.value.dtype).transpose(1, 2).flatten(0, 1).index_select(0, places)
    exports = send(np.array([*span.exports.values()], dtype=np.int64), imported.device)
    return outputs, _final_states(*(each.index_select(0, exports) for each in (states, writes, to_end, kept)))


def _in_chunks(tokens: Tensor, places: Tensor, span: Span) -> Tensor:
    padded = tokens.new_zeros(span.chunks * span.chunk_size, *tokens.shape[1:]).index_copy_(0, places, tokens)
    return padded.unflatten(0, (span.chunks, span.chunk_size)).transpose(1, 2).contiguous().float()


def _factor(logarithm: Tensor) -> Tensor:
    """Every logarithm is a sum of decays. A difference of two running sums would lose its digits to a strong decay."""
    return functional.threshold(logarithm, _LEAST_LOG, -torch.inf).exp_()


def _sums_after(decay: Tensor) -> Tensor:
    return functional.pad(decay[..., 1:, :], (0, 0, 0, 1)).flip(-2).cumsum(dim=-2).flip(-2)


def _scalar_scores(query: Tensor, key: Tensor, decay: Tensor) -> tuple[Tensor, Tensor]:
    """Each query's and each key's products with the keys up to it, decayed by the tokens in between."""
    between = _factor(decay.expand(-1, -1, -1, decay.shape[-2]).tril(-1).cumsum(dim=-2)).tril()
    return (query @ key.mT) * between, (key @ key.mT) * between


def _channel_scores(query: Tensor, key: Tensor, decay: Tensor) -> tuple[Tensor, Tensor]:
    """`_scalar_scores` for a decay in each channel, without a [chunk size, chunk size, channels] tensor.

    Two neighbouring triangles of scores are joined at a time. For the square between them, the earlier keys decay up to
    the boundary and the later tokens from it, so that it is one matmul and no factor is above 1.
    """
    readers = torch.stack([query, key], dim=2)  # [chunks, heads, 2, chunk size, channels]
    triangles = (readers * key.unsqueeze(2)).sum(dim=-1)[..., None, None]  # [chunks, heads, 2, triangles, side, side]
    while triangles.shape[3] > 1:
        side = triangles.shape[-1]
        (earlier, _), (before, after), (_, later) = (
            each.unflatten(-2, (-1, 2, side)).unbind(-3) for each in (key, decay, readers)
        )
        later = later.transpose(2, 3) * _factor(after.cumsum(dim=-2)).unsqueeze(3)
        square = later.flatten(3, 4) @ (earlier * _factor(_sums_after(before))).mT
        upper, lower = triangles.unflatten(3, (-1, 2)).unbind(4)
        lower = torch.cat([square.unflatten(3, (2, side)).transpose(2, 3), lower], dim=-1)
        triangles = torch.cat([functional.pad(upper, (0, side)), lower], dim=-2)
    scores, overlaps = triangles.squeeze(3).unbind(2)
    return scores, overlaps


def _final_states(states: Tensor, writes: Tensor, to_end: Tensor, kept: Tensor) -> Tensor:
    return (to_end.mT @ writes).addcmul_(kept, states)


class _Scan(torch.autograd.Function):
    """Gives the state that each chunk starts from, and what its tokens write: `values - reads @ state`."""

    @staticmethod
    def forward(
        ctx: Any, span: Span, imported: Tensor, values: Tensor, reads: Tensor, to_end: Tensor, kept: Tensor
    ) -> tuple[Tensor, Tensor]:
        states, writes = imported.new_empty(span.chunks, *imported.shape[1:]), torch.empty_like(values)
        states[span.waves[0]] = imported
        for wave, links in zip(span.waves, span.links, strict=True):
            torch.sub(values[wave], reads[wave] @ states[wave], out=writes[wave])
            if links:
                final = _final_states(states[wave], writes[wave], to_end[wave], kept[wave])
                for link in links:
                    states[link.targets] = final.narrow(0, link.source - wave.start, link.chunks)
        ctx.span = span
        ctx.save_for_backward(states, writes, reads, to_end, kept)
        return states, writes

    @staticmethod
    def backward(ctx: Any, grad_states: Tensor, grad_writes: Tensor) -> tuple[Tensor | None, ...]:
        states, writes, reads, to_end, kept = ctx.saved_tensors
        grad_states, grad_writes, grad_final = grad_states.clone(), grad_writes.clone(), torch.zeros_like(states)
        for wave, links in zip(reversed(ctx.span.waves), reversed(ctx.span.links), strict=True):
            for link in links:
                grad_final[link.sources].add_(grad_states[link.targets])
            grad_writes[wave].add_(to_end[wave] @ grad_final[wave])
            grad_states[wave].addcmul_(kept[wave], grad_final[wave]).sub_(reads[wave].mT @ grad_writes[wave])
        grad_reads, grad_to_end = (grad_writes @ states.mT).neg_(), writes @ grad_final.mT
        grad_kept = grad_final.mul_(states).sum_to_size(kept.shape)
        return None, grad_states[ctx.span.waves[0]].clone(), grad_writes, grad_reads, grad_to_end, grad_kept
