"""`--converter`: the user's function turns each record into records of a known layout."""

import json
import logging
from collections.abc import Iterator
from datetime import date, time
from decimal import Decimal
from typing import Any

from glmtune.core.config.user_code import UserCodeError, UserFunction, load_function
from glmtune.core.errors import first_line
from glmtune.data.formats.json_files import as_record, parse
from glmtune.data.formats.records import Notes, Record, Unusable
from glmtune.data.report import Omission
from glmtune.data.schemas.messages.roles import is_message_list
from glmtune.data.schemas.values import with_numbers


class Converter:
    def __init__(self, reference: str, notes: Notes) -> None:
        self._function, self._notes = load_function(reference, "--converter"), notes
        # A generator's body runs only when it is read, and its exceptions are the user's too.
        self._listed = UserFunction(self._function.path, list)

    def __call__(self, record: Record) -> list[Record] | Omission:
        """Convert a record. On failure, return it with its `problem` set."""
        if record.problem and record.bare is None:
            return [record]
        try:
            result = self._function(self._plain(record))
            result = self._listed(result) if isinstance(result, Iterator) else result
            # Through JSON, so that the layouts see what they would see in a file.
            value = parse(json.dumps(result, default=_jsonable))
        except UserCodeError as error:
            return [Record(record.origin, {}, f"the converter failed: {error}")]
        except (TypeError, ValueError, RecursionError) as error:
            return [Record(record.origin, {}, f"cannot be converted as JSON ({first_line(error)})")]
        if value is None or value == []:
            return Omission(record.origin, "the converter returned nothing")
        results = value if isinstance(value, list) and not is_message_list(value) else [value]
        if not all(isinstance(each, dict) or is_message_list(each) for each in results):
            return [Record(record.origin, {}, f"the converter returned {repr(result)[:40]}, which is not a record")]
        return [as_record(each, record.origin) for each in results]

    def _plain(self, record: Record) -> Any:
        if record.bare is not None:
            return with_numbers(record.bare)
        fields = with_numbers(record.fields)
        for name, value in fields.items():
            if isinstance(value, Unusable):
                what = f"The converter gets None for {name[:60]!r} where it is {value.what}"
                self._notes.count(what, record.origin, logging.WARNING)
                fields[name] = None
        return fields


def _jsonable(value: Any) -> Any:
    if isinstance(value, date | time | Decimal):
        return str(value)
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays.
        return value.tolist()
    raise TypeError(f"the result holds a {type(value).__name__}")
