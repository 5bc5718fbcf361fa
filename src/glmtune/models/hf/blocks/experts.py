"""Run transformers' stacked experts through `ops.experts`, and their routers outside autocast."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from glmtune.compat.peft import is_adapter_disabled
from glmtune.compat.transformers import gated_activation
from glmtune.models.forwards import replace_forward, wrap_forward
from glmtune.models.hf.support import Unsupported
from glmtune.models.network import EXPERT_PROJECTIONS, Mixture
from glmtune.ops.experts.routed import Experts, Projection, experts_per_block
from glmtune.ops.pointwise import gated_silu_of_halves


def find_mixtures(root: nn.Module) -> list[Mixture]:
    """Every block of routed experts, known by transformers' common interface and not by its model's name."""
    found = []
    for path, module in root.named_modules():
        if not hasattr(module, "is_transposed"):
            continue
        siblings = dict(root.get_submodule(path.rpartition(".")[0]).named_children())
        router = siblings.get("router", siblings.get("gate"))
        is_gated = all(hasattr(module, name) for name in EXPERT_PROJECTIONS)
        if router is None or not is_gated or getattr(module, "has_post_expert_norm", False):
            raise Unsupported("experts that are not gated MLPs beside a router")
        transposed = bool(module.is_transposed)
        shapes = {name: getattr(module, name).shape for name in EXPERT_PROJECTIONS}
        sizes = {name: (shape[2], shape[1]) if transposed else (shape[1], shape[2]) for name, shape in shapes.items()}
        found.append(Mixture(path, module, router, shapes["down_proj"][0], sizes, transposed))
    return found


def use_routed_experts(mixture: Mixture, device: torch.device) -> None:
    """`device` is the one to choose the size of a block for."""
    per_block = experts_per_block(device, max(map(math.prod, mixture.shapes.values())))
    activation = gated_activation(mixture.experts, gated_silu_of_halves)

    def forward(module: Any, hidden: Tensor, choices: Tensor, gates: Tensor) -> Tensor:
        first, second = (_projection(module, name) for name in EXPERT_PROJECTIONS)
        return Experts(mixture.count, first, activation, second, per_block)(hidden, choices, gates)

    replace_forward(mixture.experts, forward)
    wrap_forward(mixture.router, partial(_in_own_dtype, mixture.router))


def _projection(module: Any, name: str) -> Projection:
    weight, bias = getattr(module, name), getattr(module, f"{name}_bias", None)
    if not hasattr(module, "lora_scales") or name not in module.lora_scales or is_adapter_disabled(module):
        return Projection(weight, bias, transposed=module.is_transposed)
    factors = getattr(module, f"{name}_lora_A"), getattr(module, f"{name}_lora_B")
    return Projection(weight, bias, *factors, module.lora_scales[name], module.is_transposed)


def _in_own_dtype(router: nn.Module, forward: Callable[..., Any], hidden: Tensor) -> Any:
    """Autocast would round the scores of a float32 router, and so change which experts are chosen."""
    if not torch.is_autocast_enabled(hidden.device.type):
        return forward(hidden)
    with torch.autocast(hidden.device.type, enabled=False):
        return forward(hidden.to(next(router.parameters()).dtype))
