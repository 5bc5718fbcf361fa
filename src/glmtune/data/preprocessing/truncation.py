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
    messages: tuple[Message, ...] = ()
    """What is left of the conversation."""


def shorten(
    conversation: Conversation, encode: Encode, split_text: Callable[[str], list[str]], limit: int
) -> Fitted | None:
    """Drop the oldest turns, then cut the longest texts. None if the template leaves no room."""
    [recent] = _without_old_turns([conversation], len(conversation.messages), encode, limit)
    return _cut_texts(recent, encode, split_text, limit)


def shorten_together(
    sides: list[Conversation], encode: Encode, split_text: Callable[[str], list[str]], limit: int
) -> list[Fitted]:
    """Shorten conversations that differ only in their reply, and keep one prompt for all. Empty if there is no room."""
    sides = _without_old_turns(sides, sides[0].trained_indices[0], encode, limit)
    start = sides[0].trained_indices[0]
    alone = [fitted for side in sides if (fitted := _cut_texts(side, encode, split_text, limit))]
    if len(alone) < len(sides):
        return []
    prompt = min((each.messages[:start] for each in alone), key=lambda kept: sum(map(_characters, kept)))
    joined = (replace(side, messages=prompt + side.messages[start:]) for side in sides)
    together = [fitted for side in joined if (fitted := _cut_texts(side, encode, split_text, limit, start))]
    return together if len(together) == len(sides) else []


def may_start_at(messages: Sequence[Message], index: int) -> bool:
    """Whether the turns before `index` may be dropped. Not if the first question lists the tools."""
    lists_tools = messages[0].role == "user" and messages[0].uncut
    return is_question(messages[index]) and messages[index - 1].role == "assistant" and not lists_tools


def _without_old_turns(sides: list[Conversation], end: int, encode: Encode, limit: int) -> list[Conversation]:
    """Drop the fewest turns before `end` that make all fit, or else as many as may go."""
    messages = sides[0].messages
    starts = [index for index in range(1, end) if may_start_at(messages, index)]

    def from_turn(start: int) -> list[Conversation]:
        system = tuple(message for message in messages[:start] if message.role == "system")
        return [replace(side, messages=system + side.messages[start:]) for side in sides]

    first = bisect_left(starts, True, key=lambda start: all(len(encode(side)) <= limit for side in from_turn(start)))
    return from_turn(starts[min(first, len(starts) - 1)]) if starts else sides


def _characters(message: Message) -> int:
    return len(message.content) + len(message.reasoning)


def _cut_texts(
    conversation: Conversation, encode: Encode, split_text: Callable[[str], list[str]], limit: int, kept: int = 0
) -> Fitted | None:
    """Cut the longest texts, except in the first `kept` messages."""
    messages, example = conversation.messages, encode(conversation)
    if len(example) <= limit:
        return Fitted(example, messages=messages)
    # Part of a call is no call, so it offers nothing to cut.
    whole = [at < kept or bool(message.metadata or message.uncut) for at, message in enumerate(messages)]
    pieces = [[] if is_whole else split_text(each.content) for each, is_whole in zip(messages, whole, strict=True)]
    pieces += [[] if at < kept else split_text(message.reasoning) for at, message in enumerate(messages)]
    sizes = [len(text) for text in pieces]
    budget, cut = sum(sizes), messages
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
    return Fitted(example, any(old.trained and old != new for old, new in zip(messages, cut, strict=True)), cut)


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
