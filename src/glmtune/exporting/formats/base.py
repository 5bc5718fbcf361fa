"""The interface of an export format."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch

from glmtune.core.chat.template import Template
from glmtune.core.storage.files import json_text
from glmtune.exporting.checks.streamed import StreamedModel
from glmtune.methods.tuned import TunedModel
from glmtune.models.family import Layout
from glmtune.models.state_dict_adapter import StateDict


@dataclass
class ExportFormat(ABC):
    """One kind of export: a stream of lazy tensors, and the files that it goes into."""

    content: ClassVar[Literal["model", "lora", "prefix"]]
    layout: ClassVar[Layout | Literal["gguf"]] = "original"
    has_chat_template: ClassVar[bool] = False

    trained: StreamedModel
    template: Template
    dtype: torch.dtype
    save_result: Callable[[TunedModel, Path], None]
    """Saves a model as training does."""
    unrounded: StateDict = field(init=False, default_factory=dict)
    """A merged model's weights before they are rounded to `dtype`, by their names in the network."""

    def __post_init__(self) -> None:
        self.family = self.trained.family
        self.tensors = self.stored_tensors()

    @abstractmethod
    def stored_tensors(self) -> StateDict:
        """Return the tensors by their names in the files, or refuse a model that the format cannot hold."""

    @abstractmethod
    def write(self, folder: Path) -> None:
        """Write `tensors` and the settings that go with them."""

    @property
    def nbytes(self) -> int:
        """The size of the weights in the files."""
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def loading_code(self) -> str:
        """Return the example for the model card."""
        return "model = peft.PeftModel.from_pretrained(base_model, FOLDER)"

    def caveats(self) -> list[str]:
        """Return what a user must know to load this format correctly."""
        return []


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json_text(value), encoding="utf-8")
