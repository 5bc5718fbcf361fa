"""Translate between the published tensor names of ChatGLM2, ChatGLM3 and GLM-4 and those of transformers' `glm`."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from glmtune.core.errors import InputError
from glmtune.models.hf.stored import StoredWeights, TransformersStateDictAdapter
from glmtune.models.state_dict_adapter import PeftLora
from glmtune.weights.files import NamedTensors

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


class GlmStateDictAdapter(TransformersStateDictAdapter):
    """Lets transformers' `glm` network take LoRA adapters and targets that have the published names."""

    lora_aliases: Mapping[str, tuple[str, ...]] = {
        _FUSED: _PARTS,
        "dense": ("o_proj",),
        "dense_h_to_4h": ("gate_up_proj",),
        "dense_4h_to_h": ("down_proj",),
        "word_embeddings": ("embed_tokens",),
        "final_layernorm": ("model.norm",),
        "output_layer": ("lm_head",),
    }

    def __init__(self, config: Any, files: StoredWeights | None = None) -> None:
        super().__init__(files)
        self._config = config

    def from_published(self, tensors: Mapping[str, Tensor]) -> NamedTensors:
        """Rename weights or LoRA matrices, and split the fused projection's rows into queries, keys and values."""
        config = self._config
        rows = [config.num_attention_heads * config.head_dim, *[config.num_key_value_heads * config.head_dim] * 2]
        for name, tensor in tensors.items():
            name = _renamed(name, _MODULES)
            if name.endswith("inv_freq"):
                continue  # Stored, but the original code recomputes it too.
            if _FUSED in name and ".lora_A." in name:  # The three share an input, so each starts from the same A.
                yield from ((name.replace(_FUSED, part), tensor.clone()) for part in _PARTS)
            elif _FUSED in name and tensor.shape[:1] == (sum(rows),):
                yield from zip((name.replace(_FUSED, part) for part in _PARTS), tensor.split(rows), strict=True)
            else:
                yield name, tensor  # A misshapen fused tensor keeps its name, so the loader refuses it.

    def lora_from_files(self, config: dict[str, Any], tensors: dict[str, Tensor]) -> PeftLora:
        if not any(".transformer.encoder.layers." in name for name in tensors):
            return config, tensors
        for key in ("rank_pattern", "alpha_pattern", "modules_to_save", "trainable_token_indices"):
            if config.get(key):
                raise InputError(
                    f"The adapter sets {key} on ChatGLM's original module names, which glmtune cannot translate.",
                    "Merge it into its model with peft, and use the result as --model.",
                )
        tensors = dict(self.from_published(tensors))
        # target_modules may be any pattern over the old names, so the tensors say what is adapted.
        paths = sorted({name.removeprefix(self.lora_prefix).partition(".lora_")[0] for name in tensors})
        some_layers = config.get("layers_to_transform") is not None or isinstance(config["target_modules"], str)
        targets = paths if some_layers else sorted({path.rpartition(".")[2] for path in paths})
        return config | {"target_modules": targets, "layers_to_transform": None, "layers_pattern": None}, tensors


def to_published(name: str) -> tuple[str, list[str]]:
    """Return the published name of a layer or tensor, and the names of all that are fused under it."""
    fused = re.sub("|".join(_PARTS), _FUSED, name)
    parts = [name] if fused == name else [fused.replace(_FUSED, part) for part in _PARTS]
    return _renamed(fused, {new: old for old, new in _MODULES.items()}), parts


def _renamed(name: str, modules: Mapping[str, str]) -> str:
    return re.sub("|".join(rf"\b{re.escape(old)}\b" for old in modules), lambda match: modules[match[0]], name)
