"""A record's answer, the columns that hold it, and the counts over a file."""

import json
import logging
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

from glmtune.core.chat.conversation import Call
from glmtune.core.errors import Tally
from glmtune.data.schemas.prompts import PromptRecord

log = logging.getLogger(__name__)


class Answer(NamedTuple):
    """What `predict` adds to a row. The first four fields are its columns."""

    prediction: str | None = None
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] | None = None
    error: str = ""
    tokens: int = 0
    is_cut_off: bool = False


def call_as_json(call: Call) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):  # ChatGLM3's interpreter takes code.
        return {"name": call.name, "arguments": json.loads(call.arguments)}
    return {"name": call.name, "arguments": call.arguments}


class AnswerColumns:
    """The names of the added columns, which never replace one of the data's."""

    def __init__(self, taken: Collection[str]) -> None:
        self.names = {field: _free_name(field, taken) for field in Answer._fields[:4]}
        self._taken = taken

    def cells(self, answer: Answer) -> dict[str, Any]:
        """The prediction, and whatever else the answer has."""
        pairs = zip(self.names.values(), answer, strict=False)
        return {name: value for name, value in pairs if value or name == self.names["prediction"]}

    def warn_of_new_names(self, used: Collection[str]) -> None:
        for field, name in self.names.items():
            if field in self._taken and name in used:
                log.warning("The data has a column %r, which is kept. The new one is %r.", field, name)


def _free_name(name: str, taken: Collection[str]) -> str:
    return name if name not in taken else next(new for n in count(2) if (new := f"{name}_{n}") not in taken)


def summarize(answered: Iterable[tuple[PromptRecord, Answer]], names: AnswerColumns) -> dict[str, int]:
    """Count the records that failed or were cut off, and warn of them."""
    examples, failed, cut = 0, Tally(), Tally()
    used: set[str] = set()
    for record, answer in answered:
        examples += 1
        used.update(names.cells(answer))
        if answer.error:
            failed.add(answer.error)
        elif answer.is_cut_off:
            cut.add(record.origin)
    names.warn_of_new_names(used)
    if failed:
        column = names.names["error"]
        log.warning("%d of %d records failed, and have the reason under %r: %s.", len(failed), examples, column, failed)
    if cut:
        log.warning("%d of %d replies reached --max-new-tokens, and were ended there: %s.", len(cut), examples, cut)
    return {"examples": examples, "failed": len(failed), "cut_off": len(cut)}
