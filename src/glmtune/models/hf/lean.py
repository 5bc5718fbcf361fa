"""Leaner forward passes for the blocks of Llama and its nearest relatives. The probe holds them to the stock ones."""

from collections.abc import Callable, Iterator
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from glmtune.ops.attention.segments import Attention
from glmtune.ops.pointwise import Rotation, gated_silu, rms_norm

_CLASS_PREFIXES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "glm": "Glm",
    "glm4": "Glm4",
}


def lean_forwards(model: Any) -> Iterator[tuple[nn.Module, Callable[..., Any]]]:
    """None for other architectures. They go together: the attention takes what the rotary embedding gives."""
    config = model.config
    if not (prefix := _CLASS_PREFIXES.get(config.model_type)):
        return
    forwards: dict[str, Callable[..., Any]] = {
        "RMSNorm": _norm,
        "Attention": _attention,
        "RotaryEmbedding": _rotation_of_neighbours if prefix.startswith("Glm") else _rotation_of_halves,
    }
    if config.hidden_act == "silu":
        forwards["MLP"] = _feed_forward
    for module in model.modules():
        if forward := forwards.get(type(module).__name__.removeprefix(prefix)):
            yield module, MethodType(forward, module)


def _norm(module: Any, hidden: Tensor) -> Tensor:
    return rms_norm(hidden, module.weight, module.variance_epsilon)


def _feed_forward(module: Any, hidden: Tensor) -> Tensor:
    if hasattr(module, "gate_up_proj"):
        return module.down_proj(gated_silu(*module.gate_up_proj(hidden).chunk(2, dim=-1)))
    return module.down_proj(gated_silu(module.gate_proj(hidden), module.up_proj(hidden)))


def _attention(
    module: Any, hidden_states: Tensor, position_embeddings: Rotation, *, segment_attention: Attention, **_: Any
) -> tuple[Tensor, None]:
    hidden, shape = hidden_states.squeeze(0), (-1, module.head_dim)
    query, key, value = (each(hidden).unflatten(1, shape) for each in (module.q_proj, module.k_proj, module.v_proj))
    if hasattr(module, "q_norm"):
        query, key = module.q_norm(query), module.k_norm(key)
    config = module.config
    window = config.sliding_window if config.model_type == "mistral" else getattr(module, "sliding_window", None)
    mixed = segment_attention(
        module.layer_idx,
        *(each.transpose(0, 1) for each in (position_embeddings(query), position_embeddings(key), value)),
        scale=module.scaling,
        dropout=module.attention_dropout if module.training else 0.0,
        window=window,
    )
    return module.o_proj(mixed.flatten(1))[None], None


def _rotation_of_halves(module: Any, hidden: Tensor, position_ids: Tensor) -> Rotation:
    cos, sin = _of_each_pair(module, hidden, position_ids)
    return Rotation(torch.cat([cos, cos], dim=-1), sin, _halves)


def _rotation_of_neighbours(module: Any, hidden: Tensor, position_ids: Tensor) -> Rotation:
    """GLM turns only the first part of a head."""
    cos, sin = _of_each_pair(module, hidden, position_ids)
    turning = 2 * cos.shape[-1]
    cos = functional.pad(torch.stack([cos, cos], dim=-1).flatten(-2), (0, module.config.head_dim - turning), value=1)
    return Rotation(cos, sin, partial(_neighbours, turning))


def _of_each_pair(module: Any, hidden: Tensor, position_ids: Tensor) -> Iterator[Tensor]:
    """Cosines and sines, [tokens, 1, pairs]. transformers lists them twice."""
    return (each[0, :, None].chunk(2, dim=-1)[0] for each in type(module).forward(module, hidden, position_ids))


def _halves(heads: Tensor) -> tuple[Tensor, ...]:
    return heads.chunk(2, dim=-1)


def _neighbours(turning: int, heads: Tensor) -> tuple[Tensor, ...]:
    return heads[..., 0:turning:2], heads[..., 1:turning:2]
