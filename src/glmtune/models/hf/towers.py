"""Use a model that also sees or hears as a text model, keeping its publisher's class and module paths."""

from typing import Any


def language_model(module: Any) -> Any:
    """The module that turns token ids into hidden states, without any wrapper that mixes images in."""
    is_composite = module.config.get_text_config() is not module.config
    return module.get_decoder() if is_composite else module.base_model
