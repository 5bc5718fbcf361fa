"""Distillation: the KL divergence from a teacher's next-token distribution to the student's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Protocol

from torch import Tensor

from glmtune.core.batch import Batch
from glmtune.core.example import Example, Group
from glmtune.core.plan import Plan
from glmtune.methods.tuned import TunedModel
from glmtune.objectives.base import Objective, Scorer, StepLoss
from glmtune.objectives.cross_entropy import CrossEntropyLoss
from glmtune.ops.chunked_head import ChunkedHead
from glmtune.ops.divergence_head import DivergenceHead, ScoringHead


class TeacherModel(Protocol):
    """What the loss needs of a teacher. `engines/teacher.py` implements it."""

    def read(self, batches: Sequence[Batch], student: Plan, poll: Callable[[], None]) -> None: ...

    def take_states(self, batches: Sequence[Batch]) -> Tensor: ...

    def logits(self, states: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Distillation(Objective):
    """The mean of `DivergenceHead`'s loss over all of a step's targets."""

    teacher: TeacherModel
    temperature: float = 1.0
    cross_entropy_share: float = 0.0

    def loss(self, groups: Sequence[Group], score: Scorer) -> StepLoss:
        return self.trial_loss(list(chain(*groups)))

    def trial_loss(self, examples: Sequence[Example]) -> StepLoss:
        return _DistillationLoss(examples, self, DivergenceHead)

    def scoring_loss(self) -> StepLoss:
        """For evaluation: its head gives each target a row of `SCORES`, negated."""
        return _DistillationLoss((), self, ScoringHead)


class _DistillationLoss(CrossEntropyLoss):
    def __init__(self, examples: Sequence[Example], objective: Distillation, kind: type[DivergenceHead]) -> None:
        super().__init__(examples)
        self._objective, self._kind = objective, kind

    def before_pass(self, model: TunedModel, batches: Sequence[Batch], poll: Callable[[], None]) -> None:
        self._objective.teacher.read(batches, model.plan, poll)

    def head(self, model: TunedModel, batches: Sequence[Batch]) -> ChunkedHead:
        objective = self._objective
        return self._kind(
            model.logits,
            super().head(model, batches).chunks,
            teacher_logits=objective.teacher.logits,
            teacher_states=objective.teacher.take_states(batches),
            temperature=objective.temperature,
            cross_entropy_share=objective.cross_entropy_share,
        )
