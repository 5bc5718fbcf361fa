"""A chunk's log-probabilities, and their gradient in the logits' own memory.

Liger's cross-entropy makes the host wait three times for each chunk. It also rounds the gradient before a target's
weight is applied, so that float16's loss scale would come too late for small probabilities.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK, _WARPS = 8192, 16


@triton.jit
def _score(
    logits: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    targets: tl.tensor,
    weights: tl.tensor,
    logprobs: tl.tensor,
    smoothing: tl.tensor,
    sharpness: tl.tensor,
    WIDTH: tl.constexpr,
    SMOOTHS: tl.constexpr,
    WRITES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    start, target = logits + row * row_stride, tl.load(targets + row)
    largest = tl.full((), -3e38, tl.float32)  # Finite, or a first block of -inf alone would give NaN.
    mass = tl.zeros((), tl.float32)
    summed = tl.zeros((), tl.float32)
    picked = tl.load(start + target * column_stride, mask=(target >= 0) & (target < WIDTH), other=float("nan"))
    picked = picked.to(tl.float32) * sharpness
    for first in range(0, WIDTH, BLOCK):
        column = first + tl.arange(0, BLOCK)
        values = tl.load(start + column.to(tl.int64) * column_stride, mask=column < WIDTH, other=0)
        values = values.to(tl.float32) * sharpness
        if SMOOTHS:
            summed += tl.sum(values)
        values = tl.where(column < WIDTH, values, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(values))
        mass = mass * tl.exp(largest - new_largest) + tl.sum(tl.exp(values - new_largest))
        largest = new_largest
    if SMOOTHS:
        picked = (1 - smoothing) * picked + smoothing * summed / WIDTH
    tl.store(logprobs + row, picked - largest - tl.log(mass))

    if WRITES:
        tl.debug_barrier()  # Every thread has read the target's logit before one overwrites it.
        weight = tl.load(weights + row).to(tl.float32) * sharpness
        for first in range(0, WIDTH, BLOCK):
            column = first + tl.arange(0, BLOCK)
            places = start + column.to(tl.int64) * column_stride
            values = tl.load(places, mask=column < WIDTH, other=float("-inf")).to(tl.float32) * sharpness
            wanted = tl.where(column == target, 1 - smoothing, 0.0) + smoothing / WIDTH
            gradient = (wanted - tl.exp(values - largest) / mass) * weight
            tl.store(places, gradient.to(logits.dtype.element_ty), mask=column < WIDTH)


def score(
    logits: Tensor, targets: Tensor, weights: Tensor | None, smoothing: float, temperature: float
) -> tuple[Tensor, Tensor | None]:
    logprobs = logits.new_empty(len(logits), dtype=torch.float32)
    if len(logits):
        _score[(len(logits),)](
            *(logits, *logits.stride(), targets.contiguous(), logprobs if weights is None else weights.contiguous()),
            *(logprobs, float(smoothing), 1 / temperature),
            WIDTH=logits.shape[1],
            SMOOTHS=smoothing > 0,
            WRITES=weights is not None,
            BLOCK=_BLOCK,
            num_warps=_WARPS,
        )
    return logprobs, None if weights is None else logits
