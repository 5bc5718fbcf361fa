"""The interface between a loss and the engines."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from glmtune.core.batch import Batch
from glmtune.core.example import Example, Group


class Objective(ABC):
    """A loss, as a function of the log-probabilities of a step's targets.

    The engine adds up `metrics` over the step's micro-batches and ranks, and divides by `normalizer`. So the result
    does not depend on how the step is split.
    """

    label_smoothing = 0.0

    def prepare(self, groups: Sequence[Group]) -> list[Example]:
        """The examples that a step runs through the model."""
        return [example for group in groups for example in group]

    @abstractmethod
    def normalizer(self, examples: Sequence[Example]) -> float:
        """What the summed loss of a whole step is divided by."""

    @abstractmethod
    def target_weights(self, batch: Batch) -> Tensor:
        """[targets]: the derivative of the summed loss by each target's log-probability."""

    @abstractmethod
    def metrics(self, logprobs: Tensor) -> dict[str, Tensor]:
        """Each target's share of "loss", and of any other figure to log."""
