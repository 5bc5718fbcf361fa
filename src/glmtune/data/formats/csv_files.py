"""Read CSV and TSV files, choosing the separator that gives known columns."""

import csv
import io
from collections.abc import Iterator
from itertools import islice
from typing import IO, NamedTuple

from glmtune.core.errors import InputError
from glmtune.data.formats.records import MAX_CHARACTERS, TOO_LARGE, ReadContext, Record
from glmtune.data.formats.tables import ROWS_SEARCHED, Row, known_header, likely_header, read_table
from glmtune.data.formats.text_files import lines_of


class Dialect(NamedTuple):
    separator: str
    header: Row
    is_known: bool


def find_dialect(head: str, reading: ReadContext) -> Dialect | None:
    found = []
    for separator in ",\t;|":
        rows = list(islice(_rows(io.StringIO(head), separator, True, reading.name), ROWS_SEARCHED))
        known = known_header(rows, reading)
        if header := known or likely_header(rows):
            uneven = sum(len(row.cells) != len(header.cells) for row in rows if row.line > header.line)
            rank = (0, header.line, -header.filled, uneven) if known else (1, header.filled < 2, uneven, header.line)
            if known and reading.reads_prompts and header.filled < 2:  # It may be a title, above other separators.
                rank = (0, ROWS_SEARCHED + header.line, -1, uneven)
            found.append((rank, Dialect(separator, header, known is not None)))
    return min(found, key=lambda each: each[0])[1] if found else None


def read_csv(text: IO[str], head: str, dialect: Dialect, reading: ReadContext) -> Iterator[Record]:
    # Where the header has a space after each separator, a quoted cell has one before its quote.
    is_spaced = dialect.separator + " " in head.split("\n")[dialect.header.line - 1]
    return read_table(_rows(text, dialect.separator, is_spaced, reading.name), dialect.header, reading.name, reading)


def _rows(text: IO[str], separator: str, is_spaced: bool, name: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_CHARACTERS))
    first, last_line, size = 1, "", 0

    def lines() -> Iterator[str]:
        nonlocal last_line, size
        for line in lines_of(text):
            size += len(line or "")
            if line is None or size > MAX_CHARACTERS:
                raise InputError(f"{name}:{first}: {TOO_LARGE}.", "Look there for a quote that is never closed.")
            last_line = line
            yield line

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=is_spaced, strict=True)
    while True:
        first, size = reader.line_num + 1, 0
        try:
            while not (cells := next(reader)):  # A blank line.
                first, size = reader.line_num + 1, 0
            yield Row(first, cells)
        except StopIteration:
            return
        except csv.Error:
            if reader.line_num > first:
                yield Row(first, [], f"opens a quote that is not properly closed, and runs to line {reader.line_num}")
            elif separator == "\t":  # Many programs write tabs and never quote.
                yield Row(first, last_line.removesuffix("\n").split("\t"))
            else:
                yield Row(first, [], 'has a stray or unclosed quote; within a quoted cell, write a quote as ""')
