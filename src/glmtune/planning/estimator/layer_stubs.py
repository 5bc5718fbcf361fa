"""Rehearse only the ends of each run of like layers: memory changes evenly between them, so its peak is at an end."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from glmtune.methods.tuned import TunedModel
from glmtune.ops.attention.blocked import BlockedAttention
from glmtune.planning.estimator.memory_tracker import MemoryTracker
from glmtune.weights.quantization.layers import PackedMatrix


@contextmanager
def layer_stubs(model: TunedModel, tracker: MemoryTracker) -> Iterator[None]:
    """The first two layers of a run and its last are computed. The others only hold what the second held."""
    layers = model.network.layers
    kinds = [
        (index < model.plan.recomputed_layers, [(w.shape, w.requires_grad) for w in layer.parameters()])
        for index, layer in enumerate(layers)
    ]
    live_before: dict[int, int] = {}
    returns_tuple: dict[int, int | None] = {}

    def forward(index: int, real: Callable[..., Any], hidden: Tensor, *arguments: Any, **named: Any) -> Any:
        live_before[index] = tracker.live
        for argument in (*arguments, *named.values()):
            if isinstance(argument, BlockedAttention):
                argument.keep_only_the_widest_block()
        if index < 2 or kinds[index - 2 : index + 2] != [kinds[index]] * 4:
            result = real(hidden, *arguments, **named)
            returns_tuple[index] = len(result) if isinstance(result, tuple) else None
            return result
        held = max(live_before[index] - live_before[index - 1], 0)
        result = _Holding.apply(hidden, held, *(w for w in layers[index].parameters() if w.requires_grad))
        length = returns_tuple[index] = returns_tuple[index - 1]
        return result if length is None else (result, *[None] * (length - 1))

    originals = [layer.forward for layer in layers]
    for index, layer in enumerate(layers):
        layer.forward = partial(forward, index, layer.forward)
    try:
        yield
    finally:
        for layer, original in zip(layers, originals, strict=True):
            layer.forward = original


def use_first_tiles_only(model: TunedModel) -> None:
    """A packed matrix unpacks every tile into the same room, so the first shows what they all need."""

    def first(tiles: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        return islice(tiles(), 1)

    for matrix in model.network.module.modules():
        if isinstance(matrix, PackedMatrix):
            matrix.tiles = partial(first, matrix.tiles)  # type: ignore[method-assign]


class _Holding(torch.autograd.Function):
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
