"""Open, load and save a ChatGLM-6B folder."""

from collections.abc import Mapping

import torch

from glmtune.core.chat.template import Template
from glmtune.core.errors import InputError
from glmtune.models.family import Architecture, TemplateChoice
from glmtune.models.glm.chatglm6b.network import ChatGLMNetwork, Config
from glmtune.models.glm.chatglm6b.template import ChatGLMTemplate
from glmtune.models.glm.chatglm6b.tokenizer import IceText
from glmtune.models.glm.published import PublishedFamily, inv_freq, parse_config
from glmtune.models.loading.folder import ModelFolder
from glmtune.models.network import Network
from glmtune.models.state_dict_adapter import StateDict, StateDictAdapter
from glmtune.weights.files import NamedTensors

_FIXED = {"position_encoding_2d": True, "quantization_embeddings": False}
_IMAGE_IDS = 20_000
_ROWS_WITH_IMAGES = 150_528


class ChatGLM6BStateDictAdapter(StateDictAdapter):
    """Drops and restores the tied head and the rotary frequencies, which only the files hold."""

    def __init__(self, config: Config) -> None:
        self._config = config

    def from_files(self, tensors: Mapping[str, torch.Tensor]) -> NamedTensors:
        return ((name, t) for name, t in tensors.items() if name != "lm_head.weight" and "inv_freq" not in name)

    def extra_tensors(self, tensors: StateDict, dtype: torch.dtype) -> StateDict:
        names = (f"transformer.layers.{n}.attention.rotary_emb.inv_freq" for n in range(self._config.num_layers))
        rotary = dict.fromkeys(names, inv_freq(self._config.head_size, dtype))
        return rotary | {"lm_head.weight": tensors["transformer.word_embeddings.weight"]}


class ChatGLM6B(PublishedFamily):
    template_names = (ChatGLMTemplate.name,)
    tokenizer_files = ("ice_text.model", "tokenizer_config.json")
    prefix_format = "ptuning"

    def __init__(self, folder: ModelFolder) -> None:
        self.folder = folder
        self.tokenizer_path = folder.tokenizer_file("ice_text.model")
        self._config = config = parse_config(Config, folder, _FIXED)
        self.state_dict_adapter = ChatGLM6BStateDictAdapter(config)
        self.architecture = Architecture(
            name="chatglm-6b",
            layers=config.num_layers,
            hidden_size=config.hidden_size,
            vocab_size=config.vocab_size,
            stored_dtype=folder.stored_dtype,
            trained_length=config.max_sequence_length,
            stored_quantization=f"int{config.quantization_bit}" if config.quantization_bit else None,
            has_bidirectional_prompt=True,
            release="ChatGLM-6B",
        )

    def template(self, choice: TemplateChoice) -> Template:
        image_ids = _IMAGE_IDS if self._config.vocab_size == _ROWS_WITH_IMAGES else 0
        pieces = IceText(self.tokenizer_path, image_ids)
        start = pieces.special("<sop>")
        pieces.check_fits(self._config.vocab_size)
        settings = self.folder.tokenizer_config
        same_ids = not settings or settings.get("num_image_tokens", _IMAGE_IDS) == image_ids
        stated = {
            self.folder.config_path: self.folder.config.get("bos_token_id", start) == start,
            self.folder.tokenizer_file("tokenizer_config.json"): same_ids,
        }
        for path, agrees in stated.items():
            if not agrees:
                raise InputError(
                    f"{path} does not belong to these weights: it is for another revision of ChatGLM-6B.",
                    "Take the weights, config.json and the tokenizer's files from one revision.",
                )
        return ChatGLMTemplate(pieces)

    def build(self, dtype: torch.dtype) -> Network:
        with torch.device("meta"):
            return ChatGLMNetwork(self._config)
