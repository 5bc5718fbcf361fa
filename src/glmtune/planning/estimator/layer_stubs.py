"""Trace only the ends of each run of like layers: memory changes evenly between them, so its peak is at an end."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from glmtune.methods.tuned import TunedModel
from glmtune.models.forwards import restoring_forwards, wrap_forward
from glmtune.ops.attention.blocked import QUERIES_IN_A_BLOCK, BlockedAttention
from glmtune.planning.estimator.memory_tracker import MemoryTracker
from glmtune.weights.quantization.layers import PackedMatrix


@contextmanager
def layer_stubs(model: TunedModel, tracker: MemoryTracker) -> Iterator[None]:
    """Compute only the first two and the last of each run of like layers. The others hold what the second held."""
    layers = model.network.layers
    kinds = [
        (index < model.plan.checkpointed_layers, [(w.shape, w.requires_grad) for w in layer.parameters()])
        for index, layer in enumerate(layers)
    ]
    live_before: dict[int, int] = {}
    returns_tuple: dict[int, int | None] = {}

    def forward(index: int, real: Callable[..., Any], hidden: Tensor, *arguments: Any, **named: Any) -> Any:
        live_before[index] = tracker.live
        for argument in (*arguments, *named.values()):
            if isinstance(argument, BlockedAttention):
                _keep_widest_block(argument)
        if index < 2 or kinds[index - 2 : index + 2] != [kinds[index]] * 4:
            result = real(hidden, *arguments, **named)
            returns_tuple[index] = len(result) if isinstance(result, tuple) else None
            return result
        held = max(live_before[index] - live_before[index - 1], 0)
        result = _LayerStub.apply(hidden, held, *(w for w in layers[index].parameters() if w.requires_grad))
        length = returns_tuple[index] = returns_tuple[index - 1]
        return result if length is None else (result, *[None] * (length - 1))

    with restoring_forwards(layers):
        for index, layer in enumerate(layers):
            wrap_forward(layer, partial(forward, index))
        yield


def _keep_widest_block(attention: BlockedAttention) -> None:
    """One block of the widest span needs as much memory as any, and is quick to trace."""
    widest = max(attention.spans, key=lambda span: span.keys)
    attention.spans = [replace(widest, queries=widest.queries[-QUERIES_IN_A_BLOCK:], entering=[], leaving=[])]


def use_first_tiles_only(model: TunedModel) -> None:
    """Trace one tile of each packed matrix: all its tiles are unpacked into the same buffer."""

    def first(tiles: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        return islice(tiles(), 1)

    for matrix in model.network.module.modules():
        if isinstance(matrix, PackedMatrix):
            matrix.tiles = partial(first, matrix.tiles)  # type: ignore[method-assign]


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
