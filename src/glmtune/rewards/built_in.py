"""The rewards that need no code. Each gives 1 or 0 for a reply."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from glmtune.core.chat.parsing.literals import strict_json
from glmtune.core.chat.parsing.reply import ParsedReply
from glmtune.core.chat.parsing.schemas import offered_tools
from glmtune.core.errors import BadRecord, InputError, first_line
from glmtune.core.system.extras import import_extra
from glmtune.data.schemas.messages.calls import call_entries, read_call
from glmtune.evaluation.structured import call_scores
from glmtune.prediction.constraint import read_schema
from glmtune.rewards.records import Completion, Prompt

# A minus after a word or a bracket is a hyphen or a subtraction. Commas group thousands only.
_NUMBER = re.compile(
    r"(?P<minus>(?<![0-9A-Za-z)])[-−][$€£¥]?)?"
    r"(?:\\[dt]?frac\{(?P<above>-?\d+)\}\{(?P<below>\d+)\}"
    r"|(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:(?P<power>[eE][-+]?\d{1,3})(?!\d)|/(?P<divisor>\d+))?)"
)
_LATEX_COMMA = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3})")
# Markdown's numbered heading, "#### 1. Add them", marks no result.
_RESULT_MARK = re.compile(r"####(?! \d+[.)] +\S)(?=\s*[-−$€£¥.*]*\d)|\\boxed\{")
_NEEDS_A_COLUMN = "Give each record an answer, or name its column with --response-column."


@dataclass(frozen=True)
class BuiltInReward:
    name: str
    is_right: Callable[[ParsedReply, Any], bool]
    """Takes the parsed reply, and what `wanted` gave for its record."""
    wanted: Callable[[Prompt], Any] = lambda prompt: True
    """What a record asks for. None if it lacks that, so that the reward does not apply."""
    needs: str = ""
    remedy: str = _NEEDS_A_COLUMN
    reads_reasoning: bool = False
    """Whether the reply's text is all that the model wrote, and not just its answer."""

    def __call__(self, completions: Sequence[Completion]) -> list[float | None]:
        return [
            None if (wanted := self.wanted(each.prompt)) is None else float(self.is_right(self._reply(each), wanted))
            for each in completions
        ]

    def _reply(self, completion: Completion) -> ParsedReply:
        return ParsedReply(text=completion.text) if self.reads_reasoning else completion.parsed


def built_in_reward(name: str, argument: str) -> BuiltInReward:
    """Make the reward of `--reward NAME=ARGUMENT`, whose form the option has checked."""
    match name:
        case "exact_match":
            return BuiltInReward(name, lambda reply, wanted: reply.shown.strip() == wanted, _text, "an answer")
        case "number":
            return BuiltInReward(
                name, lambda reply, wanted: final_number(reply.text) == wanted, _number, "an answer with a number"
            )
        case "pattern":
            pattern = re.compile(argument, re.DOTALL)
            return BuiltInReward(
                name, lambda reply, _: bool(pattern.search(reply.text.strip())), reads_reasoning="think>" in argument
            )
        case "json":
            fits = _validator(argument) if argument else lambda value: isinstance(value, dict | list)
            return BuiltInReward(name, lambda reply, _: _is_json_that(fits, reply.text))
    remedy = "Give records with tools, and with the call as their reply or in the column that --response-column names."
    return BuiltInReward(name, _calls_alike, _reply_with_tools, "tools and a reply", remedy)


def final_number(text: str) -> Fraction | None:
    """The first number after the last `####` or `\\boxed{`, or else the last number of the text."""
    text = _LATEX_COMMA.sub(",", text)
    marks = list(_RESULT_MARK.finditer(text))
    numbers = list(_NUMBER.finditer(text[marks[-1].end() :] if marks else text))
    if not numbers:
        return None
    found = numbers[0 if marks else -1]
    try:
        above = Fraction((found["above"] or found["digits"]).replace(",", "") + (found["power"] or ""))
        return above / int(found["below"] or found["divisor"] or 1) * (-1 if found["minus"] else 1)
    except (ValueError, ZeroDivisionError):  # Python refuses thousands of digits.
        return None


def _text(prompt: Prompt) -> str | None:
    return (prompt.answer and prompt.answer.shown.strip()) or None


def _number(prompt: Prompt) -> Fraction | None:
    return final_number(prompt.answer.text) if prompt.answer else None


def _reply_with_tools(prompt: Prompt) -> ParsedReply | None:
    """The record's reply. A column may hold its calls as JSON, in place of a message."""
    if not (prompt.tools and (answer := prompt.answer)):
        return None
    with suppress(BadRecord):
        calls = tuple(read_call(entry, "the answer") for entry in call_entries(answer.text))
        if calls and not answer.calls and {call.name for call in calls} <= offered_tools(prompt.tools).keys():
            return ParsedReply(calls=calls)
    return answer


def _calls_alike(reply: ParsedReply, wanted: ParsedReply) -> bool:
    """Where the record's reply calls nothing, neither may the model's."""
    if not (reply.calls and wanted.calls):
        return not (reply.calls or wanted.calls)
    return bool(call_scores(reply.calls, wanted.calls)["call_match"])


def _is_json_that(fits: Callable[[Any], bool], text: str) -> bool:
    try:
        return fits(strict_json(text))
    except (ValueError, RecursionError):
        return False


def _validator(file: str) -> Callable[[Any], bool]:
    library, schema = import_extra("jsonschema", "rewards", "--reward json=FILE"), read_schema(file)
    referencing = import_extra("referencing.jsonschema", "rewards", "--reward json=FILE")
    registry = referencing.EMPTY_REGISTRY  # The default one would download what a `$ref` names.
    try:
        kind = library.validators.validator_for(schema, library.Draft202012Validator)
        kind.check_schema(schema)
        root = referencing.specification_with(schema.get("$schema", ""), referencing.DRAFT202012).create_resource(
            schema
        )
        waiting = [(root, registry.resolver_with_root(root))]
        while waiting:
            part, resolver = waiting.pop()
            if isinstance(part.contents, dict) and "$ref" in part.contents:
                resolver.lookup(part.contents["$ref"])
            waiting += [(inner, resolver.in_subresource(inner)) for inner in part.subresources()]
    except Exception as error:  # Each of the two libraries has its own kinds.
        raise InputError(
            f"--reward json={file}: the schema cannot be used: {first_line(error)}",
            "Correct it. A $ref must point within the file.",
        ) from error
    return kind(schema, registry=registry).is_valid
