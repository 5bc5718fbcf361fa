"""A frozen linear layer and its LoRA update as one operation, which adds the update in place."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from glmtune.compat.peft import is_adapter_disabled
from glmtune.models.forwards import replace_forward
from glmtune.models.network import Network
from glmtune.ops import matmul
from glmtune.ops.tiled import computed_after, placeholder
from glmtune.weights.quantization.layers import PackedLinear, PackedMatrix

_OPERANDS = 5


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
    return _forward_together([layer], input)[0]


def _forward_together(layers: Sequence[Any], input: Tensor) -> Sequence[Tensor]:
    """Layers with one input share the matmuls that read it, and add up its gradient in place."""
    if any(map(_is_off, layers)):
        return [type(layer).forward(layer, input) for layer in layers]
    operands = []
    for layer in layers:
        base, down, up = layer.base_layer, layer.lora_A["default"].weight, layer.lora_B["default"].weight
        matrix = base.matrix if isinstance(base, PackedLinear) else base.weight
        operands += [down, up, layer.scaling["default"], matrix, base.bias]
    rows = input.to(matrix.dtype).flatten(0, -2)
    if not torch.is_grad_enabled():  # Autograd's overhead shows in decoding.
        outputs = [_output(rows, *layer) for layer in _prepared(rows, operands)[-1]]
    elif layers[0].ends_block and len(layers) == 1 and not torch.compiler.is_compiling():
        # A layer's last matmul comes after its last tensor is saved, so that gradient checkpointing does not repeat it.
        deferred: list[Callable[[], Tensor]] = []
        outputs = [computed_after(_LoraLinears.apply(rows, deferred, *operands)[0], deferred.pop())]
    else:
        outputs = _LoraLinears.apply(rows, None, *operands)
    return outputs if input.ndim == 2 else [output.unflatten(0, input.shape[:-1]) for output in outputs]


vars(_forward)["together"] = _forward_together


def _is_off(layer: Any) -> bool:
    dropout = layer.lora_dropout["default"]
    return is_adapter_disabled(layer) or (dropout.training and isinstance(dropout, nn.Dropout))


class _LoraLinears(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, deferred: list[Callable[[], Tensor]] | None, *operands: Any
    ) -> tuple[Tensor, ...]:
        """The operands are each layer's LoRA matrices and scale, and its frozen matrix and bias.

        With `deferred`, return a placeholder for the one layer's output, and put the computation there.
        """
        narrow, down, layers = _prepared(input, operands)
        matrices, _, _, ups, ctx.scales = zip(*layers, strict=True)
        ctx.ranks = [up.shape[1] for up in ups]
        ctx.packed = [None if isinstance(matrix, Tensor) else matrix for matrix in matrices]
        ctx.save_for_backward(input, narrow, down, *ups, *(m if isinstance(m, Tensor) else None for m in matrices))
        if deferred is None:
            return tuple(_output(input, *layer) for layer in layers)
        deferred.append(partial(_output, input, *layers[0]))
        return (placeholder(input, len(input), len(ups[0])),)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        input, narrow, down, *saved = ctx.saved_tensors
        ups, weights = saved[: len(gradients)], saved[len(gradients) :]
        # The layouts are chosen: on a CPU, some of the others make these thin matmuls six times as slow.
        thin = zip(gradients, ups, ctx.scales, strict=True)
        grad_narrow = _joined([(g @ (up.T.contiguous().T if up.is_cpu else up)).mul_(s) for g, up, s in thin], dim=1)
        grad_input = None
        if ctx.needs_input_grad[0]:
            for gradient, weight, packed in zip(gradients, weights, ctx.packed, strict=True):
                grad_input = _plus_input_gradient(grad_input, gradient, packed if weight is None else weight)
            assert grad_input is not None
            grad_input.addmm_(grad_narrow, down)
        found: list[Tensor | None] = [grad_input, None]
        grad_downs, narrows = (grad_narrow.T @ input).split(ctx.ranks), narrow.split(ctx.ranks, dim=1)
        for grad_down, own, gradient, scale in zip(grad_downs, narrows, gradients, ctx.scales, strict=True):
            found += [grad_down, (own.T @ gradient).mul_(scale).T, None, None, None]
        return tuple(found)


def _prepared(input: Tensor, operands: Sequence[Any]) -> tuple[Tensor, Tensor, list[tuple[Any, ...]]]:
    """The input in all the layers' ranks, their joined down matrices, and each layer's arguments for `_output`."""
    downs, ups, scales, matrices, biases = (operands[place::_OPERANDS] for place in range(_OPERANDS))
    down = _joined(downs, dim=0).to(input.dtype)
    narrow, ups = input @ down.T, [up.to(input.dtype) for up in ups]
    narrows = narrow.split_with_sizes([up.shape[1] for up in ups], dim=1)
    return narrow, down, list(zip(matrices, biases, narrows, ups, scales, strict=True))


def _output(
    input: Tensor, matrix: Tensor | PackedMatrix, bias: Tensor | None, narrow: Tensor, up: Tensor, scale: float
) -> Tensor:
    output = matmul.linear(input, matrix, bias) if isinstance(matrix, Tensor) else matrix.linear(input, bias)
    return output.addmm_(narrow, up.T, alpha=scale)


def _plus_input_gradient(total: Tensor | None, gradient: Tensor, matrix: Tensor | PackedMatrix) -> Tensor:
    if not isinstance(matrix, Tensor):
        return matrix.input_gradient(gradient) if total is None else total.add_(matrix.input_gradient(gradient))
    if total is None:
        return matmul.input_gradient(gradient, matrix)
    matmul.add_input_gradient(total, gradient, matrix, first=False)
    return total


def _joined(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)
