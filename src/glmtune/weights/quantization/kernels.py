"""Dequantizing, alone and inside a matmul, as operations of the kernel registry."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from glmtune.core.system.extras import bitsandbytes
from glmtune.ops.kernels import Draw, Operation, Sizes
from glmtune.ops.triton.registration import HALF_PRECISION, triton_kernel
from glmtune.weights.quantization.codecs import Codec, NormalFloat4, RowScaled

FEW_TOKENS = 16
"""Up to here a matmul waits for its weights to be read, so that it pays never to write them out. Beyond, cuBLAS."""

Dequantize = Callable[[Tensor, Tensor, Tensor, int], Tensor]
Matmul = Callable[[Tensor, Tensor, Tensor, Tensor | None, int, int, bool], Tensor]
"""Takes the input, the values, the scales, NF4's table, the bits, the result's width, and whether to go backward."""


def unpack(codec: Codec, values: Tensor, scales: Tensor, out: Tensor) -> Tensor:
    """`Codec.unpack`, in one pass over memory where a kernel can. NF4's is bitsandbytes' own."""
    if isinstance(codec, RowScaled) and out.is_contiguous():
        return DEQUANTIZE.run(out, values, scales, codec.bits, sizes=((codec.bits,),))
    return codec.unpack(values, scales, out)


def fused_matmul(
    codec: Codec, input: Tensor, values: Tensor, scales: Tensor, width: int, backward: bool
) -> Tensor | None:
    """The product, if a kernel gives it sooner than dequantized tiles would."""
    if not isinstance(codec, RowScaled | NormalFloat4) or not MATMUL.may_have_kernel(input) or len(input) > FEW_TOKENS:
        return None
    bits, table = (codec.bits, None) if isinstance(codec, RowScaled) else (4, _nf4_table(input.device))
    sizes = ((bits, int(table is not None)),)
    return MATMUL.run_kernel(input, values, scales, table, bits, width, backward, sizes=sizes)


@cache
def _nf4_table(device: torch.device) -> Tensor:
    return bitsandbytes().get_4bit_type("nf4", device=device).float()


def _dequantized(out: Tensor, values: Tensor, scales: Tensor, bits: int) -> Tensor:
    return RowScaled(bits).unpack(values, scales, out)


def _product(
    input: Tensor, values: Tensor, scales: Tensor, table: Tensor | None, bits: int, width: int, backward: bool
) -> Tensor:
    codec, columns = RowScaled(bits) if table is None else NormalFloat4(), width if backward else input.shape[1]
    weight = codec.unpack(values, scales, input.new_empty(len(values), columns))
    return input @ (weight if backward else weight.T)


def _dequantizing_trial(form: Dequantize, draw: Draw, sizes: Sizes) -> list[Tensor]:
    [(bits,)], weight = sizes, draw(7, 600)
    return [form(torch.empty_like(weight), *RowScaled(bits).pack(weight.float()), bits)]


def _matmul_trial(form: Matmul, draw: Draw, sizes: Sizes) -> list[Tensor]:
    """`sizes` holds the bits, and whether they are NF4's."""
    [(bits, is_nf4)], weight = sizes, draw(40, 200).float()
    packed = (NormalFloat4() if is_nf4 else RowScaled(bits)).pack(weight)
    table = _nf4_table(weight.device) if is_nf4 else None
    return [form(draw(1, 200), *packed, table, bits, 40, False), form(draw(5, 40), *packed, table, bits, 200, True)]


DEQUANTIZE: Operation[Dequantize] = Operation(
    _dequantized, _dequantizing_trial, [triton_kernel("The dequantizing kernel", "quantized.dequantize")]
)
MATMUL: Operation[Matmul] = Operation(
    _product, _matmul_trial, [triton_kernel("The dequantizing matmul", "quantized.matmul", HALF_PRECISION)]
)
