"""Split a reply into reasoning, text and tool calls while it arrives."""

import re
from collections.abc import Iterable, Sequence

from glmtune.core.chat.conversation import Call
from glmtune.core.chat.parsing.calls import read_call
from glmtune.core.chat.parsing.notation import CallNotation, Literals, ReplyFormat
from glmtune.core.chat.parsing.reply import ParsedReply
from glmtune.core.chat.parsing.scanner import Malformed, Reading, Scanner
from glmtune.core.chat.parsing.schemas import offered_tools
from glmtune.core.chat.reasoning import THINK, Markers

_MARKED = re.compile(r"\s*(?:<|\[\W?[A-Z])")
"""Matches an opening that starts with a tag. Any other could as well be text."""


class _Part:
    """Collects reasoning or text. White space waits, since it may turn out to belong to a marker."""

    def __init__(self) -> None:
        self.ready: list[str] = []
        self.space = ""
        self.has_begun = False

    def write(self, text: str) -> None:
        self.ready += (self.space, text)
        self.space, self.has_begun = "", True

    def drain(self) -> str:
        ready, self.ready = self.ready, []
        return "".join(ready)


class ReplyParser:
    """Parses one reply. However it is cut into pieces, the deltas add up to the same `ParsedReply`.

    A call is given once it is complete. One that is malformed or cut off is given as text, markers included.
    """

    def __init__(self, form: ReplyFormat, in_reasoning: bool, tools: str, inline: bool = False) -> None:
        """`in_reasoning`: the prompt opened the reasoning. `tools`: a JSON list, or empty to look for no calls.

        `inline` leaves the reasoning in the text, between its markers. Control tokens are then shown as `<think>`.
        """
        self._inline = inline
        self._form, self._headers = form, form.headers
        self._notations = form.calls if tools else ()
        self._tools = offered_tools(tools or "[]")
        self._scanner = Scanner(form.controls.values())
        self._marked = [each for each in self._notations if _MARKED.match(each.opening)]
        self._reasoning, self._text = _Part(), _Part()
        self._calls: list[Call] = []
        self._stopped = self._shows_controls = False
        self.is_reasoning = in_reasoning
        """Whether the reasoning is still open."""
        self._reading = self._reply()

    def feed(self, symbols: Iterable[str]) -> ParsedReply:
        """Take further characters, among which a control token is one item, its name. Return what they settle."""
        self._scanner.symbols += symbols
        next(self._reading, None)
        calls, self._calls = tuple(self._calls), []
        return ParsedReply(self._reasoning.drain(), self._text.drain(), calls)

    def finish(self, stopped: bool) -> ParsedReply:
        """Return all that was held back. `stopped` is whether the model ended the reply itself."""
        self._scanner.ended, self._stopped = True, stopped
        return self.feed(())

    def _reply(self) -> Reading[None]:
        scanner, form = self._scanner, self._form
        opened = yield from self._take_opening(form.markers)
        # A model that is used to a prompt which opens the block closes it in any case.
        if opened or self.is_reasoning or (yield from scanner.sees(form.markers[0].closing)):
            markers = opened or form.markers[0]
            yield from self._think(markers, markers.opening if opened else form.prompt_opening or markers.opening)
            is_headed = False
        else:
            is_headed = form.header.isspace() and (yield from scanner.take_exactly(form.header))
        yield from self._answer(is_headed)

    def _take_opening(self, known: Sequence[Markers]) -> Reading[Markers | None]:
        for markers in known:
            if (yield from self._scanner.take(markers.opening)):
                return markers
        return None

    def _think(self, markers: Markers, opening: str) -> Reading[None]:
        """Read reasoning, through its closing marker. `opening` is the text that opened it."""
        scanner, closing = self._scanner, self._scanner.split(markers.closing)
        self.is_reasoning = True
        is_inline = self._inline and not (yield from scanner.sees(markers.closing))
        part, shown = self._text if is_inline else self._reasoning, THINK if scanner.is_control(closing[0]) else markers
        if is_inline:
            part.write(opening.replace(markers.opening, shown.opening))
        else:
            yield from scanner.take_space()
            part.space = "\n\n" * part.has_begun
        while symbol := (yield from scanner.peek()):
            if symbol == closing[0] and (yield from scanner.take_exactly(closing)):
                self.is_reasoning = False
                break
            yield from self._copy(symbol, part)
        if not is_inline:
            yield from self._skip_gap()
        elif not self.is_reasoning:
            part.write(shown.closing)
            part.has_begun = False

    def _answer(self, is_headed: bool) -> Reading[None]:
        """Read text and calls. After a plain answer's header, only a marked call can follow."""
        scanner, text = self._scanner, self._text
        # Markers that are made of control tokens mean the same anywhere in a reply.
        blocks = [each for each in self._form.markers if scanner.is_control(scanner.first(each.opening))]
        framing = [*(each.opening for each in blocks), *self._headers]
        starts = set(map(scanner.first, [*framing, *(each.opening for each in self._marked)]))
        at_start = True
        while symbol := (yield from scanner.peek()):
            if not (at_start or symbol in starts):
                yield from self._copy(symbol, text)
                continue
            if (yield from self._take_calls(self._notations if at_start and not is_headed else self._marked)):
                at_start = False
            elif opened := (yield from self._take_opening(blocks)):
                yield from self._think(opened, opened.opening)
            elif header := (yield from self._take_header(at_start)):
                text.space = text.space or "\n" * text.has_begun
                at_start, is_headed = True, header != self._form.turn_header
                if self._form.header.isspace():
                    is_headed |= yield from scanner.take_exactly(self._form.header)
            elif scanner.is_control(symbol) and scanner.ended and any(map(self._ends_within, framing)):
                break
            else:
                at_start = False
                yield from self._copy(symbol, text)
        text.write("")

    def _copy(self, symbol: str, part: _Part) -> Reading[None]:
        if symbol.isspace():
            part.space += yield from self._scanner.take_space()
            return
        self._scanner.at += 1
        if self._shows_controls or not self._scanner.is_control(symbol):
            part.write(symbol)

    def _skip_gap(self) -> Reading[None]:
        """Skip the white space between a marker and the text, but not the indentation of the text's first line."""
        gap = yield from self._scanner.take_space()
        if "\n" in gap and (yield from self._scanner.peek()):
            self._text.space += gap.rpartition("\n")[2]

    def _take_header(self, at_start: bool) -> Reading[str]:
        scanner = self._scanner
        for header in self._headers:
            if (at_start or scanner.is_control(scanner.first(header))) and (yield from scanner.take(header)):
                yield from scanner.take_exactly(header.removeprefix(header.rstrip()))
                return header
        return ""

    def _ends_within(self, frame: str) -> bool:
        """Whether the reply was cut off in the middle of a header or marker, which is then no text."""
        scanner = self._scanner
        symbols = scanner.split(frame)
        rest = scanner.symbols[scanner.at : scanner.at + len(symbols) + 1]
        return rest == symbols[: len(rest)]

    def _take_calls(self, notations: Sequence[CallNotation]) -> Reading[bool]:
        """Read the calls that start here, if any do."""
        if not (notation := (yield from self._take_call([(each, each.opening) for each in notations]))):
            return False
        while isinstance(notation, CallNotation):
            last = notation
            openings = [(each, each.between) for each in self._notations if each.between]
            notation = yield from self._take_call(openings)
            if not notation:
                yield from self._scanner.take(last.closing)
                yield from self._scanner.take_space()
                if (yield from self._scanner.peek()):
                    self._text.space = "\n" * self._text.has_begun
        return True

    def _take_call(self, openings: Sequence[tuple[CallNotation, str]]) -> Reading[CallNotation | bool]:
        """Read one call and return its notation. Return whether anything was read if there is no call."""
        scanner = self._scanner
        start = furthest = scanner.at
        for notation, opening in openings:
            scanner.at, is_marked = start, notation in self._marked
            if not (yield from scanner.take(opening)):
                continue
            try:
                only_offered = bool(self._tools) and not (is_marked or _MARKED.match(opening))
                call = yield from read_call(scanner, notation, self._tools, only_offered)
                yield from self._close(notation, is_marked)
            except Malformed:
                furthest = max(furthest, scanner.at) if is_marked else furthest
                continue
            self._calls.append(call)
            self._text.space = ""
            return notation
        # Reading goes on from where the call failed, not from its start, which keeps the time linear.
        scanner.at = furthest
        if furthest > start:
            self._text.write(scanner.since(start))
            self._shows_controls = True
        return furthest > start

    def _close(self, notation: CallNotation, is_marked: bool) -> Reading[None]:
        scanner = self._scanner
        if not (yield from scanner.take(notation.after)):
            # A stop token may stand in for a closing tag, but not for a bracket.
            is_tag = _MARKED.match(notation.after) and isinstance(notation.arguments, Literals)
            if not (is_tag and (yield from scanner.sees_end()) and self._stopped):
                raise Malformed
        # With no marker to announce it, a call is told from text that quotes one by what follows.
        if is_marked or (yield from scanner.sees_end()):
            return
        for frame in filter(None, (notation.between, notation.closing, self._form.turn_header)):
            if (yield from scanner.sees(frame)):
                return
        raise Malformed
