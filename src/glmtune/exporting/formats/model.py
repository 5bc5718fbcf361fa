"""Formats of a whole model, with any adapter merged into its weights."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from glmtune.compat.transformers import FROM_MODEL_CONFIG_KEY
from glmtune.core.errors import InputError
from glmtune.core.storage.files import read_json_object
from glmtune.exporting.formats.base import ExportFormat, write_json
from glmtune.methods.lora.merging import merged_weights
from glmtune.models.hf.towers import model_class
from glmtune.models.state_dict_adapter import StateDict
from glmtune.weights.writing import write_tensors

GENERATION_FILE = "generation_config.json"
_TRANSFORMERS_CODE = """\
from transformers import {auto_class}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(FOLDER)
model = {auto_class}.from_pretrained(FOLDER)
messages = [{{"role": "user", "content": "Hello"}}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")
output = model.generate(**inputs, max_new_tokens=256, do_sample=False)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip())"""


class MergedModel(ExportFormat):
    """The base class of the formats that hold a whole model."""

    content = "model"

    def stored_tensors(self) -> StateDict:
        self._network = network = self.family.build(torch.float32)
        own = self.trained.base_weights
        aliases = [name for name, _ in network.module.named_parameters(remove_duplicate=False) if name not in own]
        self.unrounded = merged = merged_weights(self.trained.model.network.module, [*own, *aliases])
        stays_tied = all(any(merged[alias] is merged[name] for name in own) for alias in aliases)
        if not stays_tied and self.layout == "original":
            raise InputError(
                "The adapter changes the head or the embedding, and this model's code keeps one matrix for both.",
                "Run it with glmtune serve, or train without changing those two.",
            )
        self._is_tied = stays_tied and bool(aliases)
        wide = self.trained.float32_names
        tensors = {
            name: replace(tensor, dtype=self.dtype) if tensor.dtype.is_floating_point and name not in wide else tensor
            for name, tensor in merged.items()
            if name in own or not stays_tied
        }
        if self.layout != self.family.layouts[0]:
            return tensors  # Any other layout starts from the network's own names.
        adapter = self.family.state_dict_adapter
        return {**adapter.to_files(network, tensors), **adapter.extra_tensors(tensors, self.dtype)}

    def _dtype_keys(self, config: dict[str, Any]) -> dict[str, str]:
        return dict.fromkeys(["torch_dtype", *config.keys() & {"dtype"}], str(self.dtype).removeprefix("torch."))

    def _write_generation_config(self, folder: Path, pad_token_id: int | None = None) -> None:
        """Keep the base's settings, with every stop token: ChatGLM3's own file lists one of three."""
        stored = self.family.folder.path / GENERATION_FILE
        generation: dict[str, Any] = {} if pad_token_id is None else {"pad_token_id": pad_token_id}
        generation |= read_json_object(stored) if stored.is_file() else {}
        generation.pop(FROM_MODEL_CONFIG_KEY, None)
        stops = sorted(self.template.stop_ids)
        write_json(folder / GENERATION_FILE, generation | {"eos_token_id": stops if stops[1:] else stops[0]})


class TransformersModel(MergedModel):
    """A model that stock transformers loads, with no remote code."""

    layout = "transformers"
    has_chat_template = True

    def write(self, folder: Path) -> None:
        write_tensors(self.tensors, folder, "model")
        config = self.family.save_for_transformers(self._network, self.template, folder)
        changes = self._dtype_keys({"dtype": None, **config}) | {"tie_word_embeddings": self._is_tied}
        if isinstance(config.get("text_config"), dict):
            config = config | {"text_config": config["text_config"] | changes}
        write_json(folder / "config.json", _without_code(config) | changes)
        tokenizer = _without_code(read_json_object(folder / "tokenizer_config.json"))
        if tokenizer.get("tokenizer_class") == "TokenizersBackend":  # A name that transformers 4 lacks.
            tokenizer["tokenizer_class"] = "PreTrainedTokenizerFast"
        write_json(folder / "tokenizer_config.json", tokenizer)
        self._write_generation_config(folder, config.get("pad_token_id"))

    def loading_code(self) -> str:
        config = type(self._network.module.config)
        return _TRANSFORMERS_CODE.format(auto_class=model_class(config).__name__)


class OriginalModel(MergedModel):
    """A model in its published layout, for its own code."""

    def write(self, folder: Path) -> None:
        write_tensors(self.tensors, folder, "model")
        self.family.save_settings(self._network, self.template, folder)
        # This restores auto_map, by which a deployment finds the model's code.
        config = self.family.folder.config | self._dtype_keys(self.family.folder.config)
        write_json(folder / "config.json", config | ({"quantization_bit": 0} if config.get("quantization_bit") else {}))
        self._write_generation_config(folder)

    def loading_code(self) -> str:
        return "model = AutoModel.from_pretrained(FOLDER, trust_remote_code=True)"

    def caveats(self) -> list[str]:
        lacking = "" if "auto_map" in self.family.folder.config else ", and auto_map from its config.json"
        return [f"glmtune copies no code. For trust_remote_code, add the published model's .py files{lacking}."]


def _without_code(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key != "auto_map"}
