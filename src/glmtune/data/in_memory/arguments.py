"""Tell paths from records in a call's `data=` and `eval_data=`."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from glmtune.core.errors import InputError
from glmtune.data.formats.records import Record
from glmtune.data.in_memory.containers import check_container, has_splits, is_table, records_in
from glmtune.data.schemas.messages.roles import is_message_list

_OPTIONS = ("data", "eval_data", "eval-data")
_LIKE_A_PATH = re.compile(r"[/\\*]|^(?:hf:|<|~|[\d.]+\s)|\.\w+\Z")


def name_records(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Iterator[Record]]]:
    """Return the arguments with a name in place of each container of records, and the records by those names."""
    named, sources = dict(given), {}

    def name(value: Any, place: str) -> Any:
        if _is_path(value):
            return value
        check_container(value, place)
        sources[f"<{place}>"] = records_in(value, place)
        return f"<{place}>"

    for option in _OPTIONS:
        value, place = given.get(option), option.replace("-", "_")
        check_container(value, place)
        if is_table(value):
            named[option] = [name(value, place)]
        elif isinstance(value, Iterable) and not (_is_path(value) or isinstance(value, bytes)):
            items = list(value)
            if all(map(_is_source, items)):
                _refuse_texts(items, place)
                named[option] = [name(item, f"{place}[{number}]") for number, item in enumerate(items)]
            else:
                named[option] = [name(items, place)]
    return named, sources


def _refuse_texts(items: list[Any], place: str) -> None:
    """Explain the likely mistake behind several strings that name no files."""
    first = items[0] if len(items) > 1 else None
    if not isinstance(first, str) or _LIKE_A_PATH.search(first):
        return
    if not any(os.path.exists(first + suffix) for suffix in ("", ".idx", ".bin")) and not glob.glob(first):  # noqa: PTH110, PTH207
        raise InputError(
            f"{place}[0], {first[:60]!r}: no such file. A string is always a path.",
            f"Pass texts as records, as in {place}=[{{'prompt': text}} for text in texts].",
        )


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_source(item: Any) -> bool:
    """Whether an item of a list stands for many records. A list of messages is one record."""
    has_records = isinstance(item, list) and bool(item) and all(isinstance(each, Mapping) for each in item)
    return _is_path(item) or is_table(item) or has_splits(item) or (has_records and not is_message_list(item))
