"""Dequantize int8, int4 and NF4 rows in registers: into a tile for cuBLAS, or straight into a matmul of few tokens.

`table` holds NF4's 16 values. Without it the values are integers, with one scale for each row.
"""

import triton
import triton.language as tl
from torch import Tensor

_NF4_BLOCK = tl.constexpr(64)
_TOKENS, _OUTPUTS, _SUMMED = 16, 32, 128
_TILE_ROWS, _TILE_COLUMNS = 4, 512


@triton.jit
def _weights(
    values: tl.tensor,
    value_stride: tl.tensor,
    scales: tl.tensor,
    scale_stride: tl.tensor,
    table: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    BITS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """The weights at broadcast rows and columns, rounded as the codecs round them. Zero where not `inside`."""
    row = row.to(tl.int64)
    codes = tl.load(values + row * value_stride + column // (8 // BITS), mask=inside, other=0).to(tl.int32)
    if BITS == 4:  # An even column is a byte's high half.
        codes = (codes >> (4 - 4 * (column % 2))) & 15
    if table is not None:
        numbers = tl.load(table + codes)
        factors = tl.load(scales + row * scale_stride + column // _NF4_BLOCK, mask=inside, other=0)
    else:
        if BITS == 4:
            codes = (codes ^ 8) - 8
        numbers = codes.to(tl.float32)
        factors = tl.load(scales + row * scale_stride + 0 * column, mask=inside, other=0).to(DTYPE)
    return (numbers * factors.to(tl.float32)).to(DTYPE)


@triton.jit
def _dequantize(
    out: tl.tensor,
    out_stride: tl.tensor,
    values: tl.tensor,
    value_stride: tl.tensor,
    scales: tl.tensor,
    scale_stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (row < rows) & (column < columns)
    tile = _weights(values, value_stride, scales, scale_stride, None, row, column, inside, BITS, out.dtype.element_ty)
    tl.store(out + row * out_stride + column, tile, mask=inside)


@triton.jit
def _matmul(
    input: tl.tensor,
    token_stride: tl.tensor,
    column_stride: tl.tensor,
    out: tl.tensor,
    values: tl.tensor,
    value_stride: tl.tensor,
    scales: tl.tensor,
    scale_stride: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    BACKWARD: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SUMMED: tl.constexpr,
) -> None:
    output = (tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS))[None, :]
    token = (tl.program_id(1).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    total = tl.zeros((TOKENS, OUTPUTS), tl.float32)
    for first in range(0, INPUTS, SUMMED):
        summed = first + tl.arange(0, SUMMED)
        places = input + token * token_stride + summed[None, :].to(tl.int64) * column_stride
        left = tl.load(places, mask=(token < tokens) & (summed[None, :] < INPUTS), other=0)
        inside = (summed[:, None] < INPUTS) & (output < outputs)
        if BACKWARD:
            row, column = summed[:, None], output
        else:
            row, column = output, summed[:, None]
        right = _weights(values, value_stride, scales, scale_stride, table, row, column, inside, BITS, left.dtype)
        total = tl.dot(left, right, total, input_precision="ieee")
    inside = (token < tokens) & (output < outputs)
    tl.store(out + token * outputs + output, total.to(out.dtype.element_ty), mask=inside)


def dequantize(out: Tensor, values: Tensor, scales: Tensor, bits: int) -> Tensor:
    """`out` has contiguous rows."""
    if out.numel():
        grid = triton.cdiv(len(out), _TILE_ROWS), triton.cdiv(out.shape[1], _TILE_COLUMNS)
        _dequantize[grid](
            out, out.stride(0), *_packed(values, scales), *out.shape, BITS=bits, ROWS=_TILE_ROWS, COLUMNS=_TILE_COLUMNS
        )
    return out


def matmul(
    input: Tensor, values: Tensor, scales: Tensor, table: Tensor | None, bits: int, outputs: int, backward: bool
) -> Tensor:
    """Multiply by the matrix's transpose, or going `backward` by the matrix itself."""
    out = input.new_empty(len(input), outputs)
    if out.numel():
        _matmul[triton.cdiv(outputs, _OUTPUTS), triton.cdiv(len(input), _TOKENS)](
            *(input, *input.stride(), out, *_packed(values, scales), table, *out.shape),
            INPUTS=input.shape[1],
            BITS=bits,
            BACKWARD=backward,
            TOKENS=_TOKENS,
            OUTPUTS=_OUTPUTS,
            SUMMED=_SUMMED,
        )
    return out


def _packed(values: Tensor, scales: Tensor) -> tuple[Tensor, int, Tensor, int]:
    values, scales = (each if each.ndim == 1 or each.stride(1) == 1 else each.contiguous() for each in (values, scales))
    return values, values.stride(0), scales, scales.stride(0)
