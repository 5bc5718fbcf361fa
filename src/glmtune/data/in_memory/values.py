"""Convert Python's, NumPy's and pandas' values to what reading them from a JSON file would give."""

import dataclasses
import math
import os
import sys
from collections.abc import Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

import numpy as np
from pydantic import BaseModel

from glmtune.core.errors import BadRecord
from glmtune.core.storage.cells import Number
from glmtune.data.formats.json_files import as_record
from glmtune.data.formats.records import MAX_CHARACTERS, MAX_LEVELS, TOO_DEEP, TOO_LARGE, Record, Unusable


def record_of(given: Any, origin: str) -> Record:
    """Convert one record. It keeps none of the caller's objects."""
    try:
        value = _Conversion().value(given, 1)
    except BadRecord as error:
        return Record(origin, {}, str(error))
    record = as_record(value, origin)
    if record.problem and not isinstance(value, dict):
        return record._replace(problem=f"is of type {type(given).__name__}, not a dict or a list of messages")
    if record.problem or not isinstance(given, Mapping):
        return record
    pairs = zip(record.fields.items(), given.values(), strict=True)
    return record._replace(stored={name: _cell(value, original) for (name, value), original in pairs})


def column_name(key: Any) -> str:
    """A key as text. The levels of a pandas MultiIndex are joined by dots."""
    if isinstance(key, tuple):
        return ".".join(filter(None, map(column_name, key)))
    return str(key.value if isinstance(key, Enum) else key)


def _cell(value: Any, original: Any) -> Any:
    """The value for an output table, where a date stays a date."""
    if isinstance(value, Unusable):
        return value.shown
    if value is not None and isinstance(original, datetime):
        return datetime.fromisoformat(original.isoformat())
    return original if type(original) in (date, time, bytes) else value


class _Conversion:
    """Converts the values of one record, within the limits that a file's records have."""

    def __init__(self) -> None:
        self._size = 0

    def value(self, value: Any, level: int) -> Any:
        self._size += len(value) if isinstance(value, str) else 1
        if self._size > MAX_CHARACTERS:
            raise BadRecord(TOO_LARGE)
        if value is None or type(value) in (str, bool, Number, Unusable):
            return value
        if level > MAX_LEVELS + 1:  # Also a value that contains itself.
            raise BadRecord(TOO_DEEP)
        if isinstance(value, Enum):
            return self.value(value.value, level)
        if (fields := _fields(value)) is not None:
            return self._object(fields, level)
        if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
            return [self.value(inner, level + 1) for inner in value]
        if isinstance(value, np.ndarray):
            return self.value(value[()], level + 1)
        if hasattr(value, "tolist") and not isinstance(value, np.generic):  # A tensor, or one of pandas' arrays.
            return self.value(value.tolist(), level + 1)
        return _scalar(value)

    def _object(self, given: Mapping[Any, Any], level: int) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, inner in given.items():
            if (name := column_name(key)) in fields:
                raise BadRecord(f"has {name[:60]!r} twice")
            fields[name] = self.value(inner, level + 1)
        return fields


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """The named values of anything that is like a JSON object."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, BaseModel):
        return value.model_dump()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    pandas = sys.modules.get("pandas")
    return dict(value.items()) if pandas and isinstance(value, pandas.Series) else None


def _scalar(value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, np.bool_):
        return bool(value)
    if isinstance(value, np.datetime64 | np.timedelta64):
        is_too_fine = isinstance(value.item(), int)  # For Python's own types, as nanoseconds are.
        return _scalar((value.astype(f"{value.dtype.char}8[us]") if is_too_fine else value).item())
    if isinstance(value, int | np.integer):
        return Number(Decimal(int(value)))  # `str` refuses a very long integer.
    if isinstance(value, float | np.floating | Decimal):  # By its text: a float32's 0.1 is not 0.10000000149.
        return Number(value) if (value.is_finite() if isinstance(value, Decimal) else math.isfinite(value)) else None
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape") if len(value) <= MAX_CHARACTERS else Unusable("binary data")
    pandas = sys.modules.get("pandas")
    if pandas and (value is pandas.NA or value is pandas.NaT):
        return None
    is_pandas_scalar = pandas and isinstance(value, pandas.Period | pandas.Interval)
    if is_pandas_scalar or isinstance(value, date | time | timedelta | UUID | os.PathLike):
        return str(value)
    return Unusable(f"of type {type(value).__name__}", f"<{type(value).__name__}>")
