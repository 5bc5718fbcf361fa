"""What a reply's answer is bound to: JSON, or one of some labels."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from glmtune.core.chat.template import Template
from glmtune.core.errors import InputError, first_few
from glmtune.core.example import Example
from glmtune.generation.constraints import lark
from glmtune.generation.constraints.closing import find_closing
from glmtune.generation.constraints.framing import Frame, Lead, find_frames, frame_for
from glmtune.generation.constraints.guide import Closes, Grammar, Guide
from glmtune.generation.constraints.matcher import check, compile_grammar, llguidance
from glmtune.generation.vocabulary import Vocabulary

Body = Callable[[lark.Rules, Lead], str]
"""Writes the grammar of what follows any reasoning."""


class Constraint:
    """A grammar for the answer, which leaves reasoning free. One serves any number of replies."""

    def __init__(self, template: Template, body: Body, closes: Closes = "answer") -> None:
        """Compile the grammar. Raises `InputError` if it is unsupported or too large."""
        llguidance()
        self._vocabulary, self._body, self._closes = Vocabulary.of(template), body, closes
        self._frames = find_frames(template)
        self._grammars: dict[Frame, Grammar] = {}
        self._labels: dict[str, str] = {}
        self._grammar(self._frames[0])

    @classmethod
    def json(cls, template: Template, schema: Mapping[str, Any] | None) -> Self:
        """Bind the answer to a JSON Schema, or to any JSON object."""
        return cls(template, json_answer(schema))

    @classmethod
    def choice(cls, template: Template, labels: Sequence[str]) -> Self:
        """Bind the answer to one of the labels."""
        # A model has learnt a label as its tokenizer normalizes it.
        written = {template.round_trip(label).strip(): label for label in labels}
        if not written or "" in written:
            raise InputError("There is no label to choose, or one is empty.", "Give labels that have text.")
        if lost := [label for label in dict.fromkeys(labels) if label not in written.values()]:
            raise InputError(f"The tokenizer cannot tell {first_few(lost)} from another label.", "Rename the labels.")

        def body(rules: lark.Rules, lead: Lead) -> str:
            return f"{lark.literal(lead.header)} {rules.one_of(written)}"

        # Closing an answer early could turn it into another label.
        constraint = cls(template, body, closes="reasoning")
        constraint._labels = written
        return constraint

    def label(self, answer: str) -> str | None:
        """Return the label of `choice` that an answer's text stands for."""
        return self._labels.get(answer.strip())

    def is_final_label(self, answer: str) -> bool:
        """Whether an answer is a label that no other begins with, so that only the stop token can follow."""
        text = answer.strip()
        return [label for label in self._labels if label.startswith(text)] == [text]

    def guide(self, prompt: Example, limit: int) -> Guide:
        """Start a reply to `prompt`, of at most `limit` tokens."""
        return Guide(self._vocabulary, self._grammar(frame_for(prompt, self._frames)), limit)

    def _grammar(self, frame: Frame) -> Grammar:
        if frame not in self._grammars:
            rules = lark.Rules()
            start = frame.around(rules, lambda lead: self._body(rules, lead))
            tokens, symbols = compile_grammar(rules.grammar(start), self._vocabulary)
            tokens.compute_bitmask()
            check(tokens)
            closing = find_closing(trial := symbols.deep_copy(), rules.exits)
            check(trial)  # Some limits are met only on the way through the grammar.
            if closing is not None and self._vocabulary.tokenize(closing) is None:
                raise InputError("The model's tokenizer cannot write the format that is asked for.", "Leave it free.")
            self._grammars[frame] = Grammar(tokens, symbols, rules.exits, frame.end_of_reasoning, closing, self._closes)
        return self._grammars[frame]


def json_answer(schema: Mapping[str, Any] | None) -> Body:
    value = lark.json_value({"type": "object"} if schema is None else schema)
    return lambda rules, lead: f"{lark.literal(lead.header)} {rules.add(value)}"
