"""Use a model that also sees or hears as a text model, keeping its publisher's class and module paths."""

from collections.abc import Iterable
from typing import Any

import transformers
from torch import nn


def language_model(module: Any) -> Any:
    """The module that turns token ids into hidden states, without any wrapper that mixes images in."""
    is_composite = module.config.get_text_config() is not module.config
    return module.get_decoder() if is_composite else module.base_model


def model_class(config_class: type) -> Any:
    """The auto class that builds the whole published model, or None if that does not generate text."""
    causal, seeing = transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText
    # For some types with a tower, AutoModelForCausalLM gives a text model with other paths and another model_type.
    has_text_config = "text_config" in getattr(config_class, "sub_configs", {})
    candidates = [
        *[(seeing, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)] * has_text_config,
        (causal, transformers.MODEL_FOR_CAUSAL_LM_MAPPING),
        (seeing, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
        *[(transformers.AutoModelForMultimodalLM, transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING)] * has_text_config,
    ]
    return next((auto for auto, types in candidates if config_class in types), None)


def remove_towers(module: Any) -> list[str]:
    """Remove all that is neither the language model nor its head, and return the paths that it had."""
    if module.config.get_text_config() is module.config:
        return []
    kept = {language_model(module), module.get_output_embeddings(), module.get_input_embeddings()}
    removed = []

    def prune(owner: nn.Module, prefix: str) -> None:
        for name, child in [*owner.named_children()]:
            if kept.isdisjoint(child.modules()) and child.state_dict():
                setattr(owner, name, None)
                removed.append(prefix + name)
            elif child not in kept:
                prune(child, f"{prefix}{name}.")
        for name, _ in [*owner.named_parameters(recurse=False)]:  # Such as a learnt separator of image rows.
            setattr(owner, name, None)
            removed.append(prefix + name)

    if module not in kept:
        prune(module, "")
    return removed


def is_inside(name: str, paths: Iterable[str]) -> bool:
    return any(name == path or name.startswith(f"{path}.") for path in paths)
