"""The interface of a model family: its architecture, chat templates, network and files."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any, Literal

import torch

from glmtune.core.chat.template import Template
from glmtune.models.loading.folder import ModelFolder
from glmtune.models.network import Network
from glmtune.models.state_dict_adapter import StateDictAdapter
from glmtune.weights.joined import StoredTensor

StoredTensors = Iterable[tuple[str, StoredTensor]]
PrefixFormat = Literal["ptuning", "peft"]
Layout = Literal["transformers", "original"]
"""The checkpoint format: stock transformers, or the one that the model's original code reads."""
_RELEASES = {
    "ChatGLM-6B": r"chatglm[-_]6b",
    "ChatGLM2": r"chatglm2",
    "ChatGLM3": r"chatglm3",
    "GLM-4": r"glm-?4",
    "GLM-10B": r"\bglm-(10b|large)",
}


@dataclass(frozen=True)
class LengthLimit:
    """The most positions that a model computes correctly, and why."""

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
    experts: int = 0
    """How many routed experts a layer has."""
    prefix_obstacle: str | None = None
    """Why the model cannot take a P-tuning prefix."""
    release: str | None = None
    """The GLM release, if known. Some releases have identical shapes."""

    @property
    def shape(self) -> dict[str, str | int]:
        """The sizes in which a model must match an adapter's base."""
        return {"type": self.name, "layers": self.layers, "hidden size": self.hidden_size, "ids": self.vocab_size}


@dataclass(frozen=True)
class TemplateChoice:
    name: str
    """Either "auto" or one of the family's `template_names`."""
    today: date
    """The date, which some templates write into the prompt."""
    mask_token: str | None = None
    source: str | None = None
    """A Jinja chat template to use in place of the tokenizer's."""


class Family(ABC):
    """An opened model folder. It builds the network and finds its weights, but loads none."""

    folder: ModelFolder
    architecture: Architecture
    template_names: tuple[str, ...]
    tokenizer_path: Path
    layouts: tuple[Layout, ...]
    """The layouts that it exports to, beginning with that of its own files."""
    prefix_format: PrefixFormat | None = None
    """How the model's own code stores a P-tuning prefix, if it can."""
    state_dict_adapter = StateDictAdapter()
    _base: "Family | None" = None

    @abstractmethod
    def template(self, choice: TemplateChoice) -> Template: ...

    @property
    def has_tokenizer(self) -> bool:
        return self.tokenizer_path.is_file()

    @property
    def matrix_dtype(self) -> torch.dtype | None:
        """The dtype of the float matrices in the files, but for the network's `in_other_dtypes`, if they have one."""
        return self.folder.matrix_dtype

    @abstractmethod
    def build(self, dtype: torch.dtype) -> Network:
        """Return the network, with its weights on the meta device."""

    @abstractmethod
    def stored_tensors(self, wanted: Collection[str]) -> Iterable[tuple[Path, StoredTensors]]:
        """Return each weight file with its tensors, under the network's names."""

    def unstreamed_bytes(self, wanted: Collection[str]) -> int:
        """Return the host memory that `stored_tensors` needs for files that it cannot memory-map."""
        return self.folder.unmapped_bytes

    def verify(self, network: Network, dtype: torch.dtype) -> None:  # noqa: B027
        """Refuse the model if our packed forward pass differs from its stock one, where it has one."""

    @abstractmethod
    def save_settings(self, network: Network, template: Template, folder: Path) -> None:
        """Write the config and tokenizer files that `--model` needs beside the weights."""

    def save_like(self, base: "Family") -> None:
        """Take what passes through to a saved model from `base`: this folder is a checkpoint, which will be removed."""
        self._base = base

    @property
    def original(self) -> "Family":
        """The family whose files have these frozen weights and outlast the run: this one, or a checkpoint's base."""
        return self._base or self

    def save_for_transformers(self, network: Network, template: Template, folder: Path) -> dict[str, Any]:
        """Write the tokenizer of the "transformers" layout, and return that layout's config."""
        raise NotImplementedError


def release_named(name: object) -> str | None:
    """Return the GLM release that the last part of a model's name or path mentions, if only one."""
    last = re.split(r"[/\\]", str(name or "").rstrip("/\\"))[-1].lower()
    found = [release for release, pattern in _RELEASES.items() if re.search(pattern, last)]
    return found[0] if len(found) == 1 else None
