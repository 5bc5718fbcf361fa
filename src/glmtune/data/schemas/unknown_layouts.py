"""Errors for files and records that fit no layout."""

from collections.abc import Callable

from glmtune.core.errors import InputError, first_few, nearest
from glmtune.data.formats.records import Record
from glmtune.data.report import Omission
from glmtune.data.schemas.columns import Match, spellings
from glmtune.data.schemas.known_layouts import as_trained
from glmtune.data.settings import ReadSettings

_CONVERTER = "--converter FILE.py:NAME"


def unknown_layout(
    name: str,
    records: list[Record],
    settings: ReadSettings,
    needs_reply: bool = True,
    refusal: Callable[[Record], InputError | None] = lambda record: None,
) -> InputError:
    """Build the error for a file whose first records fit no layout. `refusal` gives that of another task's record."""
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
    replies = settings.response_column, settings.chosen_column, settings.rejected_column, settings.label_column
    for column in (*settings.prompt_column, *replies * needs_reply, settings.history_column, settings.text_column):
        if column and not spellings(column, columns):
            match = nearest(column, columns[:200])
            remedy = f"Did you mean {match!r}?" if match else "Name one of those."
            return InputError(f"{name} has no column {column!r}. Its columns are {listed}.", remedy)
    if error := refusal(next(record for record in records if record.fields)):
        return error
    if error := _unlike_training(name, columns, listed, settings, needs_reply):
        return error
    if not needs_reply:
        return InputError(
            f"{name}: none of its columns, {listed}, is a prompt that glmtune knows.",
            f"Name it with --prompt-column, or make it with {_CONVERTER}. A table needs a header row.",
        )
    if not settings.is_sft:
        return InputError(
            f"{name}: none of its columns, {listed}, is 'text'.",
            f"Name the one to learn with --text-column, or make it with {_CONVERTER}. "
            "Prompts and replies are for --task sft.",
        )
    if settings.judged:
        options = "--chosen-column and --rejected-column"
        if settings.judged == "labels":
            options = "--response-column and --label-column"
        return InputError(
            f"{name}: its columns, {listed}, are not a layout of preference data that glmtune knows.",
            f"Name them with --prompt-column, {options}, or make them with {_CONVERTER}. A table needs a header row.",
        )
    remedy = (
        "Name them with --prompt-column and --response-column, or with --text-column for plain text. "
        f"For any other layout, give {_CONVERTER}, a function that turns a record into a known one. "
        "A table needs a header row."
    )
    if settings.converter:
        remedy = "Have the --converter return one, such as {'prompt': ..., 'response': ...} or {'messages': [...]}."
    return InputError(f"{name}: its columns, {listed}, are not a layout that glmtune knows.", remedy)


def _unlike_training(
    name: str, columns: list[str], listed: str, settings: ReadSettings, needs_reply: bool
) -> InputError | None:
    """The error for a file that lacks what the result in use was trained with."""
    if not settings.trained or not settings.is_sft:
        return None
    if settings.trained.converter and not settings.converter:
        return InputError(
            f"{name}: its columns, {listed}, are not a layout that glmtune knows.",
            f"Training read its data with --converter {settings.trained.converter}. Give that here too: "
            "code is run only when you name it.",
        )
    named, found = as_trained(settings), settings.trained.layouts
    prompt = named.prompt_column or (found[0].prompt if found and not needs_reply else ())
    reply = named.response_column if needs_reply and settings.judged != "pairs" else None
    wanted = [*(("prompt", each) for each in prompt), ("history", named.history_column), ("response", reply)]
    if settings.judged == "pairs":
        wanted += [("chosen", named.chosen_column), ("rejected", named.rejected_column)]
    wanted += [("label", named.label_column)] * (settings.judged == "labels")
    for role, column in wanted:
        if column and not spellings(column, columns):
            more = {
                "history": " --history-column '' does without.",
                "response": " To answer records that have no replies, use glmtune predict.",
            }
            return InputError(
                f"{name} has no column {column!r}, which was the {role} in training. Its columns are {listed}.",
                f"Rename a column, or name it with --{role}-column.{more.get(role, '')}",
            )
    return None


def unmatched(record: Record, like: Match) -> Omission:
    """Explain why a record lacks its file's layout."""
    columns = list(record.fields)
    missing = next((name for name in like.layout.required if not spellings(name, columns)), None)
    lacks = f"has no {missing!r}" if missing else "has other columns than the rest"
    cause = record.problem or f"{lacks} (it has {first_few((repr(name[:60]) for name in columns), 12) or 'no fields'})"
    return Omission(record.origin, cause, is_bad=True)
