"""Run micro-batches through a model, for their log-probabilities or for an objective's gradient."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
import torch

from glmtune.core.batch import Batch
from glmtune.core.example import NO_TARGET, Example
from glmtune.core.plan import EVALUATION_PASS_TOKENS
from glmtune.data.batching.packing import computed_tokens, micro_batches
from glmtune.distributed.context import DistributedContext, Poll
from glmtune.engines.layerwise import LayerwisePass, goes_layer_by_layer
from glmtune.engines.routing import StepRouting
from glmtune.methods.tuned import TunedModel
from glmtune.models.routing import observed_by
from glmtune.objectives.base import StepLoss
from glmtune.objectives.cross_entropy import CrossEntropyLoss
from glmtune.ops.chunked_head import Backward, plain_backward, scaled

MicroBatches = Iterable[list[Example]]


def own_poll(world: DistributedContext, poll: Poll) -> Poll:
    """What a rank calls as it works. Replicas go at their own pace, so they could not agree on a stop there."""
    return poll if world.size == 1 else world.tick


def scheduled_micro_batches(
    own: Iterable[Example], model: TunedModel, world: DistributedContext, poll: Poll, like: Example
) -> Iterator[list[Example]]:
    """Pack this rank's examples, and poll for a stop between micro-batches.

    Where ranks run in lockstep, one that has no work left gets dummies made from `like`.
    """
    packs = micro_batches(own, model.plan.micro_batch_tokens)
    if not model.plan.layout.in_lockstep:
        for pack in packs:
            own_poll(world, poll)()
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


def target_logprobs(
    model: TunedModel, packs: MicroBatches, poll: Poll = lambda: None, loss: StepLoss | None = None
) -> Iterator[torch.Tensor]:
    """The targets' log-probabilities, a pass at a time and without gradients. With a `loss`, its head scores them."""
    loss = loss or CrossEntropyLoss()
    with model.evaluating():
        for waiting in _passes(model, packs, model.plan.pass_tokens or EVALUATION_PASS_TOKENS):
            loss.before_pass(model, waiting, poll)
            with _forward_pass(model, waiting, poll) as (batches, states):
                logprobs = loss.head(model, batches).logprobs(states, _joined([batch.target_ids for batch in batches]))
            del states
            yield logprobs


def summed_loss(
    model: TunedModel, packs: MicroBatches, poll: Poll = lambda: None, loss: StepLoss | None = None
) -> torch.Tensor:
    """The cross-entropy of all the targets, without gradients; or minus the sum of what the head of `loss` gives."""
    total = torch.zeros((), dtype=torch.float64, device=model.device)
    for logprobs in target_logprobs(model, packs, poll, loss):
        total = total - logprobs.sum(dim=0, dtype=torch.float64)
    return total


def add_gradients(
    model: TunedModel,
    packs: MicroBatches,
    loss: StepLoss,
    scale: float,
    routing: StepRouting | None = None,
    backward: Backward = plain_backward,
    poll: Poll = lambda: None,
) -> torch.Tensor:
    """Add the gradient of `scale` times the summed loss, and return each target's log-probability.

    `poll` is called between the layers, where the plan takes them one at a time.
    """
    logprobs = []
    for waiting in _passes(model, packs, model.plan.pass_tokens):
        loss.before_pass(model, waiting, poll)
        with _forward_pass(model, waiting, poll, routing, scale) as (batches, states):
            ids = _joined([batch.target_ids for batch in batches])
            weights = loss.target_weights([example for batch in batches for example in batch.examples], ids.device)
            logprobs.append(loss.head(model, batches).backward(states, ids, scaled(weights, scale), backward))
        del states  # Or it would last through the next forward pass.
    return torch.cat(logprobs)


def accumulate_gradients(model: TunedModel, examples: Sequence[Example], smoothing: float = 0.0) -> torch.Tensor:
    """Add the gradient of the mean cross-entropy in one process, and return each target's loss."""
    loss, packs = CrossEntropyLoss(examples, smoothing), micro_batches(examples, model.plan.micro_batch_tokens)
    return -add_gradients(model, packs, loss, 1 / loss.normalizer)


def _passes(model: TunedModel, packs: MicroBatches, most_tokens: int | None) -> Iterator[list[Batch]]:
    """The micro-batches that share a fetch of streamed weights. What a pass leaves in the list comes again."""
    waiting: list[Batch] = []
    tokens = 0
    for pack in packs:
        tokens += (own := computed_tokens(pack))
        if most_tokens and tokens > most_tokens:
            while waiting:
                yield waiting
            tokens = own
        waiting.append(Batch.of(pack, model.device))
        if not model.plan.streams:
            yield waiting
    while waiting:
        yield waiting


@contextmanager
def _forward_pass(
    model: TunedModel, waiting: list[Batch], poll: Poll, routing: StepRouting | None = None, scale: float = 0.0
) -> Iterator[tuple[list[Batch], torch.Tensor]]:
    """Take micro-batches from `waiting`, and yield them with their targets' hidden states. Go backward inside."""
    together = waiting if model.plan.streaming else waiting[:1]  # The others may wait only for a teacher's sake.
    observers = [routing.observer(batch) if routing else None for batch in together]
    layerwise = LayerwisePass(model, poll) if goes_layer_by_layer(model.plan) else None
    with layerwise.running() if layerwise else nullcontext():
        with observed_by(observers[0]):
            states = (
                layerwise.target_states(together, observers[1:]) if layerwise else [model.target_states(waiting[0])]
            )
        batches, states = [waiting.pop(0) for _ in states], [_joined(states)]
        if routing:
            for observer in observers[: len(batches)]:
                routing.finish(observer, scale)
        yield batches, states.pop()


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
