"""Choose a file's reader by its content, or else by its suffix."""

import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from glmtune.core.config.in_memory import records_path
from glmtune.core.errors import InputError
from glmtune.data.formats.arrow_files import read_arrow
from glmtune.data.formats.csv_files import find_dialect, read_csv
from glmtune.data.formats.json_files import looks_like_json, read_json
from glmtune.data.formats.paired_files import PAIRED_SUFFIXES, read_pairs
from glmtune.data.formats.records import MAX_CHARACTERS, TOO_LARGE, ReadContext, Record
from glmtune.data.formats.text_files import lines_of, open_bytes, open_text
from glmtune.data.formats.xlsx.workbooks import read_workbook

_JSON, _TABLES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv", ".tab")
_PROSE = (".txt", ".text", ".md")

_HEAD_CHARACTERS = 2**20
_UNPACK = "Unpack it. Only gzip is read as it is."
_NOT_READ = {
    b"\xd0\xcf\x11\xe0": ("an xls workbook, or one with a password", "Save it as xlsx or CSV, with no password."),
    b"BZh91AY": ("compressed with bzip2", _UNPACK),
    b"\xfd7zXZ": ("compressed with xz", _UNPACK),
    b"\x28\xb5\x2f\xfd": ("compressed with zstd", _UNPACK),
    b"7z\xbc\xaf": ("a 7-Zip archive", _UNPACK),
    b"Rar!\x1a": ("a RAR archive", _UNPACK),
    b"%PDF-": ("a PDF file", "Extract its text first."),
    b"\x80\x04\x95": ("a pickle, which could run code", "Write its records as JSONL."),
    b"version https://git-lfs": ("a Git LFS pointer, not the data", "Fetch it with: git lfs pull"),
}


class FileFormat(NamedTuple):
    """A reader and its files. `magic` lists how a binary format may start; without it, the suffix decides."""

    read: Callable[[ReadContext], Iterator[Record]]
    suffixes: tuple[str, ...]
    magic: tuple[bytes, ...] = ()


def data_suffixes() -> list[str]:
    return [suffix for each in FORMATS for suffix in each.suffixes]


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_records(reading: ReadContext) -> Iterator[Record]:
    if reading.path == records_path(reading.name):
        return _read_passed(reading)
    if reading.path.suffix in PAIRED_SUFFIXES:
        return read_pairs(reading)
    with open_bytes(reading.path) as file:
        magic = file.read(32)
    if by_content := next((each for each in FORMATS if magic.startswith(each.magic)), None):
        return by_content.read(reading)
    for start, (what, remedy) in _NOT_READ.items():
        if magic.startswith(start):
            raise InputError(f"{reading.name} is {what}.", remedy)
    by_name = next((each for each in FORMATS if magic and suffix_of(reading.path) in each.suffixes), FORMATS[0])
    if by_name.magic:
        raise InputError(f"{reading.name} is damaged or packed, or is not what its name says.", "Copy or unpack it.")
    return by_name.read(reading)


def _read_passed(reading: ReadContext) -> Iterator[Record]:
    """Read records that were passed from Python. Only this call has written their file, so its pickles are safe."""
    with open_bytes(reading.path) as file:
        reading.follow(file)
        size = reading.path.stat().st_size
        while file.tell() < size:
            yield pickle.load(file)


def _read_text(reading: ReadContext) -> Iterator[Record]:
    suffix = suffix_of(reading.path)
    with open_text(reading) as text:
        head = text.read(_HEAD_CHARACTERS)
        text.seek(0)
        if head.count("\0") > max(len(head) // 50, 16):
            raise InputError(f"{reading.name} is not a text file.", "If it is, name its encoding with --encoding.")
        if suffix in _JSON or looks_like_json(head):
            yield from read_json(text, head, reading)
            return
        dialect = find_dialect(head, reading)
        # Excel saves a table as .txt too.
        is_table = dialect and dialect.is_known and dialect.header.filled > 1
        if dialect and (suffix in _TABLES or (is_table and (dialect.header.line == 1 or dialect.separator == "\t"))):
            yield from read_csv(text, head, dialect, reading)
        elif suffix not in _PROSE and reading.settings.is_sft:
            yield from read_json(text, head, reading)  # For its errors: a wrong file must not pass as prose.
        else:
            reading.notes.say(f"{reading.name} is plain text, one document a {reading.settings.text_unit}.")
            yield from _read_documents(text, reading)


def _read_documents(text: IO[str], reading: ReadContext) -> Iterator[Record]:
    unit, column = reading.settings.text_unit, reading.settings.text_column or "text"
    lines: list[str] = []
    first = size = 0

    def document() -> Record:
        origin = f"{reading.name}:{first}"
        if size > MAX_CHARACTERS:
            return Record(origin, {}, TOO_LARGE)
        return Record(origin, {column: "".join(lines).rstrip("\n")})

    for number, line in enumerate(lines_of(text), start=1):
        is_blank = line is not None and line.isspace()
        if not is_blank or (size and unit == "file"):
            first = first if size else number
            size += len(line) if line else MAX_CHARACTERS + 1
            if line and size <= MAX_CHARACTERS:
                lines.append(line)
        if size and (unit == "line" or (unit == "paragraph" and is_blank)):
            yield document()
            lines, size = [], 0
    if size:
        yield document()


FORMATS = [
    FileFormat(_read_text, (*_JSON, *_TABLES, ".txt")),  # The default.
    FileFormat(read_workbook, (".xlsx", ".xlsm"), (b"PK\x03\x04",)),
    FileFormat(read_arrow, (".parquet", ".arrow"), (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")),
]
