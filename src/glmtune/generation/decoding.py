"""Generate whole replies for a list of prompts."""

import gc
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from glmtune.core.chat.template import Template
from glmtune.core.config.options import DecodingOptions
from glmtune.core.example import Example
from glmtune.devices.out_of_memory import is_out_of_memory
from glmtune.generation.continuation import Reply
from glmtune.generation.generator import Generator, Request
from glmtune.methods.tuned import TunedModel

log = logging.getLogger(__name__)


def generate(
    model: TunedModel,
    template: Template,
    prompts: Sequence[Example],
    options: DecodingOptions,
    position_limit: int | None = None,
    first_number: int = 0,
) -> list[Reply]:
    """Answer all the prompts in one batch. Their sampling seeds are numbered from `first_number`."""
    generator = Generator(model)
    requests = [Request(template, each, options, position_limit, n) for n, each in enumerate(prompts, first_number)]
    for request in requests:
        generator.add(request)
    with model.evaluating():
        while generator.running:
            generator.step()
    return [request.reply for request in requests if request.reply]


def generate_in_batches(
    model: TunedModel,
    template: Template,
    prompts: Sequence[Example],
    options: DecodingOptions,
    position_limit: int | None = None,
    first_number: int = 0,
) -> Iterator[list[Reply]]:
    """In order. A batch whose allocation fails is redone in halves, and the model keeps the smaller plan."""
    done = 0
    while batch := prompts[done : done + model.plan.replies_at_once]:
        try:
            replies = generate(model, template, batch, options, position_limit, first_number + done)
        except (RuntimeError, MemoryError) as error:
            if len(batch) == 1 or model.plan.layout.in_lockstep or not is_out_of_memory(error):
                raise
        else:
            done += len(replies)
            yield replies
            continue
        gc.collect()  # Here, because the exception held the failed batch's caches.
        torch.cuda.empty_cache()
        model.plan = replace(model.plan, replies_at_once=len(batch) // 2)
        log.warning("Memory ran out in generation. Nothing is lost: it is redone %d at a time.", len(batch) // 2)
