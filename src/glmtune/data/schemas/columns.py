"""Detect a record's layout from its column names."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from glmtune.core.errors import InputError
from glmtune.data.formats.records import Fields
from glmtune.data.formats.tables import REPEATED_NAME
from glmtune.data.schemas.layouts import Layout, Text

_OTHER_WORDS = {
    "question": "问题 問題 问 問 提问 提問 题目 问句",
    "answer": "答案 答 回答 回复 回覆 答复 解答",
    "instruction": "指令",
    "input": "输入 輸入",
    "output": "输出 輸出",
    "prompt": "提示 提示词",
    "context": "上下文 背景",
    "content": "内容 內容",
    "summary": "摘要",
    "text": "文本 正文",
    "system": "系统 系統 系统提示 系统提示词 systemprompt",
    "history": "历史 歷史 历史对话",
    "conversations": "conversation 对话",
    "user": "用户 用戶",
    "assistant": "助手",
}
_MEANING = {word: name for name, words in _OTHER_WORDS.items() for word in words.split()}
_DESCRIBING = re.compile(r"|id|idx|index|url|title|date|timestamp|source|lang(uage)?|meta(data)?|编号|序号|标题|来源")
_PREFERENCE_PAIRS = (
    {"chosen", "rejected"},
    {"chosenresponse", "rejectedresponse"},
    {"responsechosen", "responserejected"},
    {"preferredoutput", "nonpreferredoutput"},
    {"ktotag"},
)


@dataclass(frozen=True)
class Match:
    layout: Layout
    columns: dict[str, str]
    """The record's own spelling of each name that the layout uses."""
    unused: tuple[str, ...]

    def fields(self, record: Fields) -> Fields:
        return {name: record[column] for name, column in self.columns.items()}


@dataclass(frozen=True)
class _Known:
    matches: list[Match]
    is_preference: bool
    verdict: str | None
    """The label column that, if boolean, marks preference data."""


class LayoutDetector:
    def __init__(self, candidates: Sequence[Layout], file: str) -> None:
        self._candidates, self._file = candidates, file
        self._known = lru_cache(maxsize=256)(self._classify)

    def is_header(self, columns: Sequence[str]) -> bool:
        known = self._known(tuple(columns))
        return bool(known.matches) or known.is_preference

    def has_replies(self, columns: Sequence[str]) -> bool:
        """Like `is_header`, but not for plain text."""
        return self.is_header(columns) and not isinstance(getattr(self.by_names(tuple(columns)), "layout", None), Text)

    def by_names(self, columns: tuple[str, ...]) -> Match | None:
        """The first layout that has these columns, whatever they hold."""
        return next(iter(self._known(columns).matches), None)

    def find(self, fields: Fields) -> tuple[Match | None, bool]:
        """Return a record's layout, and whether it is preference data."""
        known = self._known(tuple(fields))
        verdict = fields[known.verdict] if known.verdict else None
        is_preference = known.is_preference or (verdict is not None and str(verdict).lower() in ("true", "false"))
        # A table that merges two layouts has nulls in the other one's columns.
        for match in known.matches if len(known.matches) > 1 else ():
            if all(fields[match.columns[name]] is not None for name in match.layout.required):
                return match, is_preference
        return known.matches[0] if known.matches else None, is_preference

    def _classify(self, columns: tuple[str, ...]) -> _Known:
        words = {plain(column): column for column in columns}
        fitting = [each for each in self._candidates if all(plain(name) in words for name in each.required)]
        fitting = [each for each in fitting if words.keys().isdisjoint(getattr(each, "never_with", ()))]
        fitting.sort(key=lambda each: bool(words.keys() & getattr(each, "yields_to", ())))
        matches = [match for layout in fitting if (match := self._match(layout, columns))]
        has_replies = not words.keys().isdisjoint(("messages", "conversations", "completion"))
        is_preference = any(pair <= words.keys() for pair in _PREFERENCE_PAIRS)
        return _Known(matches, is_preference, words.get("label") if has_replies else None)

    def _match(self, layout: Layout, columns: tuple[str, ...]) -> Match | None:
        found = {name: spellings(name, columns) for name in (*layout.required, *layout.optional)}
        if not all(found[name] for name in layout.required):
            return None
        taken = {column for name in layout.required for column in found[name]}
        for name in found.keys() - layout.required:
            found[name] = [column for column in found[name] if column not in taken]
        for name, spelt in found.items():
            if len(spelt) > 1:
                raise InputError(
                    f"{self._file}: both {spelt[0]!r} and {spelt[1]!r} could be its {name!r}.",
                    "Rename one, or choose with --prompt-column, --response-column or --text-column.",
                )
        used = {name: spelt[0] for name, spelt in found.items() if spelt}
        unused = tuple(column for column in columns if column not in used.values())
        if isinstance(layout, Text) and layout.alone and not all(map(is_metadata, unused)):
            return None
        return Match(layout, used, unused)


def is_metadata(column: str) -> bool:
    return bool(_DESCRIBING.fullmatch(plain(column)))


def spellings(name: str, columns: Sequence[str]) -> list[str]:
    if name in columns or REPEATED_NAME.search(name):
        return [name] if name in columns else []
    return [column for column in columns if plain(column) == plain(name)]


@lru_cache(maxsize=1024)
def plain(column: str) -> str:
    text = unicodedata.normalize("NFKC", REPEATED_NAME.sub("", " " + column[:200])).casefold()
    word = re.sub(r"[\s_\-:\ufeff\u200b]", "", text)
    return _MEANING.get(word, word)
