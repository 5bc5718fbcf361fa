"""Generate whole replies, for a list of prompts or for a stream of requests."""

from collections.abc import Callable, Iterable, Sequence
from collections.abc import Generator as Yielding
from contextlib import closing
from itertools import islice
from typing import TypeVar

from glmtune.core.chat.template import Template
from glmtune.core.config.options import DecodingOptions
from glmtune.core.example import Example
from glmtune.generation.continuation import Reply
from glmtune.generation.generator import Generator
from glmtune.generation.request import Request
from glmtune.methods.tuned import TunedModel

AnyRequest = TypeVar("AnyRequest", bound=Request)

_BATCHES_AHEAD = 16


def complete(
    model: TunedModel,
    requests: Iterable[AnyRequest],
    cache_tokens: int,
    window: int | None = None,
    batch_size: int | None = None,
) -> Yielding[AnyRequest, None, None]:
    """Yield each request as it finishes, with its `reply` or its `error`. The model is `evaluating` until the end.

    Requests are read a `window` at a time, and run in the order that brings their common prefixes together.
    """
    batch_size = batch_size or model.plan.generation_batch_size
    generator, unread = Generator([model], cache_tokens, batch_size, keeps_replies=False), iter(requests)
    unfinished: dict[Request, AnyRequest] = {}
    window = window or _BATCHES_AHEAD * batch_size
    with model.evaluating():
        while True:
            while len(unfinished) < batch_size and (read := list(islice(unread, window))):
                for request in sorted(read, key=lambda each: each.prompt.input_ids.tobytes()):
                    generator.add(unfinished.setdefault(request, request))
            if not unfinished:
                return
            yield from (unfinished.pop(each) for each in generator.step() if each not in generator.requests)


def generate(
    model: TunedModel,
    template: Template,
    prompts: Sequence[Example],
    options: DecodingOptions,
    position_limit: int | None = None,
    first_number: int = 0,
    batch_size: int | None = None,
    count: Callable[[int], None] | None = None,
) -> list[Reply]:
    """Answer all the prompts, `batch_size` at a time (default: all), or raise the first failure.

    Their sampling seeds are numbered from `first_number`. `count` is told how many have finished.
    """
    requests = [Request(template, each, options, position_limit, n) for n, each in enumerate(prompts, first_number)]
    batch_size = batch_size or len(requests)
    cache_tokens = sum(sorted(request.cache_tokens for request in requests)[-batch_size:])
    with closing(complete(model, requests, cache_tokens, len(requests), batch_size)) as finished:
        for number, request in enumerate(finished, 1):
            if request.error:
                raise request.error
            if count:
                count(number)
    return [request.reply for request in requests if request.reply]
