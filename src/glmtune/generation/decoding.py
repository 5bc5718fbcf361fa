"""Generate whole replies, for a list of prompts or for a stream of requests."""

from collections.abc import Callable, Iterable, Iterator, Sequence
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
    generator: Generator | None = None,
) -> Yielding[AnyRequest, None, None]:
    """Yield each request as it finishes, with its `reply` or its `error`. The model is `evaluating` until the end.

    Requests are read a `window` at a time, and run in the order that brings their common prefixes together.
    Pass an idle `generator` to keep its cache between calls.
    """
    batch_size = batch_size or model.plan.generation_batch_size
    generator = generator or Generator([model], cache_tokens, batch_size, keeps_replies=False)
    unread = iter(requests)
    unfinished: dict[Request, AnyRequest] = {}
    window = window or _BATCHES_AHEAD * batch_size
    with model.evaluating():
        while True:
            while len(unfinished) < batch_size and (read := list(islice(unread, window))):
                for request in sorted(read, key=lambda each: _order(each.prompt)):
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
    batch_size, numbers = batch_size or len(prompts), dict[Request, int]()
    reply_tokens = options.num_beams * min(options.max_new_tokens, position_limit or options.max_new_tokens)
    cache_tokens = sum(length + reply_tokens for length in sorted(map(len, prompts))[-batch_size:])

    def requests() -> Iterator[Request]:  # Each has a random state, which is too large to make for all at once.
        for number in sorted(range(len(prompts)), key=lambda number: _order(prompts[number])):
            request = Request(template, prompts[number], options, position_limit, first_number + number)
            numbers[request] = number
            yield request

    replies: dict[int, Reply] = {}
    with closing(complete(model, requests(), cache_tokens, batch_size=batch_size)) as finished:
        for request in finished:
            if request.error:
                raise request.error
            assert request.reply
            replies[numbers.pop(request)] = request.reply
            if count:
                count(len(replies))
    return [replies[number] for number in range(len(prompts))]


def _order(prompt: Example) -> bytes:
    """A key that sorts prompts with a common prefix together."""
    return prompt.input_ids.tobytes()
