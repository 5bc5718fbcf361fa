"""The loss of supervised fine-tuning and of pre-training."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from glmtune.core.batch import Batch
from glmtune.core.example import Example, Group
from glmtune.methods.tuned import TunedModel
from glmtune.objectives.base import Objective, Scorer, StepLoss
from glmtune.ops.chunked_head import ChunkedHead


@dataclass(frozen=True)
class CrossEntropy(Objective):
    """The mean negative log-probability over all of a step's targets."""

    label_smoothing: float = 0.0

    def loss(self, groups: Sequence[Group], score: Scorer) -> StepLoss:
        return CrossEntropyLoss(list(chain(*groups)), self.label_smoothing)


class CrossEntropyLoss(StepLoss):
    def __init__(self, examples: Sequence[Example] = (), label_smoothing: float = 0.0) -> None:
        super().__init__(examples, sum(example.target_count for example in examples))
        self._smoothing = label_smoothing

    def head(self, model: TunedModel, batches: Sequence[Batch]) -> ChunkedHead:
        return model.head(sum(len(batch.target_ids) for batch in batches), self._smoothing)

    def target_weights(self, examples: Sequence[Example], device: torch.device) -> Tensor:
        return torch.full([sum(example.target_count for example in examples)], -1.0, device=device)

    def metrics(self, examples: Sequence[Example], logprobs: Tensor) -> dict[str, Tensor]:
        return {"loss": -logprobs}
