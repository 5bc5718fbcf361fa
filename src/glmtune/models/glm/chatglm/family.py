"""Open, load and save ChatGLM2, ChatGLM3 and GLM-4 in their published layout."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import GlmForCausalLM

from glmtune.core.chat.template import Template
from glmtune.core.errors import InputError
from glmtune.core.storage.files import json_text, read_json_object
from glmtune.models.family import Family, PrefixFormat, TemplateChoice, release_named
from glmtune.models.glm.chatglm.config import FIXED, Config
from glmtune.models.glm.chatglm.fast_tokenizer import fast_tokenizer
from glmtune.models.glm.chatglm.glm4_tokenizer import load_glm4_tokenizer
from glmtune.models.glm.chatglm.templates import ChatGLM2Template, ChatGLM3Template
from glmtune.models.glm.published import PublishedFamily, inv_freq, parse_config
from glmtune.models.hf import glm_names
from glmtune.models.hf.family import TransformersFamily
from glmtune.models.hf.network import CausalNetwork
from glmtune.models.loading.folder import ModelFolder
from glmtune.models.network import Network
from glmtune.models.state_dict_adapter import StateDict
from glmtune.tokenization.jinja.template import JinjaTemplate
from glmtune.weights.files import NamedTensors
from glmtune.weights.writing import DeferredTensor

log = logging.getLogger(__name__)

# ChatGLM2 and ChatGLM3 have 65024 ids, and GLM-4 has 151552.
_MORE_IDS_THAN_CHATGLM3 = 100_000


class ChatGLMStateDictAdapter(glm_names.GlmStateDictAdapter):
    """Translates the published names, and the fused QKV projection, to and from those of transformers."""

    def from_files(self, tensors: Mapping[str, torch.Tensor]) -> NamedTensors:
        return self.from_published(tensors)

    def to_files(self, network: Network, tensors: StateDict) -> StateDict:
        layers = self.stored_layers(tensors).items()
        return {name: DeferredTensor.stacked([tensors[part] for part in parts]) for name, parts in layers}

    def extra_tensors(self, tensors: StateDict, dtype: torch.dtype) -> StateDict:
        return {"transformer.rotary_pos_emb.inv_freq": inv_freq(self._config.head_dim, dtype)}

    def stored_layers(self, paths: Iterable[str]) -> dict[str, list[str]]:
        return dict(map(glm_names.to_published, paths))


class ChatGLM(PublishedFamily, TransformersFamily):
    """GLM-4 in its published layout, and the base class of ChatGLM2 and ChatGLM3."""

    layouts = ("original", "transformers")
    tokenizer_files = ("tokenizer.model", "tokenizer_config.json", "chat_template.jinja", "generation_config.json")
    prefix_format: PrefixFormat = "peft"

    def __init__(self, folder: ModelFolder, config: Config, release: str | None) -> None:
        self._config = config
        super().__init__(folder)
        self.state_dict_adapter = ChatGLMStateDictAdapter(self._text)
        self.tokenizer_path = folder.tokenizer_file("tokenizer.model")
        self.architecture = replace(
            self.architecture,
            stored_dtype=folder.stored_dtype,
            stored_quantization=f"int{config.quantization_bit}" if config.quantization_bit else None,
            release=release,
        )

    def build(self, dtype: torch.dtype) -> Network:
        with torch.device("meta"):
            module: Any = GlmForCausalLM(self._config.for_transformers())
        module.model.rotary_emb = type(module.model.rotary_emb)(module.config)  # Computed, so no file will fill it.
        return CausalNetwork(module)

    def save_for_transformers(self, network: Network, template: Template, folder: Path) -> dict[str, Any]:
        assert isinstance(template, JinjaTemplate | ChatGLM2Template | ChatGLM3Template)
        tokenizer = template.tokenizer if isinstance(template, JinjaTemplate) else fast_tokenizer(template)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.save_pretrained(folder)
        settings = folder / "tokenizer_config.json"
        settings.write_text(json_text(read_json_object(settings) | {"padding_side": "left"}), encoding="utf-8")
        config: Any = network.module.config
        # transformers 4 and other servers look for these at the top level, and silently assume other values.
        rotary = {key: config.rope_parameters[key] for key in ("rope_theta", "partial_rotary_factor")}
        tokens = {"eos_token_id": sorted(template.stop_ids), "pad_token_id": tokenizer.pad_token_id}
        return config.to_diff_dict() | rotary | tokens | {"architectures": ["GlmForCausalLM"]}

    def _read_config(self) -> Any:
        return self._config.for_transformers()

    def _read_tokenizer(self) -> Any:
        return load_glm4_tokenizer(self.tokenizer_path, self.folder, self.architecture.vocab_size)


class ChatGLM2Or3(ChatGLM):
    """ChatGLM2 or ChatGLM3, which share their shapes and tokenizer but not their chat format."""

    prefix_format = "ptuning"

    def __init__(self, folder: ModelFolder, config: Config) -> None:
        hints = {
            release_named(folder.config.get("_name_or_path")),
            release_named(folder.tokenizer_config.get("name_or_path")),
        }
        if "<|assistant|>" in str(folder.tokenizer_config.get("chat_template")):
            hints.add("ChatGLM3")
        hints &= {"ChatGLM2", "ChatGLM3"}
        super().__init__(folder, config, hints.pop() if len(hints) == 1 else None)
        self.template_names = (ChatGLM2Template.name, ChatGLM3Template.name)

    def template(self, choice: TemplateChoice) -> Template:
        release = self.architecture.release
        name = (release or "").lower() if choice.name == "auto" else choice.name
        if not name:
            raise InputError(
                f"{self.folder.path} is ChatGLM2 or ChatGLM3, whose chat formats differ, "
                "and its files do not settle which.",
                "Pass --template chatglm2 or --template chatglm3.",
            )
        if release and release.lower() != name:
            log.warning("%s says that it is %s, and gets the %s template.", self.folder.name, release, name)
        if self._config.rope_ratio != 1 and "chatglm2" in (name, (release or "").lower()):
            raise InputError(
                f"{self.folder.config_path} sets rope_ratio, which ChatGLM2-6B-32K applies in a way of its own.",
                "glmtune has no reference numbers for that. Use ChatGLM2-6B, or ChatGLM3-6B-32K.",
            )
        template = (ChatGLM2Template if name == ChatGLM2Template.name else ChatGLM3Template)(self.tokenizer_path)
        template.pieces.check_fits(self.architecture.vocab_size)
        return template


def open_chatglm(folder: ModelFolder) -> Family:
    config = parse_config(Config, folder, FIXED)
    if not folder.config.get("original_rope", True):
        log.warning(
            "%s sets original_rope to false. ChatGLM's published code ignores that, and so does glmtune: it rotates "
            "neighbouring pairs. vLLM then rotates halves instead. If the model's own code does too, this is not the "
            "same model here; compare its replies before you train.",
            folder.config_path,
        )
    if config.padded_vocab_size > _MORE_IDS_THAN_CHATGLM3:
        return ChatGLM(folder, config, "GLM-4")
    return ChatGLM2Or3(folder, config)
