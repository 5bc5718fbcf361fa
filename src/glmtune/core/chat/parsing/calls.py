"""Read one tool call in a given notation."""

import json
from collections.abc import Mapping
from typing import Any

from glmtune.core.chat.conversation import Call
from glmtune.core.chat.parsing.literals import read_literals, strict_json
from glmtune.core.chat.parsing.notation import CallNotation, Literals, Tags
from glmtune.core.chat.parsing.scanner import Malformed, Reading, Scanner
from glmtune.core.chat.parsing.schemas import Tool
from glmtune.core.chat.parsing.tags import TagReader

_IN_NAMES = frozenset("_-./:")
_ARGUMENT_KEYS = ("arguments", "parameters")


def read_call(scanner: Scanner, notation: CallNotation, tools: Mapping[str, Tool], only_offered: bool) -> Reading[Call]:
    """Read from a call's name to the end of its arguments. Raises `Malformed`."""
    if notation.envelope:
        name, arguments = _unwrapped((yield from read_literals(scanner, Literals())), *notation.envelope)
        if only_offered and name not in tools:
            raise Malformed
        return as_call(name, arguments)
    name = yield from _name(scanner, notation, tools, only_offered)
    yield from scanner.expect(notation.after_name)
    if isinstance(notation.arguments, Tags):
        reader = TagReader(scanner, notation, notation.arguments, tools.get(name) or Tool({}))
        return as_call(name, (yield from reader.read()))
    return as_call(name, (yield from read_literals(scanner, notation.arguments)))


def as_call(name: str, arguments: Mapping[str, Any]) -> Call:
    # An escape may have given half of a surrogate pair, which UTF-8 cannot carry, so it is escaped again.
    texts = (name, json.dumps(arguments, ensure_ascii=False))
    return Call(*(text.encode(errors="backslashreplace").decode() for text in texts))


def _name(scanner: Scanner, notation: CallNotation, tools: Mapping[str, Tool], only_offered: bool) -> Reading[str]:
    following = scanner.first(notation.after_name)

    def continues(symbol: str) -> bool:
        return len(symbol) == 1 and symbol != following and (symbol.isalnum() or symbol in _IN_NAMES)

    # Without an opening, a line break here is a plain answer's header.
    yield from scanner.take_while(str.isspace if notation.opening else " ".__eq__)
    start = scanner.at
    # Offered names go first, because they may hold any character.
    for name in sorted(tools, key=len, reverse=True):
        if name and (yield from scanner.take_exactly(name)) and not continues((yield from scanner.peek())):
            return name
        scanner.at = start
    if only_offered or not (name := (yield from scanner.take_while(continues))):
        raise Malformed
    return name


def _unwrapped(envelope: dict[str, Any], name_key: str, arguments_key: str) -> tuple[str, dict[str, Any]]:
    name, keys = envelope.get(name_key), [key for key in (arguments_key, *_ARGUMENT_KEYS) if key in envelope]
    # Without arguments there may be nothing but the name, or else the other fields would be lost.
    arguments = envelope[keys[0]] if keys else {} if len(envelope) == 1 else None
    try:
        arguments = strict_json(arguments) if isinstance(arguments, str) else arguments
    except ValueError as error:
        raise Malformed from error
    if not (isinstance(name, str) and name and isinstance(arguments, dict)):
        raise Malformed
    return name, arguments
