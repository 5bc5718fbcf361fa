"""Write rows as JSON, CSV, xlsx or Parquet, one row at a time, so that text stays text."""

import csv
import io
import logging
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import date, time, timedelta
from typing import IO, Any

from glmtune.core.errors import Tally
from glmtune.core.storage.cells import Column, Formatted, cell_json, cell_text, exact_number
from glmtune.core.system.extras import import_extra

log = logging.getLogger(__name__)

Row = Mapping[str, Any]
Columns = Mapping[str, Column]

_EXCEL_CELL, _EXCEL_DIGITS = 32_767, 15
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?([eE][+-]?\d+)?")
# What XML cannot hold or would change, and text that Excel would take for the escape of such a character.
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}[_\x00-\x1f\ufffe\uffff])")
_GROUP_ROWS, _GROUP_CHARACTERS = 16_384, 2**23


class JsonLines:
    """A text format with a line for each row, so that a file can be read while it grows."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns

    def header(self) -> bytes:
        return b""

    def line(self, row: Row) -> bytes:
        return _utf8(cell_json(row) + "\n")

    def warn(self, place: str) -> None:
        """Log what the lines so far could not hold as it was."""


class Csv(JsonLines):
    _DIALECT = "excel"

    def __init__(self, columns: Columns) -> None:
        super().__init__(columns)
        self._rows, self._guarded, self._long = 0, Tally(), Tally()

    def header(self) -> bytes:
        headings = {name: column.heading for name, column in self._columns.items()}
        return _utf8("\ufeff") + self.line(headings)  # Without the mark, Excel assumes the system's code page.

    def line(self, row: Row) -> bytes:
        self._rows += 1
        text = io.StringIO()
        csv.writer(text, self._DIALECT).writerow([self._cell(row.get(name), name) for name in self._columns])
        return _utf8(text.getvalue())

    def warn(self, place: str) -> None:
        if self._guarded:
            log.warning(
                "%s: a ' is put in front of text that a spreadsheet would run as a formula: %s. "
                ".xlsx and .jsonl keep it as it is.",
                *(place, self._guarded),
            )
        if self._long:
            log.warning(
                "%s is whole, but Excel shows only %d characters of %s. Use .xlsx for Excel.",
                *(place, _EXCEL_CELL, self._long),
            )

    def _cell(self, value: Any, name: str) -> str:
        text = cell_text(value)
        if _excel_length(text) > _EXCEL_CELL:
            self._long.add(f"{name} in row {self._rows}")
        if _FORMULA.match(text) and not _NUMBER.fullmatch(text):
            self._guarded.add(f"{name} in row {self._rows}")
            return "'" + text
        return text


class Tsv(Csv):
    _DIALECT = "excel-tab"


def write_json(file: IO[bytes], rows: Iterable[Row], columns: Columns, place: str) -> None:
    file.write(b"[")
    for number, row in enumerate(rows):
        file.write(_utf8(f"{',' * (number > 0)}\n  {cell_json(row)}"))
    file.write(b"\n]\n")


def write_workbook(file: IO[bytes], rows: Iterable[Row], columns: Columns, place: str) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet()

    def cell(value: Any) -> Any:
        made = WriteOnlyCell(sheet, value.value if isinstance(value, Formatted) else value)
        if isinstance(value, Formatted):
            made.number_format = value.number_format
        elif isinstance(value, str):
            made.data_type = "s"  # openpyxl takes =A1 for a formula, and #N/A for an error.
            made.quotePrefix = bool(_FORMULA.match(value))  # It stays text when the cell is edited.
        return made

    widths = dict.fromkeys(columns, 1)
    for row in rows:
        widths = {name: max(width, len(_excel_cells(row.get(name)))) for name, width in widths.items()}
    for name in (name for name, width in widths.items() if width > 1):
        log.warning("%s: a cell holds %d characters, so %s goes on in %s (2).", place, _EXCEL_CELL, name, name)
    parts = [(name, part) for name, width in widths.items() for part in range(width)]
    sheet.append([cell(_escaped(f"{name} ({part + 1})" if part else columns[name].heading)) for name, part in parts])
    for row in rows:
        cells = {name: _excel_cells(row.get(name)) for name in columns}
        sheet.append([cell(cells[name][part]) if part < len(cells[name]) else None for name, part in parts])
    book.save(file)


def _excel_cells(value: Any) -> list[Any]:
    """What Excel holds of a value: the value itself if nothing is lost, or else the pieces of its text."""
    if isinstance(value, Formatted | bool | date | time | timedelta):
        is_early = isinstance(value, date) and value.year < 1900
        if not (is_early or getattr(value, "tzinfo", None)):
            return [value]
    number = exact_number(value)
    if isinstance(number, int) and abs(number) < 10**_EXCEL_DIGITS:
        return [number]
    if isinstance(number, float) and math.isfinite(number):
        return [number]
    return list(_excel_pieces(cell_text(value)))


def _excel_pieces(text: str) -> Iterator[str]:
    """Split text into escaped pieces that fit a cell, which openpyxl would silently truncate."""
    while text:
        count = min(len(text), _EXCEL_CELL)
        while (length := _excel_length(piece := _escaped(text[:count]))) > _EXCEL_CELL:
            count = count * _EXCEL_CELL // length
        yield piece
        text = text[count:]


def write_parquet(file: IO[bytes], rows: Iterable[Row], columns: Columns, place: str) -> None:
    arrow, parquet = (import_extra(module, "parquet", place) for module in ("pyarrow", "pyarrow.parquet"))
    kinds: dict[str, set[str]] = {name: set() for name, column in columns.items() if column.arrow_type is None}
    for row in rows:
        for name, seen in kinds.items():
            seen.update(() if row.get(name) is None else [_kind(row[name])])
    chosen = {name: _common_kind(seen) for name, seen in kinds.items()}
    types = {name: arrow.type_for_alias(kind) for name, kind in chosen.items()}
    schema = arrow.schema({name: types.get(name, column.arrow_type) for name, column in columns.items()})
    with parquet.ParquetWriter(file, schema) as writer:
        for group in _groups(rows):
            values = [[_as_kind(row.get(name), chosen.get(name)) for row in group] for name in columns]
            arrays = map(arrow.array, values, (_storage_type(kind, arrow) for kind in schema.types))
            writer.write_table(arrow.table(list(arrays), names=schema.names).cast(schema))


def _storage_type(kind: Any, arrow: Any) -> Any:
    """The type without its extensions, such as the hub's JSON. Arrow cannot build nested ones from Python values."""

    def stored(field: Any) -> Any:
        return field.with_type(_storage_type(field.type, arrow))

    if isinstance(kind, arrow.BaseExtensionType):
        return kind.storage_type if kind.extension_name != "arrow.uuid" else kind
    if arrow.types.is_struct(kind):
        return arrow.struct(list(map(stored, kind)))
    if arrow.types.is_map(kind):
        return arrow.map_(kind.key_field, stored(kind.item_field))
    return arrow.large_list(stored(kind.value_field)) if hasattr(kind, "value_field") else kind


def _kind(value: Any) -> str:
    """The narrowest Arrow type that holds a value. Integers past a float's 53 bits are `wide`."""
    if isinstance(value, bool):
        return "bool"
    number = exact_number(value)
    if isinstance(number, int):
        return "int64" if abs(number) <= 2**53 else "wide" if abs(number) < 2**63 else "string"
    return "string" if number is None else "double"


def _common_kind(kinds: set[str]) -> str:
    for kind, held in (("bool", {"bool"}), ("int64", {"int64", "wide"}), ("double", {"int64", "double"})):
        if kinds and kinds <= held:
            return kind
    return "string"


def _as_kind(value: Any, kind: str | None) -> Any:
    if value is None or kind in (None, "bool"):
        return value
    return cell_text(value) if kind == "string" else exact_number(value)


def _groups(rows: Iterable[Row]) -> Iterator[list[Row]]:
    group: list[Row] = []
    size = 0
    for row in rows:
        group.append(row)
        size += len(str(row))
        if len(group) >= _GROUP_ROWS or size >= _GROUP_CHARACTERS:
            yield group
            group, size = [], 0
    if group:
        yield group


def _escaped(text: str) -> str:
    return _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", cell_text(text))


def _excel_length(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2


def _utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
