"""The file beside an unfinished output, which holds every answer so far."""

import json
import os
from collections.abc import Iterable, Iterator
from datetime import date
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter

from glmtune.core.storage.files import write_atomically
from glmtune.core.storage.migration import JOURNAL_FORMAT
from glmtune.prediction.answers import Answer
from glmtune.prediction.predictor import NumberedAnswer

_ENTRY = TypeAdapter(tuple[int, Answer])
_MAX_HEADER_BYTES = 2**24


class Header(BaseModel):
    format_version: int = JOURNAL_FORMAT.version
    started: date
    """Some chat templates write the date, so a resumed job keeps it."""
    job: dict[str, Any]
    """Everything that decides the answers."""


class Journal:
    """A header line, then a line for each answer in the order in which they finished."""

    def __init__(self, output: Path) -> None:
        self.path = output.with_name(f"{output.name}.unfinished")

    def header(self) -> Header | None:
        """None if there is no such file, or if it is not a journal."""
        try:
            with self.path.open("rb") as file:
                content = json.loads(file.readline(_MAX_HEADER_BYTES))
            is_ours = isinstance(content, dict) and content.keys() >= {"format_version", "job"}
            return Header(**JOURNAL_FORMAT.migrate(content, self.path)) if is_ours else None
        except (OSError, ValueError, RecursionError):
            return None

    def begin(self, header: Header) -> None:
        write_atomically(self.path, header.model_dump_json() + "\n")

    def __iter__(self) -> Iterator[NumberedAnswer]:
        return (entry for entry, _ in self._entries())

    def recording(self, answers: Iterable[NumberedAnswer]) -> Iterator[NumberedAnswer]:
        """Pass answers on, once each is in the file. A line that a crash cut off is removed first."""
        with self.path.open("rb") as file:
            whole = max((end for _, end in self._entries()), default=len(file.readline()))
        os.truncate(self.path, whole)
        with self.path.open("ab") as file:
            for entry in answers:
                file.write(json.dumps(entry).encode() + b"\n")
                file.flush()
                yield entry

    def _entries(self) -> Iterator[tuple[NumberedAnswer, int]]:
        """Yield each entry with the offset of its end, up to the first damaged line."""
        with self.path.open("rb") as file:
            end = len(file.readline())
            for line in file:
                try:
                    entry = _ENTRY.validate_python(json.loads(line if line.endswith(b"\n") else b""))
                except ValueError:
                    return
                end += len(line)
                yield entry, end
