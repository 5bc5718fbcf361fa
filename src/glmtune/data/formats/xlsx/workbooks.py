"""Read an xlsx sheet, each cell as the text that Excel shows."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, time, timedelta
from decimal import Decimal
from itertools import islice
from typing import Any, NamedTuple
from xml.parsers.expat import ExpatError

from glmtune.core.errors import InputError, first_few, first_line
from glmtune.core.storage.cells import Formatted
from glmtune.core.system.messages import escape_line
from glmtune.data.formats.records import MAX_CHARACTERS, TOO_LARGE, AmbiguousCell, ReadContext, Record, Unusable
from glmtune.data.formats.tables import ROWS_SEARCHED, Cell, Row, known_header, likely_header, read_table
from glmtune.data.formats.text_files import open_bytes
from glmtune.data.formats.xlsx.number_formats import NotReproducible, is_date, shown_number, shown_text
from glmtune.data.formats.xlsx.sheet_xml import Package, StoredCell

_MAX_UNPACKED_BYTES = 2**31
_DAYS_TO_1904 = 1462
_PADDED = re.compile(r"[^.#]*00")
# These built-in formats are dates and times in the style of the country that Excel runs in.
_LOCAL_DATES = {14, 22, *range(27, 37), *range(50, 59), *range(71, 82)}
# openpyxl's table has these two wrong.
_BUILT_IN = {44: r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)', 47: "mm:ss.0"}
_NO_RESULT = "a formula with no saved value (open the workbook in Excel, and save it)"
_AS_TEXT = "To train on something else, give those cells another format, or store them as text."


class _Sheet(NamedTuple):
    title: str
    part: str
    is_visible: bool


class _Format(NamedTuple):
    code: str
    """The format code, or a description of an unknown one."""
    is_known: bool = True
    is_date: bool = False


def read_workbook(reading: ReadContext) -> Iterator[Record]:
    with open_bytes(reading.path) as file, _refusing_damage(reading.name):
        reading.follow(file)
        archive = zipfile.ZipFile(file)
        if not any(name.startswith("xl/") for name in archive.namelist()):
            raise InputError(f"{reading.name} is an archive, not an xlsx workbook.", "Unpack it, or save it as xlsx.")
        if sum(part.file_size for part in archive.infolist()) > _MAX_UNPACKED_BYTES:
            raise InputError(f"{reading.name} unpacks to more than the limit of 2 GiB.", "Save it as CSV.")
        book = _Workbook(Package(archive, reading.name))
        sheet, header = _choose_sheet(book, reading)
        name = f"{reading.name}[{escape_line(sheet.title)}]" if len(book.sheets) > 1 else reading.name
        if header:
            yield from read_table(book.rows(sheet, len(header.cells), reading.reads_prompts), header, name, reading)


class _Workbook:
    def __init__(self, package: Package) -> None:
        self._package = package
        main = dict(package.links("").values()).get("officeDocument", "xl/workbook.xml")
        links = package.links(main)
        sheets: dict[str, _Sheet] = {}
        self._from_1904 = self._is_uncalculated = False
        for _, tag, about, _ in package.elements(main):
            if tag == "sheet":
                kind, part = links.get(next((about[key] for key in about if key.endswith(":id")), ""), ("", ""))
                if kind == "worksheet" and part in package:
                    sheets[part.lower()] = _Sheet(about["name"], part, about.get("state", "visible") == "visible")
            elif tag == "workbookPr":
                self._from_1904 |= about.get("date1904") in ("1", "true")
            elif tag == "calcPr":
                self._is_uncalculated = about.get("fullCalcOnLoad") in ("1", "true")
        self.sheets = list(sheets.values())
        parts = {"sharedStrings": "xl/sharedStrings.xml", "styles": "xl/styles.xml"} | dict(links.values())
        self._strings = package.strings(parts["sharedStrings"]) if parts["sharedStrings"] in package else []
        self._formats = _formats(package, parts["styles"]) if parts["styles"] in package else []

    def rows(self, sheet: _Sheet, width: int = 0, with_values: bool = False) -> Iterator[Row]:
        """Yield non-blank rows, padded to `width` and cut one cell beyond it. Their values are never cut."""
        ends = self._package.merged_rows(sheet.part)
        merged: dict[int, tuple[int, Cell]] = {}
        for line, stored in self._package.rows(sheet.part):
            merged = {column: each for column, each in merged.items() if each[0] >= line}
            cells = {
                cell.column: shown for cell in stored if cell.column not in merged and (shown := self._shown(cell))
            }
            merged |= {column: (ends[line, column], cell) for column, cell in cells.items() if (line, column) in ends}
            if all(isinstance(cell, str) and cell.isspace() for cell in cells.values()):
                continue
            cells |= {column: cell for column, (_, cell) in merged.items()}
            if sum(len(cell) for cell in cells.values() if isinstance(cell, str)) > MAX_CHARACTERS:
                yield Row(line, [], TOO_LARGE)
                continue
            beyond = [cell for column, cell in cells.items() if 0 < width <= column and str(cell).strip()]
            row = Row(line, [*(cells.get(column, "") for column in range(width or max(cells) + 1)), *beyond[:1]])
            if with_values:
                own = (cell for cell in stored if self._shown(cell) == cells.get(cell.column))
                values = cells | {cell.column: self._value(cell, cells[cell.column]) for cell in own}
                row = row._replace(stored=[values.get(column) for column in range(max(width, max(values) + 1))])
            yield row

    def _value(self, cell: StoredCell, shown: Cell) -> Any:
        """A cell's value, for a copy in which numbers and dates are still numbers and dates."""
        if isinstance(shown, Unusable) or cell.kind not in ("n", "d", "b"):
            return shown
        if cell.kind == "b":
            return shown == "TRUE"
        form = self._format(cell)
        number = self._serial(cell.value) if cell.kind == "d" else float(cell.value)
        number = int(number) if number % 1 == 0 and abs(number) < 10**15 else number
        if form.code.lower() == "general":
            return number
        if form.is_date and self._from_1904 and number >= 1:
            number += _DAYS_TO_1904
        code = form.code if form.is_known else "General"
        if form.is_date and not form.is_known:
            code = "h:mm:ss" if number < 1 else "yyyy-mm-dd" if number % 1 == 0 else "yyyy-mm-dd h:mm:ss"
        return Formatted(number, code, str(shown), not (form.is_date or _PADDED.match(code)))

    def _format(self, cell: StoredCell) -> _Format:
        return self._formats[cell.style] if 0 <= cell.style < len(self._formats) else _Format("General")

    def _shown(self, cell: StoredCell) -> Cell:
        # Libraries that write formulas do not calculate them. They save no value, or 0 and a request to Excel.
        has_no_value = cell.value == "0" and self._is_uncalculated if cell.value else cell.kind != "str"
        if cell.formula is not None and has_no_value:
            return Unusable(_NO_RESULT, f"={cell.formula}")
        if cell.kind == "e":
            return Unusable(f"the error {cell.value[:40]}", cell.value)
        if cell.kind == "b":
            return "FALSE" if cell.value in ("0", "false") else "TRUE"
        form = self._format(cell)
        if cell.kind in ("n", "d"):
            return self._number(self._serial(cell.value) if cell.kind == "d" else float(cell.value), form)
        text = self._strings[int(cell.value)] if cell.kind == "s" else cell.value
        try:
            return text and shown_text(text, form.code)
        except NotReproducible:
            return AmbiguousCell.of(
                text, f"The format {form.code[:60]!r} cannot be reproduced, and is ignored", _AS_TEXT
            )

    def _number(self, stored: float, form: _Format) -> Cell:
        value = Decimal(f"{stored:.15g}")  # Excel keeps 15 digits.
        if not value.is_finite():
            return Unusable("the error #NUM!", "#NUM!")
        with suppress(NotReproducible):
            if form.is_known:
                text = shown_number(value, form.code, self._from_1904)
                if "E+" in text and form.code.lower() in ("general", "@") and Decimal(text) != value:
                    return AmbiguousCell.of(
                        text, "A long number is cut short as Excel shows it, like 1.23457E+17", _AS_TEXT
                    )
                return text
        what = f"The format {form.code[:60]!r} cannot be reproduced"
        with suppress(OverflowError):
            if form.is_date:
                moment = self._epoch + timedelta(seconds=round(stored * 86400))
                part = moment.time() if 0 <= stored < 1 else moment.date() if moment.time() == time() else moment
                return AmbiguousCell.of(str(part), f"{what}, so a date is written like 2024-01-31", _AS_TEXT)
        return AmbiguousCell.of(f"{value:f}", f"{what}, so the plain number is used", _AS_TEXT)

    @property
    def _epoch(self) -> datetime:
        return datetime(1904, 1, 1) if self._from_1904 else datetime(1899, 12, 30)

    def _serial(self, text: str) -> float:
        """Convert an ISO 8601 date or time to Excel's day count."""
        from openpyxl.utils.datetime import from_ISO8601, to_excel

        return to_excel(from_ISO8601(text), self._epoch)


def _formats(package: Package, part: str) -> list[_Format]:
    from openpyxl.styles.numbers import BUILTIN_FORMATS

    known = {number: _Format(code, is_date=is_date(code)) for number, code in (BUILTIN_FORMATS | _BUILT_IN).items()}
    known |= {number: _Format(f"regional date (no. {number})", False, True) for number in _LOCAL_DATES}
    numbers = []
    for parent, tag, about, _ in package.elements(part):
        if (parent, tag) == ("numFmts", "numFmt"):
            code = about.get("formatCode") or "General"
            known[int(about["numFmtId"])] = _Format(code, is_date=is_date(code))
        elif (parent, tag) == ("cellXfs", "xf"):
            numbers.append(int(about.get("numFmtId", 0)))
    return [known.get(number) or _Format(f"no. {number}", False) for number in numbers]


def _choose_sheet(book: _Workbook, reading: ReadContext) -> tuple[_Sheet, Row | None]:
    wanted, titles = reading.settings.sheet, first_few((repr(sheet.title) for sheet in book.sheets), 12)
    offered = [sheet for sheet in book.sheets if (sheet.title == wanted if wanted else sheet.is_visible)]
    if not offered:
        raise InputError(f"{reading.name} has no sheet {wanted!r}. Its sheets are {titles}.", "Name one with --sheet.")
    known: dict[_Sheet, Row] = {}
    likely: dict[_Sheet, tuple[int, Row | None]] = {}
    for sheet in offered:
        top = list(islice(book.rows(sheet), ROWS_SEARCHED))
        likely[sheet] = sum(row.filled for row in top), likely_header(top)
        if header := known_header(top, reading):
            known[sheet] = header
    if len(known) > 1:
        listed = first_few((repr(sheet.title) for sheet in known), 12)
        raise InputError(f"{reading.name} has records in several sheets: {listed}.", "Choose one with --sheet.")
    sheet = next(iter(known), None) or max(likely, key=lambda sheet: likely[sheet][0])
    if len(book.sheets) > 1:
        reading.notes.say(f"{reading.name}: of its sheets {titles}, only {sheet.title!r} is read. See --sheet.")
    return sheet, known.get(sheet) or likely[sheet][1]


@contextmanager
def _refusing_damage(name: str) -> Iterator[None]:
    try:
        yield
    # zipfile raises RuntimeError for a password, and for features that it lacks.
    except (zipfile.BadZipFile, zlib.error, ExpatError, LookupError, OverflowError, RuntimeError, ValueError) as error:
        raise InputError(
            f"{name} is cut off, or is not an xlsx workbook ({first_line(error)}).", "Copy it or save it again."
        ) from error
