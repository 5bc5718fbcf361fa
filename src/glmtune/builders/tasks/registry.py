"""Choose the task that the options ask for."""

from glmtune.builders.setup import Setup
from glmtune.builders.tasks.base import Task
from glmtune.builders.tasks.distillation import DistillationTask
from glmtune.builders.tasks.grpo import GrpoTask
from glmtune.builders.tasks.preferences import DpoTask, KtoTask, PairTask
from glmtune.core.config.options import EvalOptions, TrainOptions
from glmtune.distributed.context import DistributedContext

_TASKS: dict[str, type[Task]] = {
    "dpo": DpoTask,
    "orpo": PairTask,
    "simpo": PairTask,
    "kto": KtoTask,
    "distill": DistillationTask,
    "grpo": GrpoTask,
}


def make_task(options: TrainOptions | EvalOptions, setup: Setup, world: DistributedContext | None = None) -> Task:
    return _TASKS.get(options.task, Task)(options, setup, world or DistributedContext())
