"""Faster implementations of `SegmentAttention`, for micro-batches without a KV cache."""

from collections.abc import Callable

import torch
from torch import Tensor

from glmtune.core.batch import Segment
from glmtune.ops.attention import varlen
from glmtune.ops.attention.blocked import BlockedAttention
from glmtune.ops.attention.segments import SegmentAttention
from glmtune.ops.kernels import Draw, Kernel, Operation, Sizes

AttentionKernel = Callable[..., SegmentAttention]
"""A subclass of `SegmentAttention`."""

_TREE = [Segment(37, causal=False), Segment(150, parent=0), Segment(1, parent=0), Segment(20, parent=1)]


def _trial(kernel: AttentionKernel, draw: Draw, sizes: Sizes) -> list[Tensor]:
    """`sizes` holds each (key size, value size) that the model's heads have, with a third entry if they have sinks."""
    tokens, results = sum(segment.length for segment in _TREE), []
    for key, value, *has_sinks in sizes or [(16, 16)]:
        shapes = [(4, tokens, key), (2, tokens, key), (2, tokens, value), (2, 5, key), (2, 5, value)]
        inputs = [draw(*shape).requires_grad_() for shape in [*shapes, *[(4,)] * len(has_sinks)]]
        sinks = inputs[5] if has_sinks else None
        output = kernel(_TREE, [(inputs[3], inputs[4])])(0, *inputs[:3], sinks=sinks)
        results += [output.detach(), *torch.autograd.grad(output, inputs, draw(*output.shape))]
    return results


VARLEN: Kernel[AttentionKernel] = Kernel(
    "Variable-length attention",
    varlen.VarlenAttention,
    "cuda",
    {torch.bfloat16: 2e-2, torch.float16: 3e-3},
    varlen.suits,
)
BLOCKED: Kernel[AttentionKernel] = Kernel("Blocked attention", BlockedAttention, "cpu", {torch.float32: 1e-5})
ATTENTION: Operation[AttentionKernel] = Operation(SegmentAttention, _trial, [VARLEN, BLOCKED])
