"""Trace only the first and last layers of each kind: memory changes evenly between them, so its peak is at one."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from glmtune.methods.tuned import TunedModel
from glmtune.models.forwards import restoring_forwards, wrap_forward
from glmtune.models.network import Network
from glmtune.ops.attention.blocked import QUERIES_IN_A_BLOCK, BlockedAttention
from glmtune.planning.estimator.memory_tracker import MemoryTracker
from glmtune.weights.quantization.layers import PackedMatrix


@contextmanager
def layer_stubs(model: TunedModel, tracker: MemoryTracker) -> Iterator[None]:
    """Compute the first two and the last layer of each kind. The others only hold as much as the second held."""
    layers, traced = model.network.layers, traced_layers(model)
    live_before: dict[int, int] = {}
    other_outputs: dict[int, tuple[Any, ...] | None] = {}

    def forward(index: int, real: Callable[..., Any], hidden: Tensor, *arguments: Any, **named: Any) -> Any:
        live_before[index], second = tracker.live, traced[index]
        for argument in (*arguments, *named.values()):
            if isinstance(argument, BlockedAttention):
                _keep_widest_block(argument)
        if second == index:
            result = real(hidden, *arguments, **named)
            other_outputs[index] = result[1:] if isinstance(result, tuple) else None
            return result
        held = max(live_before[second + 1] - live_before[second], 0)
        with torch.autograd.graph.saved_tensors_hooks(_unchanged, _unchanged):  # Or it would be offloaded.
            result = _LayerStub.apply(hidden, held, *(w for w in layers[index].parameters() if w.requires_grad))
        return result if (others := other_outputs[second]) is None else (result, *others)

    with restoring_forwards(layers):
        for index, layer in enumerate(layers):
            wrap_forward(layer, partial(forward, index))
        yield


def traced_layers(model: TunedModel) -> list[int]:
    """For each layer, the one that is traced for it: itself, or the second of its kind."""
    alike: defaultdict[object, list[int]] = defaultdict(list)
    for index, layer in enumerate(model.network.layers):
        alike[index < model.plan.checkpointed_layers, _kind(layer)].append(index)
    stubbed = {index: each[1] for each in alike.values() for index in each[2:-1]}
    return [stubbed.get(index, index) for index in range(len(model.network.layers))]


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


@contextmanager
def reusing_outputs(network: Network) -> Iterator[None]:
    """For a pass that only looks at shapes: a block of a layer runs once for each kind of layer."""
    outputs: dict[object, Any] = {}

    def forward(place: object, real: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        if named or not all(isinstance(each, Tensor) for each in arguments):  # It may be passed the attention.
            return real(*arguments, **named)
        if (key := (place, *(each.shape for each in arguments))) not in outputs:
            outputs[key] = real(*arguments)
        return outputs[key]

    with restoring_forwards(network.module.modules()):
        kinds: dict[object, int] = {}
        for layer in network.layers:
            kind = kinds.setdefault(_kind(layer), len(kinds))
            for path, module in layer.named_modules():
                wrap_forward(module, partial(forward, (kind, path)))
        yield


def _kind(layer: nn.Module) -> tuple[object, ...]:
    """What two layers have in common if they need the same memory: their shapes, their switches and their window."""
    attributes = (item for module in layer.modules() for item in vars(module).items())
    switches = (value for name, value in attributes if isinstance(value, bool | str) or name == "sliding_window")
    return *((weight.shape, weight.requires_grad) for weight in layer.parameters()), *switches


def _keep_widest_block(attention: BlockedAttention) -> None:
    """One block of the widest span needs as much memory as any, and is quick to trace."""
    widest = max(attention.spans, key=lambda span: span.keys)
    attention.spans = [replace(widest, queries=widest.queries[-QUERIES_IN_A_BLOCK:], entering=[], leaving=[])]


def stub_packed_matmuls(model: TunedModel) -> None:
    """Replace each packed matrix's matmuls with two allocations: the result, and what dequantizing a tile takes."""
    scratch_bytes: dict[object, int] = {}

    def matmul(matrix: PackedMatrix, width: int, rows: Tensor, bias: Tensor | None = None) -> Tensor:
        if (kind := (matrix.shape, type(matrix.codec), matrix.is_streamed, matrix.is_held)) not in scratch_bytes:
            with MemoryTracker(0, matrix.buffers()) as tracker:
                next(matrix.tiles())
            scratch_bytes[kind] = int(tracker.timeline().sum(axis=1).max())
        result = rows.new_empty(len(rows), width)
        rows.new_empty(scratch_bytes[kind], dtype=torch.uint8)
        return result

    for matrix in model.network.module.modules():
        if isinstance(matrix, PackedMatrix):
            outputs, inputs = matrix.shape
            vars(matrix).update(linear=partial(matmul, matrix, outputs), input_gradient=partial(matmul, matrix, inputs))


class _LayerStub(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, size: int, *weights: nn.Parameter) -> Tensor:
        ctx.weights = weights
        ctx.save_for_backward(torch.empty(size, dtype=torch.uint8))
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        for weight in ctx.weights:
            if weight.grad is None:
                weight.grad = torch.empty_like(weight)
        return gradient, None, *[None] * len(ctx.weights)
