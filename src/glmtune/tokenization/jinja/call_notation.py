"""Work out how a chat template writes tool calls, from what it writes for a few sample calls."""

import json
import os.path
import re
from collections.abc import Callable
from dataclasses import replace

from glmtune.core.chat.conversation import Call
from glmtune.core.chat.parsing.notation import CallNotation, Literals, Tags
from glmtune.core.chat.parsing.scanner import TAG

_NAME = "sample_tool"
# In alphabetical order, since some templates sort them.
_ARGUMENTS = {"first_key": "Sample first", "second_key": "Sample second"}
SAMPLE_CALL = Call(_NAME, json.dumps(_ARGUMENTS))
_PARTS = re.compile("(.*?)".join(["", _NAME, *(part for pair in _ARGUMENTS.items() for part in pair), r"\Z"]), re.S)
_ATOM = re.compile(rf"\s*(?:{TAG}|\w+|\S)")
_ASSIGNMENT = re.compile(rf"(?P<assign>\s*[=:]\s*)(?P<quote>[\"']|{TAG})")
_CLOSING_BRACKETS = {"{": "}", "(": ")"}

Write = Callable[..., str]
"""Returns what the template writes for a reply of these calls, or nothing if it cannot."""


def find_notations(write: Write) -> tuple[CallNotation, ...]:
    """Return the template's notation, and then the variants that models are known to write."""
    one, two = write(SAMPLE_CALL), write(SAMPLE_CALL, SAMPLE_CALL)
    enveloped = _enveloped(one, two)
    spelled = _spelled_out(one, two, write) or (enveloped and _without_envelope(enveloped))
    return tuple(filter(None, [spelled, enveloped, *(_harmony_variants(spelled) if spelled else [])]))


def _spelled_out(one: str, two: str, write: Write) -> CallNotation | None:
    """Find the text around a call's name and arguments."""
    if not (parts := _PARTS.match(one)):
        return None
    opening, to_key, to_value, to_next_key, _, rest = parts.groups()
    arguments: Literals | Tags
    if found := _literals(to_key, to_value, to_next_key):
        arguments, before, after = found
    elif tags := _tags(to_key, to_value, to_next_key, write):
        arguments, before, after = tags, tags.before_key, tags.after_value
    else:
        return None
    if not (to_key.endswith(before) and rest.startswith(after)):
        return None
    second = two.partition(_ARGUMENTS["second_key"] + after)[2]
    notation = CallNotation(opening, to_key.removesuffix(before), arguments)
    return _with_ends(notation, rest.removeprefix(after), second.partition(_NAME)[0] if _NAME in second else None)


def _literals(to_key: str, to_value: str, to_next_key: str) -> tuple[Literals, str, str] | None:
    """Recognize `{"key": "value"}`, `(key='value')` and the like. Also return what is outside the keys and values."""
    key_quote = '"' if to_value.startswith('"') else ""
    assignment = _ASSIGNMENT.fullmatch(to_value.removeprefix(key_quote))
    opening = to_key.removesuffix(key_quote)[-1:]
    if not assignment or opening not in _CLOSING_BRACKETS:
        return None
    quote, closing = assignment["quote"], _CLOSING_BRACKETS[opening]
    comma = to_next_key.removeprefix(quote).removesuffix(key_quote)
    literals = Literals("json", opening, assignment["assign"], comma, closing, quote)
    if not key_quote:
        literals = replace(literals, dialect="python" if len(quote) == 1 else "bare")
    return literals, opening + key_quote, quote + closing


def _tags(to_key: str, to_value: str, to_next_key: str, write: Write) -> Tags | None:
    """Recognize `<key>KEY</key><value>VALUE</value>` and the like."""
    shared = os.path.commonprefix([to_key[::-1], to_next_key[::-1]])[::-1]  # noqa: RUF071  By character.
    if not (tag := re.search(r"\s*[<\[].*", shared, re.S)):
        return None
    after_value = to_next_key.removesuffix(tag[0])
    number = re.search(r"first_key(.*?)187", write(Call(_NAME, '{"first_key": 187}')), re.S)
    return Tags(tag[0], to_value, number[1] if number else to_value, after_value) if after_value.strip() else None


def _enveloped(one: str, two: str) -> CallNotation | None:
    """Recognize a JSON object that holds the name and the arguments. A model may order its keys in any way."""
    if not (first := _envelope(one)):
        return None
    start, stop, keys = first
    rest = two[found[1] :] if (found := _envelope(two)) else ""
    between = rest[: second[0]] if (second := _envelope(rest)) else None
    return _with_ends(CallNotation(one[:start], "", envelope=keys), one[stop:], between)


def _envelope(text: str) -> tuple[int, int, tuple[str, str]] | None:
    """Find the first such object's start and end, and its two keys."""
    for brace in re.finditer(r"\{", text):
        try:
            fields, stop = json.JSONDecoder().raw_decode(text, brace.start())
        except ValueError:
            continue
        names = [key for key, value in fields.items() if value == _NAME]
        arguments = [key for key, value in fields.items() if value in (_ARGUMENTS, SAMPLE_CALL.arguments)]
        if names and arguments:
            return brace.start(), stop, (names[0], arguments[0])
    return None


def _without_envelope(notation: CallNotation) -> CallNotation:
    """Spell an envelope out with the name first, for a template that writes it last."""
    name, arguments = map(json.dumps, notation.envelope or ())
    start = f'{{{name}: "'
    between = None if notation.between is None else notation.between + start
    after_name, after = f'", {arguments}: ', "}" + notation.after
    return CallNotation(notation.opening + start, after_name, Literals(), after, between, notation.closing)


def _with_ends(notation: CallNotation, last: str, between: str | None) -> CallNotation:
    """Split what follows the last call, and what stands between two, into each call's own end and the rest."""
    if between is None:
        return replace(notation, after=last.rstrip())
    pairs = zip(_ATOM.findall(last), _ATOM.findall(between), strict=False)
    after, end, start = "", 0, 0
    for atom, other in pairs:
        if re.sub(r"\d", "0", atom) != re.sub(r"\d", "0", other):  # Some templates number the calls.
            break
        after, end, start = after + atom, end + len(atom), start + len(other)
    return replace(notation, after=after, between=between[start:], closing=last[end:].rstrip())


def _harmony_variants(notation: CallNotation) -> list[CallNotation]:
    """gpt-oss names the tool after the channel, although its template names it before."""
    channel = "<|channel|>commentary"
    if not notation.after_name.startswith(channel):
        return []
    types = ("<|constrain|>json<|message|>", "json<|message|>", "<|message|>")
    return [
        *(replace(notation, after_name=channel + each) for each in types),
        *(replace(notation, opening=channel + notation.opening, after_name=each) for each in types),
    ]
