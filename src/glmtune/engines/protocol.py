"""The narrow interface that the training loop drives."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from glmtune.core.example import Example, Group
from glmtune.core.expert_load import Counts
from glmtune.distributed.context import Poll


@dataclass(frozen=True)
class StepResult:
    metrics: dict[str, float]
    """The objective's figures, "loss" among them."""
    grad_norm: float
    tokens: int
    shared_tokens: int
    """Tokens that were not computed, because they are a prefix shared with another example."""
    expert_counts: Counts | None = None
    """The tokens that each expert got, if the model is a mixture."""


class NotFinite(Exception):
    """A loss or a gradient is NaN or infinite. `culprits` are the examples that caused it, where they are known."""

    def __init__(self, what: str, culprits: Sequence[Example] = ()) -> None:
        super().__init__(what)
        self.culprits = culprits


class Engine(Protocol):
    def step(self, groups: Sequence[Group], learning_rate: float, seed: int, poll: Poll) -> StepResult:
        """Take one optimizer step. Raises `NotFinite` without having changed the weights."""

    def evaluate(self, examples: Sequence[Example], poll: Poll) -> float:
        """The mean loss over all the examples' targets."""

    def weights_are_finite(self) -> bool: ...

    def save_state(self, folder: Path) -> None:
        """Write what resuming needs beside the weights: the optimizer's state and the loss scale."""

    def peak_bytes(self) -> int: ...
