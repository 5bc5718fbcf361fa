"""Find the prompt in texts that hold it together with a reply."""

import re
from collections.abc import Sequence
from typing import Any

from glmtune.core.chat.conversation import Message

_OPENING = re.compile(r"\s*Human:")
_SPEAKER = re.compile(r"(?:\A\s*|\r?\n\r?\n)(Human|Assistant):")
_FIRST_UNSPACED = "\u0e00"  # Most scripts from Thai on, Chinese among them, put no spaces between words.


def read_transcript(text: Any) -> list[Message]:
    """Read the turns of a text such as hh-rlhf's, `Human: ...\\n\\nAssistant: ...`. Any other value has none."""
    if not isinstance(text, str) or not _OPENING.match(text):
        return []
    _, *parts = _SPEAKER.split(text)
    turns: list[tuple[str, list[str]]] = []
    for speaker, said in zip(parts[::2], parts[1::2], strict=True):
        if not turns or turns[-1][0] != speaker:
            turns.append((speaker, []))
        turns[-1][1].append(said.strip())
    texts = [(speaker, "\n\n".join(filter(None, said))) for speaker, said in turns]
    messages = [
        Message("user", said) if who == "Human" else Message("assistant", said, bool(said)) for who, said in texts
    ]
    return messages if len(messages) > 1 else []


def common_length(one: Sequence[object], other: Sequence[object]) -> int:
    """How many leading items are equal."""
    differences = (at for at, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(one), len(other)))


def split_at_difference(one: str, other: str) -> tuple[str, str, str]:
    """Return the whole words that both texts begin with, and the rest of each."""
    end = common_length(one, other)
    if any(_is_in_word(text[end : end + 1]) for text in (one, other)):
        while end and _is_in_word(one[end - 1]):
            end -= 1
    return one[:end].rstrip(), one[end:].lstrip(), other[end:].lstrip()


def _is_in_word(character: str) -> bool:
    return character.isalnum() and character < _FIRST_UNSPACED
