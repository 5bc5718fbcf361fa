"""The loss of some examples, and its gradient, a micro-batch at a time."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from glmtune.core.batch import Batch
from glmtune.core.example import NO_TARGET, Example
from glmtune.data.batching.packing import micro_batches
from glmtune.distributed.context import DistributedContext
from glmtune.engines.protocol import Poll
from glmtune.methods.tuned import TunedModel
from glmtune.ops.loss import Backward, backward_token_losses, plain_backward, token_losses

Packs = Iterable[list[Example]]


def polled(examples: Iterable[Example], budget: int, poll: Poll) -> Iterator[list[Example]]:
    for pack in micro_batches(examples, budget):
        poll()
        yield pack


def in_lockstep(
    own: Iterable[Example], budget: int, poll: Poll, world: DistributedContext, like: Example
) -> Iterator[list[Example]]:
    """As many micro-batches in every process."""
    packs = micro_batches(own, budget)
    while True:
        world.agree_to_go_on(poll)
        pack = next(packs, None)
        if not any(world.numbers("whether work is left", pack is not None)):
            return
        yield pack or [filler(like)]


def filler(like: Example) -> Example:
    """For a process with nothing to do: it passes through every module, and adds nothing."""
    return Example(like.input_ids[:1], np.array([NO_TARGET], dtype=np.int32), like.positions[:, :1])


def batch_and_chunks(model: TunedModel, pack: list[Example]) -> tuple[Batch, list[int]]:
    batch = Batch.of(pack, model.device)
    return batch, model.placement.chunks(len(batch.target_ids), model.plan.loss_chunk_tokens)


def summed_loss(model: TunedModel, packs: Packs) -> torch.Tensor:
    total = torch.zeros((), dtype=torch.float64, device=model.device)
    with model.evaluating():
        for pack in packs:
            batch, chunk = batch_and_chunks(model, pack)
            total += token_losses(model.target_states(batch), model.logits, batch.target_ids, chunk).sum(
                dtype=torch.float64
            )
    return total


def add_gradients(
    model: TunedModel, packs: Packs, weight: float, smoothing: float, backward: Backward = plain_backward
) -> torch.Tensor:
    """Of `weight` times the summed loss. Returns each target's loss."""
    losses = []
    for pack in packs:
        batch, chunk = batch_and_chunks(model, pack)
        losses.append(
            backward_token_losses(
                model.target_states(batch), model.logits, batch.target_ids, chunk, weight, smoothing, backward
            )
        )
    return torch.cat(losses)


def accumulate_gradients(model: TunedModel, examples: Sequence[Example], smoothing: float = 0.0) -> torch.Tensor:
    """Of the mean loss over all the targets. Returns each target's loss."""
    weight = 1 / sum(example.target_count for example in examples)
    return add_gradients(model, micro_batches(examples, model.plan.micro_batch_tokens), weight, smoothing)
