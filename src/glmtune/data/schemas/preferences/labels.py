"""Read the label that says whether a reply is desirable, as files and spreadsheets write it."""

import unicodedata
from typing import Any

from glmtune.core.errors import BadRecord
from glmtune.data.schemas.messages.loss_flags import as_flag

# Excel translates TRUE and FALSE when it saves a CSV file.
_DESIRABLE = "yes y t good desirable chosen 是 好 对 對 真 wahr vrai verdadero verdadeiro vero waar истина ✓ ✔ √ 👍"
_UNDESIRABLE = (
    "no n f bad undesirable rejected -1 -1.0 否 不是 差 坏 不好 错 錯 假 falsch faux falso onwaar ложь ✗ ✘ × 👎"
)
_WORDS = dict.fromkeys(_DESIRABLE.split(), True) | dict.fromkeys(_UNDESIRABLE.split(), False)


def as_label(value: Any) -> bool | None:
    """Whether a value means desirable. None if it is no label."""
    if not isinstance(value, str | bool):
        return None
    text = unicodedata.normalize("NFKC", str(value)[:100]).strip().casefold()
    return _WORDS.get(text, as_flag(text))


def read_label(value: Any, name: str) -> bool:
    if (label := as_label(value)) is not None:
        return label
    if value is None or not str(value).strip():
        raise BadRecord(f"{name!r} is empty, and must be true or false")
    shown = repr(str(value)[:30]) if isinstance(value, str) else "another kind of value"
    raise BadRecord(f"{name!r} is {getattr(value, 'what', shown)}, not true or false, 1 or 0, or yes or no")
