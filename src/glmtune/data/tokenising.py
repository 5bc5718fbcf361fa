"""Tokenise one record into examples that fit the length limit."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from glmtune.core.conversation import Conversation
from glmtune.core.errors import InputError
from glmtune.core.example import Example, causal_example
from glmtune.core.reasoning import ThinkingMode
from glmtune.core.template import Template
from glmtune.data.adapting import Adapted, adapt
from glmtune.data.blanks import continuation
from glmtune.data.conversations import Document
from glmtune.data.fitting import shorten
from glmtune.data.report import Omission


class Encoded(NamedTuple):
    example: Example
    uncut_length: int
    reply_cut: bool = False


@dataclass(frozen=True)
class Tokeniser:
    template: Template
    max_length: int
    overflow: str
    system: str | None
    prompt_prefix: str | None
    thinking: ThinkingMode | None

    def adapt(self, conversation: Conversation) -> Adapted:
        """With the system prompt, and in the form that the template takes. Framing it again adds only the prefix."""
        framed = conversation.framed(self.system, None) if self.system else conversation
        return adapt(framed, self.template, self.thinking)

    def alterations(self, conversation: Conversation) -> Iterator[tuple[str, str]]:
        """Each reply that the tokenizer does not give back, and what it gives."""
        for index in conversation.trained_indices:
            reply = conversation.messages[index].content.strip()
            if reply != (decoded := self.template.round_trip(reply).strip()):
                yield reply, decoded

    def encode(self, adapted: Conversation) -> Iterator[Encoded | Omission]:
        """Raises `BadRecord`."""
        template = self.template
        parts = [whole := adapted.framed(None, self.prompt_prefix) if self.prompt_prefix else adapted]
        if not template.is_one_sequence(whole):
            parts = [whole.only_reply(index) for index in whole.trained_indices]
        for part in parts:
            example = template.encode(part)
            if len(example) <= self.max_length:
                yield Encoded(example, len(example))
            elif omission := self._too_long(part.origin, len(example)):
                yield omission
            elif fitted := shorten(part, template.encode, template.split_text, self.max_length):
                yield Encoded(fitted.example, len(example), fitted.reply_cut)
            else:
                yield self._no_room(part.origin)

    def encode_text(self, document: Document) -> Encoded | Omission:
        """As one example, which loses its end if it is too long."""
        form = self.template.text_format
        ids = form.around(self.template.encode_texts([document.text])[0])
        added = int(form.blanks is not None)
        if len(ids) + added > self.max_length and (omission := self._too_long(document.origin, len(ids) + added)):
            return omission
        kept = ids[: self.max_length - added]
        if len(kept) < len(form.opening) + 2:
            return self._no_room(document.origin)
        if form.blanks:
            start = max(len(kept) // 2, len(form.opening))
            example = continuation(np.array(kept, dtype=np.int32), start, form.blanks, document.origin)
        else:
            example = causal_example(kept, [at >= len(form.opening) for at in range(len(kept))], document.origin)
        return Encoded(example, len(ids) + added)

    def _too_long(self, origin: str, length: int) -> Omission | None:
        """None if it is to be cut."""
        if self.overflow == "error":
            raise InputError(
                f"{origin} has {length} tokens, more than --max-length {self.max_length}.",
                "Raise --max-length, or use --overflow truncate or skip.",
            )
        return Omission(origin, f"longer than --max-length {self.max_length}") if self.overflow == "skip" else None

    def _no_room(self, origin: str) -> Omission:
        return Omission(origin, f"what cannot be cut leaves no room in --max-length {self.max_length}")
