"""Run a model over an evaluation set, on one rank or many."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from glmtune.core.chat.template import Template
from glmtune.core.config.options import DecodingOptions
from glmtune.core.errors import RunError
from glmtune.core.example import Example
from glmtune.core.system.progress import Progress
from glmtune.data.batching.packing import micro_batches
from glmtune.distributed.context import DistributedContext, Poll
from glmtune.generation import decoding
from glmtune.generation.continuation import Reply
from glmtune.methods.tuned import TunedModel


@dataclass(frozen=True)
class Outputs:
    figures: dict[str, float]
    """The "loss", and the task's other figures."""
    replies: list[Reply]


def score(
    model: TunedModel,
    world: DistributedContext,
    examples: Sequence[Example],
    evaluate: Callable[[Poll], dict[str, float]],
    prompts: list[Example],
    template: Template,
    options: DecodingOptions,
    position_limit: int | None,
) -> Outputs:
    """Call `evaluate`, which scores `examples`, and generate the replies to `prompts`."""
    if examples:
        with Progress("scoring", sum(1 for _ in micro_batches(examples, model.plan.micro_batch_tokens))) as progress:
            figures = evaluate(progress.count if world.size == 1 else world.tick)
    else:  # The task generates instead, and shows its own progress.
        figures = evaluate(world.tick)
    if not math.isfinite(loss := figures["loss"]):
        raise RunError(f"The loss is {loss}.", "Try --dtype bfloat16 or float32, or an earlier checkpoint.")
    if not prompts:
        return Outputs(figures, [])

    world.begin("generating")
    # Replicas divide the prompts, but the ranks of a sharded model must generate the same tokens together.
    ways = 1 if model.plan.layout.in_lockstep else world.size
    first, last = (len(prompts) * (world.rank % ways + end) // ways for end in (0, 1))
    with Progress("generating", last - first) as progress:
        batch_size = model.plan.generation_batch_size
        settings = options, position_limit, first, batch_size, progress.update
        own = decoding.generate(model, template, prompts[first:last], *settings)
    replies = [reply for each in world.gather("the replies", own)[:ways] for reply in each]
    return Outputs(figures, replies)
