"""What a model family provides."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from glmtune.core.chat.template import Template
from glmtune.models.loading.folder import ModelFolder
from glmtune.models.network import Network
from glmtune.weights.files import NamedTensors
from glmtune.weights.writing import Pending

_RELEASES = {
    "ChatGLM-6B": r"chatglm[-_]6b",
    "ChatGLM2": r"chatglm2",
    "ChatGLM3": r"chatglm3",
    "GLM-4": r"glm-?4",
    "GLM-10B": r"\bglm-(10b|large)",
}


@dataclass(frozen=True)
class LengthLimit:
    """No example that needs more positions can be computed correctly."""

    tokens: int
    reason: str


@dataclass(frozen=True)
class Architecture:
    name: str
    layers: int
    hidden_size: int
    vocab_size: int
    stored_dtype: torch.dtype | None
    trained_length: int | None
    limit: LengthLimit | None = None
    stored_quantization: str | None = None
    has_bidirectional_prompt: bool = False
    has_dropout: bool = False
    release: str | None = None
    """Which of the GLM family it is, where that is known. Some share every shape."""

    @property
    def shape(self) -> dict[str, str | int]:
        """What an adapter's base must share with the model that it is put on."""
        return {"type": self.name, "layers": self.layers, "hidden size": self.hidden_size, "ids": self.vocab_size}


@dataclass(frozen=True)
class TemplateChoice:
    name: str
    """Either "auto" or one of the family's `template_names`."""
    today: date
    """Some templates write the date into the prompt."""
    mask_token: str | None = None
    source: str | None = None
    """A Jinja chat template to use in place of the tokenizer's."""


class Family(ABC):
    """A model folder, understood but not loaded."""

    folder: ModelFolder
    architecture: Architecture
    template_names: tuple[str, ...]
    tokenizer_path: Path
    lora_aliases: Mapping[str, tuple[str, ...]] = {}
    """Published names of linear layers that the network calls otherwise."""

    @abstractmethod
    def template(self, choice: TemplateChoice) -> Template: ...

    @property
    def has_tokenizer(self) -> bool:
        return self.tokenizer_path.is_file()

    @property
    def matrix_dtype(self) -> torch.dtype | None:
        """The one dtype of all the float matrices in the files, if they have one."""
        return self.folder.matrix_dtype

    @abstractmethod
    def build(self, dtype: torch.dtype) -> Network:
        """With its weights on the meta device."""

    @abstractmethod
    def stored_tensors(self, wanted: Collection[str]) -> Iterable[tuple[Path, NamedTensors]]:
        """By file, under the network's names."""

    def unstreamed_bytes(self, wanted: Collection[str]) -> int:
        """Host memory that `stored_tensors` holds at once, where it cannot map a tensor at a time."""
        return self.folder.unmapped_bytes

    def verify(self, network: Network, dtype: torch.dtype) -> None:  # noqa: B027
        """Refuse the model unless our path computes what its own does. Our own networks have only the one."""

    def to_stored(self, network: Network, tensors: Mapping[str, Pending]) -> Mapping[str, Pending]:
        """From the network's names to those of the files."""
        return tensors

    @abstractmethod
    def save_settings(self, network: Network, template: Template, folder: Path) -> None:
        """With the weights beside them, a folder that `--model` opens."""

    def import_lora(
        self, config: dict[str, Any], tensors: dict[str, Tensor]
    ) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """A stored LoRA adapter, under the network's names."""
        return config, tensors


def release_named(name: object) -> str | None:
    """The one release of the GLM family that a model's name or path ends in, if any."""
    last = re.split(r"[/\\]", str(name or "").rstrip("/\\"))[-1].lower()
    found = [release for release, pattern in _RELEASES.items() if re.search(pattern, last)]
    return found[0] if len(found) == 1 else None
