"""Run micro-batches through a model, for their log-probabilities or for an objective's gradient."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext

import numpy as np
import torch

from glmtune.core.batch import Batch
from glmtune.core.example import NO_TARGET, Example
from glmtune.data.batching.packing import micro_batches
from glmtune.distributed.context import DistributedContext, Poll
from glmtune.engines.routing import StepRouting
from glmtune.methods.tuned import TunedModel
from glmtune.objectives.base import Objective
from glmtune.objectives.cross_entropy import CrossEntropy
from glmtune.ops.chunked_head import Backward, plain_backward

MicroBatches = Iterable[list[Example]]


def scheduled_micro_batches(
    own: Iterable[Example], model: TunedModel, world: DistributedContext, poll: Poll, like: Example
) -> Iterator[list[Example]]:
    """Pack this rank's examples, and poll for a stop between micro-batches.

    Where ranks run in lockstep, one that has no work left gets dummies made from `like`.
    """
    packs = micro_batches(own, model.plan.micro_batch_tokens)
    if not model.plan.layout.in_lockstep:
        for pack in packs:
            # Replicas go at their own pace, so they could not agree on a stop here.
            (poll if world.size == 1 else world.tick)()
            yield pack
        return
    while True:
        world.agree_to_go_on(poll)
        next_pack = next(packs, None)
        if not any(world.numbers("whether work is left", next_pack is not None)):
            return
        yield next_pack or [dummy_example(like)]


def dummy_example(like: Example) -> Example:
    """One token without a target: it passes through every module, and adds nothing to the gradient."""
    return Example(like.input_ids[:1], np.array([NO_TARGET], dtype=np.int32), like.positions[:, :1])


def summed_loss(model: TunedModel, packs: MicroBatches) -> torch.Tensor:
    """The cross-entropy of all the targets, without gradients."""
    total = torch.zeros((), dtype=torch.float64, device=model.device)
    with model.evaluating():
        for pack in packs:
            batch = Batch.of(pack, model.device)
            total -= model.head(batch).logprobs(model.target_states(batch), batch.target_ids).sum(dtype=torch.float64)
    return total


def add_gradients(
    model: TunedModel,
    packs: MicroBatches,
    objective: Objective,
    scale: float,
    routing: StepRouting | None = None,
    backward: Backward = plain_backward,
) -> torch.Tensor:
    """Add the gradient of `scale` times the objective's summed loss, and return each target's log-probability."""
    logprobs = []
    for pack in packs:
        batch = Batch.of(pack, model.device)
        head, weights = model.head(batch, objective.label_smoothing), objective.target_weights(batch) * scale
        with routing.observing(batch, scale) if routing else nullcontext():
            states = model.target_states(batch)
        logprobs.append(head.backward(states, batch.target_ids, weights, backward))
        del states  # Or it would last through the next forward pass.
    return torch.cat(logprobs)


def accumulate_gradients(model: TunedModel, examples: Sequence[Example], smoothing: float = 0.0) -> torch.Tensor:
    """Add the gradient of the mean cross-entropy in one process, and return each target's loss."""
    objective, packs = CrossEntropy(smoothing), micro_batches(examples, model.plan.micro_batch_tokens)
    return objective.metrics(add_gradients(model, packs, objective, 1 / objective.normalizer(examples)))["loss"]
