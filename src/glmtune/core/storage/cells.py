"""Values that pass from one table to another unchanged, and their forms as text and JSON."""

import base64
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, time
from decimal import Decimal
from typing import Any, NamedTuple


class Number(str):
    """A number as it was written: a reply of 1.50 is not 1.5."""


@dataclass(frozen=True)
class Formatted:
    """A workbook's number or date, with its format and the text that Excel shows for it."""

    value: Any
    number_format: str
    text: str
    is_quantity: bool
    """Whether the value says more than the text does. Not so for a date, or for a code such as 007."""


class Column(NamedTuple):
    heading: str
    """What a header row shows. Unlike a column's name, it may be empty or repeated."""
    arrow_type: Any = None
    """The type that it had in a Parquet or Arrow file."""


def cell_text(value: Any) -> str:
    """The value as the text of one cell. Lists and objects become JSON."""
    if value is None:
        return ""
    if isinstance(value, Formatted):
        return value.text
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return base64.b64encode(value).decode()
    if isinstance(value, date | time):
        return value.isoformat()
    text = cell_json(value) if isinstance(value, Mapping | list | tuple | bool) else str(value)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def cell_json(value: Any) -> str:
    """The value as JSON on one line, with numbers as they were written."""
    if isinstance(value, Formatted) and value.is_quantity:
        value = value.value
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{cell_json(str(key))}: {cell_json(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(cell_json, value)) + "]"
    if isinstance(value, float | Decimal) and not math.isfinite(value):
        return "null"
    if isinstance(value, Number | Decimal):
        return str(value)
    is_plain = value is None or isinstance(value, str | int | float)
    return json.dumps(value if is_plain else cell_text(value), ensure_ascii=False)


def exact_number(value: Any) -> int | float | None:
    """The value as an int or a float, if it is a number and that loses no digit."""
    if isinstance(value, Formatted) and value.is_quantity:
        return value.value
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal | Number):
        return None
    if isinstance(value, int | float):
        return value
    text = str(value)
    if len(text) > 40 or len(text.lower().partition("e")[2]) > 4:
        return None
    number = int(text) if text.lstrip("-").isdigit() else float(text)
    return number if Decimal(repr(number)) == Decimal(text) else None
