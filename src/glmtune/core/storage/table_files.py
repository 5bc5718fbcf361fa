"""Write rows to a file in the format that its extension names."""

import gzip
import logging
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from glmtune.core.errors import InputError, RunError
from glmtune.core.storage.cells import Column
from glmtune.core.storage.files import replacing
from glmtune.core.storage.table_formats import (
    Columns,
    Csv,
    JsonLines,
    Row,
    Tsv,
    write_json,
    write_parquet,
    write_workbook,
)
from glmtune.core.system.extras import import_extra

log = logging.getLogger(__name__)

_EXCEL_ROWS, _EXCEL_COLUMNS = 1_048_575, 16_384
_BY_LINE = {".jsonl": JsonLines, ".csv": Csv, ".tsv": Tsv}
_WHOLE = {".json": write_json, ".xlsx": write_workbook, ".parquet": write_parquet}
TABLE_SUFFIXES = (*_BY_LINE, *_WHOLE)


def table_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def check_table_name(path: Path, option: str) -> None:
    if table_suffix(path) not in (*TABLE_SUFFIXES, ".ndjson"):
        raise InputError(
            f"{option} {path} does not name a format.", f"End its name with one of {', '.join(TABLE_SUFFIXES)}."
        )


class TableFile:
    """A table to write. Create it before the slow work: it refuses an unwritable path."""

    def __init__(self, path: Path, option: str) -> None:
        """`option` is the flag that named the file, for messages."""
        self.path, self._place = path, f"{option} {path}"
        self._is_gzip, self._suffix = path.suffix.lower() == ".gz", table_suffix(path)
        if path.exists() and not path.is_file():
            raise InputError(f"{self._place} is not an ordinary file.", "Name a file, such as predictions.jsonl.")
        if self._suffix == ".parquet":
            import_extra("pyarrow.parquet", "parquet", self._place)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise InputError(f"{self._place} cannot be written: {error.strerror}.", "Choose another.") from error
        if self._suffix not in (*TABLE_SUFFIXES, ".ndjson", ".txt", ""):
            known = ", ".join(TABLE_SUFFIXES)
            log.warning("%s will hold JSON Lines, not %s. The formats are %s.", self._place, self._suffix, known)

    def check_holds(self, rows: int, columns: int = 0) -> None:
        for count, limit, unit in ((rows, _EXCEL_ROWS, "rows"), (columns, _EXCEL_COLUMNS, "columns")):
            if self._suffix == ".xlsx" and count > limit:
                raise InputError(
                    f"{self._place}: a sheet holds {limit:,} {unit}, and there are {count:,}.", "Use .csv or .jsonl."
                )

    def lines(self, columns: Columns) -> JsonLines | None:
        """The format of the file's lines, or None if it can only be written whole."""
        return None if self._is_gzip or self._suffix in _WHOLE else _BY_LINE.get(self._suffix, JsonLines)(columns)

    def write(self, rows: Iterable[Row], columns: Columns | None = None) -> None:
        """Write atomically. `rows` is read more than once. The columns default to its keys, in order of appearance."""
        if columns is None:
            columns = {name: Column(name) for row in rows for name in row}
            self.check_holds(sum(1 for _ in rows), len(columns))
        with self.explaining_failures(), replacing(self.path) as raw:
            packed: Any = gzip.GzipFile("", "wb", fileobj=raw, mtime=0) if self._is_gzip else nullcontext(raw)
            with packed as file:
                if self._suffix in _WHOLE:
                    _WHOLE[self._suffix](file, rows, columns, self._place)
                    return
                lines = _BY_LINE.get(self._suffix, JsonLines)(columns)
                file.write(lines.header())
                file.writelines(map(lines.line, rows))
        lines.warn(self._place)

    @contextmanager
    def explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"{self._place} could not be written: {error.strerror or error}.",
                "Free some space, or close the program that has it open. Then run the same command again.",
            ) from error
