"""The task that learns a teacher's next-token distribution."""

from functools import cached_property
from typing import Any

from glmtune.builders.pinned_settings import pinned_teacher_commit
from glmtune.builders.tasks.base import RunStart, Task
from glmtune.builders.tasks.teacher import TeacherSetup
from glmtune.core.plan import Plan
from glmtune.data.dataset import Dataset
from glmtune.devices import allocator
from glmtune.distributed.context import Poll
from glmtune.engines.scoring import distributed_means
from glmtune.engines.teacher import Teacher
from glmtune.methods.tuned import TunedModel
from glmtune.objectives.distillation import Distillation
from glmtune.ops.divergence_head import SCORES
from glmtune.planning.workload import longest_examples
from glmtune.training.schedule import Schedule


class DistillationTask(Task):
    _commit: str | None = None
    _teacher: Teacher | None = None

    @cached_property
    def _opened(self) -> TeacherSetup:
        teacher = TeacherSetup(self.options, self._commit)
        teacher.check_tokenizer(self.setup)
        return teacher

    def resume(self, stored: dict[str, Any]) -> None:
        self._commit = pinned_teacher_commit(self.options.teacher, stored)

    def add_to_record(self, record: dict[str, Any]) -> None:
        record["teacher"], record["fingerprints"]["teacher"] = self._opened.name, self._opened.fingerprint
        if self._opened.commit:
            record["versions"]["teacher_commit"] = self._opened.commit

    def training_work(self, schedule: Schedule, data: Dataset, held_out: Dataset | None) -> dict[str, Any]:
        self._check_length(data)
        return super().training_work(schedule, data, held_out)

    def scoring_work(self, data: Dataset | None) -> dict[str, Any]:
        if data:
            self._check_length(data)
        return super().scoring_work(data) | {"teacher": self._opened.job}

    def load(self, run: RunStart) -> TunedModel:
        self._loaded(run.fitted.plan)
        return super().load(run)

    def objective(self, model: TunedModel) -> Distillation:
        options = self.options
        return Distillation(self._loaded(model.plan), options.distill_temperature, options.cross_entropy_share)

    def evaluate(self, model: TunedModel, data: Dataset, poll: Poll) -> dict[str, float]:
        loss = self.objective(model).scoring_loss()
        return dict(
            zip(SCORES, distributed_means(model, self.world, data.examples, poll, loss, len(SCORES)), strict=True)
        )

    def _check_length(self, data: Dataset) -> None:
        self._opened.check_length(longest_examples(data.examples, 1)[0])

    def _loaded(self, plan: Plan) -> Teacher:
        if self._teacher is None:
            self.world.begin("loading")
            with allocator.reusing_small_blocks():
                self._teacher = self._opened.load(plan)
        return self._teacher
