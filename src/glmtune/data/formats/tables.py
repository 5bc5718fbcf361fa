"""Turn a table's rows into records: find the header, and clean the cells."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from glmtune.core.storage.cells import Column
from glmtune.data.formats.records import AmbiguousCell, ReadContext, Record, Unusable

ROWS_SEARCHED = 50
_MAX_TITLE_ROWS = 3
REPEATED_NAME = re.compile(r" \(column \d+\)$")
# Only these are composed, because full NFC would also replace some Chinese characters and symbols.
DECOMPOSED = re.compile(r".[\u0300-\u036f\u3099\u309a\u1161-\u11c2]+")

Cell = str | Unusable


class Row(NamedTuple):
    line: int
    cells: Sequence[Cell]
    problem: str | None = None
    stored: Sequence[Any] | None = None
    """A workbook's values, where `cells` are the texts that it shows."""

    @property
    def texts(self) -> list[str]:
        return [cell.strip().lstrip("\ufeff") if isinstance(cell, str) else cell.what for cell in self.cells]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.texts))


def known_header(rows: Sequence[Row], reading: ReadContext) -> Row | None:
    """Find a header with known columns. Of consecutive ones, such as translations, take the last."""
    header = None
    for row in rows:
        # Under a header, `q` and `a` are cells.
        if row.filled and reading.is_header(_names(row)) and not (header and _has_initials(row)):
            header = row
        elif row.filled and header:
            break
    return header or _prompt_header(rows, reading)


def _prompt_header(rows: Sequence[Row], reading: ReadContext) -> Row | None:
    """Find a header without a reply. One word shows it, which a cell may hold too, so only titles may be above it."""
    top = [row for row in rows if row.filled][: _MAX_TITLE_ROWS + 1]
    found = [
        row
        for number, row in enumerate(top)
        if reading.is_prompt_header
        and all(above.filled < max(row.filled, 2) for above in top[:number])
        and reading.is_prompt_header(_names(row))
    ]
    return max(found, key=lambda row: row.filled, default=None)


def likely_header(rows: Sequence[Row]) -> Row | None:
    """Guess the header by width: titles are narrower, and pandas leaves its index unnamed."""
    widths = Counter(row.filled for row in rows if row.filled)
    usual = max(widths, key=lambda width: (widths[width], width), default=1)
    return next((row for row in rows if row.filled + (row.filled > 1 and not row.texts[0]) >= usual), None)


def _has_initials(row: Row) -> bool:
    return {"q", "a"} <= {text.lower() for text in row.texts}


def read_table(rows: Iterable[Row], header: Row, name: str, reading: ReadContext) -> Iterator[Record]:
    names, titles = _names(header), header.texts[: len(_names(header))]
    reading.is_table, reading.columns = True, dict(zip(names, map(Column, titles), strict=True))
    for row in rows:
        origin, texts = f"{name}:{row.line}", row.texts
        # With one column, a row of one empty cell is a record whose prompt is empty.
        is_blank = not any(texts) and not (reading.reads_prompts and len(names) == len(texts) == 1)
        if row.line == header.line or (is_blank and not row.problem):
            continue
        stored = _stored(row, names) if reading.reads_prompts else None
        if row.line < header.line:
            reading.notes.count("Rows above the header are not used", origin)
        elif row.problem:
            yield Record(origin, {}, row.problem)
        elif texts == ["```"]:
            yield Record(origin, {}, "is a Markdown code fence, not a row")
        elif any(texts[len(names) :]):
            cause = f"has a cell to the right of the last column, {names[-1]!r}; a text with a separator needs quotes"
            yield Record(origin, {}, cause, stored=stored)
        elif texts[: len(names)] == titles:
            reading.notes.count("Rows that repeat the header are not used", origin)
        else:
            cells = zip(names, row.cells, strict=False)
            yield Record(origin, {column: _cleaned(cell, origin, reading) for column, cell in cells}, stored=stored)


def _stored(row: Row, names: list[str]) -> dict[str, Any]:
    """The row's values by column. Cells to the right of the header get a column of their own."""
    values = [each.shown if isinstance(each, Unusable) else each for each in row.stored or row.cells]
    beyond = enumerate(values[len(names) :], start=len(names) + 1)
    return dict(zip_longest(names, values[: len(names)], fillvalue="")) | {
        f"(column {number})": value for number, value in beyond if value
    }


def _names(header: Row) -> list[str]:
    texts = header.texts
    while texts and not texts[-1]:
        texts.pop()
    times = Counter(texts)
    return [
        text if text and times[text] == 1 else f"{text} (column {number})".strip()
        for number, text in enumerate(texts, start=1)
    ]


def _cleaned(cell: Cell, origin: str, reading: ReadContext) -> Cell:
    """Remove differences that a spreadsheet does not show."""
    if isinstance(cell, Unusable | AmbiguousCell):
        return cell
    is_indented = "\n" in cell and cell.startswith("  ")
    text = cell.rstrip(" ") if is_indented else cell.strip(" ")
    if len(text) < len(cell):
        reading.notes.count("Spaces around a cell are left out", origin)
    if text.isascii():
        return text
    composed = DECOMPOSED.sub(lambda match: unicodedata.normalize("NFC", match[0]), text)
    if composed != text:
        reading.notes.count("Accents stored apart from their letters are joined to them", origin)
    return composed
