"""A frozen linear layer and its LoRA update as one operation, which adds the update in place."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from glmtune.ops import matmul
from glmtune.weights.quantization.layers import PackedLinear, PackedMatrix


def fuse(layer: Any) -> None:
    """`layer` is peft's. It keeps its own forward pass for DoRA, for dropout and for a trained bias."""
    base = layer.base_layer
    is_plain = type(base) in (nn.Linear, PackedLinear) and not layer.lora_variant
    if is_plain and not any(weight.requires_grad for weight in base.parameters()):
        layer.forward = MethodType(_forward, layer)  # Not a partial, for which each layer would be compiled anew.


def unfuse(module: nn.Module) -> None:
    if getattr(module.forward, "__func__", None) is _forward:
        del module.forward


def _forward(layer: Any, input: Tensor) -> Tensor:
    dropout = layer.lora_dropout["default"]
    if layer._disable_adapters or (dropout.training and isinstance(dropout, nn.Dropout)):
        return type(layer).forward(layer, input)
    base = layer.base_layer
    matrix = base.matrix if isinstance(base, PackedLinear) else base.weight
    down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    rows = input.to(matrix.dtype).flatten(0, -2)
    output = _Adapted.apply(rows, down, up, layer.scaling["default"], matrix, base.bias)
    return output if input.ndim == 2 else output.unflatten(0, input.shape[:-1])


class _Adapted(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        down: Tensor,
        up: Tensor,
        scale: float,
        matrix: Tensor | PackedMatrix,
        bias: Tensor | None,
    ) -> Tensor:
        if isinstance(matrix, PackedMatrix):
            output, weight, ctx.packed = matrix.product(input, bias), None, matrix
        else:
            output, weight = matmul.linear(input, matrix, bias), matrix
        down, up = down.to(input.dtype), up.to(input.dtype)
        narrow = input @ down.T
        ctx.scale = scale
        ctx.save_for_backward(input, narrow, down, up, weight)
        return output.addmm_(narrow, up.T, alpha=scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, narrow, down, up, weight = ctx.saved_tensors
        # The layouts are chosen: on a CPU, some of the others make these thin products six times as slow.
        of_narrow = (gradient @ (up.T.contiguous().T if up.is_cpu else up)).mul_(ctx.scale)
        of_input = None
        if ctx.needs_input_grad[0]:
            is_packed = weight is None
            of_input = ctx.packed.input_gradient(gradient) if is_packed else matmul.input_gradient(gradient, weight)
            of_input.addmm_(of_narrow, down)
        return of_input, of_narrow.T @ input, (narrow.T @ gradient).mul_(ctx.scale).T, None, None, None
