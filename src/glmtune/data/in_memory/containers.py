"""Read the records of a list, a pandas frame, a `datasets.Dataset` or an Arrow table, without importing a library."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from glmtune.core.errors import InputError, first_few
from glmtune.core.system.extras import import_extra
from glmtune.core.system.messages import escape_line
from glmtune.data.formats.arrow_files import batch_records
from glmtune.data.formats.records import Record
from glmtune.data.in_memory.values import column_name, record_of

_ROWS_AT_ONCE = 256


def is_table(value: Any) -> bool:
    is_arrow = hasattr(value, "__arrow_c_stream__") and hasattr(value, "columns")
    return is_arrow or _is_a(value, "pandas", "DataFrame") or _is_a(value, "datasets", "Dataset")


def has_splits(value: Any) -> bool:
    return _is_a(value, "datasets", "DatasetDict") or _is_a(value, "datasets", "IterableDatasetDict")


def check_container(value: Any, place: str) -> None:
    """Refuse what looks like data, and is not a finite series of records."""
    if has_splits(value):
        raise InputError(
            f"{place} has the splits {first_few(map(str, value), 8)}.",
            f"Pass one of them, as in dataset[{str(next(iter(value), 'train'))!r}].",
        )
    if _is_a(value, "datasets", "IterableDataset"):
        raise InputError(f"{place} is a streamed dataset, which may have no end.", "Pass list(dataset.take(N)).")
    if isinstance(value, Mapping):
        raise InputError(
            f"{place} is a dict.", "Put one record in a list. For a dict of columns, pass pandas.DataFrame(columns)."
        )


def records_in(container: Any, place: str) -> Iterator[Record]:
    """Each record's origin is `place` with its position, counted from 0."""
    if _is_a(container, "pandas", "DataFrame"):
        return _frame_records(container, place)
    if _is_a(container, "datasets", "Dataset") and container.format["type"] != "custom":  # With no transform.
        shown = None if container.format["output_all_columns"] else container.format["columns"]
        return _arrow_records(container.with_format("arrow", columns=shown).iter(_ROWS_AT_ONCE), place)
    if is_table(container) and not _is_a(container, "datasets", "Dataset"):
        return _arrow_records([import_extra("pyarrow", "parquet", place).table(container)], place)
    return (record_of(each, f"{place}[{number}]") for number, each in enumerate(container))


def _is_a(value: Any, library: str, name: str) -> bool:
    """A library that has not been imported cannot have made the value."""
    return isinstance(value, getattr(sys.modules.get(library), name, ()))


def _arrow_records(tables: Iterable[Any], place: str) -> Iterator[Record]:
    arrow = import_extra("pyarrow", "parquet", place)
    read = (record for table in tables for record in batch_records(table, arrow))
    for number, record in enumerate(read):
        yield record._replace(origin=f"{place}[{number}]")


def _frame_records(frame: Any, place: str) -> Iterator[Record]:
    names = list(map(column_name, frame.columns))
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{place} has several columns named {first_few(map(repr, repeated))}.", "Rename or drop them.")
    columns = {
        column_name(name): _values(frame.index.get_level_values(level).to_series())
        for level, name in enumerate(frame.index.names)
        if name is not None and column_name(name) not in names
    }
    columns |= {name: _values(frame.iloc[:, number]) for number, name in enumerate(names)}
    for number, (label, *values) in enumerate(zip(frame.index, *columns.values(), strict=True)):
        shown = escape_line(repr(label) if isinstance(label, str) else str(label))[:60]
        origin = f"{place}[{number}]" if shown == str(number) else f"{place}[{number}] (index {shown})"
        yield record_of(dict(zip(columns, values, strict=True)), origin)


def _values(column: Any) -> Iterable[Any]:
    """A column's values, without what pandas adds: the `.0` of integers with gaps, and the midnight of dates."""
    kind, present = column.dtype.kind, column.dropna()
    if kind == "f" and len(present) < len(column) and ((present.round() == present) & (present.abs() < 2**53)).all():
        return (None if is_gap else int(value) for value, is_gap in zip(column, column.isna(), strict=True))
    if column.dtype.name.startswith("datetime64") and not column.dt.tz and (present.dt.normalize() == present).all():
        return column.dt.date
    return column.array
