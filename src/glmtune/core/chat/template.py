"""The interface to a model's tokenizer and chat template."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from glmtune.core.chat.conversation import Conversation
from glmtune.core.chat.parsing.notation import ReplyFormat
from glmtune.core.chat.reasoning import Markers
from glmtune.core.chat.tools import as_text
from glmtune.core.example import Example

PARTIAL_CHARACTER = "\ufffd"
"""What the bytes of an incomplete character decode to."""
_IDS_SEARCHED_FOR_A_BYTE = 2048  # Byte tokens have low ids.


@dataclass(frozen=True)
class Blanks:
    """The special token ids of GLM's blank infilling."""

    start: int
    end: int
    document_mask: int
    token_mask: int | None = None
    """Like `sentence_mask`, None unless the model was trained on short blanks."""
    sentence_mask: int | None = None


@dataclass(frozen=True)
class TextFormat:
    """The tokens around a plain-text document."""

    opening: tuple[int, ...]
    closing: int
    blanks: Blanks | None = None

    def around(self, ids: list[int]) -> list[int]:
        """Add the opening and closing tokens, unless `ids` has them."""
        opening = () if tuple(ids[: len(self.opening)]) == self.opening else self.opening
        return [*opening, *ids, *[self.closing] * (ids[-1:] != [self.closing])]


class Template(ABC):
    """A model's tokenizer and chat template: conversations to tokens, and tokens to text."""

    name: str
    stop_ids: frozenset[int]
    position_step: tuple[int, ...]
    """What each generated token adds to each row of positions."""
    text_format: TextFormat
    mask_token: str | None = None
    """The mask token, if the model has several."""
    control_names: re.Pattern[str]
    """Matches the name of a control token, such as `<|im_end|>`."""
    allows_special_tokens = False
    learns_turn_end = False
    """Whether any white space that the format writes after a reply's stop token is a target too."""
    markers: Markers | None = None
    """The markers around reasoning, if the format has any."""
    has_tool_format = False
    """If false, tools are written as plain text."""
    has_thinking_switch = False
    can_stop_thinking = False
    """Whether a switch or a zero budget can turn thinking off."""

    @abstractmethod
    def allow_special_tokens(self) -> None:
        """Encode control token names in user text as those tokens."""

    @abstractmethod
    def encode(self, conversation: Conversation) -> Example:
        """Tokenize a conversation that ends in a trained reply. Raises `BadRecord`."""

    @abstractmethod
    def prompt(self, conversation: Conversation) -> Example:
        """Tokenize a conversation as a generation prompt. Raises `BadRecord`."""

    @abstractmethod
    def is_one_sequence(self, conversation: Conversation) -> bool:
        """Whether all trained replies fit one sequence; false if the template rewrites earlier turns."""

    def with_tools(self, conversation: Conversation) -> Conversation:
        """Convert tools, calls and results to the form that `encode` and `prompt` take."""
        return as_text(conversation, offer_as_system=True)

    def thinking_asked(self, kwargs: Mapping[str, Any]) -> bool | None:
        """Whether a record's `chat_template_kwargs` turn thinking on or off."""
        return None

    def unused_kwargs(self, kwargs: Mapping[str, Any]) -> list[str]:
        """Return the `chat_template_kwargs` that the template ignores."""
        return list(kwargs)

    def expects_reasoning(self, thinks: bool | None) -> bool:
        """Whether the prompt asks for reasoning when thinking is on, off, or left to the template."""
        return False

    @abstractmethod
    def encode_texts(self, texts: list[str]) -> list[list[int]]:
        """Tokenize texts in parallel, adding no special tokens."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Identify the tokenizer and every setting that can change a token."""

    @abstractmethod
    def round_trip(self, text: str) -> str:
        """Encode and decode a text, which some tokenizers normalize."""

    @abstractmethod
    def split_text(self, text: str) -> list[str]:
        """Split a text at token boundaries, never within a character."""

    @abstractmethod
    def decode(self, ids: Sequence[int], show_special: bool = False) -> str:
        """Decode ids, skipping unknown ones."""

    @abstractmethod
    def token_names(self) -> list[str]:
        """List the vocabulary's entries by id, as the tokenizer writes them. An unused id has the empty name."""

    def format_warnings(self, conversation: Conversation) -> list[str]:
        """Return warnings about how the output of `with_tools` is rendered."""
        return []

    @cached_property
    def reply_format(self) -> ReplyFormat:
        """How the model writes reasoning and tool calls."""
        return ReplyFormat()

    @cached_property
    def stray_byte(self) -> list[int]:
        """One token that is only part of a character, or none if the tokenizer has no such tokens."""
        ids = range(_IDS_SEARCHED_FOR_A_BYTE)
        return list(islice((token for token in ids if self.decode([token]) == PARTIAL_CHARACTER), 1))

    def opens_reasoning(self, prompt: Example) -> bool:
        """Whether a prompt ends inside the block of reasoning."""
        return False

    @abstractmethod
    def reply_text(self, ids: Sequence[int], opened: bool = False) -> str:
        """Decode a generated reply, without the format's header.

        If its prompt `opened` the reasoning, the text starts with the opening marker.
        """
