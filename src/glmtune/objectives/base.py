"""The interface between a loss and the engines."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from glmtune.core.batch import Batch
from glmtune.core.example import Example, Group
from glmtune.methods.tuned import TunedModel
from glmtune.ops.chunked_head import ChunkedHead, Weights

Scorer = Callable[[Sequence[Example]], list[Tensor]]
"""Gives each example's target log-probabilities, on the CPU and without gradients. All ranks must call it alike."""


class StepLoss(ABC):
    """One step's loss, as a function of its targets' log-probabilities.

    The engine reorders `examples` and divides them among micro-batches and ranks; `Example.index` tells which is which.
    It adds up `metrics` over the ranks and divides by `normalizer`, so the result does not depend on that division.
    A micro-batch may hold a dummy example without targets.
    """

    def __init__(self, examples: Sequence[Example], normalizer: float) -> None:
        self.examples = [replace(example, index=index) for index, example in enumerate(examples)]
        self.normalizer = normalizer

    def before_pass(self, model: TunedModel, batches: Sequence[Batch], poll: Callable[[], None]) -> None:  # noqa: B027
        """Called before the model's forward pass, with the micro-batches that wait for it. Some may come again."""

    def head(self, model: TunedModel, batches: Sequence[Batch]) -> ChunkedHead:
        """What scores the targets of these micro-batches."""
        return model.head(sum(len(batch.target_ids) for batch in batches))

    def look_ahead(self, examples: Sequence[Example], logprobs: Sequence[Tensor]) -> None:
        """Take the log-probabilities of tied examples that will be in different micro-batches."""
        raise NotImplementedError

    @abstractmethod
    def target_weights(self, examples: Sequence[Example], device: torch.device) -> Weights:
        """The derivative of the summed loss by the log-probability of each target of these examples."""

    @abstractmethod
    def metrics(self, examples: Sequence[Example], logprobs: Tensor) -> dict[str, Tensor]:
        """These examples' shares of "loss", and of any other figure to log. Every rank must give the same names."""


class Objective(ABC):
    """What training minimizes."""

    @abstractmethod
    def loss(self, groups: Sequence[Group], score: Scorer) -> StepLoss:
        """The loss of a step. `score` serves what must be known of the whole step before any backward pass."""

    def trial_loss(self, examples: Sequence[Example]) -> StepLoss | None:
        """A loss for blank examples that takes a real step's memory, if the cross-entropy would take less."""
        return None
