"""Write rows to a file in the format that its extension names."""

import csv
import gzip
import io
import json
import logging
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from glmtune.core.errors import InputError, RunError, first_few
from glmtune.core.storage.files import json_text, write_atomically
from glmtune.core.system.extras import import_extra

log = logging.getLogger(__name__)

Rows = Sequence[Mapping[str, Any]]

_EXCEL_ROWS, _EXCEL_CELL = 1_048_575, 32_767
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
# What XML cannot hold or would change, and text that Excel would take for the escape of such a character.
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}[_\x00-\x1f\ufffe\uffff])")


class TableFile:
    """A table to write. Create it before the slow work: it refuses an unwritable path."""

    def __init__(self, path: Path, option: str) -> None:
        """`option` is the flag that named the file, for messages."""
        self._path, self._place = path, f"{option} {path}"
        self._is_gzip = path.suffix.lower() == ".gz"
        self._suffix = (path.with_suffix("") if self._is_gzip else path).suffix.lower()
        if path.exists() and not path.is_file():
            raise InputError(f"{self._place} is not an ordinary file.", "Name a file, such as predictions.jsonl.")
        if self._suffix == ".parquet":
            import_extra("pyarrow.parquet", "parquet", self._place)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise InputError(f"{self._place} cannot be written: {error.strerror}.", "Choose another.") from error
        if self._suffix not in (*_WRITERS, ".ndjson", ".txt", ""):
            known = ", ".join(_WRITERS)
            log.warning("%s will hold JSON Lines, not %s. The formats are %s.", self._place, self._suffix, known)

    def check_holds(self, rows: int) -> None:
        if self._suffix == ".xlsx" and rows > _EXCEL_ROWS:
            raise InputError(
                f"{self._place}: a sheet holds {_EXCEL_ROWS:,} rows, and there are {rows:,}.", "Use .csv or .jsonl."
            )

    def write(self, rows: Rows) -> None:
        """Write atomically. The columns are the rows' keys, in order of appearance."""
        self.check_holds(len(rows))
        try:
            content = _WRITERS.get(self._suffix, _json_lines)(rows, self._place)
            write_atomically(self._path, gzip.compress(content) if self._is_gzip else content)
        except OSError as error:
            raise RunError(
                f"{self._place} could not be written: {error.strerror}.",
                "Free some space, or close the program that has it open.",
            ) from error


def _json_lines(rows: Rows, place: str) -> bytes:
    return _utf8("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def _json(rows: Rows, place: str) -> bytes:
    return _utf8(json_text(list(rows)))


def _delimited(rows: Rows, place: str, dialect: str) -> bytes:
    text, columns = io.StringIO(), _columns(rows)
    writer = csv.writer(text, dialect)
    guarded: list[str] = []
    long: list[str] = []
    for line, values in enumerate([list(columns), *zip(*columns.values(), strict=True)], start=1):
        cells = list(map(_flat, values))
        for index, (name, cell) in enumerate(zip(columns, cells, strict=True)):
            if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
                cells[index] = "'" + cell
                guarded.append(f"{name} in row {line}")
            if isinstance(cell, str) and _excel_length(cell) > _EXCEL_CELL:
                long.append(f"{name} in row {line}")
        writer.writerow(cells)
    if guarded:
        log.warning(
            "%s: a ' is put in front of text that a spreadsheet would run as a formula: %s. "
            ".xlsx and .jsonl keep it as it is.",
            place,
            first_few(guarded),
        )
    if long:
        log.warning(
            "%s is whole, but Excel shows only %d characters of %s. Use .xlsx for Excel.",
            place,
            _EXCEL_CELL,
            first_few(long),
        )
    return _utf8("\ufeff" + text.getvalue())  # Without the mark, Excel assumes the system's code page.


def _workbook(rows: Rows, place: str) -> bytes:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet()

    def cell(value: Any) -> Any:
        made = WriteOnlyCell(sheet, value)
        if isinstance(value, str):
            made.data_type = "s"  # openpyxl takes =A1 for a formula, and #N/A for an error.
            made.quotePrefix = bool(_FORMULA.match(value))  # It stays text when the cell is edited.
        return made

    columns: list[list[Any]] = []
    for name, values in _columns(rows).items():
        split = [list(_excel_pieces(value)) if isinstance(value, str) else [value] for value in map(_flat, values)]
        width = max(map(len, split))
        for part in range(width):
            heading = _escaped(f"{name} ({part + 1})" if part else name)
            columns.append([heading, *(pieces[part] if part < len(pieces) else None for pieces in split)])
        if width > 1:
            log.warning("%s: a cell holds %d characters, so %s goes on in %s (2).", place, _EXCEL_CELL, name, name)
    for row in zip(*columns, strict=True):
        sheet.append(list(map(cell, row)))
    content = io.BytesIO()
    book.save(content)
    return content.getvalue()


def _parquet(rows: Rows, place: str) -> bytes:
    arrow, parquet = (import_extra(module, "parquet", place) for module in ("pyarrow", "pyarrow.parquet"))
    columns = {name: list(map(_flat, values)) for name, values in _columns(rows).items()}
    for name, values in columns.items():
        if any(isinstance(value, str) for value in values):  # A column has one type.
            columns[name] = [None if value is None else str(value) for value in values]
    content = io.BytesIO()
    parquet.write_table(arrow.table(columns), content)
    return content.getvalue()


def _columns(rows: Rows) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def _flat(value: Any) -> Any:
    """A value that fits in one cell: lists and objects become JSON text."""
    if isinstance(value, dict | list | tuple):
        value = json.dumps(value, ensure_ascii=False)
    return _utf8(value).decode() if isinstance(value, str) else value


def _excel_pieces(text: str) -> Iterator[str]:
    """Split text into escaped pieces that fit a cell, which openpyxl would silently truncate."""
    while text:
        count = min(len(text), _EXCEL_CELL)
        while (length := _excel_length(piece := _escaped(text[:count]))) > _EXCEL_CELL:
            count = count * _EXCEL_CELL // length
        yield piece
        text = text[count:]


def _escaped(text: str) -> str:
    return _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


def _excel_length(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2


def _utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


_WRITERS: dict[str, Callable[[Rows, str], bytes]] = {
    ".jsonl": _json_lines,
    ".json": _json,
    ".csv": partial(_delimited, dialect="excel"),
    ".tsv": partial(_delimited, dialect="excel-tab"),
    ".xlsx": _workbook,
    ".parquet": _parquet,
}
