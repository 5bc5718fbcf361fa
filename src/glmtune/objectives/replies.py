"""What the preference losses share: each is a function of the summed log-probabilities of whole replies."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from glmtune.core.batch import send
from glmtune.core.example import Example
from glmtune.objectives.base import StepLoss
from glmtune.ops.chunked_head import Weights

Reference = Callable[[Example], float]
"""Gives the summed log-probability of an example's targets under the model as training starts.

NaN stands for the model's own figure, while its weights are still the starting ones.
"""

_ROUNDING = 1e-3
"""Log-probabilities of whole replies that differ by less than this, in nats, count as equal."""


class ReplyLoss(StepLoss):
    """The mean loss over groups of `group_size` consecutive examples. Its arithmetic is in float64."""

    def __init__(self, examples: Sequence[Example], group_size: int) -> None:
        super().__init__(examples, len(examples) // group_size)
        self._group_size = group_size
        self._looked_ahead = np.zeros(len(examples))

    @abstractmethod
    def figures(self, sums: Tensor) -> dict[str, Tensor]:
        """Each group's "loss" and other figures, from each example's summed log-probability."""

    def look_ahead(self, examples: Sequence[Example], logprobs: Sequence[Tensor]) -> None:
        for example, own in zip(examples, logprobs, strict=True):
            self._looked_ahead[example.index] = float(own.sum(dtype=torch.float64))

    def target_weights(self, examples: Sequence[Example], device: torch.device) -> Weights:
        return partial(self._derivatives, examples)

    def metrics(self, examples: Sequence[Example], logprobs: Tensor) -> dict[str, Tensor]:
        sums, owners = self._sums(examples, logprobs)
        groups = owners.div(self._group_size, rounding_mode="floor").unique()
        figures = {name: each[groups] for name, each in self.figures(sums).items()}
        return figures | {"reply_length": torch.tensor(len(logprobs) / self._group_size, dtype=torch.float64)}

    def _derivatives(self, examples: Sequence[Example], logprobs: Tensor) -> Tensor:
        sums, owners = self._sums(examples, logprobs)
        with torch.enable_grad():
            total = self.figures(sums.requires_grad_())["loss"].sum()
        return torch.autograd.grad(total, sums)[0][owners].float()

    def _sums(self, examples: Sequence[Example], logprobs: Tensor) -> tuple[Tensor, Tensor]:
        """The step's sums, as far as they are known, and the example that each of these targets belongs to."""
        indices = np.array([example.index for example in examples], dtype=np.int64)
        owners, others = indices.repeat([example.target_count for example in examples]), self._looked_ahead.copy()
        others[owners] = 0
        on_device = send(owners, logprobs.device)
        return send(others, logprobs.device).index_add_(0, on_device, logprobs.double()), on_device


def log_ratios(sums: Tensor, references: Tensor) -> Tensor:
    return sums - references.where(~references.isnan(), sums.detach())


def wins(difference: Tensor) -> Tensor:
    """1 where a difference of log-probabilities is positive and 0 where negative. A tie counts half."""
    return (1 + difference.sign() * (difference.abs() > _ROUNDING)) / 2
