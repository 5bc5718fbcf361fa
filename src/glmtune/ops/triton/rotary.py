"""Rotary positions in one pass. Liger's kernel overwrites its input, and cannot pair neighbours as GLM does."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_VALUES_IN_A_PROGRAM = 1024


@triton.jit
def _rotate(
    heads: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    column_stride: tl.tensor,
    out: tl.tensor,
    out_token_stride: tl.tensor,
    out_head_stride: tl.tensor,
    out_column_stride: tl.tensor,
    cos: tl.tensor,
    cos_stride: tl.tensor,
    sin: tl.tensor,
    sin_stride: tl.tensor,
    count: tl.tensor,
    direction: tl.tensor,
    SIZE: tl.constexpr,
    TURNING: tl.constexpr,
    DISTANCE: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS)).to(tl.int64)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    is_second = column // DISTANCE % 2 == 1
    partner = tl.where(is_second, column - DISTANCE, column + DISTANCE)
    pair = column // (2 * DISTANCE) * DISTANCE + column % DISTANCE
    cosines = tl.load(cos + token * cos_stride + column, mask=column < SIZE, other=0).to(tl.float32)
    sines = tl.load(sin + token * sin_stride + pair, mask=column < TURNING, other=0).to(tl.float32)

    start, inside = heads + token * token_stride + head * head_stride, (head < count) & (column < SIZE)
    own = tl.load(start + column.to(tl.int64) * column_stride, mask=inside, other=0)
    other = tl.load(start + partner.to(tl.int64) * column_stride, mask=inside & (column < TURNING), other=0)
    rotated = own.to(tl.float32) * cosines + other.to(tl.float32) * tl.where(is_second, sines, -sines) * direction
    places = token * out_token_stride + head * out_head_stride + column.to(tl.int64) * out_column_stride
    tl.store(out + places, rotated.to(out.dtype.element_ty), mask=inside)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor, distance: int, direction: int) -> Tensor:
    (tokens, count, size), out = heads.shape, torch.empty_like(heads)
    if not heads.numel():
        return out
    cos, sin = ((each if each.stride(-1) == 1 else each.contiguous()).expand(tokens, 1, -1) for each in (cos, sin))
    columns = triton.next_power_of_2(size)
    together = min(max(_VALUES_IN_A_PROGRAM // columns, 1), triton.next_power_of_2(count))
    _rotate[tokens, triton.cdiv(count, together)](
        *(heads, *heads.stride(), out, *out.stride(), cos, cos.stride(0), sin, sin.stride(0), count, float(direction)),
        SIZE=size,
        TURNING=2 * sin.shape[-1],
        DISTANCE=distance,
        HEADS=together,
        COLUMNS=columns,
    )
    return out
