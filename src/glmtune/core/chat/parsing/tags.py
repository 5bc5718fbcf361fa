"""Read arguments between XML-like tags, where a value is not escaped and so may hold those very tags."""

from typing import Any

from glmtune.core.chat.parsing.notation import CallNotation, Tags
from glmtune.core.chat.parsing.scanner import Malformed, Reading, Scanner
from glmtune.core.chat.parsing.schemas import Tool, untyped

_MAX_KEY_LENGTH = 256


class TagReader:
    """Reads one call's arguments. A closing tag ends a value only if another argument or the call's end follows."""

    def __init__(self, scanner: Scanner, notation: CallNotation, tags: Tags, tool: Tool) -> None:
        self._scanner, self._notation, self._tags, self._tool = scanner, notation, tags, tool
        self._arguments: dict[str, Any] = {}
        self._starts = {scanner.first(frame) for frame in (tags.after_value, tags.before_key, notation.opening)}

    def read(self) -> Reading[dict[str, Any]]:
        while heading := (yield from self._heading()):
            key, before = heading
            yield from self._scanner.take_exactly(before[len(before.rstrip()) :])
            self._arguments[key] = None
            text = yield from self._value()
            if self._tags.before_string == self._tags.before_value:
                self._arguments[key] = self._tool.typed(key, text)
            else:
                self._arguments[key] = text if before == self._tags.before_string else untyped(text)
        return self._arguments

    def _heading(self) -> Reading[tuple[str, str] | None]:
        """Read what precedes a value, if that comes next. Return the key, and the notation that followed it."""
        scanner, start = self._scanner, self._scanner.at
        if (yield from scanner.take(self._tags.before_key)):
            ends, limit = {scanner.first(self._tags.before_string), "\n"}, scanner.at + _MAX_KEY_LENGTH
            key = yield from scanner.take_while(lambda each: each not in ends and scanner.at < limit)
            for before in (self._tags.before_string, self._tags.before_value):
                if (yield from scanner.take(before)):
                    return key.strip(), before
        scanner.at = start
        return None

    def _value(self) -> Reading[str]:
        scanner, tags, start = self._scanner, self._tags, self._scanner.at
        quotes_tags = False
        while (yield from self._to_next_tag()):
            tag = scanner.at
            if (yield from scanner.take(tags.after_value)):
                after = scanner.at
                if (yield from self._ends_value(quotes_tags)):
                    scanner.at = after
                    padding = tags.after_value.removesuffix(tags.after_value.lstrip())
                    return "".join(scanner.symbols[start:tag]).removesuffix(padding)
            elif (yield from scanner.take(tags.before_key)):
                quotes_tags = True
            scanner.at = tag + 1
        raise Malformed

    def _ends_value(self, quotes_tags: bool) -> Reading[bool]:
        """Judge a closing tag by what follows it."""
        scanner = self._scanner
        if heading := (yield from self._heading()):
            is_expected = heading[0] in self._tool.parameters and heading[0] not in self._arguments
            return is_expected or not quotes_tags
        if not (yield from scanner.take(self._notation.after)):
            return False
        if self._notation.between and (yield from scanner.sees(self._notation.between)):
            return True
        # The call seems to be over. It is not, if the value is closed once more before any other call starts.
        while (yield from self._to_next_tag()):
            if (yield from scanner.sees(self._notation.opening)):
                break
            if (yield from scanner.sees(self._tags.after_value)):
                return False
            scanner.at += 1
        return True

    def _to_next_tag(self) -> Reading[str]:
        yield from self._scanner.take_while(lambda each: each not in self._starts)
        return (yield from self._scanner.peek())
