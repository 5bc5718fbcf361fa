"""Convert a field's value to text, a list or JSON, or raise `BadRecord`."""

import ast
import json
import warnings
from typing import Any

from glmtune.core.errors import BadRecord
from glmtune.core.storage.cells import Number
from glmtune.data.formats.json_files import parse, problem_in
from glmtune.data.formats.records import TOO_DEEP, Unusable

_MAX_PYTHON_CHARACTERS = 2**20


def as_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        kinds = {type(None): "null", bool: "true or false", list: "a list"}
        kind = value.what if isinstance(value, Unusable) else kinds.get(type(value), "an object")
        raise BadRecord(f"{name if ' ' in name else repr(name)} is {kind}, not text")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        code = ord(value[error.start])
        if 0xDC80 <= code <= 0xDCFF:
            cause = f"has the byte 0x{code - 0xDC00:02x}, which is not text in the file's encoding (see --encoding)"
            raise BadRecord(f"{name} {cause}") from error
        raise BadRecord(f"{name} has half of a character, \\u{code:04x}") from error
    return value


def as_written(value: Any, name: str) -> str:
    """Return text as it is and other values as JSON, with numbers as written."""
    if isinstance(value, str) and value.isascii():
        return value
    return as_text(_written_json(value, name) if isinstance(value, dict | list | bool) else value, name)


def joined_lines(value: Any) -> Any:
    is_lines = isinstance(value, list) and all(isinstance(line, str) for line in value)
    return "\n".join(value) if is_lines else value


def unpacked(value: Any) -> Any:
    """Parse a cell that holds a list or object as JSON or Python. Leave others as they are."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return _if_shallow(parse(value), value)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            # It reads literals and runs nothing. Through JSON, so that only JSON's types come out.
            is_short = len(value) <= _MAX_PYTHON_CHARACTERS
            return _if_shallow(parse(json.dumps(ast.literal_eval(value))), value) if is_short else value
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value


def _if_shallow(parsed: Any, text: str) -> Any:
    return text if problem_in(parsed) == TOO_DEEP else parsed


def json_value(value: Any, name: str) -> Any:
    """Return a plain JSON value, decoding nested JSON strings."""
    try:
        if not isinstance(value, str | Unusable):
            return with_numbers(value)
        value = json.loads(as_text(value, name))
        while isinstance(value, str) and value.lstrip().startswith(("{", "[", '"')):
            value = json.loads(value)
        return value
    except (ValueError, RecursionError) as error:
        raise BadRecord(f"{name} is not valid JSON") from error


def json_line(value: Any, name: str) -> str:
    return as_text(json.dumps(value, ensure_ascii=False), name)


def with_numbers(value: Any) -> Any:
    """Copy a value, with an int or a float for each `Number`."""
    if isinstance(value, dict):
        return {key: with_numbers(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [with_numbers(inner) for inner in value]
    return json.loads(value) if isinstance(value, Number) else value


def _written_json(value: Any, name: str) -> str:
    if isinstance(value, dict):
        items = (f"{_written_json(key, name)}: {_written_json(inner, name)}" for key, inner in value.items())
        return "{" + ", ".join(items) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(_written_json(inner, name) for inner in value) + "]"
    return as_text(value, name) if isinstance(value, Number | Unusable) else json.dumps(value, ensure_ascii=False)
