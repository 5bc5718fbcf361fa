"""Read Parquet and Arrow files."""

import math
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from glmtune.core.errors import InputError, first_line
from glmtune.core.storage.cells import Column, Number
from glmtune.core.system.extras import import_extra
from glmtune.data.formats.decompression import FREE_BYTES, MAX_RATIO, check_unpacked_size
from glmtune.data.formats.json_files import parse, problem_in
from glmtune.data.formats.records import MAX_CHARACTERS, TOO_LARGE, ReadContext, Record, Unusable
from glmtune.data.formats.text_files import open_bytes

_ROWS_AT_ONCE = 256
_MAX_ROW_BYTES = 2**28

_Reader = Callable[[Any], Any]


def read_arrow(reading: ReadContext) -> Iterator[Record]:
    arrow = import_extra("pyarrow", "parquet", reading.name)
    row = 0
    with open_bytes(reading.path) as file:
        magic = file.read(6)
        file.seek(0)
        reading.follow(file)
        try:
            if magic.startswith(b"PAR1"):
                table = import_extra("pyarrow.parquet", "parquet", reading.name).ParquetFile(file, pre_buffer=False)
                batches = table.iter_batches(_rows_at_once(table.metadata, reading), use_threads=False)
                rows = max(table.metadata.num_rows, 1)
                reading.share_done = lambda: row / rows
            elif magic.startswith(b"ARROW1"):
                table = arrow.ipc.open_file(file)
                batches = map(table.get_batch, range(table.num_record_batches))
            else:
                batches = arrow.ipc.open_stream(file)
            for batch in batches:
                batch.validate(full=True)  # Arrow trusts a file's offsets, and would read outside its buffers.
                if len(batch) and batch.nbytes > len(batch) * _MAX_ROW_BYTES:
                    raise InputError(f"{reading.name}: a row after row {row} {TOO_LARGE}.", "Shorten or remove it.")
                reading.columns = {field.name: Column(field.name, field.type) for field in batch.schema}
                for record in batch_records(batch, arrow):
                    row += 1
                    stored = record.stored if reading.reads_prompts else None
                    yield record._replace(origin=f"{reading.name}:{row}", stored=stored)
        except (arrow.ArrowException, OSError, OverflowError, RecursionError, ValueError) as error:
            raise InputError(
                f"{reading.name} is cut off or damaged ({first_line(error)}).", "Copy or download it again."
            ) from error


def batch_records(batch: Any, arrow: ModuleType) -> Iterator[Record]:
    """The rows of an Arrow batch or table. The caller gives them their origins."""
    readers = {field.name: _reader(field.type, arrow.types) for field in batch.schema}
    for start in range(0, len(batch), _ROWS_AT_ONCE):
        for stored in batch.slice(start, _ROWS_AT_ONCE).to_pylist():
            yield _record(stored, readers)._replace(stored=stored)


def _rows_at_once(metadata: Any, reading: ReadContext) -> int:
    """Return how many Parquet rows are safe to decompress at once, or refuse the file."""
    # Not each column's sizes: asking for those aborts the process if they are damaged.
    sizes = [metadata.row_group(number).total_byte_size for number in range(metadata.num_row_groups)]
    largest, packed = max(sizes, default=0), reading.path.stat().st_size
    check_unpacked_size(reading.name, largest, packed, "If it really holds records, save it with smaller row groups.")
    # At such a ratio, one huge dictionary value may repeat in every row.
    return min(_ROWS_AT_ONCE, FREE_BYTES // largest + 1) if largest > MAX_RATIO * packed else _ROWS_AT_ONCE


def _record(fields: dict[str, Any], readers: dict[str, _Reader]) -> Record:
    try:
        return Record("", {name: None if value is None else readers[name](value) for name, value in fields.items()})
    except OverflowError:
        return Record("", {}, TOO_LARGE)


def _reader(kind: Any, types: ModuleType) -> _Reader:
    """Return a function from non-null values of an Arrow type to JSON values."""
    if getattr(kind, "extension_name", None) == "arrow.json":  # The hub's type for objects whose keys vary.
        return _from_json_text
    if types.is_struct(kind):
        # A struct has the keys of every row's object, with null where this row's had none.
        readers = {field.name: _reader(field.type, types) for field in kind}
        return lambda value: {key: readers[key](inner) for key, inner in value.items() if inner is not None}
    if types.is_map(kind):
        read = _reader(kind.item_type, types)
        return lambda value: {str(key): None if inner is None else read(inner) for key, inner in value}
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        read = _reader(kind.value_type, types)
        return lambda value: [None if inner is None else read(inner) for inner in value]
    return _as_in_json


def _from_json_text(text: str) -> Any:
    try:
        value = parse(_as_in_json(text))
    except (ValueError, RecursionError):
        return text
    return text if isinstance(value, dict | list) and problem_in(value) else value


def _as_in_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape") if len(value) <= MAX_CHARACTERS else Unusable("binary data")
    if isinstance(value, str) and len(value) > MAX_CHARACTERS:
        raise OverflowError
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, dict):
        return {key: _as_in_json(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_as_in_json(inner) for inner in value]
    if isinstance(value, int | float):
        return Number(value) if math.isfinite(value) else None
    return str(value)
