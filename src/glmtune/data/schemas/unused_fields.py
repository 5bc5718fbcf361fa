"""Warn of unused fields that look like part of a question or an answer."""

import logging
import re
from functools import lru_cache
from typing import Any

from glmtune.core.chat.conversation import Conversation
from glmtune.data.formats.records import Fields, Notes
from glmtune.data.schemas.columns import plain
from glmtune.data.schemas.messages.loss_flags import as_flag
from glmtune.data.schemas.messages.reasoning import is_setting

# Each kind's words. Chinese has no spaces, so its words are looked for anywhere in a name.
_WORDS = {
    "reasoning": "reasoning thinking think thought cot rationale explanation analysis 思考 推理 思维 思路 解析 解释",
    "answer": "answer response output completion target solution reply assistant summary refusal 答 回复 输出 摘要",
    "question": (
        "instruction input context question prompt query problem passage document article paragraph background "
        "option choice schema evidence hint premise hypothesis sentence text content history persona system human "
        "问 题目 题干 选项 背景 上下文 材料 资料 文章 段落 指令 输入 提示 内容 正文 文本 表结构"
    ),
    "media": "image img audio video 图片 图像 音频 视频",
}
_FLAGS = ("loss", "weight", "lossweight", "lossmask", "steplossmask", "lossscale")
_ABOUT = re.compile(
    r"^(n|num|is|has|max) | (id|idx|index|uuid|hash|key|type|kind|name|source|lang|language|len|length|token|count|"
    r"score|rating|quality|model|category|format|mode|style|level|effort|url|title|time|date)$|(编号|序号|类型|类别|来源|长度|id)$"
)
_MIN_COPY_LENGTH = 12


def warn_of_left_out(
    left_out: Fields,
    conversation: Conversation,
    columns: list[str],
    notes: Notes,
    kinds: tuple[str, ...] = (),
    reply_option: str = "--response-column",
) -> None:
    """Warn of `left_out` fields, or only of these `kinds`. Names not in `columns` are message fields."""
    for name, value in left_out.items():
        is_column = name in columns
        kind = _kind(name if is_column else name.partition(".")[2])
        if kind and (not kinds or kind in kinds) and _matters(kind, value, conversation):
            cause, remedy = _advice(kind, name[:60], is_column, reply_option)
            notes.count(f"{name[:60]!r} {cause}", conversation.origin, logging.WARNING, remedy)


@lru_cache(maxsize=1024)
def _kind(name: str) -> str | None:
    if plain(name) in _FLAGS:
        return "flag"
    if plain(name) == "enablethinking":
        return "switch"
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name[:200]).casefold()
    words = [word.removesuffix("s") if word not in ("is", "has") else word for word in re.findall(r"[^\W\d_]+", spaced)]
    if not words or _ABOUT.search(" ".join(words)):
        return None
    if name in ("A", "B", "C", "D"):  # The choices of an exam's question.
        return "question"
    for kind, known in _WORDS.items():
        if any(word.removesuffix("s") in words if word.isascii() else word in spaced for word in known.split()):
            return kind
    return None


def _matters(kind: str, value: Any, conversation: Conversation) -> bool:
    if value in (None, "", [], {}) or (isinstance(value, str) and value.isspace()):
        return False
    if kind in ("flag", "switch"):
        return kind == "switch" or as_flag(value) is not True
    if kind == "reasoning" and is_setting(value):
        return False
    return not isinstance(value, str) or not _is_a_copy(value.strip(), kind, conversation)


def _is_a_copy(text: str, kind: str, conversation: Conversation) -> bool:
    """Whether `text` repeats its side of the dialogue, or the whole record."""
    used = [(m.role == "assistant", part.strip()) for m in conversation.messages for part in (m.content, m.reasoning)]
    side = [part for in_reply, part in used if in_reply == (kind != "question")]
    if text in side or (len(text) >= _MIN_COPY_LENGTH and any(text in part for part in side)):
        return True
    lines = [line for _, part in used for line in part.split("\n")]
    return kind == "question" and sum(map(len, lines)) >= _MIN_COPY_LENGTH and all(line in text for line in lines)


def _advice(kind: str, name: str, is_column: bool, reply_option: str) -> tuple[str, str]:
    field = name if is_column else name.partition(".")[2]
    if kind == "reasoning":
        return "looks like reasoning, and is left out", f"To train on it, pass --reasoning-column {field!r}."
    if kind == "media":
        return "looks like part of the question, and is left out", "glmtune trains on text only."
    if kind == "flag":
        return (
            "looks like a loss flag, and has no effect",
            'A reply is not trained on if its message has "loss": false.',
        )
    if kind == "switch":
        return "has no effect", "Put it in the record's chat_template_kwargs."
    remedy = "To use it, add it to its message's content with --converter."
    if is_column and kind == "question":
        remedy = "To use it, name each column of the prompt with --prompt-column, or join them with --converter."
    elif is_column:
        remedy = f"To train on it, pass {reply_option} {name!r}, or join it to the reply with --converter."
    return f"looks like part of the {kind}, and is left out", remedy
