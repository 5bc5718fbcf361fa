"""Open, load and save a blank-infilling GLM, from the hub's layout or Megatron's shards."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from glmtune.core.chat.template import Template
from glmtune.core.errors import InputError
from glmtune.models.family import Architecture, LengthLimit, TemplateChoice
from glmtune.models.glm.glm10b.megatron import Shards
from glmtune.models.glm.glm10b.network import Config, GLMNetwork
from glmtune.models.glm.glm10b.template import DEFAULT_MASK, GLMTemplate
from glmtune.models.glm.published import PublishedFamily, parse_config
from glmtune.models.loading.folder import ModelFolder
from glmtune.models.network import Network
from glmtune.models.state_dict_adapter import PeftLora, StateDictAdapter
from glmtune.weights.files import NamedTensors

_FIXED = {"block_position_encoding": True, "relative_encoding": False, "spell_length": None}
_TOKENIZER = "cog-pretrain.model"
_LARGE, _10B = (24, 1024), (48, 4096)
_KNOWN_HEADS = {_LARGE: 16, _10B: 64}


class GLM10BStateDictAdapter(StateDictAdapter):
    """Removes `glm.`, under which the hub's generation class holds the network."""

    lora_prefix = "base_model.model.glm."

    def from_files(self, tensors: Mapping[str, torch.Tensor]) -> NamedTensors:
        return ((name.removeprefix("glm."), tensor) for name, tensor in tensors.items())

    def lora_from_files(self, config: dict[str, Any], tensors: dict[str, torch.Tensor]) -> PeftLora:
        return config, {name.replace(self.lora_prefix, "base_model.model."): t for name, t in tensors.items()}


class GLM10B(PublishedFamily):
    template_names = (GLMTemplate.name,)
    tokenizer_files = (_TOKENIZER, "tokenizer_config.json", "added_tokens.json")
    state_dict_adapter = GLM10BStateDictAdapter()

    def __init__(self, folder: ModelFolder) -> None:
        self.folder = folder
        self.tokenizer_path = _find_tokenizer(folder)
        self._shards = Shards(folder.shard_folder) if folder.shard_folder else None
        if self._shards:
            folder.config = _config_of_shards(self._shards, folder)
        self._config = config = parse_config(Config, folder, _FIXED)
        self.architecture = Architecture(
            name="glm-10b",
            layers=config.num_layers,
            hidden_size=config.hidden_size,
            vocab_size=config.vocab_size,
            stored_dtype=torch.float16,  # Whatever its config says.
            trained_length=None,
            limit=LengthLimit(config.max_sequence_length + 1, "its tables of positions end there"),
            has_dropout=config.embedding_dropout_prob + config.attention_dropout_prob + config.output_dropout_prob > 0,
            has_bidirectional_prompt=True,
            release="GLM-10B",
        )

    def template(self, choice: TemplateChoice) -> Template:
        template = GLMTemplate(
            self.tokenizer_path, choice.mask_token or DEFAULT_MASK, self._config.gmask_is_end_of_piece
        )
        template.pieces.check_fits(self._config.vocab_size)
        return template

    def build(self, dtype: torch.dtype) -> Network:
        with torch.device("meta"):
            return GLMNetwork(self._config)

    @property
    def matrix_dtype(self) -> torch.dtype | None:
        if self._shards:
            return self._shards.matrix_dtype()
        return super().matrix_dtype if self.folder.has_weights_here else self.architecture.stored_dtype

    def stored_tensors(self, wanted: Collection[str]) -> Iterable[tuple[Path, NamedTensors]]:
        if self._shards:
            return [(self.folder.weight_files[0], self._shards.merged())]
        return super().stored_tensors(wanted)

    def unstreamed_bytes(self, wanted: Collection[str]) -> int:
        return self._shards.merging_bytes() if self._shards else super().unstreamed_bytes(wanted)


def _find_tokenizer(folder: ModelFolder) -> Path:
    """Look also in the working directory, where the original release's training code keeps it."""
    path = folder.tokenizer_file(_TOKENIZER)
    elsewhere = (
        [folder.shard_folder / _TOKENIZER, Path("chinese_sentencepiece", _TOKENIZER)] if folder.shard_folder else []
    )
    return next((place for place in (path, *elsewhere) if place.is_file()), path)


def _config_of_shards(shards: Shards, folder: ModelFolder) -> dict[str, Any]:
    sizes = shards.sizes()
    size = sizes["num_layers"], sizes["hidden_size"]
    heads = folder.attention_heads or folder.config.get("num_attention_heads") or _KNOWN_HEADS.get(size)
    if heads is None or sizes["hidden_size"] % heads:
        raise InputError(
            f"{folder.path} has {size[0]} layers of width {size[1]}, but does not say how many attention heads.",
            "Pass --num-attention-heads, as given to the training code. It must divide the width.",
        )
    return (
        folder.config
        | sizes
        | {
            "model_type": "glm",
            "block_position_encoding": True,
            "num_attention_heads": heads,
            "gelu_approximation": "tanh",
            "gmask_is_end_of_piece": size != _LARGE,  # glm-large-chinese was trained with the hub's ids.
        }
    )
