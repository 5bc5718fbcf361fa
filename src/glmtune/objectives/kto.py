"""Kahneman-Tversky optimization (Ethayarajh et al., 2024), which learns from replies labelled good or bad."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from glmtune.core.batch import send
from glmtune.core.example import NO_TARGET, Example, Group, with_reply
from glmtune.objectives.base import Objective, Scorer, StepLoss
from glmtune.objectives.replies import Reference, ReplyLoss, log_ratios, wins


def mismatched(example: Example, other: Example, max_length: int) -> Example:
    """One example's prompt with another's reply, as much of it as fits."""
    first = int(np.argmax(example.target_ids != NO_TARGET))
    asked = slice(first + 1)
    prompt = Example(
        example.input_ids[asked],
        example.target_ids[asked],
        example.positions[:, asked],
        example.bidirectional,
        example.origin,
    )
    reply = other.target_ids[other.target_ids != NO_TARGET][: max(max_length - len(prompt), 1)]
    position_step = example.positions[:, first + 1] - example.positions[:, first]
    return with_reply(prompt, reply.tolist(), position_step.tolist())


@dataclass(frozen=True)
class Kto(Objective):
    """A group is a labelled example, and its prompt with a `mismatched` reply, which is scored but not trained on.

    The mismatched replies' mean log-ratio to the reference, over the whole step, estimates the KL divergence. That is
    the reference point, which a desirable reply should rise above and an undesirable one fall below.
    """

    beta: float
    desirable_weight: float
    undesirable_weight: float
    reference: Reference

    def loss(self, groups: Sequence[Group], score: Scorer) -> StepLoss:
        labelled, others = zip(*groups, strict=True)
        moved = [example for example in others if not math.isnan(self.reference(example))]
        now = math.fsum(float(logprobs.sum(dtype=torch.float64)) for logprobs in (score(moved) if moved else ()))
        return _KtoLoss(self, labelled, max((now - math.fsum(map(self.reference, moved))) / len(others), 0.0))


class _KtoLoss(ReplyLoss):
    def __init__(self, objective: Kto, examples: Sequence[Example], reference_point: float) -> None:
        super().__init__(examples, group_size=1)
        self._objective, self._reference_point = objective, reference_point
        self._constants = np.array([[objective.reference(example), example.reward] for example in examples]).T
        self._desirable = sum(example.reward for example in examples)

    def figures(self, sums: Tensor) -> dict[str, Tensor]:
        objective, (references, labels) = self._objective, send(self._constants, sums.device)
        ratios, signs = log_ratios(sums, references), 2 * labels - 1
        gains = signs * (ratios - self._reference_point)
        weights = labels * objective.desirable_weight + (1 - labels) * objective.undesirable_weight
        figures = {"loss": weights * torch.sigmoid(-objective.beta * gains), "accuracy": wins(signs * ratios)}
        # These are means over one kind of reply, and the engine divides by the number of both kinds.
        rewards = objective.beta * ratios * self.normalizer
        if self._desirable:
            figures["chosen_reward"] = rewards * labels / self._desirable
        if undesirable := self.normalizer - self._desirable:
            figures["rejected_reward"] = rewards * (1 - labels) / undesirable
        if self._desirable and undesirable:
            figures["margin"] = figures["chosen_reward"] - figures["rejected_reward"]
        return figures | {"kl": torch.full_like(sums, self._reference_point)}
