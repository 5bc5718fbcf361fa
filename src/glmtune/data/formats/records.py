"""The types that file readers take and yield."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from glmtune.core.storage.cells import Column
from glmtune.data.dataset_info.entries import DatasetEntry
from glmtune.data.settings import ReadSettings

MAX_CHARACTERS = 2**24
MAX_LEVELS = 64
TOO_LARGE = f"is over the limit of {MAX_CHARACTERS:,} characters for one record"
TOO_DEEP = f"nested too deeply (the limit is {MAX_LEVELS} levels)"

Fields = dict[str, Any]


class AmbiguousCell(str):
    """A cell's text that may differ from Excel's. It warns only if its column is used."""

    warning: str
    remedy: str

    @classmethod
    def of(cls, text: str, warning: str, remedy: str) -> "AmbiguousCell":
        made = cls(text)
        made.warning, made.remedy = warning, remedy
        return made


@dataclass(frozen=True)
class Unusable:
    """A value that spoils its record only if its column is used."""

    what: str
    shown: str = ""
    """What a spreadsheet shows in its place."""


class Record(NamedTuple):
    origin: str
    fields: Fields
    problem: str | None = None
    bare: Any = None
    """The raw value of a non-object JSON record, for `--converter`."""
    stored: Fields | None = None
    """The values as the file has them, where `fields` are cleaned or converted. Only when reading prompts."""


@dataclass
class Notes:
    """Messages about the files, stored with their tokens and logged at every start."""

    _messages: list[str] = field(default_factory=list)
    _counted: dict[tuple[int, str, str], tuple[int, str]] = field(default_factory=dict)

    def say(self, text: str) -> None:
        self._messages.append(text)

    def count(self, what: str, origin: str, level: int = logging.INFO, remedy: str = "") -> None:
        times, first = self._counted.get((level, what, remedy), (0, origin))
        self._counted[level, what, remedy] = times + 1, first

    def lines(self) -> list[tuple[int, str]]:
        return [(logging.INFO, text) for text in self._messages] + [
            (level, f"{what}: {first}{f' and {times - 1} more' * (times > 1)}. {remedy}".rstrip())
            for (level, what, remedy), (times, first) in self._counted.items()
        ]


class DataFile(NamedTuple):
    name: str
    path: Path
    entry: DatasetEntry | None = None
    """Its entry in `dataset_info.json`, which names its columns in place of the options."""


@dataclass
class ReadContext:
    """The state of one pass over one file."""

    name: str
    path: Path
    settings: ReadSettings
    is_header: Callable[[Sequence[str]], bool]
    notes: Notes
    share_done: Callable[[], float] = lambda: 0.0
    """Returns the fraction read. The reader sets it."""
    is_table: bool = False
    is_prompt_header: Callable[[Sequence[str]], bool] | None = None
    """Recognizes a header that has no reply. It is set when prompts are read, to be answered and copied."""
    columns: dict[str, Column] = field(default_factory=dict)
    """The columns of a table or of an Arrow file. The reader sets them."""
    entry: DatasetEntry | None = None

    @classmethod
    def of(
        cls, file: DataFile, settings: ReadSettings, is_header: Callable[[Sequence[str]], bool], notes: Notes
    ) -> "ReadContext":
        is_header = file.entry.is_header if file.entry else is_header
        return cls(file.name, file.path, settings, is_header, notes, entry=file.entry)

    @property
    def reads_prompts(self) -> bool:
        return self.is_prompt_header is not None

    def follow(self, file: IO[bytes]) -> None:
        """Measure progress by the file's position."""
        size = max(os.fstat(file.fileno()).st_size, 1)
        self.share_done = lambda: 1.0 if file.closed else file.tell() / size
