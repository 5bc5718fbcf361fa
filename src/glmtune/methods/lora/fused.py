"""A frozen linear layer and its LoRA update as one operation, which adds the update in place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from glmtune.compat.peft import is_adapter_disabled
from glmtune.models.forwards import replace_forward
from glmtune.models.network import Network
from glmtune.ops import matmul
from glmtune.ops.tiled import computed_after, placeholder
from glmtune.weights.quantization.layers import PackedLinear, PackedMatrix


def fuse_lora_layers(network: Network) -> None:
    """Fuse each frozen linear layer with its LoRA update. DoRA, active dropout and trained biases stay unfused."""
    layers: list[Any] = [module for module in network.module.modules() if hasattr(module, "lora_A")]
    in_blocks = {module for block in network.feed_forward_blocks() for module in block.modules()}
    for layer in layers:
        is_plain = type(layer.base_layer) in (nn.Linear, PackedLinear) and not layer.lora_variant
        if is_plain and not any(weight.requires_grad for weight in layer.base_layer.parameters()):
            layer.ends_block = layer in in_blocks and layer.out_features < layer.in_features
            replace_forward(layer, _forward)


def _forward(layer: Any, input: Tensor) -> Tensor:
    dropout = layer.lora_dropout["default"]
    if is_adapter_disabled(layer) or (dropout.training and isinstance(dropout, nn.Dropout)):
        return type(layer).forward(layer, input)
    base = layer.base_layer
    matrix = base.matrix if isinstance(base, PackedLinear) else base.weight
    down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    rows = input.to(matrix.dtype).flatten(0, -2)
    # A layer's last matmul comes after its last tensor is saved, so that gradient checkpointing does not repeat it.
    deferred: list[Callable[[], Tensor]] | None = [] if layer.ends_block and not torch.compiler.is_compiling() else None
    output = _LoraLinear.apply(rows, down, up, layer.scaling["default"], matrix, base.bias, deferred)
    output = computed_after(output, deferred.pop()) if deferred else output
    return output if input.ndim == 2 else output.unflatten(0, input.shape[:-1])


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        down: Tensor,
        up: Tensor,
        scale: float,
        matrix: Tensor | PackedMatrix,
        bias: Tensor | None,
        deferred: list[Callable[[], Tensor]] | None,
    ) -> Tensor:
        """With `deferred`, return a placeholder and put the computation there."""
        if isinstance(matrix, PackedMatrix):
            weight, ctx.packed = None, matrix
        else:
            weight = matrix
        down, up = down.to(input.dtype), up.to(input.dtype)
        narrow = input @ down.T
        ctx.scale = scale
        ctx.save_for_backward(input, narrow, down, up, weight)

        def compute() -> Tensor:
            output = matmul.linear(input, matrix, bias) if isinstance(matrix, Tensor) else matrix.linear(input, bias)
            return output.addmm_(narrow, up.T, alpha=scale)

        if deferred is None:
            return compute()
        deferred.append(compute)
        return placeholder(input, len(input), len(up))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, narrow, down, up, weight = ctx.saved_tensors
        # The layouts are chosen: on a CPU, some of the others make these thin matmuls six times as slow.
        grad_narrow = (gradient @ (up.T.contiguous().T if up.is_cpu else up)).mul_(ctx.scale)
        grad_input = None
        if ctx.needs_input_grad[0]:
            is_packed = weight is None
            grad_input = ctx.packed.input_gradient(gradient) if is_packed else matmul.input_gradient(gradient, weight)
            grad_input.addmm_(grad_narrow, down)
        return grad_input, grad_narrow.T @ input, (narrow.T @ gradient).mul_(ctx.scale).T, None, None, None, None
