"""Score examples without gradients: on this rank alone, or divided among the replicas."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor

from glmtune.core.example import Example, Group
from glmtune.data.batching.packing import micro_batches, split_concurrent, split_evenly
from glmtune.data.batching.shared_prefix import with_shared_prefixes
from glmtune.devices.out_of_memory import retry_step_on_oom
from glmtune.distributed.context import DistributedContext, Poll
from glmtune.engines.concurrent import is_concurrent, run_concurrently
from glmtune.engines.gradients import MicroBatches, own_poll, scheduled_micro_batches, summed_loss, target_logprobs
from glmtune.methods.tuned import TunedModel
from glmtune.objectives.base import Objective, StepLoss


@dataclass(frozen=True)
class ModelScorer:
    """The `Scorer` of a model's present weights. Dropout is off, so shared prefixes can be computed once."""

    model: TunedModel
    world: DistributedContext
    poll: Poll
    shares_prefixes: bool = True

    def __call__(self, examples: Sequence[Example]) -> list[Tensor]:
        layout = self.model.plan.layout
        own = split_evenly(self._arranged(examples), layout.replicas)[self.world.rank // layout.tensor_parallel]
        found = retry_step_on_oom(lambda: self._by_index(own, examples[0]), "scoring", self.model, own, training=False)
        if self.world.size > 1:
            arrays = self.world.gather("the scores", {index: each.numpy() for index, each in found.items()})
            found = {index: torch.from_numpy(each) for part in arrays for index, each in part.items()}
        return [found[index] for index in range(len(examples))]

    def alone(self, examples: Sequence[Example], like: Example) -> list[Tensor]:
        """Score examples that only this replica has. Ranks in lockstep must all call it, even with none."""
        found = self._by_index(self._arranged(examples), like)
        return [found[index] for index in range(len(examples))]

    def metrics(self, objective: Objective, groups: Sequence[Group]) -> dict[str, float]:
        """An objective's figures for all the groups, as if they were one step."""
        loss = objective.loss(groups, self)
        shares = loss.metrics(loss.examples, torch.cat(self(loss.examples)))
        return {name: float(each.sum(dtype=torch.float64)) / loss.normalizer for name, each in shares.items()}

    def _arranged(self, examples: Sequence[Example]) -> list[Example]:
        numbered = [replace(example, index=index, shared=0, tied=False) for index, example in enumerate(examples)]
        return with_shared_prefixes(numbered) if self.shares_prefixes else numbered

    def _by_index(self, own: Sequence[Example], like: Example) -> dict[int, Tensor]:
        model = self.model
        first, *others = split_concurrent(own, 2) if own and is_concurrent(model) else [own]

        def work(packs: MicroBatches) -> list[Tensor]:
            return list(target_logprobs(model, packs, own_poll(self.world, self.poll)))

        packs = scheduled_micro_batches(first, model, self.world, self.poll, like)
        if others:
            with model.evaluating():  # Or one thread would end it for the other.
                second = micro_batches(others[0], model.plan.micro_batch_tokens)
                passes = list(chain(*run_concurrently(model, work, packs, second)))
        else:
            passes = work(packs)
        scored = list(chain(first, *others))
        by_example = torch.cat(passes).cpu().split([example.target_count for example in scored]) if own else ()
        return {example.index: each for example, each in zip(scored, by_example, strict=True)}


def distributed_mean_loss(
    model: TunedModel, world: DistributedContext, examples: Sequence[Example], poll: Poll
) -> float:
    """The mean cross-entropy over all the targets. Every rank must call it, and gets the same number."""
    return distributed_means(model, world, examples, poll)[0]


def distributed_means(
    model: TunedModel,
    world: DistributedContext,
    examples: Sequence[Example],
    poll: Poll,
    loss: StepLoss | None = None,
    figures: int = 1,
) -> list[float]:
    """Like `distributed_mean_loss`, for a `loss` whose head gives each target that many figures, negated."""
    world.begin("evaluating")
    layout = model.plan.layout
    places = range(world.rank // layout.tensor_parallel, len(examples), layout.replicas)

    def own() -> Iterable[Example]:
        return (examples[place] for place in places)

    def work() -> torch.Tensor:
        packs = scheduled_micro_batches(own(), model, world, poll, examples[0])
        return summed_loss(model, packs, own_poll(world, poll), loss)

    totals = retry_step_on_oom(work, "an evaluation", model, own, training=False).expand(figures).tolist()
    sums = [sum_over_replicas(world, model, "the loss", total) for total in totals]
    targets = sum_over_replicas(world, model, "the targets", sum(example.target_count for example in own()))
    return [each / targets for each in sums]


def sum_over_replicas(world: DistributedContext, model: TunedModel, what: str, own: float) -> float:
    """Add up one number from each data-parallel replica, rounded alike on every rank."""
    return sum(world.numbers(what, own)[:: model.plan.layout.tensor_parallel])
