"""Where the training loop gets each step's data."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from glmtune.core.errors import RunError
from glmtune.core.example import Example, Group
from glmtune.distributed.context import Poll
from glmtune.training.schedule import Schedule


class BatchFailed(RunError):
    """The data of a step or an evaluation could not be made. Every rank raises it, and the weights can be saved."""


class BatchSource(ABC):
    @abstractmethod
    def groups(self, step: int, poll: Poll) -> list[Group]:
        """The global batch of a step, counted from 1. It is the same on every rank, and after resuming."""

    def examples(self, step: int) -> list[Example]:
        """An example with a target for each of a step's records, made without the model."""
        return list(chain(*self.groups(step, lambda: None)))

    def metrics(self) -> dict[str, float]:
        """The figures to log of the latest `groups`."""
        return {}

    def samples(self, count: int) -> list[dict[str, Any]]:
        """Some of the latest `groups` as JSON, for the report, if the model wrote them."""
        return []


@dataclass(frozen=True)
class DatasetBatches(BatchSource):
    """A tokenized data set in the schedule's order."""

    data: Sequence[Group]
    schedule: Schedule

    def groups(self, step: int, poll: Poll) -> list[Group]:
        return [self.data[index] for index in self.schedule.indices(step)]
