"""Model converters: the ordered steps that turn a family's network, on the meta device, into the one that runs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from glmtune.core.plan import Plan
from glmtune.methods.base import Method
from glmtune.methods.lora.fused import fuse_lora_layers
from glmtune.models.family import Family
from glmtune.models.forwards import replace_forward, wrap_forward
from glmtune.models.loading.loader import Streamable, pack_frozen_weights, set_dtypes
from glmtune.models.network import Network
from glmtune.models.routing import make_routing_observable
from glmtune.ops import matmul
from glmtune.ops.tiled import in_tiles

ModelConverter = Callable[[Network], None]


def model_converters(
    family: Family, method: Method, plan: Plan, quantization: str | None, compiled: bool
) -> list[ModelConverter]:
    """In the order that they must run: each later one wraps what the earlier ones made."""
    return [
        lambda network: network.use_fused_blocks(plan.device),
        lambda network: set_dtypes(network, set(method.base_weights(network)), plan.dtype),
        partial(
            pack_frozen_weights,
            plan=plan,
            quantization=quantization,
            streamable=Streamable(family, method.needs_plain_layer),
        ),
        method.adapt,
        fuse_lora_layers,
        _use_fast_matmul,
        *[_tile_feed_forward] * (not compiled),
        make_routing_observable,
        *[_compile_layers] * compiled,
        _checkpoint_layers,
    ]


def _use_fast_matmul(network: Network) -> None:
    for module in network.module.modules():
        if type(module) is nn.Linear and matmul.may_be_faster(module.weight):
            replace_forward(module, matmul.linear_forward)


def _tile_feed_forward(network: Network) -> None:
    """Tiles of `network.feed_forward_tokens`, a number that may change between passes."""

    def tiled(block: nn.Module, forward: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
        most = network.feed_forward_tokens
        if most is None or named or inputs[0].shape[-2] <= most:
            return forward(*inputs, **named)
        return in_tiles(forward, inputs, [weight for weight in block.parameters() if weight.requires_grad], most)

    for block in network.feed_forward_blocks():
        wrap_forward(block, partial(tiled, block))


def _compile_layers(network: Network) -> None:
    from glmtune.methods.compiling import compile_layers  # It imports the compiler.

    compile_layers(network)


def _checkpoint_layers(network: Network) -> None:
    """Gradient checkpointing for the lowest `network.checkpointed_layers`, a number that may change between passes."""

    def checkpointed(index: int, forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        if index < network.checkpointed_layers and torch.is_grad_enabled():
            return checkpoint(forward, *arguments, use_reentrant=False, **named)
        return forward(*arguments, **named)

    for index, layer in enumerate(network.layers):
        wrap_forward(layer, partial(checkpointed, index))
