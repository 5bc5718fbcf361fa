"""The loss on a data set, with each example counted by exactly one replica."""

from collections.abc import Iterable, Sequence

import torch

from glmtune.core.example import Example
from glmtune.devices.out_of_memory import retry_step_on_oom
from glmtune.distributed.context import DistributedContext, Poll
from glmtune.engines.gradients import own_poll, scheduled_micro_batches, summed_loss
from glmtune.methods.tuned import TunedModel


def distributed_mean_loss(
    model: TunedModel, world: DistributedContext, examples: Sequence[Example], poll: Poll
) -> float:
    """The mean cross-entropy over all the targets. Every rank must call it, and gets the same number."""
    world.begin("evaluating")
    layout = model.plan.layout
    places = range(world.rank // layout.tensor_parallel, len(examples), layout.replicas)

    def own() -> Iterable[Example]:
        return (examples[place] for place in places)

    def work() -> torch.Tensor:
        return summed_loss(
            model, scheduled_micro_batches(own(), model, world, poll, examples[0]), own_poll(world, poll)
        )

    total = float(retry_step_on_oom(work, "an evaluation", model, own, training=False))
    targets = sum(example.target_count for example in own())
    return sum_over_replicas(world, model, "the loss", total) / sum_over_replicas(world, model, "the targets", targets)


def sum_over_replicas(world: DistributedContext, model: TunedModel, what: str, own: float) -> float:
    """Add up one number from each data-parallel replica, rounded alike on every rank."""
    return sum(world.numbers(what, own)[:: model.plan.layout.tensor_parallel])
