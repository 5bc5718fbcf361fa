"""Split a reply into reasoning and answer at markers such as `<think>`."""

import re
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from glmtune.core.chat.conversation import Conversation, Message

ThinkingMode = Literal["auto", "on", "off"]

_WITHIN_A_SENTENCE = re.compile(r"""(?:[\w,:] |[`'"“‘(])\Z""")


class Parts(NamedTuple):
    """A reply's reasoning and answer, with their white space."""

    reasoning: str
    text: str


@dataclass(frozen=True)
class Markers:
    opening: str
    closing: str
    answer_header: str = ""
    """What some formats write between the closing marker and the answer, other than white space."""

    def split(self, text: str) -> Parts | None:
        """Split off leading reasoning, or return None if there is none.

        The opening marker may be missing, since many prompts write it. Reasoning that never ends has no answer.
        """
        before, closing, after = text.partition(self.closing)
        reasoning = before.lstrip().removeprefix(self.opening) if self.opens(before) else before
        if not closing:
            return Parts(reasoning, "") if self.opens(before) else None
        is_mentioned = self.opening in before or (_WITHIN_A_SENTENCE.search(before[-2:]) and after[:1] != "\n")
        if is_mentioned and not self.opens(before):
            return None
        return Parts(reasoning, after.removeprefix(self.answer_header))

    def opens(self, text: str) -> bool:
        return text.lstrip().startswith(self.opening)

    def left_open(self, text: str) -> bool:
        return self.opens(text) and self.closing not in text


THINK = Markers("<think>", "</think>")


def split_reasoning(text: str, own: Markers | None) -> Parts:
    """Split at the model's own markers, or else at `<think>`."""
    for markers in filter(None, (own, THINK)):
        if parts := markers.split(text):
            return Parts(parts.reasoning.strip(), parts.text.lstrip())
    return Parts("", text)


def with_reasoning_apart(conversation: Conversation, own: Markers) -> Conversation:
    """Move reasoning that is written within a reply's content into the reply's `reasoning`."""
    return replace(conversation, messages=tuple(_apart(message, own) for message in conversation.messages))


def _apart(message: Message, own: Markers) -> Message:
    if message.role != "assistant" or message.metadata or message.inline:
        return message
    for markers in (own, THINK):
        parts = markers.split(message.content)
        # Beside a field of reasoning, a lone closing marker is a word of the answer.
        if parts is None or (message.reasoning and not markers.opens(message.content)):
            continue
        if markers == own and own.closing in message.content and parts.reasoning.strip() and not message.reasoning:
            return replace(message, reasoning=parts.reasoning, content=parts.text, inline=True)
        distinct = dict.fromkeys(filter(None, (message.reasoning.strip(), parts.reasoning.strip())))
        return replace(message, reasoning="\n\n".join(distinct), content=parts.text.lstrip())
    return message
