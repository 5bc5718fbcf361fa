"""Load and save the GLM family's published layouts, which transformers does not read."""

import shutil
from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from glmtune.core.errors import InputError
from glmtune.core.storage.files import json_text
from glmtune.models.family import Family
from glmtune.models.loading.folder import ModelFolder
from glmtune.weights.files import NamedTensors, read_tensors

Config = TypeVar("Config", bound=BaseModel)


def parse_config(kind: type[Config], folder: ModelFolder, fixed: Mapping[str, Any]) -> Config:
    """`fixed` lists switches of the original code that have one value in every published model."""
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
    @abstractmethod
    def to_network(self, tensors: NamedTensors) -> NamedTensors:
        """Stored tensors under the network's names."""

    def stored_tensors(self, wanted: Collection[str]) -> Iterable[tuple[Path, NamedTensors]]:
        return ((path, self.to_network(read_tensors([path]))) for path in self.folder.weight_files)

    def unstreamed_bytes(self, wanted: Collection[str]) -> int:
        return self.folder.unmapped_bytes


def save_published(config: Mapping[str, Any], files: Mapping[str, Path], folder: Path) -> None:
    """`files` are copied if they exist."""
    # auto_map names Python files, which are not copied.
    kept = {key: value for key, value in config.items() if key != "auto_map"}
    (folder / "config.json").write_text(json_text(kept), encoding="utf-8")
    for name, path in files.items():
        if path.is_file():
            shutil.copyfile(path, folder / name)
