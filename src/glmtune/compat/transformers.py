"""transformers' private names."""

from collections.abc import Callable
from typing import Any

FROM_MODEL_CONFIG_KEY = "_from_model_config"
"""In generation_config.json. With it, transformers may prefer config.json's stop token."""


def ignored_checkpoint_keys(model: Any) -> list[str]:
    """Patterns of the stored tensors that the model is known not to use."""
    return list(model._keys_to_ignore_on_load_unexpected or ())


def mark_initialized(weight: Any) -> None:
    """Stop transformers from filling a weight, which takes a millisecond even on the meta device."""
    weight._is_hf_initialized = True


def use_eager_attention(config: Any) -> None:
    config._attn_implementation = "eager"


def float32_patterns(model: Any) -> list[str]:
    """Parts of the names of the weights that transformers keeps in float32, whatever the model's dtype."""
    return list(model._keep_in_fp32_modules_strict or ())


def gated_activation(experts: Any, swiglu: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """What experts compute between their two projections: `swiglu` if it is just that, and otherwise their own."""
    from transformers.integrations import moe

    is_plain = type(experts)._apply_gate is moe._default_apply_gate
    return swiglu if is_plain and type(experts.act_fn).__name__ in ("SiLU", "SiLUActivation") else experts._apply_gate
