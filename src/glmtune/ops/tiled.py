"""Run a block that treats each token alone on one tile of tokens at a time, so its wide intermediates stay small."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import get_device_states, set_device_states

from glmtune.compat.torch import is_fake

_TILES_TRACED = 2
"""A dry run needs no more: the second tile finds the first one's gradients, like every later one."""


def in_tiles(block: Callable[..., Tensor], inputs: Sequence[Tensor], weights: Sequence[Tensor], most: int) -> Tensor:
    """`block(*inputs)` for at most `most` tokens at a time. The backward pass recomputes each tile.

    The inputs and the result have the tokens in their last dimension but one. `weights` are the block's trained ones.
    """
    tokens = inputs[0].shape[-2]
    size = -(-tokens // -(-tokens // most))
    tiles = [slice(start, start + size) for start in range(0, tokens, size)]
    tiles = tiles[:_TILES_TRACED] if is_fake(inputs[0]) else tiles

    def compute() -> Tensor:
        output = None
        for rows in tiles:
            tile = block(*(each.detach()[..., rows, :] for each in inputs))
            output = tile.new_empty(*tile.shape[:-2], tokens, tile.shape[-1]) if output is None else output
            output[..., rows, :] = tile
            del tile
        assert output is not None
        return output

    if not torch.is_grad_enabled():
        return compute()
    return computed_after(_TiledBackward.apply(block, tiles, weights, *inputs, *weights), compute)


def placeholder(like: Tensor, *shape: int) -> Tensor:
    """A tensor without memory, for `computed_after`."""
    return like.new_empty_strided(shape, [0] * len(shape))


def computed_after(placeholder: Tensor, compute: Callable[[], Tensor]) -> Tensor:
    """`compute()`, whose gradient goes to the autograd function that returned `placeholder`.

    A checkpointed layer is recomputed only until its last tensor is saved. So if the layer ends in a function that is
    split like this, to save first and compute afterwards, that computation is not repeated.
    """
    return _Computed.apply(placeholder, compute)


class _Computed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        return compute()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _TiledBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, block: Callable[..., Tensor], tiles: list[slice], weights: Sequence[Tensor], *tensors: Tensor
    ) -> Tensor:
        inputs, device = tensors[: len(tensors) - len(weights)], tensors[0].device.type
        ctx.block, ctx.tiles, ctx.weights = block, tiles, weights
        ctx.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device), False
        ctx.cpu_state, ctx.device_states = torch.get_rng_state(), get_device_states(inputs[0])
        ctx.save_for_backward(*inputs)
        return placeholder(inputs[0], *inputs[0].shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, needs = ctx.saved_tensors, ctx.needs_input_grad[3:]
        by_input = [torch.empty_like(each) if needed else None for each, needed in zip(inputs, needs, strict=False)]
        by_weight: list[Tensor | None] = [None] * len(ctx.weights)

        def add_tile(rows: slice) -> None:
            tile = [each[..., rows, :].detach().requires_grad_(need) for each, need in zip(inputs, needs, strict=False)]
            with torch.enable_grad(), torch.autocast(*ctx.autocast):
                output = ctx.block(*tile)
            leaves = [*(each for each in tile if each.requires_grad), *ctx.weights]
            found = iter(torch.autograd.grad(output, leaves, gradient[..., rows, :], allow_unused=True))
            for whole in by_input:
                if whole is not None:
                    whole[..., rows, :] = next(found)
            for place, (total, own) in enumerate(zip(by_weight, found, strict=True)):
                if own is not None:
                    by_weight[place] = own if total is None else total.add_(own)

        # The tiles come in the forward pass's order, so its random state gives the same dropout.
        with torch.random.fork_rng(ctx.device_states[0]):
            torch.set_rng_state(ctx.cpu_state)
            if ctx.device_states[0]:
                set_device_states(*ctx.device_states, device_type=gradient.device.type)
            for rows in ctx.tiles:
                add_tile(rows)
        return None, None, None, *by_input, *by_weight
