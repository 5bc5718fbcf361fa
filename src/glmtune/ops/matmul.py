"""Products with a weight matrix, by oneDNN where that is faster than torch's own choice.

torch gives float32 products to MKL, which leaves the AVX-512 units of AMD's processors unused.
"""

import logging
from collections.abc import Mapping
from functools import cache
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from glmtune.core.errors import first_line
from glmtune.ops.precision import without_tf32

log = logging.getLogger(__name__)

# oneDNN compiles a kernel for each shape, which small products would not repay.
_FEWEST_ROWS, _SMALLEST_WEIGHT = 4, 2**16
_TOLERANCE = 1e-5
_SPARE_VALUES = 128


def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Of rows. Not for autograd."""
    if _suits_onednn(input, weight):
        return _by_onednn(input, weight, bias)
    if not input.is_cpu or torch.compiler.is_compiling():
        return functional.linear(input, weight, bias)
    # glibc cannot put an aligned block into a hole of just its size. Most of these outputs are soon freed, and with a
    # little to spare their holes take the tensors that stay.
    output = input.new_empty(len(input) * len(weight) + _SPARE_VALUES).resize_(len(input), len(weight))
    return torch.mm(input, weight.T, out=output) if bias is None else torch.addmm(bias, input, weight.T, out=output)


def input_gradient(gradient: Tensor, weight: Tensor) -> Tensor:
    return _by_onednn(gradient, weight.T, None) if _suits_onednn(gradient, weight) else gradient @ weight


def take_over_linear_layers(root: nn.Module) -> None:
    for module in root.modules():
        if type(module) is nn.Linear and module.weight.numel() >= _SMALLEST_WEIGHT and _onednn_is_faster():
            module.forward = MethodType(_forward, module)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    if not _suits_onednn(input, layer.weight):
        return nn.Linear.forward(layer, input)
    return _Linear.apply(input, layer.weight, layer.bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(input if ctx.needs_input_grad[1] else None, weight)
        return _by_onednn(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        of_input, of_weight, of_bias = ctx.needs_input_grad
        rows = gradient.flatten(0, -2)
        return (
            input_gradient(gradient, weight) if of_input else None,
            rows.T @ input.flatten(0, -2) if of_weight else None,
            rows.sum(dim=0) if of_bias else None,
        )


def _suits_onednn(input: Tensor, weight: Tensor) -> bool:
    return (
        input.is_cpu
        and not torch.compiler.is_compiling()
        and type(weight) in (Tensor, nn.Parameter)  # Not a rehearsal's, a sharded or a streamed one.
        and input.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and weight.numel() >= _SMALLEST_WEIGHT
        and input.shape[:-1].numel() >= _FEWEST_ROWS
        and _onednn_is_faster()
        and _passes_check()
    )


def _by_onednn(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")


@cache
def _onednn_is_faster() -> bool:
    """By the processor and not by a trial, so that a run rounds the same way each time."""
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    features: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return has_both and bool(features.get("avx512_f")) and "AMD" in features.get("cpu_name", "")


@cache
@torch.no_grad()
@without_tf32()
def _passes_check() -> bool:
    """The operation is not a public one of torch's."""
    left, right = torch.randn(2, 70, 70, generator=torch.Generator().manual_seed(0))
    try:
        pairs = [(_by_onednn(left, each, right[0]), left @ each.T + right[0]) for each in (right, right.T)]
        if all((ours - plain).norm() <= _TOLERANCE * plain.norm() for ours, plain in pairs):
            return True
        fault = "they differ from torch's own"
    except (RuntimeError, AttributeError) as error:
        fault = first_line(error)
    log.warning("oneDNN's products are off (%s). torch's own are as right, but slower.", fault)
    return False
