"""Errors for files and records that fit no layout."""

from glmtune.core.errors import InputError, first_few, nearest
from glmtune.data.formats.records import Record
from glmtune.data.report import Omission
from glmtune.data.schemas.columns import Match, spellings
from glmtune.data.settings import ReadSettings

_CONVERTER = "--converter FILE.py:NAME"


def unknown_layout(name: str, records: list[Record], settings: ReadSettings) -> InputError:
    """Build the error for a file whose first records fit no layout."""
    if not records:
        return InputError(f"{name} has no records.", "Check that it was saved whole.")
    columns = list(dict.fromkeys(column for record in records for column in record.fields))
    if not columns:
        remedy = "Fix it. No record of the file can be read."
        if settings.converter:
            remedy = "Fix the converter or the file. No record can be read."
        elif records[0].bare is not None:
            remedy = f"Turn each into a record of a known layout with {_CONVERTER}."
        return InputError(f"{records[0].origin}: {records[0].problem or 'an empty object'}.", remedy)
    listed = first_few((repr(column[:60]) for column in columns), 12)
    name = f"{name} (as converted)" if settings.converter else name
    for column in (*settings.prompt_column, settings.response_column, settings.history_column, settings.text_column):
        if column and not spellings(column, columns):
            match = nearest(column, columns[:200])
            remedy = f"Did you mean {match!r}?" if match else "Name one of those."
            return InputError(f"{name} has no column {column!r}. Its columns are {listed}.", remedy)
    if not settings.is_sft:
        return InputError(
            f"{name}: none of its columns, {listed}, is 'text'.",
            f"Name the one to learn with --text-column, or make it with {_CONVERTER}. "
            "Prompts and replies are for --task sft.",
        )
    remedy = (
        "Name them with --prompt-column and --response-column, or with --text-column for plain text. "
        f"For any other layout, give {_CONVERTER}, a function that turns a record into a known one. "
        "A table needs a header row."
    )
    if settings.converter:
        remedy = "Have the --converter return one, such as {'prompt': ..., 'response': ...} or {'messages': [...]}."
    return InputError(f"{name}: its columns, {listed}, are not a layout that glmtune knows.", remedy)


def unmatched(record: Record, like: Match) -> Omission:
    """Explain why a record lacks its file's layout."""
    columns = list(record.fields)
    missing = next((name for name in like.layout.required if not spellings(name, columns)), None)
    lacks = f"has no {missing!r}" if missing else "has other columns than the rest"
    cause = record.problem or f"{lacks} (it has {first_few((repr(name[:60]) for name in columns), 12) or 'no fields'})"
    return Omission(record.origin, cause, is_bad=True)
