"""A generated reply in its three parts."""

from collections.abc import Iterable
from dataclasses import dataclass

from glmtune.core.chat.conversation import Call, Message


@dataclass(frozen=True)
class ParsedReply:
    """A whole reply, or what one step of a stream adds to it."""

    reasoning: str = ""
    text: str = ""
    calls: tuple[Call, ...] = ()

    @classmethod
    def joined(cls, deltas: Iterable["ParsedReply"]) -> "ParsedReply":
        parts = list(deltas)
        calls = tuple(call for part in parts for call in part.calls)
        return cls("".join(part.reasoning for part in parts), "".join(part.text for part in parts), calls)

    @property
    def shown(self) -> str:
        """The answer for a table or a terminal: the text, then each call's name and arguments on a line each."""
        return Message("assistant", self.text, calls=self.calls).text
