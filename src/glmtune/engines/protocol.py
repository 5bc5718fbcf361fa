"""The narrow interface that the training loop drives."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from glmtune.core.example import Example
from glmtune.distributed.context import Poll


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float
    shared_tokens: int
    """Those that were not computed, because another example began with them too."""


class NotFinite(Exception):
    def __init__(self, what: str, culprits: Sequence[Example] = ()) -> None:
        super().__init__(what)
        self.culprits = culprits


class Engine(Protocol):
    def step(self, examples: Sequence[Example], learning_rate: float, seed: int, poll: Poll) -> StepResult:
        """One optimizer step. Raises `NotFinite` without having changed the weights."""

    def evaluate(self, examples: Sequence[Example], poll: Poll) -> float:
        """The mean loss over all the targets."""

    def weights_are_finite(self) -> bool: ...

    def save_state(self, folder: Path) -> None:
        """What resuming needs beside the weights."""

    def peak_bytes(self) -> int: ...
