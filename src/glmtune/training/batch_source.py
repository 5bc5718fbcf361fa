"""Where the training loop gets each step's data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from glmtune.core.example import Group
from glmtune.training.schedule import Schedule


class BatchSource(Protocol):
    def groups(self, step: int) -> list[Group]:
        """The global batch of a step, counted from 1. It is the same on every rank, and after resuming."""


@dataclass(frozen=True)
class DatasetBatches:
    """A tokenized data set in the schedule's order."""

    data: Sequence[Group]
    schedule: Schedule

    def groups(self, step: int) -> list[Group]:
        return [self.data[index] for index in self.schedule.indices(step)]
