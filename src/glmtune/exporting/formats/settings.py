"""What goes beside a whole model's weights: its config, tokenizer, chat template and stop tokens."""

from pathlib import Path
from typing import Any

from glmtune.core.chat.template import Template
from glmtune.core.storage.files import json_text, read_json_object
from glmtune.exporting.formats.weights import Weights
from glmtune.models.family import Family
from glmtune.models.glm.chatglm.family import ChatGLM
from glmtune.models.glm.chatglm.stock import stock_tokenizer
from glmtune.models.glm.chatglm.templates import ChatGLM2Template, ChatGLM3Template
from glmtune.tokenization.jinja.template import JinjaTemplate

GENERATION_FILE = "generation_config.json"


def save_for_own_code(family: Family, template: Template, weights: Weights, folder: Path) -> None:
    family.save_settings(weights.network, template, folder)
    # With its auto_map, by which a deployment finds the model's code.
    config = family.folder.config | _dtype_keys(weights, family.folder.config)
    write_json(folder / "config.json", config | ({"quantization_bit": 0} if config.get("quantization_bit") else {}))
    _save_stops(family, template, folder)


def save_for_transformers(family: Family, template: Template, weights: Weights, folder: Path) -> None:
    if isinstance(family, ChatGLM):
        config = _save_as_glm(template, weights, folder)
    else:
        family.save_settings(weights.network, template, folder)
        config = read_json_object(folder / "config.json")
        if config.get("model_type") == family.folder.config.get("model_type") and "text_config" not in config:
            # In its own words, so that whichever version of transformers reads the base reads this alike.
            config = family.folder.config | {"architectures": config["architectures"]}
    changes = _dtype_keys(weights, {"dtype": None, **config}) | {"tie_word_embeddings": weights.is_tied}
    if isinstance(config.get("text_config"), dict):
        config["text_config"] |= changes
    write_json(folder / "config.json", _without_code(config) | changes)
    tokenizer = _without_code(read_json_object(folder / "tokenizer_config.json"))
    if tokenizer.get("tokenizer_class") == "TokenizersBackend":  # The name that transformers 4 knows too.
        tokenizer["tokenizer_class"] = "PreTrainedTokenizerFast"
    write_json(folder / "tokenizer_config.json", tokenizer)
    _save_stops(family, template, folder, {"pad_token_id": config.get("pad_token_id")})


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json_text(value), encoding="utf-8")


def _save_as_glm(template: Template, weights: Weights, folder: Path) -> dict[str, Any]:
    assert isinstance(template, JinjaTemplate | ChatGLM2Template | ChatGLM3Template)
    tokenizer = template.tokenizer if isinstance(template, JinjaTemplate) else stock_tokenizer(template)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.save_pretrained(folder)
    write_json(
        folder / "tokenizer_config.json", read_json_object(folder / "tokenizer_config.json") | {"padding_side": "left"}
    )
    module: Any = weights.network.module
    # transformers 4 and other servers look for these at the top, and silently assume other values.
    rotary = {key: module.config.rope_parameters[key] for key in ("rope_theta", "partial_rotary_factor")}
    tokens = {"eos_token_id": sorted(template.stop_ids), "pad_token_id": tokenizer.pad_token_id}
    return module.config.to_diff_dict() | rotary | tokens | {"architectures": ["GlmForCausalLM"]}


def _save_stops(family: Family, template: Template, folder: Path, defaults: dict[str, Any] | None = None) -> None:
    """ChatGLM3's own files list only one of its three."""
    stored = family.folder.path / GENERATION_FILE
    generation = {key: value for key, value in (defaults or {}).items() if value is not None}
    generation |= read_json_object(stored) if stored.is_file() else {}
    generation.pop("_from_model_config", None)  # With it, transformers may prefer config.json's stop token.
    stops = sorted(template.stop_ids)
    write_json(folder / GENERATION_FILE, generation | {"eos_token_id": stops if stops[1:] else stops[0]})


def _dtype_keys(weights: Weights, config: dict[str, Any]) -> dict[str, str]:
    return dict.fromkeys(["torch_dtype", *config.keys() & {"dtype"}], str(weights.dtype).removeprefix("torch."))


def _without_code(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key != "auto_map"}
