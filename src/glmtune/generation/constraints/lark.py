"""Write pieces of a grammar in llguidance's Lark notation."""

import json
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from typing import Any

from glmtune.core.errors import InputError
from glmtune.generation.vocabulary import BYTES

MAX_SCHEMA_CHARACTERS = 100_000
_MAX_GRAMMAR_CHARACTERS = 4_000_000
ANY_TEXT = "/(?s:.*)/"
GAP = '(" " | "\\n"){0,4}'
# One space, or one indented line: without a bound, a model can fill its whole reply with white space.
_JSON_STYLE = {"whitespace_pattern": r"\x20|\n[\x20\t]{0,40}", "json_allow_general_unicode_escapes": True}


def string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def control(symbol: int) -> str:
    return f"<c{symbol}>"


def literal(spelling: str) -> str:
    """Match a `Vocabulary` spelling a character at a time, because the lexer cannot back out of a longer match."""
    parts: list[str] = []
    for is_text, run in groupby(spelling, lambda symbol: ord(symbol) < BYTES):
        symbols = "".join(run)
        parts += map(string, text_of(symbols)) if is_text else map(control, map(ord, symbols))
    return " ".join(parts) or '""'


def plain(text: str) -> str:
    """Match a user's text, like `literal`."""
    return " ".join(map(string, text)) or '""'


def text_of(spelling: str) -> str:
    return spelling.encode("latin-1").decode()


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(expressions))})"


def json_value(schema: Mapping[str, Any]) -> str:
    """Match JSON of a schema. Its own `x-guidance`, which could make llguidance skip keywords, is replaced."""
    try:
        size = len(json.dumps(schema, ensure_ascii=False, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError("The schema is not plain JSON, or is nested too deeply.", "Simplify it.") from error
    if size > MAX_SCHEMA_CHARACTERS:
        raise InputError(f"The schema has {size} characters, and the limit is {MAX_SCHEMA_CHARACTERS}.", "Shorten it.")
    return f"%json {json.dumps({**schema, 'x-guidance': _JSON_STYLE})}"


def too_large() -> InputError:
    return InputError("The schema is not supported: its grammar is too large.", "Simplify it.")


class Rules:
    """A grammar's named rules, and the markers that end its stretches of free text."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._recursive: dict[str, str] = {}
        self._definitions: list[str] = []
        self._size = 0
        self.exits: list[str] = []

    def add(self, expression: str, attributes: str = "") -> str:
        """Add a rule, and return its name."""
        self._size += len(expression)
        if self._size > _MAX_GRAMMAR_CHARACTERS:
            raise too_large()
        return self._names.setdefault((expression, attributes), f"r{len(self._names)}")

    def recursive(self, key: str, write: Callable[[], str]) -> str:
        """Return the name of the rule for `key`, which `write` gives once and may itself refer to."""
        if key not in self._recursive:
            self._recursive[key] = name = f"k{len(self._recursive)}"
            self._definitions.append(f"{name}: {write()}")
        return self._recursive[key]

    def text_without(self, marker: str) -> str:
        """Match any text that does not hold `marker`, a `Vocabulary` spelling."""
        if max(map(ord, marker)) >= BYTES:
            return ANY_TEXT
        return self._terminal(f"{ANY_TEXT} & ~({ANY_TEXT} {string(text_of(marker))} {ANY_TEXT})")

    def one_of(self, texts: Iterable[str]) -> str:
        """Match one of many texts. The lexer handles thousands, where the parser would not."""
        texts = list(texts)
        ways = [self._terminal(either(map(string, filter(None, texts))))] if any(texts) else []
        return either(ways + ['""'] * ("" in texts))

    def _terminal(self, expression: str) -> str:
        """Add an expression that the lexer matches as a whole, and return its name."""
        return self._names.setdefault((expression, " "), f"T{len(self._names)}")

    def text_until(self, marker: str) -> str:
        """Match any text up to and including the first `marker`, a `Vocabulary` spelling."""
        if marker not in self.exits:
            self.exits.append(marker)
        if max(map(ord, marker)) >= BYTES:  # No text holds a control token, so the match cannot run past one.
            return f"{ANY_TEXT} {literal(marker[next(at for at, s in enumerate(marker) if ord(s) >= BYTES) :])}"
        return self.add(f"{ANY_TEXT} {string(text_of(marker))}", "[lazy]")

    def grammar(self, start: str) -> str:
        rules = [f"{name}{attributes}: {expression}" for (expression, attributes), name in self._names.items()]
        return "\n".join([f"start: {start}", *rules, *self._definitions])
