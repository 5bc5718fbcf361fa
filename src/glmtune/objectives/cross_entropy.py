"""The loss of supervised fine-tuning and of pre-training."""

from collections.abc import Sequence

import torch
from torch import Tensor

from glmtune.core.batch import Batch
from glmtune.core.example import Example
from glmtune.objectives.base import Objective


class CrossEntropy(Objective):
    """The mean negative log-probability over all of a step's targets."""

    def __init__(self, label_smoothing: float = 0.0) -> None:
        self.label_smoothing = label_smoothing

    def normalizer(self, examples: Sequence[Example]) -> float:
        return sum(example.target_count for example in examples)

    def target_weights(self, batch: Batch) -> Tensor:
        return torch.full_like(batch.target_ids, -1, dtype=torch.float32)

    def metrics(self, logprobs: Tensor) -> dict[str, Tensor]:
        return {"loss": -logprobs}
