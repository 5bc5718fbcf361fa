"""The tasks that learn from preferences: DPO, ORPO, SimPO and KTO."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Any

from glmtune.builders.hardware import release_earlier_models
from glmtune.builders.setup import Setup
from glmtune.builders.tasks.base import RunStart, Task
from glmtune.builders.tasks.reference_model import reference_setup
from glmtune.core.config.options import EvalOptions, TrainOptions
from glmtune.core.config.recipe import checksum_comment
from glmtune.core.errors import InputError
from glmtune.core.example import Example, Group
from glmtune.data.batching.order import first_epoch_neighbours
from glmtune.data.dataset import Dataset, LazySequence
from glmtune.distributed.context import DistributedContext, Poll
from glmtune.engines.registry import make_placement
from glmtune.engines.scoring import ModelScorer
from glmtune.methods.tuned import TunedModel
from glmtune.objectives.base import Objective
from glmtune.objectives.kto import Kto, mismatched
from glmtune.objectives.pairs import Dpo, Orpo, Simpo, tied_pairs
from glmtune.planning.workload import steps_of, steps_of_scoring
from glmtune.training.batch_source import BatchSource, DatasetBatches
from glmtune.training.reference import ReferenceLogprobs
from glmtune.training.schedule import Schedule

log = logging.getLogger(__name__)


class PairTask(Task):
    """ORPO and SimPO, which need no reference."""

    def training_work(self, schedule: Schedule, data: Dataset, held_out: Dataset | None) -> dict[str, Any]:
        steps = steps_of(data.examples, schedule, lambda indices: tied_pairs([data.groups[each] for each in indices]))
        return {"steps": steps, **self.scoring_work(held_out)}

    def objective(self, model: TunedModel) -> Objective:
        beta = self.options.settled_beta
        return Orpo(beta) if self.options.task == "orpo" else Simpo(beta, self.options.simpo_gamma)

    def batches(self, model: TunedModel, run: RunStart) -> BatchSource:
        return DatasetBatches(self.groups(run.data, run.schedule), run.schedule)

    def groups(self, data: Dataset, schedule: Schedule | None = None) -> Sequence[Group]:
        """The groups of training data, which has a schedule, or of held-out data."""
        return data.groups

    def evaluate(self, model: TunedModel, data: Dataset, poll: Poll) -> dict[str, float]:
        self.world.begin("evaluating")
        return self.scorer(model, poll).metrics(self.objective(model), list(self.groups(data)))

    def scorer(self, model: TunedModel, poll: Poll) -> ModelScorer:
        return ModelScorer(model, self.world, poll, getattr(self.options, "share_starts", True))


class DpoTask(PairTask):
    """DPO. The reference's log-probabilities are computed before the first step, so no second model is kept."""

    def __init__(self, options: TrainOptions | EvalOptions, setup: Setup, world: DistributedContext) -> None:
        super().__init__(options, setup, world)
        self.reference = ReferenceLogprobs(world)

    def training_work(self, schedule: Schedule, data: Dataset, held_out: Dataset | None) -> dict[str, Any]:
        work = super().training_work(schedule, data, held_out)
        return work | {"scoring": work["scoring"] + steps_of_scoring(data.examples)}

    def objective(self, model: TunedModel) -> Objective:
        return Dpo(self.options.settled_beta, self.reference)

    def add_to_record(self, record: dict[str, Any]) -> None:
        if self._named:
            record["fingerprints"]["reference"] = self._named.fingerprint

    @cached_property
    def _named(self) -> Setup | None:
        """The `--reference` of training. It runs under the trained model's plan, so it must be of that size."""
        if not self.options.reference:
            return None
        named = reference_setup(self.setup, self.options)
        theirs, ours = ((each.family.architecture.shape, each.quantization) for each in (named, self.setup))
        if theirs != ours:
            raise InputError(
                f"--reference {self.options.reference} differs from the trained model in its shape or quantization.",
                "Give that model, a tuned copy of it, or an adapter of it.",
            )
        return named

    def load(self, run: RunStart) -> TunedModel:
        record, reference, named, plan = run.record, self.reference, self._named, run.fitted.plan
        weights = [named.fingerprint] if named else [record["fingerprints"][name] for name in ("model", "adapter")]
        start = [checksum_comment(record), *weights]
        reference.keep_in(run.folder.reference, [*start, record["dtype"]], fresh=run.schedule.options.overwrite)
        counted = reference.seconds if run.checkpoint else 0.0
        skips_first = not (run.state.step or run.schedule.options.has_dropout or named)
        missing = reference.missing(self._needed_after(run.state.step + skips_first, run))

        def scored_with(model: TunedModel) -> TunedModel:
            with run.fitted.fastest_allocator():
                reference.compute(missing, partial(self.scorer, model))
            return model

        if missing and named:
            log.info("Loading the reference first: %s.", self.options.reference)
            self.world.begin("loading")
            scored_with(named.load(plan, make_placement(plan, self.world)))
            release_earlier_models()
        elif missing and run.checkpoint:
            log.info("Loading the starting weights first: the reference has not scored all that the run now needs.")
            scored_with(run.load(None))
            release_earlier_models()
        model = run.load(run.checkpoint)
        if missing and not (named or run.checkpoint):
            scored_with(model)
        if skips_first:
            reference.leave_to_first_step(self.batches(model, run).groups(1, lambda: None))
        run.state.train_seconds += reference.seconds - counted
        return model

    def before_eval(self, data: Dataset, load: Callable[[Setup], TunedModel]) -> dict[str, Any]:
        assert isinstance(self.options, EvalOptions)
        setup = reference_setup(self.setup, self.options)
        name = str(setup.adapter.folder) if setup.adapter else setup.family.folder.name
        log.info("The reference is %s.", name)
        self.reference.compute(self.groups(data), partial(self.scorer, load(setup)))
        return {"reference": name}

    def _needed_after(self, step: int, run: RunStart) -> Sequence[Group]:
        steps = range(step + 1, run.schedule.total + 1)
        indices = list(dict.fromkeys(chain.from_iterable(map(run.schedule.indices, steps))))
        training, held_out = self.groups(run.data, run.schedule), self.groups(run.held_out) if run.held_out else ()
        count = len(indices)
        return LazySequence(
            count + len(held_out), lambda place: training[indices[place]] if place < count else held_out[place - count]
        )


class KtoTask(DpoTask):
    def training_work(self, schedule: Schedule, data: Dataset, held_out: Dataset | None) -> dict[str, Any]:
        work = Task.training_work(self, schedule, data, held_out)
        return work | {"scoring": work["scoring"] + steps_of_scoring(_flat(self.groups(data, schedule)))}

    def scored_examples(self, data: Dataset) -> Sequence[Example]:
        return _flat(self.groups(data))

    def objective(self, model: TunedModel) -> Objective:
        options = self.options
        return Kto(options.settled_beta, options.desirable_weight, options.undesirable_weight, self.reference)

    def groups(self, data: Dataset, schedule: Schedule | None = None) -> Sequence[Group]:
        """Each example keeps one partner for its mismatched reply, so that later epochs need no new reference."""
        examples, count = data.examples, len(data.examples)
        partners = None
        if schedule and not schedule.options.data_weights:
            seed = schedule.options.seed if schedule.options.shuffle else None
            partners = first_epoch_neighbours(count, schedule.options.batch_size, seed)
        limit = min(self.setup.max_length, self.setup.position_limit or self.setup.max_length)

        def group(index: int) -> Group:
            partner = (index or count) - 1 if partners is None else int(partners[index])
            return (example := examples[index]), mismatched(example, examples[partner], limit)

        return LazySequence(count, group, endless=partners is None)


def _flat(groups: Sequence[Group]) -> Sequence[Example]:
    return LazySequence(2 * len(groups), lambda index: groups[index // 2][index % 2])
