"""One of a request's replies while it is generated: its text, reasoning and calls, cut at any stop string."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from glmtune.core.chat.parsing.reply import ParsedReply
from glmtune.core.chat.template import PARTIAL_CHARACTER, Template
from glmtune.core.config.options import DecodingOptions
from glmtune.core.example import Example
from glmtune.generation.continuation import Reply
from glmtune.generation.request import Request
from glmtune.generation.sampling import Steering, TokenLogprob
from glmtune.tokenization.replies import ReplyStream
from glmtune.tokenization.text_stream import TextStream

FinishReason = Literal["stop", "length", "tool_calls"]

_CONTEXT_TOKENS = 8


@dataclass(frozen=True)
class Delta:
    """What a step adds to a choice."""

    index: int
    parts: ParsedReply
    logprobs: Sequence[TokenLogprob] = ()
    finish_reason: FinishReason | None = None
    closed_early: bool = False


@dataclass(frozen=True)
class Order:
    """What all the choices of a request have in common."""

    template: Template
    prompt: Example
    options: DecodingOptions
    position_limit: int | None
    steering: Steering
    stop_strings: Sequence[str] = ()
    number: int = 0
    """With the seed, it decides the samples."""
    is_continuation: bool = False
    is_chat: bool = True
    tools: str = ""
    """The tools whose calls are looked for, as a JSON list."""
    ends_at_a_call: bool = False


class Choice(Request):
    """A request whose `delta` is what the latest step added. Joined, the deltas are the unstreamed reply."""

    def __init__(self, order: Order, index: int) -> None:
        number = order.number + (index << 32)
        super().__init__(order.template, order.prompt, order.options, order.position_limit, number, order.steering)
        self._order, self._index = order, index
        self._reader = ReplyStream(order.template, order.prompt, order.tools) if order.is_chat else _PlainText(order)
        self._read = 0
        self._held = ""  # Text that may be the start of a stop string.
        self._has_called = False
        self.delta: Delta | None = None
        self.generated_tokens = 0
        """Including the stop token."""

    def accept(self, reply: Reply | None) -> None:
        self.reply, self.delta = reply, None
        if not (source := reply or self.sampler):  # Any beam may yet win, so there is no text until the end.
            return
        ids, start = source.ids, self._read
        self._read, self.generated_tokens = len(ids), len(ids) + bool(reply and reply.stopped)
        parts = self._reader.push(ids[start:])
        if reply:
            parts = ParsedReply.joined([parts, self._reader.finish(reply.stopped)])
        is_over = self._order.ends_at_a_call and bool(parts.calls)
        text, has_stop_string = self._before_stop_strings(parts.text, is_last=bool(reply) or is_over)
        parts = replace(parts, text=text, calls=parts.calls[: 1 if is_over else None])
        if is_over or has_stop_string:
            self.reply = Reply(ids, stopped=True)
        self._has_called |= bool(parts.calls)
        delta = Delta(self._index, parts, self.sampler.logprobs[start:] if self.sampler else ())
        if self.reply:
            reason: FinishReason = "length" if not self.reply.stopped else "tool_calls" if self._has_called else "stop"
            self.delta = replace(
                delta, finish_reason=reason, closed_early=bool(self.sampler and self.sampler.closed_early)
            )
        elif delta.logprobs or parts != ParsedReply():
            self.delta = delta

    def _before_stop_strings(self, new: str, is_last: bool) -> tuple[str, bool]:
        """Return the text that can be sent now, and whether a stop string follows it."""
        text, stops = self._held + new, self._order.stop_strings
        if found := [text.index(stop) for stop in stops if stop in text]:
            return text[: min(found)], True
        end = len(text) if is_last else min((_partial_match(stop, text) for stop in stops), default=len(text))
        self._held = text[end:]
        return text[:end], False


class _PlainText:
    """Reads a completion as `ReplyStream` reads a chat reply, but looks for no reasoning, header or call."""

    def __init__(self, order: Order) -> None:
        template, ids = order.template, order.prompt.input_ids[-_CONTEXT_TOKENS:].tolist()
        # Decoded alone, the first word would lose its leading space. The context must be whole characters.
        tails = (ids[-length:] for length in range(1, _CONTEXT_TOKENS) if order.is_continuation)
        context: list[int] = next((tail for tail in tails if _is_whole_text(template.decode(tail))), [])
        self._stream = TextStream(template)
        self._known = len(template.decode(context)) - len(self._stream.push(context))

    def push(self, ids: Iterable[int]) -> ParsedReply:
        return self._new(self._stream.push(ids))

    def finish(self, stopped: bool) -> ParsedReply:
        return self._new(self._stream.finish(is_cut_off=not stopped))

    def _new(self, text: str) -> ParsedReply:
        new, self._known = text[self._known :], max(self._known - len(text), 0)
        return ParsedReply(text=new)


def _is_whole_text(text: str) -> bool:
    return bool(text) and PARTIAL_CHARACTER not in text


def _partial_match(stop: str, text: str) -> int:
    """Return the index from which the rest of `text` could be the beginning of `stop`."""
    return next(at for at in range(max(len(text) - len(stop), 0), len(text) + 1) if stop.startswith(text[at:]))
