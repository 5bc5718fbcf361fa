"""transformers' private names."""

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
