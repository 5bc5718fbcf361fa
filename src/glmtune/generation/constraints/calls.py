"""Bind a reply to tool calls in the model's own notation, or keep calls out of it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from glmtune.core.chat.parsing.scanner import TAG
from glmtune.core.chat.template import Template
from glmtune.generation.constraints import lark
from glmtune.generation.constraints.arguments import Arguments
from glmtune.generation.constraints.constraint import Body, Constraint
from glmtune.generation.constraints.framing import Lead
from glmtune.generation.vocabulary import Vocabulary

ToolChoice = Literal["none", "auto", "required"]


def call_constraint(
    template: Template,
    functions: Sequence[Mapping[str, Any]],
    choice: ToolChoice,
    parallel: bool,
    answer: Body | None = None,
) -> Constraint:
    """Allow only valid calls of `functions`, only an answer, or either. Without `answer`, an answer is any text."""
    grammar = _CallGrammar(template, functions, parallel)

    def body(rules: lark.Rules, lead: Lead) -> str:
        ways = [] if choice == "none" else [grammar.calls(rules, lead)]
        if choice != "required":
            ways.append(answer(rules, lead) if answer else grammar.text(rules, lead, may_call=choice == "auto"))
        return lark.either(ways)

    is_bound = choice == "required" or answer is not None
    return Constraint(template, body, closes="answer" if is_bound else "nothing")


class _CallGrammar:
    def __init__(self, template: Template, functions: Sequence[Mapping[str, Any]], parallel: bool) -> None:
        self._vocabulary = vocabulary = Vocabulary.of(template)
        self._form, self._functions = template.reply_format, functions
        self._notation = notation = self._form.calls[0]
        self._stops = set(vocabulary.spell_ids(vocabulary.stop_ids))
        self._between = notation.between if parallel and self._can_write(notation.between or "") else None
        # SentencePiece starts each stretch of text with a space, which decoding may or may not show.
        self._space = '" "?' if vocabulary.spell_ids(template.encode_texts(["a"])[0]).startswith(" ") else '""'
        self._newline = template.round_trip("a\nb")[1:-1]  # GLM-10B's tokenizer has none.
        self._opening = notation.opening.lstrip()
        tag = re.match(TAG, self._opening)
        self._tag = tag[0] if tag else ""
        """What announces a call anywhere in a reply. Without one, only a message's start can be a call."""

    def calls(self, rules: lark.Rules, lead: Lead) -> str:
        """Match a reply that consists of calls."""
        start = lark.GAP if self._opening else '""'
        if lead.after_reasoning and self._can_write(self._form.turn_header):
            start = f"({self._frame(self._form.turn_header)}){'' if lead.header else '?'} {start}"
        return f"{start} {self._frame(self._opening)} {self._after_opening(rules)}"

    def text(self, rules: lark.Rules, lead: Lead, may_call: bool) -> str:
        """Match an answer that holds no call, or that may go on with valid ones."""
        header, tag = lark.literal(lead.header), self._vocabulary.spell(self._tag)
        if not tag:
            # Such a call is JSON, or else has its name on a first line that an answer leaves empty.
            text = lark.ANY_TEXT if lead.header or not self._opening else r"/\s*[^{\s](?s:.*)/"
            turn = self._form.turn_header
            if not (may_call and turn and self._can_write(turn)):
                return f"{header} {text}"
            return f"{header} {text} ({self._frame(turn + self._notation.opening)} {self._after_opening(rules)})?"
        if not may_call:
            return f"{header} {rules.text_without(tag)}"
        rest = f"{self._space} {self._frame(self._opening.removeprefix(self._tag))} {self._after_opening(rules)}"
        return f"{header} ({lark.ANY_TEXT} | {rules.text_until(tag)} {rest})"

    def _after_opening(self, rules: lark.Rules) -> str:
        notation = self._notation

        def one_call() -> str:
            ways = [
                f"{lark.plain(function['name'])} {self._frame(notation.after_name)} "
                f"{self._space if notation.after_name else ''} "
                + Arguments(function, rules, self._vocabulary).written_as(notation.arguments)
                for function in self._functions
            ]
            before_name = "" if self._opening.endswith('"') else self._space
            return f"{before_name} {lark.either(ways)} {self._frame(notation.after)}"

        call = rules.recursive("call", one_call)
        more = f"({self._frame(self._between)} {call})*" if self._between else ""
        return f"{call} {more} {self._frame(notation.closing)} {lark.GAP}"

    def _frame(self, text: str) -> str:
        parts = re.split(r"(?<=[\n\u0100-\U0010ffff])(?=.)", self._vocabulary.spell(text.replace("\n", self._newline)))
        return f" {self._space} ".join(map(_with_any_id, parts))

    def _can_write(self, text: str) -> bool:
        """Whether a piece of notation is free of stop tokens."""
        return self._stops.isdisjoint(self._vocabulary.spell(text))


def _with_any_id(spelling: str) -> str:
    """Match a piece of notation. Where the template's sample has a call's id or number, the model writes its own."""
    parts = re.split(r'(?<=")(call[0-9]{5}|[0-9])(?=")', spelling)
    ids = {1: "/[0-9]/{1,3}", 9: "/[A-Za-z0-9]/{9,9}"}
    return " ".join(ids[len(part)] if at % 2 else lark.literal(part) for at, part in enumerate(parts))
