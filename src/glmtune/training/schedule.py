"""What happens at each step, as a function of the options and the number of examples."""

import math
from dataclasses import dataclass

import numpy as np

from glmtune.core.config.options import TrainOptions
from glmtune.core.tasks import CORPUS_TASKS
from glmtune.data.batching.order import step_indices, steps_per_epoch

DEFAULT_EPOCHS = 3.0
DEFAULT_WARMUP_RATIO = 0.03


def default_epochs(options: TrainOptions) -> float:
    return DEFAULT_EPOCHS if options.task == "sft" else 1.0


@dataclass(frozen=True)
class Schedule:
    """A run's data order, learning rate, and saving and evaluation steps. Steps count from 1."""

    options: TrainOptions
    examples: int

    @property
    def total(self) -> int:
        per_epoch = steps_per_epoch(self.examples, self.options.batch_size)
        # Rounded first, because 1.1 * 10 is a little more than 11.
        return self.options.max_steps or max(
            1, math.ceil(round((self.options.epochs or default_epochs(self.options)) * per_epoch, 6))
        )

    @property
    def default_interval(self) -> int:
        return min(max(self.total // 10, 10), 500)

    def indices(self, step: int) -> list[int]:
        """The examples of a step. A corpus or a mix shuffles itself, so its indices count on past one epoch."""
        options = self.options
        if not options.shuffle:
            return step_indices(step, self.examples, options.batch_size, None)
        if options.task not in CORPUS_TASKS and not options.data_weights:
            return step_indices(step, self.examples, options.batch_size, options.seed)
        stop = options.consumed_samples + step * options.batch_size
        has_an_end = options.order == "megatron"
        return list(range(stop - options.batch_size, min(stop, self.examples) if has_an_end else stop))

    def seed(self, step: int) -> int:
        return int(np.random.SeedSequence([self.options.seed, step]).generate_state(1)[0])

    def learning_rate(self, step: int) -> float:
        """The rate of a step. The last step learns too, and so does the first unless the warm-up is from zero."""
        options = self.options
        assert options.learning_rate is not None
        warmup = int((options.warmup_ratio or 0) * self.total) if options.warmup_steps is None else options.warmup_steps
        if options.warmup_shape == "from-zero":
            warmup = options.warmup_steps or math.ceil((options.warmup_ratio or 0) * self.total)
            if step <= warmup:
                return options.learning_rate * (step - 1) / warmup
        if step < warmup and options.warmup_shape == "log":
            return options.learning_rate * math.log(step + 1, warmup)
        if step <= warmup:
            return options.learning_rate * step / warmup
        done = (step - warmup - 1) / (self.total - warmup)
        share = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[options.schedule]
        return options.learning_rate * (options.final_rate_ratio + (1 - options.final_rate_ratio) * share)

    def saves(self, step: int) -> bool:
        # The last one too, so that the run can be made longer.
        return step == self.total or step % (self.options.save_steps or self.default_interval) == 0

    def evaluates(self, step: int) -> bool:
        return step == self.total or step % (self.options.eval_steps or self.default_interval) == 0
