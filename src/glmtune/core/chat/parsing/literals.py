"""Read values that show their own types: JSON, Python's literals, and Gemma's notation."""

import ast
import json
from typing import Any

from glmtune.core.chat.parsing.notation import Literals
from glmtune.core.chat.parsing.scanner import Malformed, Reading, Scanner

_MAX_DEPTH = 100
PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}


def read_literals(scanner: Scanner, notation: Literals) -> Reading[dict[str, Any]]:
    """Read a call's arguments, with their brackets."""
    yield from scanner.expect(notation.opening)
    return (yield from _pairs(scanner, notation, notation.assign, notation.closing, 0))


def strict_json(text: str) -> Any:
    """Parse JSON without NaN and infinities, which other programs would refuse. Raises `ValueError`."""
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
    return value


def python_literal(text: str) -> Any:
    """Parse a Python literal that JSON can express. Raises `ValueError`."""
    try:
        return strict_json(json.dumps(ast.literal_eval(text)))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError("it is no literal") from error


def _pairs(scanner: Scanner, notation: Literals, assign: str, closing: str, depth: int) -> Reading[dict[str, Any]]:
    pairs: dict[str, Any] = {}
    while not (yield from scanner.take(closing)):
        if pairs:
            yield from scanner.expect(",")
            if notation.dialect == "python" and (yield from scanner.take(closing)):
                break
        key = yield from _string(scanner, notation)
        if key is None and notation.dialect != "json":
            ends = {assign.strip(), closing, "\n"}
            key = (yield from scanner.take_while(lambda each: len(each) == 1 and each not in ends)).strip() or None  # noqa: B023  Used at once.
        if key is None:
            raise Malformed
        yield from scanner.expect(assign)
        pairs[key] = yield from _value(scanner, notation, depth + 1)
    return pairs


def _value(scanner: Scanner, notation: Literals, depth: int) -> Reading[Any]:
    if depth > _MAX_DEPTH:
        raise Malformed
    if (text := (yield from _string(scanner, notation))) is not None:
        return text
    if (yield from scanner.take("{")):
        return (yield from _pairs(scanner, notation, ":", "}", depth))
    if (yield from scanner.take("[")):
        items: list[Any] = []
        while not (yield from scanner.take("]")):
            if items:
                yield from scanner.expect(",")
            items.append((yield from _value(scanner, notation, depth + 1)))
        return items
    word = yield from scanner.take_while(lambda each: each.isalnum() or each in {"+", "-", "."})
    if notation.dialect != "json" and word in PYTHON_CONSTANTS:
        return PYTHON_CONSTANTS[word]
    try:
        return strict_json(word)
    except ValueError as error:
        raise Malformed from error


def _string(scanner: Scanner, notation: Literals) -> Reading[str | None]:
    """Read a string, if one comes next."""
    yield from scanner.take_space()
    start, quote = scanner.at, (yield from scanner.peek())
    if notation.dialect == "bare":
        return (yield from _verbatim(scanner, scanner.split(notation.quote)))
    if quote != '"' and (quote != "'" or notation.dialect == "json"):
        return None
    scanner.at += 1
    while (symbol := (yield from scanner.peek())) != quote:
        if not symbol:
            raise Malformed
        scanner.at += 1
        if symbol == "\\" and (yield from scanner.peek()):
            scanner.at += 1
    scanner.at += 1
    return _unescaped(scanner.since(start), notation)


def _unescaped(quoted: str, notation: Literals) -> str:
    # Models write line breaks in strings unescaped, and mean just that.
    try:
        if quoted[0] == '"':
            return json.loads(quoted, strict=False)
    except ValueError as error:
        if notation.dialect == "json":
            raise Malformed from error
    try:
        return python_literal(quoted.replace("\n", "\\n"))
    except ValueError as error:
        raise Malformed from error


def _verbatim(scanner: Scanner, quote: list[str]) -> Reading[str | None]:
    if not (yield from scanner.take_exactly(quote)):
        return None
    start = scanner.at
    while not (yield from scanner.take_exactly(quote)):
        if not (yield from scanner.peek()):
            raise Malformed
        scanner.at += 1
    return "".join(scanner.symbols[start : scanner.at - len(quote)])
