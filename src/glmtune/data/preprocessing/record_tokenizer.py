"""Tokenize one record into examples that fit the length limit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, takewhile
from typing import NamedTuple

import numpy as np

from glmtune.core.chat.conversation import Conversation
from glmtune.core.chat.reasoning import ThinkingMode
from glmtune.core.chat.template import Template
from glmtune.core.chat.tools import is_question
from glmtune.core.errors import InputError
from glmtune.core.example import Example, causal_example
from glmtune.data.preprocessing.blank_infilling import continuation
from glmtune.data.preprocessing.long_records import OVERSIZED_CHARACTERS, Clipper, is_oversized, size_of
from glmtune.data.preprocessing.template_input import Adapted, adapt
from glmtune.data.preprocessing.truncation import shorten
from glmtune.data.report import Omission
from glmtune.data.schemas.conversations import Document


class Encoded(NamedTuple):
    example: Example
    uncut_length: int
    """The length before truncation, estimated for a huge record."""
    reply_cut: bool = False


@dataclass(frozen=True)
class RecordTokenizer:
    template: Template
    max_length: int
    overflow: str
    system: str | None
    prompt_prefix: str | None
    thinking: ThinkingMode | None
    train_on_prompt: bool = False

    def adapt(self, conversation: Conversation) -> Adapted:
        """Add the system prompt, and convert to the template's form."""
        framed = conversation.framed(self.system, None) if self.system else conversation
        return adapt(framed, self.template, self.thinking)

    def alterations(self, conversation: Conversation) -> Iterator[tuple[str, str]]:
        """Yield each reply that a tokenizer round trip changes, with the result."""
        for index in conversation.trained_indices:
            reply = conversation.messages[index].content.strip()
            reply = self._clipper.text(reply) if len(reply) > OVERSIZED_CHARACTERS else reply
            if reply != (decoded := self.template.round_trip(reply).strip()):
                yield reply, decoded

    def encode(self, adapted: Conversation) -> Iterator[Encoded | Omission]:
        """Tokenize an adapted conversation. Raises `BadRecord`."""
        template = self.template
        whole = adapted.framed(None, self.prompt_prefix) if self.prompt_prefix else adapted
        for part, share in self._sequences(whole):
            if last_turn_length(part) > self.max_length:
                yield self.too_long(part.origin, len(part.messages), "over ") or self.no_room(part.origin)
                continue
            example = self._example(part)
            length = whole_length(len(example), share)
            if len(example) <= self.max_length:
                yield Encoded(example, len(example))
            elif omission := self.too_long(part.origin, length, "about " * (share < 1)):
                yield omission
            elif fitted := shorten(part, self._example, template.split_text, self.max_length):
                yield Encoded(fitted.example, length, fitted.reply_cut)
            else:
                yield self.no_room(part.origin)

    def encode_text(self, document: Document) -> Encoded | Omission:
        """Tokenize a document as one example, truncating its end."""
        form = self.template.text_format
        text = self._clipper.text(document.text) if len(document.text) > OVERSIZED_CHARACTERS else document.text
        ids = form.around(self.template.encode_texts([text])[0])
        added, share = int(form.blanks is not None), len(text) / len(document.text)
        length = whole_length(len(ids) + added, share)
        if length > self.max_length and (omission := self.too_long(document.origin, length, "about " * (share < 1))):
            return omission
        kept = ids[: self.max_length - added]
        if len(kept) < len(form.opening) + 2:
            return self.no_room(document.origin)
        if form.blanks:
            start = max(len(kept) // 2, len(form.opening))
            example = continuation(np.array(kept, dtype=np.int32), start, form.blanks, document.origin)
        else:
            example = causal_example(kept, [at >= len(form.opening) for at in range(len(kept))], document.origin)
        return Encoded(example, length)

    def _example(self, conversation: Conversation) -> Example:
        example = self.template.encode(conversation)
        if not self.train_on_prompt:
            return example
        if example.bidirectional:
            raise InputError("--train-on-prompt: this model sees its whole prompt at once.", "Leave it out.")
        return replace(example, target_ids=np.append(example.input_ids[1:], example.target_ids[-1:]))

    @property
    def _clipper(self) -> Clipper:
        return Clipper(self.template, self.max_length)

    def _sequences(self, whole: Conversation) -> Iterator[tuple[Conversation, float]]:
        """Yield the conversation, or one per reply, with the fraction left after clipping."""
        if not is_oversized(whole):
            is_one = self.template.is_one_sequence(whole)
            yield from [(whole, 1.0)] if is_one else ((whole.only_reply(index), 1.0) for index in whole.trained_indices)
            return
        clipper = self._clipper
        clipped, sizes = clipper.texts(whole), list(accumulate(map(size_of, whole.messages)))
        ending = clipper.recent(clipped, replies=2)
        is_one = last_turn_length(ending) > self.max_length or self.template.is_one_sequence(ending)
        for index in [len(sizes) - 1] if is_one else whole.trained_indices:
            part = clipper.recent(clipped, index + 1)
            yield part if is_one else part.only_reply(-1), sum(map(size_of, part.messages)) / max(sizes[index], 1)

    def too_long(self, origin: str, length: int, roughly: str) -> Omission | None:
        """Apply `--overflow`. None means truncate."""
        if self.overflow == "error":
            raise InputError(
                f"{origin} has {roughly}{length} tokens, more than --max-length {self.max_length}.",
                "Raise --max-length, or use --overflow truncate or skip.",
            )
        return Omission(origin, f"longer than --max-length {self.max_length}") if self.overflow == "skip" else None

    def no_room(self, origin: str) -> Omission:
        return Omission(origin, f"what cannot be cut leaves no room in --max-length {self.max_length}")


def whole_length(length: int, share: float) -> int:
    return min(round(length / share), 2**31 - 1) if 0 < share < 1 else length


def last_turn_length(conversation: Conversation) -> int:
    """Count the messages after the last question, a lower bound on tokens."""
    return sum(1 for _ in takewhile(lambda message: not is_question(message), reversed(conversation.messages)))
