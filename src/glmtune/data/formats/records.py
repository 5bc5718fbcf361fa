"""What every reader yields, and what it is given."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from glmtune.data.settings import ReadSettings

MOST_CHARACTERS = 2**24
MOST_LEVELS = 64
TOO_LARGE = f"is over the limit of {MOST_CHARACTERS:,} characters for one record"
TOO_DEEP = f"nested too deeply (the limit is {MOST_LEVELS} levels)"

Fields = dict[str, Any]


class Number(str):
    """A number as it was written: a reply of 1.50 is not 1.5."""


class Doubtful(str):
    """A cell's text that may not be what the user saw or meant. That is said only if its column is used."""

    warning: str
    remedy: str

    @classmethod
    def of(cls, text: str, warning: str, remedy: str) -> "Doubtful":
        made = cls(text)
        made.warning, made.remedy = warning, remedy
        return made


@dataclass(frozen=True)
class Unusable:
    """A value that spoils its record only if its column is used."""

    what: str


class Record(NamedTuple):
    origin: str
    fields: Fields
    problem: str | None = None
    """Why it could not be read."""
    bare: Any = None
    """A JSON record that is not an object, as it was written. A converter gets this."""


@dataclass
class Notes:
    """What to tell the user about the files. It is stored with their tokens, and told at every start."""

    _said: list[str] = field(default_factory=list)
    _counted: dict[tuple[int, str, str], tuple[int, str]] = field(default_factory=dict)

    def say(self, text: str) -> None:
        self._said.append(text)

    def count(self, what: str, origin: str, level: int = logging.INFO, remedy: str = "") -> None:
        times, first = self._counted.get((level, what, remedy), (0, origin))
        self._counted[level, what, remedy] = times + 1, first

    def lines(self) -> list[tuple[int, str]]:
        return [(logging.INFO, text) for text in self._said] + [
            (level, f"{what}: {first}{f' and {times - 1} more' * (times > 1)}. {remedy}".rstrip())
            for (level, what, remedy), (times, first) in self._counted.items()
        ]


class DataFile(NamedTuple):
    name: str
    """As the user knows it."""
    path: Path


@dataclass
class Reading:
    """One pass over one file."""

    name: str
    path: Path
    settings: ReadSettings
    is_header: Callable[[Sequence[str]], bool]
    notes: Notes
    share_done: Callable[[], float] = lambda: 0.0
    """Each reader puts its own here."""
    is_table: bool = False

    def follow(self, file: IO[bytes]) -> None:
        """Take the place in the file as the share that is done."""
        size = max(os.fstat(file.fileno()).st_size, 1)
        self.share_done = lambda: 1.0 if file.closed else file.tell() / size
