"""Clip huge records before tokenizing them.

Tokenizing takes over 100 bytes of memory per byte of text. A clipped record is still over the limit, so truncating it
gives the same tokens as truncating the whole.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from glmtune.core.chat.conversation import Call, Conversation, Message
from glmtune.core.chat.template import Template
from glmtune.data.preprocessing.truncation import may_start_at

OVERSIZED_CHARACTERS, _OVERSIZED_MESSAGES = 2**17, 128
_SPARE_TOKENS = 64
"""Tokens beside a cut may differ from those of the whole text, so that many more are kept."""
_CONTEXT = 256
_PLACES_TRIED = 32
_BETWEEN_WORDS = re.compile(r"(?<=\w)\W|(?<=\n)\S")


def size_of(message: Message) -> int:
    texts = (message.content, message.reasoning, message.tools, *(call.arguments for call in message.calls))
    return sum(map(len, texts))


def is_oversized(conversation: Conversation) -> bool:
    return len(conversation.messages) > _OVERSIZED_MESSAGES or _has_much_text(conversation)


@dataclass(frozen=True)
class Clipper:
    """Removes the text of a huge record that cannot fit in `limit` tokens."""

    template: Template
    limit: int

    def text(self, text: str) -> str:
        """Keep both ends of a text, each longer than the limit."""
        # A template may trim it, so the white space around it is no part of those ends.
        start, stop = len(text) - len(text.lstrip()), len(text.rstrip())
        return "".join(map(self._ends, (text[:start], text[start:stop], text[max(start, stop) :])))

    def texts(self, conversation: Conversation) -> Conversation:
        if not _has_much_text(conversation):
            return conversation
        return replace(conversation, messages=tuple(map(self._message, conversation.messages)))

    def recent(self, conversation: Conversation, end: int | None = None, replies: int = 0) -> Conversation:
        """Drop old turns before `end` that cannot fit, keeping at least `replies` trained replies."""
        messages, tokens = conversation.messages[:end], 0
        for index in range(len(messages) - 1, 0, -1):
            message = messages[index]
            replies -= message.trained
            # Templates may drop the text beside an earlier call.
            tokens += max(self._count(message.content.strip()) if not message.calls else 0, 1)
            if may_start_at(messages, index) and replies <= 0 and tokens > 1.25 * self.limit + _SPARE_TOKENS:
                system = (each for each in messages[:index] if each.role == "system")
                return replace(conversation, messages=(*system, *messages[index:]))
        return replace(conversation, messages=messages)

    def conversation(self, conversation: Conversation) -> Conversation:
        """Clip a conversation if it is oversized, else return the same object."""
        return self.recent(self.texts(conversation)) if is_oversized(conversation) else conversation

    def _message(self, message: Message) -> Message:
        # Tools and calls are never cut, so one that is too long is replaced by another that is too long.
        tools = self._ends(message.tools)
        if tools != message.tools:
            schema = {"type": "object", "properties": {}}
            tools = json.dumps(
                [{"name": "tool", "description": _words(tools), "parameters": schema}], ensure_ascii=False
            )
        calls = tuple(
            call
            if (ends := self._ends(call.arguments)) == call.arguments
            else Call(call.name, json.dumps({"text": _words(ends)}, ensure_ascii=False))
            for call in message.calls
        )
        return replace(
            message,
            content=self.text(message.content),
            reasoning=self.text(message.reasoning),
            tools=tools,
            calls=calls,
        )

    def _ends(self, text: str) -> str:
        wanted = self.limit + _SPARE_TOKENS
        width = 4 * wanted
        while 2 * width < len(text):
            if min(self._count(text[:width]), self._count(text[-width:])) > wanted:
                return text[:width] + text[-width:]
            width *= 2
        return text

    def _count(self, text: str) -> int:
        return len(self.template.encode_texts([text])[0])


def encode_documents(template: Template, texts: list[str]) -> list[list[int]]:
    """As `Template.encode_texts`, but an oversized text is tokenized a part at a time."""
    whole = iter(template.encode_texts([text for text in texts if len(text) <= OVERSIZED_CHARACTERS]))
    return [next(whole) if len(text) <= OVERSIZED_CHARACTERS else list(_in_parts(template, text)) for text in texts]


def _has_much_text(conversation: Conversation) -> bool:
    return sum(map(size_of, conversation.messages)) > OVERSIZED_CHARACTERS


def _in_parts(template: Template, text: str) -> Iterator[int]:
    """Tokenize in parts, each after some context, since tokenizers may mark the start of input."""
    start = known = 0
    while start < len(text):
        stop, next_known = _next_cut(template, text, start)
        yield from template.encode_texts([text[max(start - _CONTEXT, 0) : stop]])[0][known:]
        start, known = stop, next_known


def _next_cut(template: Template, text: str, start: int) -> tuple[int, int]:
    """Find a token boundary, and count the context tokens before it."""
    for around in range(start + OVERSIZED_CHARACTERS, len(text) - _CONTEXT, OVERSIZED_CHARACTERS):
        places = _BETWEEN_WORDS.finditer(text, around, around + OVERSIZED_CHARACTERS)
        for place, _ in zip((match.start() for match in places), range(_PLACES_TRIED), strict=False):
            before, across = template.encode_texts([text[place - _CONTEXT : end] for end in (place, place + _CONTEXT)])
            if across[: len(before)] == before:
                return place, len(before)
    return len(text), 0


def _words(json_text: str) -> str:
    """Make filler to stand in for oversized tool JSON: nothing to escape, and doubled so it stays over the limit."""
    return json_text.replace("\\", "/").replace('"', "'") * 2
