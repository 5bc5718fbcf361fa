"""Between the tensor names that ChatGLM2, ChatGLM3 and GLM-4 were published with, and transformers' `glm` network."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from glmtune.core.errors import InputError
from glmtune.weights.files import NamedTensors
from glmtune.weights.writing import Pending

_MODULES = {
    "transformer.embedding.word_embeddings": "model.embed_tokens",
    "transformer.encoder.final_layernorm": "model.norm",
    "transformer.output_layer": "lm_head",
    "transformer.encoder.layers": "model.layers",
    "self_attention.query_key_value": "self_attn.query_key_value",
    "self_attention.dense": "self_attn.o_proj",
    "mlp.dense_h_to_4h": "mlp.gate_up_proj",
    "mlp.dense_4h_to_h": "mlp.down_proj",
}
_FUSED = "query_key_value"
_PARTS = ("q_proj", "k_proj", "v_proj")
LORA_ALIASES = {
    _FUSED: _PARTS,
    "dense": ("o_proj",),
    "dense_h_to_4h": ("gate_up_proj",),
    "dense_4h_to_h": ("down_proj",),
}


def to_network(tensors: NamedTensors, config: Any) -> Iterator[tuple[str, Tensor]]:
    """The fused projection's rows are all the queries, then the keys, then the values."""
    rows = [config.num_attention_heads * config.head_dim, *[config.num_key_value_heads * config.head_dim] * 2]
    for name, tensor in tensors:
        name = _renamed(name, _MODULES)
        if name.endswith("inv_freq"):
            continue  # Stored, but computed anew by the original too.
        if _FUSED in name and ".lora_A." in name:  # The three share an input, so each starts from the same A.
            yield from ((name.replace(_FUSED, part), tensor.clone()) for part in _PARTS)
        elif _FUSED in name and tensor.shape[:1] == (sum(rows),):
            yield from zip((name.replace(_FUSED, part) for part in _PARTS), tensor.split(rows), strict=True)
        else:
            yield name, tensor  # A misshapen fused tensor keeps its name, and is refused by it.


def to_published(tensors: Mapping[str, Pending]) -> dict[str, Pending]:
    fused = {}
    for name, tensor in tensors.items():
        if _PARTS[0] in name:
            parts = [tensors[name.replace(_PARTS[0], part)] for part in _PARTS]
            fused[name.replace(_PARTS[0], _FUSED)] = Pending.stacked(parts)
        elif not any(part in name for part in _PARTS):
            fused[name] = tensor
    names = {new: old for old, new in _MODULES.items()}
    return {_renamed(name, names): tensor for name, tensor in fused.items()}


def import_lora(
    adapter: dict[str, Any], tensors: dict[str, Tensor], config: Any
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not any(".transformer.encoder.layers." in name for name in tensors):
        return adapter, tensors
    for key in ("rank_pattern", "alpha_pattern", "modules_to_save", "trainable_token_indices"):
        if adapter.get(key):
            raise InputError(
                f"The adapter sets {key} on ChatGLM's original module names, which glmtune cannot translate.",
                "Merge it into its model with peft, and use the result as --model.",
            )
    tensors = dict(to_network(tensors.items(), config))
    # Its target_modules may be any pattern over the old names, so the tensors say what is adapted.
    paths = sorted({name.removeprefix("base_model.model.").partition(".lora_")[0] for name in tensors})
    short = sorted({path.rpartition(".")[2] for path in paths})
    some_layers = adapter.get("layers_to_transform") is not None or isinstance(adapter["target_modules"], str)
    return adapter | {
        "target_modules": paths if some_layers else short,
        "layers_to_transform": None,
        "layers_pattern": None,
    }, tensors


def _renamed(name: str, modules: Mapping[str, str]) -> str:
    return re.sub("|".join(rf"\b{re.escape(old)}\b" for old in modules), lambda match: modules[match[0]], name)
