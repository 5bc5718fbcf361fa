"""Recognize the images, sound and video of multimodal datasets. Without them, a reply would be learnt as a guess."""

import logging
import re
from functools import lru_cache
from typing import Any

from glmtune.core.chat.conversation import Conversation
from glmtune.core.errors import BadRecord
from glmtune.core.storage.cells import Number
from glmtune.data.formats.records import Fields, Notes
from glmtune.data.schemas.values import unpacked

_KIND = "image|img|picture|photo|audio|video|图片|图像|音频|视频"
_FIELD = re.compile(rf"(?:input|decoded)?(?:{_KIND})s?(?:(?:path|file|filename|byte|base64|b64|data|list)s?|\d+)?")
_LINK = re.compile(rf"(?:{_KIND})s?(?:url|uri|link)s?")
_PART = re.compile(r"(?:input_|output_)?(?:image|audio|video)(?:_url|_path|_file)?|inline_?[dD]ata")
_PLACEHOLDER = re.compile(r"<(?:image|audio|video)>")
_AT_AN_END = re.compile(rf"\A\s*{_PLACEHOLDER.pattern}|{_PLACEHOLDER.pattern}\s*\Z")
_INLINE = re.compile(r"<(img|audio|video)>[^<>\n]{1,500}\.(?:jpe?g|png|webp|gif|bmp|wav|mp3|flac|mp4)</\1>", re.I)
_TEXT_ONLY = "and glmtune trains on text only"


def check_parts(value: Any, place: str) -> None:
    """Refuse media in a list that is not all typed parts, such as Qwen's `[{"image": ...}, {"text": ...}]`."""
    for part in value if isinstance(value, list) else ():
        if not isinstance(part, dict):
            continue
        keys = [key for key, inner in part.items() if inner is not None]
        kind = str(part["type"]) if "type" in keys else keys[0] if len(keys) == 1 else ""
        if _PART.fullmatch(kind):
            raise BadRecord(f"{place} has a part of type {kind!r}, {_TEXT_ONLY}")


def check_media(
    left_out: Fields, conversation: Conversation, columns: Fields, are_columns_chosen: bool, notes: Notes
) -> None:
    """Refuse a record with media in an unused field or in a prompt. Names not in `columns` are message fields."""
    tagged = [each.content for each in conversation.messages if each.role == "user" and "<" in each.content]
    is_referred_to = any(map(_PLACEHOLDER.search, tagged))
    for name, value in left_out.items():
        is_column = name in columns
        kind = _kind(name if is_column else name.partition(".")[2])
        # A link in a column, or a column that the user passed over, often only describes the record.
        is_doubtful = is_column and (kind == "link" or are_columns_chosen)
        if kind and (is_referred_to or not is_doubtful) and _has_content(unpacked(value)):
            raise BadRecord(
                f"{name[:60]!r} holds an image, audio or video, {_TEXT_ONLY}; if the text is enough, remove that field"
            )
    for text in tagged:
        if inline := _INLINE.search(text):
            raise BadRecord(f"a prompt includes a file with <{inline[1]}>, {_TEXT_ONLY}")
    if is_referred_to and any(map(_AT_AN_END.search, tagged)):
        what = "A prompt has a placeholder such as <image>, which is read as plain text"
        notes.count(what, conversation.origin, logging.WARNING, "glmtune trains on text only.")


@lru_cache(maxsize=1024)
def _kind(name: str) -> str | None:
    word = re.sub(r"[\s_\-]", "", name[:200].casefold())
    return "media" if _FIELD.fullmatch(word) else "link" if _LINK.fullmatch(word) else None


def _has_content(value: Any) -> bool:
    """False for what the text-only records of a mixed dataset have there, and for a count or a flag."""
    if isinstance(value, dict | list):
        return any(map(_has_content, value.values() if isinstance(value, dict) else value))
    if value is None or isinstance(value, bool | int | float | Number):
        return False
    return not isinstance(value, str) or value.strip().casefold() not in ("", "none", "null", "nan")
