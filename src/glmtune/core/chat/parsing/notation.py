"""How a model writes a reply, as data. Every string is literal text, with control tokens by their names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from glmtune.core.chat.reasoning import THINK, Markers


@dataclass(frozen=True)
class Literals:
    """Arguments whose values show their own types: `{"n": 1}`, `(n=1)` or `{n:1}`."""

    dialect: Literal["json", "python", "bare"] = "json"
    """The last two leave the arguments' names unquoted. In `bare`, a string stands unescaped between two `quote`s."""
    opening: str = "{"
    assign: str = ": "
    comma: str = ", "
    closing: str = "}"
    quote: str = '"'


@dataclass(frozen=True)
class Tags:
    """Arguments between XML-like tags. Strings are neither quoted nor escaped, so their types come from the schema."""

    before_key: str
    before_string: str
    before_value: str
    """What follows the key if the value is not a string. Few formats make it differ from `before_string`."""
    after_value: str


@dataclass(frozen=True)
class CallNotation:
    """`opening NAME after_name ARGUMENTS after`, further calls that start with `between`, and then `closing`."""

    opening: str
    after_name: str
    arguments: Literals | Tags = Literals()
    after: str = ""
    between: str | None = None
    """None if the template writes no parallel calls."""
    closing: str = ""
    envelope: tuple[str, str] | None = None
    """If set, one JSON object with these keys for the name and the arguments stands in place of both."""

    @property
    def frames(self) -> list[str]:
        """All of its literal text."""
        inner: list[str] = list(vars(self.arguments).values())
        return [self.opening, self.after_name, self.after, self.between or "", self.closing, *inner]


HERMES = (
    CallNotation(
        '<tool_call>\n{"name": "', '", "arguments": ', Literals(), "}\n</tool_call>", '\n<tool_call>\n{"name": "'
    ),
    CallNotation("<tool_call>", "", after="</tool_call>", envelope=("name", "arguments")),
)
"""The notation that `as_text` writes, for a template with no tool format."""


@dataclass(frozen=True)
class ReplyFormat:
    """All that is needed to parse one template's replies."""

    calls: tuple[CallNotation, ...] = HERMES
    """The notation as the template writes it, then variants that models write. Empty if there is none."""
    markers: tuple[Markers, ...] = (THINK,)
    """The markers around reasoning, the model's own first."""
    prompt_opening: str = ""
    """The opening marker with its white space, as a prompt that opens the reasoning ends."""
    header: str = ""
    """What the model writes before a plain answer, such as GLM-4's line feed."""
    turn_header: str = ""
    """What starts another message within the reply, in formats where a call is a message of its own."""
    other_headers: tuple[str, ...] = ()
    """Whatever else may precede an answer."""
    controls: Mapping[int, str] = field(default_factory=dict)
    """The control tokens in the strings above. Text that only spells such a name is not that token."""
    respelled: Mapping[int, str] = field(default_factory=dict)
    """Tokens that are read as the given text instead of being decoded."""
    header_end: int | None = None
    """A token at which a message's first line ends, if the rest was tokenized apart from it."""

    @property
    def headers(self) -> list[str]:
        """Every header that is more than white space, longest first."""
        known = {self.header, self.turn_header, *self.other_headers, *(each.answer_header for each in self.markers)}
        return sorted(filter(str.strip, known), key=lambda header: (-len(header), header))
