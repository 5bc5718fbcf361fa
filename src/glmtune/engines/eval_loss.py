"""The loss on a data set, with each example counted by exactly one replica."""

from collections.abc import Iterable, Sequence

import torch

from glmtune.core.example import Example
from glmtune.devices.out_of_memory import within_memory
from glmtune.distributed.context import DistributedContext
from glmtune.engines.gradients import Packs, in_lockstep, polled, summed_loss
from glmtune.engines.protocol import Poll
from glmtune.methods.tuned import TunedModel


def shared_mean_loss(model: TunedModel, world: DistributedContext, examples: Sequence[Example], poll: Poll) -> float:
    world.begin("evaluating")
    layout = model.plan.layout
    places = range(world.rank // layout.tensor_parallel, len(examples), layout.replicas)

    def own() -> Iterable[Example]:
        return (examples[place] for place in places)

    def work() -> torch.Tensor:
        return summed_loss(model, packs_of(own(), model, world, poll, examples[0]))

    total = float(within_memory(work, "an evaluation", model, own, training=False))
    targets = sum(example.target_count for example in own())
    return over_replicas(world, model, "the loss", total) / over_replicas(world, model, "the targets", targets)


def packs_of(own: Iterable[Example], model: TunedModel, world: DistributedContext, poll: Poll, like: Example) -> Packs:
    budget = model.plan.micro_batch_tokens
    if model.plan.layout.in_lockstep:
        return in_lockstep(own, budget, poll, world, like)
    # Replicas go at their own pace, so they could not agree on a stop between micro-batches.
    return polled(own, budget, poll if world.size == 1 else world.tick)


def over_replicas(world: DistributedContext, model: TunedModel, what: str, own: float) -> float:
    """The sum, rounded alike in every process."""
    return sum(world.numbers(what, own)[:: model.plan.layout.tensor_parallel])
