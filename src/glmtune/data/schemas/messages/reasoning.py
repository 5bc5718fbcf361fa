"""Read reasoning from a record's or a message's own field."""

from collections.abc import Sequence

from glmtune.core.errors import BadRecord
from glmtune.core.storage.cells import Number
from glmtune.data.formats.records import Fields
from glmtune.data.schemas.values import as_written, joined_lines

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_SETTINGS = frozenset(("on", "off", "true", "false", "yes", "no", "enabled", "disabled", "low", "medium", "high"))


def is_setting(value: object) -> bool:
    """Whether a `reasoning` or `thinking` value is only a generation setting."""
    if isinstance(value, dict):
        return not value.keys().isdisjoint(("effort", "budget_tokens"))
    return isinstance(value, bool | Number) or (isinstance(value, str) and value.strip()[:9].lower() in _SETTINGS)


def reasoning_of(fields: Fields, names: Sequence[str], place: str) -> tuple[str, list[str]]:
    """Return the reasoning or "", and the fields read."""
    used = [name for name in names if name in fields and not is_setting(fields[name])]
    texts = {name: as_written(joined_lines(fields[name]), f"{place}'s {name!r}") for name in used if fields[name]}
    filled = {name: text for name, text in texts.items() if text.strip()}
    if len({text.strip() for text in filled.values()}) > 1:
        listed = " and ".join(map(repr, filled))
        raise BadRecord(f"{place} has different reasoning in {listed}; choose one with --reasoning-column")
    return next(iter(filled.values()), ""), used
