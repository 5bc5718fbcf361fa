"""Scores for one reply that should be JSON or tool calls."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from glmtune.core.chat.conversation import Call
from glmtune.core.chat.parsing.literals import strict_json

_FENCE = re.compile(r"\s*```(?:json)?\s*\n(.*)```\s*", re.DOTALL | re.IGNORECASE)
_INVALID = object()

Field = tuple[Hashable, ...]


def is_json(text: str) -> bool:
    """Whether a text is a JSON object or array, bare or in a Markdown fence."""
    return isinstance(_parsed(_unfenced(text)), dict | list)


def json_scores(prediction: str, reference: str) -> dict[str, float]:
    """A fence around the prediction is accepted only if the reference has one, since a JSON parser would refuse it."""
    found = _parsed(_unfenced(prediction) if _FENCE.fullmatch(reference) else prediction)
    if found is _INVALID:
        return {"json_valid": 0.0, "json_match": 0.0, "field_f1": 0.0}
    wanted = _parsed(_unfenced(reference))
    overlap = _f1(Counter(_fields(found)), Counter(_fields(wanted)))
    return {"json_valid": 1.0, "json_match": _places(found) == _places(wanted), "field_f1": overlap}


def call_scores(predicted: Sequence[Call], wanted: Sequence[Call]) -> dict[str, float]:
    """Compare two sets of calls. Their order does not count, because parallel calls have none."""
    both = [[(call.name, _parsed(call.arguments)) for call in calls] for calls in (predicted, wanted)]
    names = [Counter(name for name, _ in calls) for calls in both]
    whole = [Counter((name, _places(arguments)) for name, arguments in calls) for calls in both]
    fields = [Counter((name, *field) for name, arguments in calls for field in _fields(arguments)) for calls in both]
    return {"call_match": whole[0] == whole[1], "call_name_match": names[0] == names[1], "argument_f1": _f1(*fields)}


def _unfenced(text: str) -> str:
    return fenced[1] if (fenced := _FENCE.fullmatch(text)) else text


def _parsed(text: str) -> Any:
    try:
        return strict_json(text)
    except ValueError:
        return _INVALID


def _leaves(value: Any) -> Iterator[Field]:
    """Yield each scalar or empty container, after the keys and indices that lead to it."""
    waiting: list[tuple[Field, Any]] = [((), value)]
    while waiting:
        path, value = waiting.pop()
        if value and isinstance(value, dict | list):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            waiting += [((*path, step), item) for step, item in items]
        else:  # To Python, true is 1. To JSON, only 1.0 is.
            yield *path, (repr(value),) if isinstance(value, bool | dict | list) else value


def _places(value: Any) -> frozenset[Field]:
    """A form of a JSON value that is equal for equal values, whatever the order of their keys."""
    return frozenset(_leaves(value))


def _fields(value: Any) -> Iterator[Field]:
    """As `_leaves`, but without indices, so that one missing item does not make all later ones wrong."""
    return ((*(step for step in path if isinstance(step, str)), leaf) for *path, leaf in _leaves(value))


def _f1(found: Counter[Field], wanted: Counter[Field]) -> float:
    return 2 * (found & wanted).total() / (found.total() + wanted.total())
