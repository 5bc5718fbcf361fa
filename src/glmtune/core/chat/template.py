"""What the data and decoding layers need from a model's tokenizer and chat format."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from glmtune.core.chat.conversation import Conversation
from glmtune.core.chat.reasoning import Markers
from glmtune.core.chat.tools import as_text
from glmtune.core.example import Example


@dataclass(frozen=True)
class Blanks:
    """The ids with which a two-way model marks a gap in a text, and the span that fills it."""

    start: int
    end: int
    document_mask: int
    token_mask: int | None = None
    """This and the next only for a model that was trained on short blanks."""
    sentence_mask: int | None = None


@dataclass(frozen=True)
class TextFormat:
    """What surrounds a document of plain text."""

    opening: tuple[int, ...]
    closing: int
    blanks: Blanks | None = None

    def around(self, ids: list[int]) -> list[int]:
        """A document's tokens with the opening and the closing. A text that spelt either out does not get it twice."""
        opening = () if tuple(ids[: len(self.opening)]) == self.opening else self.opening
        return [*opening, *ids, *[self.closing] * (ids[-1:] != [self.closing])]


class Template(ABC):
    name: str
    stop_ids: frozenset[int]
    position_step: tuple[int, ...]
    """What each generated token adds to each row of positions."""
    text_format: TextFormat
    mask_token: str | None = None
    """For a model that has a choice of them."""
    control_names: re.Pattern[str]
    """Matches the name of a control token, such as `<|im_end|>`."""
    allows_special_tokens = False
    markers: Markers | None = None
    """Those around reasoning, if the format has a notation for it."""
    has_tool_format = False
    """Without one, tools are written as text."""
    has_thinking_switch = False
    can_stop_thinking = False
    """By its switch, or by a budget of no tokens."""

    @abstractmethod
    def allow_special_tokens(self) -> None:
        """From now on, a control token's name in a text is that token."""

    @abstractmethod
    def encode(self, conversation: Conversation) -> Example:
        """A conversation that ends in a trained reply, with its targets. Raises `BadRecord`."""

    @abstractmethod
    def prompt(self, conversation: Conversation) -> Example:
        """A conversation that awaits a reply, ready for generation. Raises `BadRecord`."""

    @abstractmethod
    def is_one_sequence(self, conversation: Conversation) -> bool:
        """Whether one sequence shows every trained reply the very prompt that generation would show it."""

    def with_tools(self, conversation: Conversation) -> Conversation:
        """Its tool lists, calls and observations in the form that `encode` and `prompt` take."""
        return as_text(conversation, offer_as_system=True)

    def thinking_asked(self, kwargs: Mapping[str, Any]) -> bool | None:
        """Whether a record's `chat_template_kwargs` turn thinking on or off."""
        return None

    def idle_kwargs(self, kwargs: Mapping[str, Any]) -> list[str]:
        """Those of a record's `chat_template_kwargs` that can have no effect."""
        return list(kwargs)

    def expects_reasoning(self, thinks: bool | None) -> bool:
        """Whether the prompt asks for reasoning when thinking is on, off, or left to the template."""
        return False

    @abstractmethod
    def encode_texts(self, texts: list[str]) -> list[list[int]]:
        """Each by itself, with no special token, on every core."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Of the tokenizer and every setting that can change a token."""

    @abstractmethod
    def round_trip(self, text: str) -> str:
        """The text after encoding and decoding. Some tokenizers normalise it."""

    @abstractmethod
    def split_text(self, text: str) -> list[str]:
        """The text cut at its token boundaries, one piece a token. A character is never divided."""

    @abstractmethod
    def decode(self, ids: Sequence[int], show_special: bool = False) -> str:
        """Ids that the tokenizer does not have give no text."""

    def oddities(self, conversation: Conversation) -> list[str]:
        """Warnings about how the format writes a conversation that has been through `with_tools`."""
        return []

    def opens_reasoning(self, prompt: Example) -> bool:
        """Whether a prompt ends inside the block of reasoning."""
        return False

    def may_be_header(self, ids: Sequence[int], opened: bool) -> bool:
        """Whether the start of a reply may yet turn out to be what `reply_text` takes off."""
        return False

    def reply_text(self, ids: Sequence[int], opened: bool = False) -> str:
        """A generated reply, without what the format makes the model write before it.

        If its prompt `opened` the reasoning, the text starts with the opening marker.
        """
        return self.decode(ids)
