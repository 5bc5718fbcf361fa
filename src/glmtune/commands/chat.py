"""`glmtune chat`: answer a prompt, or hold a dialogue."""

import logging
from collections.abc import Callable
from typing import Any

from glmtune.builders.hardware import managing_memory
from glmtune.builders.planner import fit
from glmtune.builders.setup import Setup
from glmtune.core.chat.conversation import Conversation, Message
from glmtune.core.config.options import ChatOptions
from glmtune.core.errors import InputError
from glmtune.generation.generator import Generator
from glmtune.generation.sampling import warn_of_unused_options
from glmtune.generation.streaming import Stream
from glmtune.planning.job import Generation
from glmtune.planning.workload import ExampleSize

log = logging.getLogger(__name__)

_LESS_MEMORY = "Lower --max-length, or use --dtype bfloat16."
_TEMPLATE_TOKENS = 128
"""An upper bound on what a chat template adds. The text itself has no more tokens than bytes."""


class Chat:
    """A loaded model and the dialogue so far."""

    def __init__(self, options: ChatOptions) -> None:
        self._options = options
        warn_of_unused_options(options)
        if options.prompt is not None:
            _check_prompt(options.prompt)
        with managing_memory(options, _LESS_MEMORY):
            self._setup = setup = Setup(options)
            length = setup.max_length  # A dialogue may grow to the limit.
            if options.prompt is not None:
                texts = (options.prompt, setup.system or "", setup.prompt_prefix or "")
                length = min(len("".join(texts).encode()) + _TEMPLATE_TOKENS, length)
            generation = Generation(prompt_shape(setup, length), options.max_new_tokens, options.num_beams)
            self._fitted = fit(setup.job(generation=generation), options, options.dtype)
            self._model = setup.load(self._fitted.plan)
        self._cache_tokens = generation.cache_tokens(self._model.plan)
        self._generator: Generator | None = None
        self.history: list[Message] = []

    def reply(self, text: str, show: Callable[[str, bool], None] | None = None) -> str:
        """Answer `text`, calling `show(delta, is_last)` as the reply grows. An interrupted turn is not kept."""
        setup, options = self._setup, self._options
        _check_prompt(text)
        asked = Message("user", text)
        prompt, shortened = setup.prompt(Conversation((*self.history, asked), "The chat"), options.max_new_tokens)
        if shortened:
            log.warning("The chat is too long, so the model sees %d tokens of it. See --max-length.", len(prompt))
        stream = Stream(setup.template, prompt, options, setup.position_limit, len(self.history))
        with managing_memory(options, _LESS_MEMORY), self._fitted.allocator_for_decoding(), self._model.evaluating():
            self._run(stream, show)
        if not stream.stopped:
            log.info("The reply was cut off after %d tokens. See --max-new-tokens.", stream.tokens)
        self.history += [asked, Message("assistant", stream.text)]
        return stream.text

    def _run(self, stream: Stream, show: Callable[[str, bool], None] | None) -> None:
        generator = self._generator or Generator([self._model], self._cache_tokens)
        self._generator = None  # Its cache serves the next turn only if this one is not interrupted.
        generator.add(stream)
        while generator.requests:
            has_moved_on = generator.step()
            if stream.error:
                raise stream.error
            if show and has_moved_on:
                show(stream.delta, bool(stream.reply))
        self._generator = generator


def run(options: ChatOptions) -> dict[str, Any]:
    _check_prompt(options.prompt)
    assert options.prompt is not None
    return {"reply": Chat(options).reply(options.prompt)}


def prompt_shape(setup: Setup, length: int) -> ExampleSize:
    return ExampleSize(length, 1, length - 1 if setup.family.architecture.has_bidirectional_prompt else 0)


def _check_prompt(text: str | None) -> None:
    if not text or not text.strip():
        raise InputError("--prompt is missing or empty.", "Give the text to answer.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError("The prompt is not valid text.", "Set the terminal's encoding to UTF-8.") from error
