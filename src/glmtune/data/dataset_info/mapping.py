"""Turn a record into one of a known layout, by the columns and tags of its `dataset_info.json` entry."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

from glmtune.core.errors import BadRecord, InputError, first_few, nearest
from glmtune.data.dataset_info.entries import ALPACA_COLUMNS, DatasetEntry
from glmtune.data.formats.records import AmbiguousCell, Fields, ReadContext, Record
from glmtune.data.report import Omission
from glmtune.data.schemas.values import as_written, unpacked

_FRAME = ("system", "tools", "images", "videos", "audios")
_CALL_FIELDS = ("tool_calls", "tool_call_id", "name")
_CHANGE_THE_MEANING = ("system", "history", "tools", "input", "reasoning_content")
_REPLYING = ("assistant", "function_call")


class _Abnormal(Exception):
    """A dialogue that LLaMA-Factory skips."""


class EntryMapper:
    """Maps the records of one file."""

    def __init__(self, entry: DatasetEntry, reading: ReadContext) -> None:
        self._entry, self._reading = entry, reading
        settings, tags = reading.settings, entry.tags
        self._text_column = settings.text_column or (None if settings.is_sft else "text")
        self._columns = self._columns_read()
        self._roles = {
            tags.system_tag: "system",
            tags.function_tag: "function_call",
            tags.observation_tag: "observation",
            tags.assistant_tag: "assistant",
            tags.user_tag: "user",
        }
        for key, likely in entry.unknown_keys():
            what, remedy = f"dataset_info.json's key {key[:60]!r} has no meaning", f"Did you mean {likely}?"
            reading.notes.count(what, reading.name, logging.WARNING, remedy if likely else "")

    def map(self, records: Iterable[Record]) -> Iterator[Record | Omission]:
        """Raises `InputError` if no record has a column that is needed."""
        seen: dict[str, None] = {}
        for record in map(self._with_both_sides, records):
            seen |= dict.fromkeys(record.fields)
            converted = self.convert(record)
            yield from [converted] if isinstance(converted, Omission) else converted
        if seen:
            self._check_columns(seen)

    def convert(self, record: Record) -> list[Record] | Omission:
        """Map one record, as a `Converter` does. On failure, return it with its `problem` set."""
        if record.problem:
            return [record]
        self._note_cells(record)
        parts = {part: record.fields.get(column) for part, column in self._columns.items()}
        try:
            return [Record(record.origin, self._known_layout(parts))]
        except BadRecord as error:
            return [Record(record.origin, {}, str(error))]
        except _Abnormal as error:
            return Omission(record.origin, str(error))

    def _with_both_sides(self, record: Record) -> Record:
        """In LLaMA-Factory's older files, a pair is the list [chosen, rejected] in the response column."""
        sides, column = [self._columns.get(side) for side in ("chosen", "rejected")], self._entry.columns.response
        if not (column and all(sides)) or record.fields.keys() & sides:
            return record
        if not isinstance(pair := unpacked(record.fields.get(column)), list) or len(pair) != 2:
            return record
        others = {name: value for name, value in record.fields.items() if name != column}
        return Record(record.origin, others | dict(zip(map(str, sides), pair, strict=True)))

    def _columns_read(self) -> dict[str, str]:
        entry = self._entry
        is_alpaca = entry.formatting == "alpaca"
        parts = ["prompt", "query"] if is_alpaca else ["messages"]
        if not self._text_column:
            parts += [*_FRAME, *["history"] * is_alpaca]
        if not (self._text_column or self._reading.reads_prompts):
            parts += ["chosen", "rejected"] if entry.ranking else ["kto_tag", *["response"] * is_alpaca]
            if "response" in parts and not entry.columns.response:
                raise InputError(
                    f"{self._reading.name}: its entry in dataset_info.json has no response column.",
                    "Add one under columns. Plain text is for stage pt, or --task pretrain.",
                )
        return {part: column for part in parts if (column := getattr(entry.columns, part))}

    def _known_layout(self, parts: Fields) -> Fields:
        messages = self._alpaca_turns(parts) if self._entry.formatting == "alpaca" else self._dialogue(parts)
        if self._text_column:
            return {self._text_column: next((each["content"] for each in messages if each["role"] == "user"), "")}
        frame = {part: parts[part] for part in _FRAME if parts.get(part)}
        if messages and messages[0]["role"] == "system":
            frame.pop("system", None)
        if self._reading.reads_prompts:
            return frame | {"messages": messages}
        if self._entry.formatting == "sharegpt":
            _check_turns(messages, ends_in_reply=not self._entry.ranking)
        if self._entry.ranking:
            return frame | {"prompt": messages} | {side: [self._reply(parts, side)] for side in ("chosen", "rejected")}
        if "kto_tag" in parts:
            return frame | {"prompt": messages[:-1], "completion": messages[-1:], "label": parts["kto_tag"]}
        return frame | {"messages": messages}

    def _alpaca_turns(self, parts: Fields) -> list[Fields]:
        history = unpacked(parts.get("history")) or []
        if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
            raise BadRecord(f"{self._columns['history']!r} is not a list of [prompt, reply] pairs")
        if parts.get("prompt") is None and parts.get("query") is None:
            raise BadRecord(f"has no {self._columns.get('prompt') or self._columns['query']!r}")
        question = "\n".join(filter(None, (self._text(parts, part) for part in ("prompt", "query"))))
        texts = [*(text for turn in history for text in turn), question]
        texts += [self._text(parts, "response")] if "response" in parts else []
        return [{"role": "assistant" if at % 2 else "user", "content": text} for at, text in enumerate(texts)]

    def _dialogue(self, parts: Fields) -> list[Fields]:
        if not isinstance(entries := unpacked(parts["messages"]), list):
            raise BadRecord(f"has no list of messages in {self._columns['messages']!r}")
        return [self._message(unpacked(entry), f"message {number}") for number, entry in enumerate(entries, start=1)]

    def _message(self, entry: Any, place: str) -> Fields:
        tags = self._entry.tags
        if not isinstance(entry, dict) or not isinstance(role := entry.get(tags.role_tag), str):
            raise BadRecord(f"{place} has no {tags.role_tag!r}, the role_tag of its entry in dataset_info.json")
        if role not in self._roles:
            raise _Abnormal(f"the role {role[:30]!r} is not among the tags in dataset_info.json")
        calls = {key: entry[key] for key in _CALL_FIELDS if entry.get(key) and self._entry.formatting == "openai"}
        if tags.content_tag not in entry and not calls:
            raise BadRecord(f"{place} has no {tags.content_tag!r}, the content_tag of its entry in dataset_info.json")
        for key in entry.keys() - {tags.role_tag, tags.content_tag, *calls}:
            if entry[key] not in (None, "", []):
                what = f"A message's {key[:60]!r} is not read in the formatting {self._entry.formatting}"
                self._reading.notes.count(what, self._reading.name, logging.WARNING)
        known = "assistant" if "tool_calls" in calls else self._roles[role]
        return {"role": known, "content": entry.get(tags.content_tag), **calls}

    def _reply(self, parts: Fields, side: str) -> Fields:
        if self._entry.formatting == "alpaca" and not isinstance(parts[side], dict | list):
            return {"role": "assistant", "content": self._text(parts, side)}
        return self._message(unpacked(parts[side]), repr(self._columns[side]))

    def _text(self, parts: Fields, part: str) -> str:
        return "" if parts.get(part) is None else as_written(parts[part], self._columns[part])

    def _note_cells(self, record: Record) -> None:
        notes, used = self._reading.notes, self._columns.values()
        for name, value in record.fields.items():
            if name in used and isinstance(value, AmbiguousCell):
                notes.count(value.warning, record.origin, logging.WARNING, value.remedy)
            elif name not in used and value and not self._reading.reads_prompts:
                level = logging.WARNING if name in _CHANGE_THE_MEANING else logging.INFO
                what = f"{name[:60]!r} is not read, because dataset_info.json gives it no part in this task"
                notes.count(what, record.origin, level)

    def _check_columns(self, seen: Iterable[str]) -> None:
        for part, column in self._columns.items():
            if column in seen or (part, column) == ("query", ALPACA_COLUMNS["query"]):
                continue
            likely = nearest(column, list(seen)[:200])
            remedy = f"Did you mean {likely!r}?" if likely else f"The columns are {first_few(seen, 8)}."
            what = f"No record has the column {column!r}, which dataset_info.json takes for the {part}"
            if part not in (*_FRAME, "history", "query"):
                raise InputError(f"{self._reading.name}: {what}.", remedy)
            self._reading.notes.count(what, self._reading.name, logging.WARNING, remedy)


def _check_turns(messages: list[Fields], ends_in_reply: bool) -> None:
    roles = [message["role"] for message in messages]
    roles = roles[1:] if roles[:1] == ["system"] else roles
    if "system" in roles or any((role in _REPLYING) != (at % 2 == 1) for at, role in enumerate(roles)):
        raise _Abnormal("questions and replies do not take turns")
    if not roles or (roles[-1] in _REPLYING) != ends_in_reply:
        raise _Abnormal(f"the dialogue does not end in a {'reply' if ends_in_reply else 'question'}")
