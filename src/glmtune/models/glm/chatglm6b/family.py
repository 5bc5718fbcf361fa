"""Open, load and save a ChatGLM-6B folder."""

from pathlib import Path

import torch

from glmtune.core.chat.template import Template
from glmtune.core.errors import InputError
from glmtune.models.family import Architecture, Family, TemplateChoice
from glmtune.models.glm.chatglm6b.network import ChatGLMNetwork, Config
from glmtune.models.glm.chatglm6b.template import ChatGLMTemplate
from glmtune.models.glm.chatglm6b.tokenizer import IceText
from glmtune.models.glm.published import PublishedFamily, parse_config, save_published
from glmtune.models.loading.folder import ModelFolder
from glmtune.models.network import Network
from glmtune.weights.files import NamedTensors

_FIXED = {"position_encoding_2d": True, "quantization_embeddings": False}
_IMAGE_IDS = 20_000
_ROWS_WITH_IMAGES = 150_528


class ChatGLM6B(PublishedFamily):
    template_names = (ChatGLMTemplate.name,)

    def __init__(self, folder: ModelFolder) -> None:
        self.folder = folder
        self.tokenizer_path = folder.tokenizer_file("ice_text.model")
        self._config = config = parse_config(Config, folder, _FIXED)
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
        pieces = IceText(self.tokenizer_path, _IMAGE_IDS if self._config.vocab_size == _ROWS_WITH_IMAGES else 0)
        start = pieces.special("<sop>")
        pieces.check_fits(self._config.vocab_size)
        stated = {
            self.folder.config_path: self.folder.config.get("bos_token_id", start) == start,
            self.folder.tokenizer_file("tokenizer_config.json"): self._image_ids_agree(),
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

    def to_network(self, tensors: NamedTensors) -> NamedTensors:
        """The head is the embedding, and the rotary frequencies are computed, though the files hold both."""
        return ((name, tensor) for name, tensor in tensors if name != "lm_head.weight" and "inv_freq" not in name)

    def save_settings(self, network: Network, template: Template, folder: Path) -> None:
        files = {name: self.folder.tokenizer_file(name) for name in ("ice_text.model", "tokenizer_config.json")}
        save_published(self.folder.config, files, folder)

    def _image_ids_agree(self) -> bool:
        stated = self.folder.tokenizer_config
        has_images = self._config.vocab_size == _ROWS_WITH_IMAGES
        return not stated or stated.get("num_image_tokens", _IMAGE_IDS) == (_IMAGE_IDS if has_images else 0)


def open_folder(folder: ModelFolder) -> Family:
    return ChatGLM6B(folder)
