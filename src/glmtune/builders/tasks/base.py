"""The parts of a job that depend on its task. This base class is supervised fine-tuning and pre-training."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from glmtune.builders.planner import PlanSelection
from glmtune.builders.setup import Setup
from glmtune.core.config.options import EvalOptions, TrainOptions
from glmtune.core.example import Example
from glmtune.data.dataset import Dataset
from glmtune.distributed.context import DistributedContext, Poll
from glmtune.engines.scoring import distributed_mean_loss
from glmtune.methods.tuned import TunedModel
from glmtune.objectives.base import Objective
from glmtune.objectives.cross_entropy import CrossEntropy
from glmtune.planning.workload import steps_of, steps_of_scoring
from glmtune.training.batch_source import BatchSource, DatasetBatches
from glmtune.training.checkpoint.run_folder import RunFolder
from glmtune.training.loop import TrainerState
from glmtune.training.schedule import Schedule


@dataclass(frozen=True)
class RunStart:
    """A training run that has passed every check, and has not loaded its model yet."""

    schedule: Schedule
    data: Dataset
    held_out: Dataset | None
    fitted: PlanSelection
    folder: RunFolder
    record: dict[str, Any]
    """The content of run.yaml."""
    state: TrainerState
    checkpoint: Path | None
    load: Callable[[Path | None], TunedModel]
    """Loads the model from a checkpoint, or with None as training starts."""


class Task:
    def __init__(self, options: TrainOptions | EvalOptions, setup: Setup, world: DistributedContext) -> None:
        self.options, self.setup, self.world = options, setup, world

    def resume(self, stored: dict[str, Any]) -> None:
        """Take from the run.yaml of an earlier attempt what must stay as it was. This is called first."""

    def add_to_record(self, record: dict[str, Any]) -> None:
        """Add to run.yaml what identifies the task's own inputs."""

    def training_work(self, schedule: Schedule, data: Dataset, held_out: Dataset | None) -> dict[str, Any]:
        """The fields of the `Job` that the planner must fit."""
        groups = data.groups
        steps = steps_of(data.examples, schedule, lambda indices: [each for at in indices for each in groups[at]])
        return {"steps": steps, **self.scoring_work(held_out)}

    def scoring_work(self, data: Dataset | None) -> dict[str, Any]:
        return {"scoring": steps_of_scoring(self.scored_examples(data) if data else [])}

    def scored_examples(self, data: Dataset) -> Sequence[Example]:
        """What an evaluation runs through the model."""
        return data.examples

    def load(self, run: RunStart) -> TunedModel:
        """Load the model to train, and compute whatever must come from its starting weights."""
        return run.load(run.checkpoint)

    def objective(self, model: TunedModel) -> Objective:
        assert isinstance(self.options, TrainOptions)
        return CrossEntropy(self.options.label_smoothing)

    def batches(self, model: TunedModel, run: RunStart) -> BatchSource:
        return DatasetBatches(run.data.groups, run.schedule)

    def before_eval(self, data: Dataset, load: Callable[[Setup], TunedModel]) -> dict[str, Any]:
        """In `eval`, do what needs another model before the scored one is loaded. Returns keys for the result."""
        return {}

    def evaluate(self, model: TunedModel, data: Dataset, poll: Poll) -> dict[str, float]:
        """The "loss" on held-out data, and the task's other figures. Every rank must call it."""
        return {"loss": distributed_mean_loss(model, self.world, data.examples, poll)}
