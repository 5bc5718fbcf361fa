"""Generate whole replies for a list of prompts."""

from collections.abc import Sequence

from glmtune.core.chat.template import Template
from glmtune.core.config.options import DecodingOptions
from glmtune.core.example import Example
from glmtune.generation.continuation import Reply
from glmtune.generation.generator import Generator, Request
from glmtune.methods.tuned import TunedModel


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
