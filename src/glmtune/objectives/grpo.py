"""GRPO: a policy gradient in which a reply's advantage is its reward, normalized within its prompt's group.

Each step samples from the weights that it then changes, so the probability ratio of PPO is 1 and is never clipped.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from glmtune.core.batch import send
from glmtune.core.example import NO_TARGET, Example, Group
from glmtune.objectives.base import Objective, Scorer, StepLoss
from glmtune.ops.chunked_head import Weights

_EPSILON = 1e-4


def advantages(rewards: Sequence[float]) -> NDArray[np.float64]:
    """Each reward less the group's mean, over its standard deviation. NaN stands for no reward, and gets 0."""
    values = np.array(rewards, dtype=np.float64)
    known = values[~np.isnan(values)]
    if len(known) < 2 or math.isclose(known.min(), known.max(), rel_tol=1e-12):  # A sum's rounding is no signal.
        return np.zeros(len(values))
    scale = max(np.abs(known).max(), 1.0)  # So that no square overflows.
    return np.nan_to_num((values / scale - (known / scale).mean()) / ((known / scale).std(ddof=1) + _EPSILON / scale))


@dataclass(frozen=True)
class Grpo(Objective):
    beta: float = 0.0
    """The weight of the KL term."""
    as_reference: Callable[[], AbstractContextManager[object]] | None = None
    """Gives the model its starting weights for a while. The KL term needs it."""
    needs_every_reply: bool = False
    """Whether another loss, such as the router's, learns from replies that have no advantage."""

    def loss(self, groups: Sequence[Group], score: Scorer) -> StepLoss:
        examples = [example for group in groups for example in group]
        tokens = sum(example.target_count for example in examples)
        weights = np.concatenate([advantages([example.reward for example in group]) for group in groups])
        if self.beta:
            assert self.as_reference
            with self.as_reference():
                return GrpoLoss(examples, tokens, weights, self.beta, score(examples))
        kept = np.flatnonzero((weights != 0) | self.needs_every_reply)
        if not len(kept):  # The optimizer still steps, with its momentum, so one token stands in for the replies.
            ids, positions = examples[0].input_ids[:1], examples[0].positions[:, :1]
            return GrpoLoss([Example(ids, np.full_like(ids, NO_TARGET), positions)], tokens, np.zeros(1))
        return GrpoLoss([examples[place] for place in kept], tokens, weights[kept])


class GrpoLoss(StepLoss):
    """A token's loss is `ratio * (beta * kl - advantage)`, where the ratio is 1 with the gradient of the logprob.

    `kl` is `exp(d) - d - 1`, with `d` the reference's logprob less the model's. Its derivative there is just `-d`.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        tokens: int,
        advantages: NDArray[np.float64],
        beta: float = 0.0,
        reference: Sequence[Tensor] = (),
    ) -> None:
        super().__init__(examples, tokens)
        self._advantages, self._beta, self._reference = advantages.astype(np.float32), beta, reference

    def target_weights(self, examples: Sequence[Example], device: torch.device) -> Weights:
        weights = -self._advantage_of_targets(examples, device)
        if not self._beta:
            return weights
        reference = self._reference_of_targets(examples, device)
        return lambda logprobs: weights + self._beta * (logprobs - reference)

    def metrics(self, examples: Sequence[Example], logprobs: Tensor) -> dict[str, Tensor]:
        losses = 0 * logprobs - self._advantage_of_targets(examples, logprobs.device)  # A NaN logprob must show.
        if not self._beta:
            return {"loss": losses}
        gap = (self._reference_of_targets(examples, logprobs.device) - logprobs).double()
        kl = gap.expm1() - gap
        return {"loss": losses + self._beta * kl, "kl": kl}

    def _advantage_of_targets(self, examples: Sequence[Example], device: torch.device) -> Tensor:
        own = self._advantages[[example.index for example in examples]]
        return send(own.repeat([example.target_count for example in examples]), device)

    def _reference_of_targets(self, examples: Sequence[Example], device: torch.device) -> Tensor:
        own = [self._reference[example.index] for example in examples if example.target_count]
        return send(torch.cat([torch.zeros(0), *own]).numpy(), device)
