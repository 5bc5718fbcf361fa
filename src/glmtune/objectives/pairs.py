"""The losses of a chosen reply against a rejected one: DPO, SimPO and ORPO."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from glmtune.core.batch import send
from glmtune.core.example import Example, Group
from glmtune.objectives.base import Objective, Scorer, StepLoss
from glmtune.objectives.replies import Reference, ReplyLoss, log_ratios, wins

_NEARLY_CERTAIN = -1e-12
"""The highest mean log-probability whose odds are taken. Those of a certain reply are infinite."""


def tied_pairs(groups: Sequence[Group]) -> list[Example]:
    """Each chosen reply, followed by its rejected one."""
    return [example for chosen, rejected in groups for example in (chosen, replace(rejected, tied=True))]


@dataclass(frozen=True)
class PairObjective(Objective):
    """A loss that gives each reply an implicit reward, `beta` times its score, and widens the margin between them."""

    beta: float

    def loss(self, groups: Sequence[Group], score: Scorer) -> StepLoss:
        return _PairLoss(self, tied_pairs(groups))

    def baseline(self, example: Example) -> float:
        """What is taken off a reply's summed log-probability before it is scored."""
        return 0.0

    @abstractmethod
    def scores(self, sums: Tensor, means: Tensor) -> Tensor:
        """Each reply's score, from its summed log-probability less the baseline, and its mean log-probability."""

    @abstractmethod
    def losses(self, difference: Tensor, chosen_means: Tensor) -> Tensor:
        """Each pair's loss, from the chosen reply's score less the rejected one's."""


@dataclass(frozen=True)
class Dpo(PairObjective):
    """Direct preference optimization (Rafailov et al., 2023)."""

    reference: Reference

    def baseline(self, example: Example) -> float:
        return self.reference(example)

    def scores(self, sums: Tensor, means: Tensor) -> Tensor:
        return sums

    def losses(self, difference: Tensor, chosen_means: Tensor) -> Tensor:
        return -logsigmoid(self.beta * difference)


@dataclass(frozen=True)
class Simpo(PairObjective):
    """Simple preference optimization (Meng et al., 2024)."""

    gamma: float

    def scores(self, sums: Tensor, means: Tensor) -> Tensor:
        return means

    def losses(self, difference: Tensor, chosen_means: Tensor) -> Tensor:
        return -logsigmoid(self.beta * difference - self.gamma)


class Orpo(PairObjective):
    """Odds-ratio preference optimization (Hong et al., 2024)."""

    def scores(self, sums: Tensor, means: Tensor) -> Tensor:
        return means - (-means.clamp(max=_NEARLY_CERTAIN).expm1()).log()

    def losses(self, difference: Tensor, chosen_means: Tensor) -> Tensor:
        return -chosen_means - self.beta * logsigmoid(difference)


class _PairLoss(ReplyLoss):
    def __init__(self, objective: PairObjective, examples: Sequence[Example]) -> None:
        super().__init__(examples, group_size=2)
        self._objective = objective
        self._constants = np.array([[objective.baseline(example), example.target_count] for example in examples]).T

    def figures(self, sums: Tensor) -> dict[str, Tensor]:
        objective, (baselines, lengths) = self._objective, send(self._constants, sums.device)
        means = sums / lengths
        chosen, rejected = objective.scores(log_ratios(sums, baselines), means).view(-1, 2).unbind(1)
        with torch.no_grad():
            logged = {
                "accuracy": wins(chosen - rejected),
                "margin": objective.beta * (chosen - rejected),
                "chosen_reward": objective.beta * chosen,
                "rejected_reward": objective.beta * rejected,
                "likelihood_accuracy": wins(means[::2] - means[1::2]),
            }
        return {"loss": objective.losses(chosen - rejected, means[::2]), **logged}
