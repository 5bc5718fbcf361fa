"""Faster forward passes that keep fewer activations, for Llama and its relatives. The probe checks them on loading."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from glmtune.models.forwards import call_together, replace_forward
from glmtune.ops.attention.segments import Attention
from glmtune.ops.pointwise import Rotation, gated_silu, gated_silu_of_halves, rms_norm

_CLASS_PREFIXES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "glm": "Glm",
    "glm4": "Glm4",
    "granitemoe": "GraniteMoe",
    "mixtral": "Mixtral",
    "qwen3_moe": "Qwen3Moe",
}
_WITH_OWN_ATTENTION = {
    "glm4_moe": "Glm4Moe",
    "glm4_moe_lite": "Glm4MoeLite",
    "glm_moe_dsa": "GlmMoeDsa",
    "deepseek_v3": "DeepseekV3",
}
"""Only their norms and MLPs are Llama's."""


def use_fused_blocks(model: Any) -> None:
    """Replace the norm, attention, rotary embedding and MLP passes of a known architecture. Others stay as they are."""
    config = model.config
    if not (prefix := (_CLASS_PREFIXES | _WITH_OWN_ATTENTION).get(config.model_type)):
        return
    forwards: dict[str, Callable[..., Any]] = {"RMSNorm": _norm}
    if config.model_type in _CLASS_PREFIXES:
        forwards["Attention"] = _attention
        forwards["RotaryEmbedding"] = _rotation_of_neighbours if prefix.startswith("Glm") else _rotation_of_halves
    if config.hidden_act == "silu":
        forwards["MLP"] = _feed_forward
    for module in model.modules():
        if forward := forwards.get(type(module).__name__.removeprefix(prefix)):
            replace_forward(module, forward)


def _norm(module: Any, hidden: Tensor) -> Tensor:
    return rms_norm(hidden, module.weight, module.variance_epsilon)


def _feed_forward(module: Any, hidden: Tensor) -> Tensor:
    if hasattr(module, "gate_up_proj"):
        return module.down_proj(gated_silu_of_halves(module.gate_up_proj(hidden)))
    return module.down_proj(gated_silu(*call_together([module.gate_proj, module.up_proj], hidden)))


def _attention(
    module: Any, hidden_states: Tensor, position_embeddings: Rotation, *, segment_attention: Attention, **_: Any
) -> tuple[Tensor, None]:
    hidden, shape = hidden_states.squeeze(0), (-1, module.head_dim)
    projected = call_together([module.q_proj, module.k_proj, module.v_proj], hidden)
    query, key, value = (each.unflatten(1, shape) for each in projected)
    if hasattr(module, "q_norm"):
        query, key = module.q_norm(query), module.k_norm(key)
    has_one_window = module.config.model_type in ("mistral", "mixtral")
    window = getattr(module.config if has_one_window else module, "sliding_window", None)
    mixed = segment_attention(
        module.layer_idx,
        *(each.transpose(0, 1) for each in (position_embeddings(query), position_embeddings(key), value)),
        scale=module.scaling,
        dropout=module.attention_dropout if module.training else 0.0,
        window=window,
    )
    return module.o_proj(mixed.flatten(1))[None], None


def _rotation_of_halves(module: Any, hidden: Tensor, position_ids: Tensor) -> Rotation:
    cos, sin = _cos_sin(module, hidden, position_ids)
    return Rotation(torch.cat([cos, cos], dim=-1), sin, sin.shape[-1])


def _rotation_of_neighbours(module: Any, hidden: Tensor, position_ids: Tensor) -> Rotation:
    """GLM's rotary embedding: it rotates neighbouring values, and only in the first part of a head."""
    cos, sin = _cos_sin(module, hidden, position_ids)
    turning = 2 * cos.shape[-1]
    cos = functional.pad(torch.stack([cos, cos], dim=-1).flatten(-2), (0, module.config.head_dim - turning), value=1)
    return Rotation(cos, sin, 1)


def _cos_sin(module: Any, hidden: Tensor, position_ids: Tensor) -> Iterator[Tensor]:
    """The cosines and the sines, each [tokens, 1, pairs]. transformers lists them twice."""
    return (each[0, :, None].chunk(2, dim=-1)[0] for each in type(module).forward(module, hidden, position_ids))
