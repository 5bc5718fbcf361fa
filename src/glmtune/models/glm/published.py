"""Load and save the GLM family's published layouts, which transformers does not read."""

import shutil
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from pydantic import BaseModel, ValidationError

from glmtune.core.chat.template import Template
from glmtune.core.errors import InputError
from glmtune.core.storage.files import json_text
from glmtune.models.family import Family, Layout
from glmtune.models.loading.folder import ModelFolder
from glmtune.models.network import Network
from glmtune.weights.files import NamedTensors, read_tensors
from glmtune.weights.writing import DeferredTensor

Config = TypeVar("Config", bound=BaseModel)


def parse_config(kind: type[Config], folder: ModelFolder, fixed: Mapping[str, Any]) -> Config:
    """Validate config.json. `fixed` holds the switches that have one value in every published model."""
    stored, path = folder.config, folder.config_path
    if stored.get("pre_seq_len"):
        raise InputError(f"{folder.path} is a P-tuning checkpoint.", f"Use --model BASE --adapter {folder.path}.")
    for key, value in fixed.items():
        if stored.get(key, value) != value:
            raise InputError(
                f"{path}: {key} is {stored[key]}, and glmtune implements only the published {value}.",
                "Restore the published file.",
            )
    try:
        return kind(**stored)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = ": ".join([*map(str, problem["loc"]), problem["msg"]])
        raise InputError(f"{path}: {cause}.", "Restore the published file.") from error


class PublishedFamily(Family):
    """A family whose files are laid out for the code that it was published with."""

    layouts: tuple[Layout, ...] = ("original",)
    tokenizer_files: tuple[str, ...]
    """The files that a saved model copies, if they exist, beginning with the name for `tokenizer_path`."""

    def stored_tensors(self, wanted: Collection[str]) -> Iterable[tuple[Path, NamedTensors]]:
        for path in self.folder.weight_files:
            yield path, self.state_dict_adapter.from_files(dict(read_tensors([path])))

    def unstreamed_bytes(self, wanted: Collection[str]) -> int:
        return self.folder.unmapped_bytes

    def save_settings(self, network: Network, template: Template, folder: Path) -> None:
        # auto_map names Python files, which are not copied.
        kept = {key: value for key, value in self.folder.config.items() if key != "auto_map"}
        (folder / "config.json").write_text(json_text(kept), encoding="utf-8")
        sources = [self.tokenizer_path, *map(self.folder.tokenizer_file, self.tokenizer_files[1:])]
        for name, path in zip(self.tokenizer_files, sources, strict=True):
            if path.is_file():
                shutil.copyfile(path, folder / name)


def inv_freq(head_size: int, dtype: torch.dtype) -> DeferredTensor:
    """Return the rotary frequencies that ChatGLM's own code computes, yet reports as missing if not stored."""
    return DeferredTensor.of((10000 ** -(torch.arange(0, head_size // 2, 2) / (head_size // 2))).to(dtype))
