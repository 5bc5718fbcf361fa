"""Tell from a transformers config whether glmtune supports the model, and up to what length."""

from typing import Any

from glmtune.models.family import LengthLimit

_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_WINDOW_KEYS = ("sliding_window", "window_size", "sliding_window_size", "attention_window_size")
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "indexed_attention"}
_RECURRENT_LAYERS = {"linear_attention", "conv", "hybrid", "hybrid_sliding", "mamba"}
RECURRENT = "recurrent layers of a kind whose state would run from one example into the next"
SPARSE = "sparse attention of another kind than latent attention with DeepSeek's indexer"


class Unsupported(Exception):
    """A model has a feature that the packed forward pass cannot reproduce."""


def check_config(config: Any) -> None:
    """Refuse the unsupported features that a config shows. The probe catches the rest."""
    layer_types = set(getattr(config, "layer_types", None) or ())
    if hasattr(config, "linear_conv_kernel_dim"):  # A delta rule, if `blocks.recurrent` recognizes the modules.
        layer_types.discard("linear_attention")
    if config.model_type in ("rwkv", "xlstm") or layer_types & _RECURRENT_LAYERS:
        raise Unsupported(RECURRENT)
    if other := layer_types - _ATTENTION_LAYERS:
        raise Unsupported(f"layers of type {', '.join(sorted(other))}")
    if "indexed_attention" in layer_types and not (hasattr(config, "index_topk") and hasattr(config, "kv_lora_rank")):
        raise Unsupported(SPARSE)
    if getattr(config, "index_kpool", 1) > 1 and not getattr(config, "index_kpool_always_select_tail", True):
        raise Unsupported("an indexer that leaves an example's first tokens no key to attend to")
    if getattr(config, "is_encoder_decoder", False):
        raise Unsupported("an encoder, so it is not a causal language model")


def prefix_obstacle(config: Any) -> str | None:
    """Why a P-tuning prefix, which is keys and values for every layer, has no meaning in this model."""
    layer_types = set(getattr(config, "layer_types", None) or ())
    if layer_types & _RECURRENT_LAYERS:
        return "its recurrent layers have no keys and values to put a prefix before"
    if "indexed_attention" in layer_types:
        return "its indexer chooses among the keys of real tokens, and cannot score a prefix"
    return None


def declared_window(config: Any) -> int | None:
    """Return the sliding window, ignoring stray keys that the config class does not define."""
    return next((getattr(config, key) for key in _WINDOW_KEYS if hasattr(type(config), key)), None) or None


def expert_count(config: Any) -> int:
    counts = (getattr(config, key, None) for key in _EXPERT_KEYS)
    is_on = getattr(config, "is_moe", True) and getattr(config, "enable_moe_block", True)
    return next((count for count in counts if is_on and isinstance(count, int) and count > 1), 0)


def has_dropout(config: Any) -> bool:
    rates = (value for key, value in config.to_dict().items() if "drop" in key and "summary" not in key)
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def length_limit(config: Any) -> LengthLimit | None:
    positions = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    limits = []
    if positions and not rope:
        limits.append(LengthLimit(positions, "its table of positions ends there"))
    # Some models have one set of rotary parameters for each type of layer.
    for parameters in [value for value in rope.values() if isinstance(value, dict)] or [rope]:
        start = {"dynamic": positions, "longrope": parameters.get("original_max_position_embeddings", positions)}
        if tokens := start.get(kind := parameters.get("rope_type", "")):
            limits.append(LengthLimit(tokens, f"past that, its {kind} rotary scaling depends on the other examples"))
    if tokens := getattr(config, "attention_chunk_size", None):
        limits.append(LengthLimit(tokens, "past that, its attention is chunked"))
    return min(limits, key=lambda limit: limit.tokens, default=None)
