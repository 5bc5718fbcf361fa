"""Read a text that is still arriving.

Each reading method is a generator that yields while it waits for more text. So a parser reads like one for whole texts,
and resumes where it paused, without scanning anything again.
"""

import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]

TAG = r"<[^\s<>]+>|\[/?[A-Z_]+\]"
# The numbers and ids with which some templates count calls. A model may write any other.
_CALL_ID = re.compile(r"\d+|call\d{5}")


class Malformed(Exception):
    """The text does not follow the notation. The scanner stands where it stopped making sense."""


class Scanner:
    """A position in a growing list of symbols. A symbol is one character, or a control token's whole name."""

    def __init__(self, controls: Iterable[str]) -> None:
        self._controls = set(controls)
        names = "".join(f"{re.escape(name)}|" for name in sorted(self._controls, key=len, reverse=True))
        self._symbol, self._atom = re.compile(f"{names}.", re.DOTALL), re.compile(rf"{names}{TAG}|\w+|\S")
        self._frames: dict[str, list[list[str] | None]] = {}
        self.symbols: list[str] = []
        self.at = 0
        self.ended = False

    def split(self, text: str) -> list[str]:
        """Split a notation's text into symbols."""
        return self._symbol.findall(text)

    def first(self, frame: str) -> str:
        """Return the first symbol of a frame, after any white space."""
        return next(iter(self.split(frame.lstrip())), "")

    def is_control(self, symbol: str) -> bool:
        return symbol in self._controls

    def since(self, start: int) -> str:
        return "".join(self.symbols[start : self.at])

    def peek(self) -> Reading[str]:
        """Return the next symbol, or nothing at the end."""
        while self.at == len(self.symbols):
            if self.ended:
                return ""
            yield
        return self.symbols[self.at]

    def take_while(self, wanted: Callable[[str], object]) -> Reading[str]:
        start = self.at
        while (symbol := (yield from self.peek())) and wanted(symbol):
            self.at += 1
        return self.since(start)

    def take_space(self) -> Reading[str]:
        return self.take_while(str.isspace)

    def take_exactly(self, symbols: Iterable[str]) -> Reading[bool]:
        """Step over these symbols, or else stay."""
        start = self.at
        for symbol in symbols:
            if (yield from self.peek()) != symbol:
                self.at = start
                return False
            self.at += 1
        return True

    def take(self, frame: str) -> Reading[bool]:
        """Step over a piece of notation, whatever the white space before and within it, or else stay."""
        if frame not in self._frames:
            atoms = self._atom.findall(frame)
            self._frames[frame] = [None if _CALL_ID.fullmatch(atom) else self.split(atom) for atom in atoms]
        start = self.at
        for atom in self._frames[frame]:
            yield from self.take_space()
            if not (yield from self.take_exactly(atom) if atom else self.take_while(str.isalnum)):
                self.at = start
                return False
        return True

    def expect(self, frame: str) -> Reading[None]:
        if not (yield from self.take(frame)):
            raise Malformed

    def sees(self, frame: str) -> Reading[bool]:
        """Whether `frame` comes next, without stepping over it."""
        start = self.at
        found = yield from self.take(frame)
        self.at = start
        return found

    def sees_end(self) -> Reading[bool]:
        """Whether only white space is left."""
        start = self.at
        yield from self.take_space()
        following = yield from self.peek()
        self.at = start
        return not following
