"""Truncate a conversation's text, never the template's tokens."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from glmtune.core.chat.conversation import Conversation, Message
from glmtune.core.chat.tools import is_question
from glmtune.core.example import Example

Encode = Callable[[Conversation], Example]


@dataclass(frozen=True)
class Fitted:
    example: Example
    reply_cut: bool = False


def shorten(
    conversation: Conversation, encode: Encode, split_text: Callable[[str], list[str]], limit: int
) -> Fitted | None:
    """Drop the oldest turns, then cut the longest texts. None if the template leaves no room."""
    messages = conversation.messages
    starts = [index for index in range(1, len(messages)) if may_start_at(messages, index)]

    def from_turn(start: int) -> Conversation:
        system = tuple(message for message in messages[:start] if message.role == "system")
        return replace(conversation, messages=system + messages[start:])

    first = bisect_left(starts, True, key=lambda start: len(encode(from_turn(start))) <= limit)
    if first < len(starts):
        return Fitted(encode(from_turn(starts[first])))
    return _cut_texts(from_turn(starts[-1]) if starts else conversation, encode, split_text, limit)


def may_start_at(messages: Sequence[Message], index: int) -> bool:
    """Whether the turns before `index` may be dropped. Not if the first question lists the tools."""
    lists_tools = messages[0].role == "user" and messages[0].uncut
    return is_question(messages[index]) and messages[index - 1].role == "assistant" and not lists_tools


def _cut_texts(
    conversation: Conversation, encode: Encode, split_text: Callable[[str], list[str]], limit: int
) -> Fitted | None:
    messages = conversation.messages
    # Part of a call is no call, so it offers nothing to cut.
    pieces = [[] if message.metadata or message.uncut else split_text(message.content) for message in messages]
    pieces += [split_text(message.reasoning) for message in messages]
    sizes = [len(text) for text in pieces]
    budget, example, cut = sum(sizes), encode(conversation), messages
    # Cut text may tokenize a little differently, so measure again until it fits.
    while len(example) > limit:
        budget -= len(example) - limit
        if budget < sum(size > 0 for size in sizes):
            return None
        shares, count = _share(budget, sizes), len(messages)
        cut = tuple(map(_keep, messages, pieces, shares))
        cut = tuple(map(_keep_reasoning, cut, pieces[count:], shares[count:]))
        example = encode(replace(conversation, messages=cut))
    if any(message.trained and not (message.text + message.reasoning).strip() for message in cut):
        return None
    return Fitted(example, any(old.trained and old != new for old, new in zip(messages, cut, strict=True)))


def _share(budget: int, sizes: list[int]) -> list[int]:
    """Divide a token budget: short texts stay whole, and long ones share the rest."""
    shares = [0] * len(sizes)
    for done, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        shares[index] = min(sizes[index], budget // (len(sizes) - done))
        budget -= shares[index]
    return shares


def _keep(message: Message, pieces: list[str], count: int) -> Message:
    """Keep a reply's start, or both ends of a prompt, since either may hold the question."""
    if count == len(pieces):
        return message
    end = 0 if message.role == "assistant" else count // 2
    return replace(message, content="".join(pieces[: count - end] + pieces[len(pieces) - end :]))


def _keep_reasoning(message: Message, pieces: list[str], count: int) -> Message:
    """Truncate reasoning separately, so that its block closes and the answer follows."""
    return replace(message, reasoning="".join(pieces[:count])) if count < len(pieces) else message
