"""Matmuls with a weight matrix, by oneDNN where that is faster than torch's own choice.

torch gives float32 matmuls to MKL, which leaves the AVX-512 units of AMD's processors unused. On Intel's, it
takes up to twice oneDNN's time for the few rows of a decoding batch.
"""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from glmtune.compat.torch import onednn_linear
from glmtune.ops.kernels import Draw, Kernel, Operation, Sizes

# oneDNN compiles a kernel for each shape, which small matmuls would not repay.
_FEWEST_ROWS, _SMALLEST_WEIGHT = 4, 2**16
_MOST_ROWS_ON_INTEL = 128
_SPARE_VALUES, _ROWS_ROUNDED_TO = 128, 8
_UNITS = {
    torch.bfloat16: ("amx_bf16", "avx512_bf16", "avx10_1", "bf16", "sve_bf16"),
    torch.float16: ("amx_fp16", "avx512_fp16", "avx10_1", "fp16_arith"),
}

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Multiply [tokens, in] rows by a weight, without recording gradients."""
    if kernel := _kernel_for(input, weight):
        return kernel(input, weight, bias)
    if not input.is_cpu or torch.compiler.is_compiling():
        return functional.linear(input, weight, bias)
    # glibc cannot put an aligned block into a hole of just its size. Most of these outputs are soon freed, and with a
    # little to spare their holes take the tensors that stay.
    output = input.new_empty(len(input) * len(weight) + _SPARE_VALUES).resize_(len(input), len(weight))
    return torch.mm(input, weight.T, out=output) if bias is None else torch.addmm(bias, input, weight.T, out=output)


def linear_of_any_height(input: Tensor, weight: Tensor) -> Tensor:
    """`linear` for an expert, whose number of rows is new each time. Padding lets oneDNN reuse its compiled kernels."""
    is_half = input.is_cpu and len(input) >= _FEWEST_ROWS and has_units_for(input.dtype)  # torch itself calls oneDNN.
    if (spare := -len(input) % _ROWS_ROUNDED_TO) and (kernel := linear if is_half else _kernel_for(input, weight)):
        return kernel(functional.pad(input, (0, 0, 0, spare)), weight, None)[: len(input)]
    return linear(input, weight, None)


def input_gradient(gradient: Tensor, weight: Tensor) -> Tensor:
    """The gradient of `linear`'s input, from that of its output."""
    kernel = _kernel_for(gradient, weight, backward=True)
    return kernel(gradient, weight.T, None) if kernel else gradient @ weight


def linear_into(output: Tensor, input: Tensor, weight: Tensor) -> None:
    """`linear` for a tile of a weight's rows. `output` is the columns of the whole output that they make."""
    if kernel := _kernel_for(input, weight):
        output.copy_(kernel(input, weight, None))
    else:
        torch.mm(input, weight.T, out=output)


def add_input_gradient(total: Tensor, gradient: Tensor, weight: Tensor, first: bool) -> None:
    """Add the `input_gradient` of a tile of a weight's rows to `total`. The `first` tile overwrites it."""
    if kernel := _kernel_for(gradient, weight, backward=True):
        (total.copy_ if first else total.add_)(kernel(gradient.contiguous(), weight.T, None))
    else:
        total.addmm_(gradient, weight, beta=int(not first))


def may_be_faster(weight: Tensor) -> bool:
    """Whether `linear_forward` can beat `nn.Linear` with this weight, on this processor."""
    return weight.numel() >= _SMALLEST_WEIGHT and _has_onednn_for_avx512()


def linear_forward(layer: nn.Linear, input: Tensor) -> Tensor:
    """`nn.Linear.forward`, through the fastest kernel."""
    if not (kernel := _kernel_for(input, weight := layer.weight)):
        return nn.Linear.forward(layer, input)
    return (_Linear.apply if torch.is_grad_enabled() else kernel)(input, weight, layer.bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(input if ctx.needs_input_grad[1] else None, weight)
        return linear(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        for_input, for_weight, for_bias = ctx.needs_input_grad
        rows = gradient.flatten(0, -2)
        return (
            input_gradient(gradient, weight) if for_input else None,
            rows.T @ input.flatten(0, -2) if for_weight else None,
            rows.sum(dim=0) if for_bias else None,
        )


def _kernel_for(input: Tensor, weight: Tensor, backward: bool = False) -> Linear | None:
    if (
        torch.compiler.is_compiling()
        or type(weight) not in (Tensor, nn.Parameter)  # A fake, sharded or lazy one.
        or input.dtype != weight.dtype
        or torch.is_autocast_enabled("cpu")
        or weight.numel() < _SMALLEST_WEIGHT
        or (rows := input.shape[:-1].numel()) < _FEWEST_ROWS
        or ((backward or rows > _MOST_ROWS_ON_INTEL) and not _is_amd())
    ):
        return None
    kernel = LINEAR.choose(input.device, input.dtype)
    return None if kernel is LINEAR.plain else kernel


@cache
def has_units_for(dtype: torch.dtype) -> bool | None:
    """Whether this CPU multiplies in that 16-bit dtype without widening it. None if torch cannot tell."""
    features = _cpu_features()
    return any(features.get(name) for name in _UNITS.get(dtype, ())) if features else None


@cache
def _has_onednn_for_avx512() -> bool:
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return has_both and bool(_cpu_features().get("avx512_f"))


@cache
def _is_amd() -> bool:
    """Kernels are chosen by the processor's name and not by timing, so that a run rounds the same way each time."""
    return "AMD" in _cpu_features().get("cpu_name", "")


def _cpu_features() -> Mapping[str, Any]:
    return getattr(torch.cpu, "get_capabilities", dict)()


def _trial(kernel: Linear, draw: Draw, sizes: Sizes) -> list[Tensor]:
    input, weight, bias = draw(70, 70), draw(70, 70), draw(70)
    return [kernel(input, each, bias) for each in (weight, weight.T)]


ONEDNN: Kernel[Linear] = Kernel(
    "oneDNN's matmul", onednn_linear, "cpu", {torch.float32: 1e-5}, lambda *_: _has_onednn_for_avx512()
)
LINEAR: Operation[Linear] = Operation(functional.linear, _trial, [ONEDNN])
