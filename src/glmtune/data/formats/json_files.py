"""Stream JSON arrays and JSONL."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from glmtune.core.errors import InputError
from glmtune.core.storage.cells import Number
from glmtune.data.formats.records import MAX_CHARACTERS, MAX_LEVELS, TOO_DEEP, TOO_LARGE, ReadContext, Record
from glmtune.data.formats.text_files import lines_of
from glmtune.data.schemas.messages.roles import is_message, is_message_list

_SPACE = re.compile(r"\s*")
_REMARKS = r"(?:\s*(?://|#|```).*\n)*\s*"
_DOCUMENT = re.compile(_REMARKS + r"(\[\s*[{\[\]]|\{[ \t]*\n)")
_OBJECT = re.compile(r'\s*(\[\s*){0,2}\{\s*"')
_REPEATED = "\0repeated"
_BLOCK = 2**20
_PLAIN_MESSAGE = frozenset(("role", "content", "from", "value", "name", "tools", "weight", "loss", "loss_weight"))


def looks_like_json(head: str) -> bool:
    return bool(_OBJECT.match(head))


def read_json(text: IO[str], head: str, reading: ReadContext) -> Iterator[Record]:
    name = reading.name
    if _DOCUMENT.match(head) and not _has_a_list_a_line(head, reading):
        yield from _read_document(_Window(text), reading, has_lines="\n" in head.strip())
        return
    for number, line in enumerate(lines_of(text), start=1):
        if line is None:
            yield Record(f"{name}:{number}", {}, TOO_LARGE)
        elif line := line.lstrip("\ufeff").strip():  # Concatenated files keep their BOMs.
            yield _read_line(line.removesuffix(","), f"{name}:{number}")


def parse(text: str) -> Any:
    return _DECODER.decode(text)


def _has_a_list_a_line(head: str, reading: ReadContext) -> bool:
    """Whether it is JSONL whose records are lists, rather than arrays of records that were joined into one file."""
    first, _, rest = head.strip().partition("\n")
    try:
        value = parse(first.strip().removesuffix(",")) if rest else None
    except (ValueError, RecursionError):
        return False
    if not isinstance(value, list):
        return False
    if reading.settings.converter:
        return True
    return is_message_list(value) and not reading.is_header(list(next(filter(is_message, value))))


def _opens_a_dialogue(value: Any, reading: ReadContext) -> bool:
    """Whether an array's first item shows that it is one record. With other fields, it may be a log of many."""
    is_plain = is_message(value) and value.keys() <= _PLAIN_MESSAGE
    return is_plain and not reading.settings.converter and not reading.is_header(list(value))


def _read_line(line: str, origin: str) -> Record:
    try:
        return as_record(_DECODER.decode(line), origin)
    except json.JSONDecodeError as error:
        return Record(origin, {}, f"not valid JSON ({_cause(error)}, column {error.colno})")
    except RecursionError:
        return Record(origin, {}, TOO_DEEP)


class _Window:
    """The part of a file that is being parsed."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self.text, self.at, self.line, self.ended = "", 0, 1, False
        self.columns_before = 0

    def advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def read_more(self) -> None:
        line_start = self.text.rfind("\n", 0, self.at) + 1
        self.columns_before = self.at - line_start + (0 if line_start else self.columns_before)
        rest = self.text[self.at :]
        more = self._file.read(max(_BLOCK, len(rest)))
        self.text, self.at, self.ended = rest + more, 0, not more

    def next_character(self) -> str:
        """Peek past white space. Empty at the end."""
        while True:
            space = _SPACE.match(self.text, self.at)
            end = space.end() if space else self.at
            if end < len(self.text):
                self.advance(end)
                return self.text[end]
            if self.ended:
                self.text = self.text[: self.at]
                return ""
            self.read_more()

    def value(self) -> Any:
        """Parse one value. Raises `OverflowError` past the size limit."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if self.ended or not may_go_on:
                    raise
                if len(self.text) - self.at > MAX_CHARACTERS:
                    raise OverflowError from error
                self.read_more()
                continue
            if end - self.at > MAX_CHARACTERS:
                raise OverflowError
            self.advance(end)
            return value


def _read_document(window: _Window, reading: ReadContext, has_lines: bool) -> Iterator[Record]:
    """Read arrays of records or indented objects. A syntax error is fatal."""
    name, in_array, is_first, number = reading.name, False, False, 0
    try:
        while (character := window.next_character()) or in_array:
            if character == ("]" if in_array else "["):
                in_array, is_first, window.at = not in_array, not in_array, window.at + 1
                continue
            number += 1
            origin = f"{name}:{window.line}" if has_lines else f"{name}:{window.line} (record {number})"
            value = window.value()
            if is_first and _opens_a_dialogue(value, reading):
                value = [value, *_rest_of_array(window)]
            is_first = False
            yield as_record(value, origin)
            character = window.next_character()
            if character == ",":
                window.at += 1
            elif in_array and character != "]":
                raise json.JSONDecodeError("Expecting ',' or ']'", window.text, window.at)
    except json.JSONDecodeError as error:
        window.advance(error.pos)
        column = error.colno + (window.columns_before if error.lineno == 1 else 0)
        raise InputError(
            f"{name}:{window.line}: not valid JSON ({_cause(error)}, column {column}).",
            "Fix the file there. If that is its end, it was cut off.",
        ) from error
    except RecursionError as error:
        raise InputError(f"{name}:{window.line}: {TOO_DEEP}.", "Remove that record.") from error
    except OverflowError as error:
        raise InputError(f"{name}:{window.line}: {TOO_LARGE}.", "Divide it into smaller records.") from error


def _rest_of_array(window: _Window) -> Iterator[Any]:
    size = 0
    while window.next_character() == ",":
        window.at += 1
        if window.next_character() == "]":
            return
        yield (value := window.value())
        if (size := size + len(str(value))) > MAX_CHARACTERS:
            raise OverflowError


def _cause(error: json.JSONDecodeError) -> str:
    if error.doc.startswith(("//", "#", "/*"), error.pos):
        return "JSON has no comments"
    if error.doc.startswith("```", error.pos):
        return "a Markdown code fence"
    if error.doc.startswith(("}", "]"), error.pos) and error.doc[: error.pos].rstrip().endswith(","):
        return "a comma after the last item"
    return error.msg.removesuffix(" at")


def as_record(value: Any, origin: str) -> Record:
    if isinstance(value, (dict, list)) and (problem := problem_in(value)):
        return Record(origin, {}, problem)
    if isinstance(value, dict):
        return Record(origin, value)
    if isinstance(value, list) and value and all(isinstance(entry, dict) for entry in value):
        return Record(origin, {"messages": value}, bare=value)
    return Record(origin, {}, "not a JSON object or a list of messages", bare=value)


def problem_in(value: dict[str, Any] | list[Any], level: int = 1) -> str | None:
    if level > MAX_LEVELS:
        return TOO_DEEP
    if isinstance(value, dict) and _REPEATED in value:
        return f"has {value[_REPEATED]!r} twice"
    for inner in value.values() if isinstance(value, dict) else value:
        if isinstance(inner, (dict, list)) and (problem := problem_in(inner, level + 1)):
            return problem
    return None


def _marking_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build an object, marking duplicate keys, which `json` drops silently."""
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            fields[_REPEATED] = name
        fields[name] = value
    return fields


# NaN is what pandas writes for an empty cell.
_DECODER = json.JSONDecoder(
    parse_int=Number, parse_float=Number, parse_constant=lambda _: None, object_pairs_hook=_marking_repeats
)
