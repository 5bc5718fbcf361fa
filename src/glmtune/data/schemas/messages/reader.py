"""Read a list of messages in OpenAI's, Anthropic's, ShareGPT's or GLM's form."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from glmtune.core.chat.conversation import Message, Role
from glmtune.core.errors import BadRecord, first_few
from glmtune.data.formats.records import Fields
from glmtune.data.schemas.messages.calls import call_entries, read_call, tool_list
from glmtune.data.schemas.messages.loss_flags import LOSS_FIELDS, loss_flag
from glmtune.data.schemas.messages.parts import Content, read_content
from glmtune.data.schemas.messages.reasoning import reasoning_of
from glmtune.data.schemas.messages.roles import CALLING_ROLES, role_of, role_spelling
from glmtune.data.schemas.values import as_text, joined_lines, json_value

_FIELDS = {
    *("role", "content", "from", "value", "metadata", "tools", *LOSS_FIELDS),
    *("tool_calls", "function_call", "tool_call_id", "parameters", "observation"),
}
_PAIRS = [
    (prompt, reply)
    for prompts, replies in (
        ("human user", "assistant gpt bot ai model"),
        ("instruction question prompt query input", "answer response output completion"),
        ("q", "a"),
    )
    for prompt in prompts.split()
    for reply in replies.split()
]


class _Read(NamedTuple):
    """A message, with the ids that tie results to calls."""

    message: Message
    call_ids: Sequence[Any] = ()
    answers: Any = None
    name: Any = None
    """The tool that gave a result."""


class MessageReader:
    """Reads the entries of one column. It adds the fields that it does not use to `left_out`, as `column.field`."""

    def __init__(self, column: str, reasoning_fields: Sequence[str], left_out: Fields) -> None:
        self._column, self._reasoning_fields, self._left_out = column, reasoning_fields, left_out

    def read(self, entries: list[Any], with_reply: bool = True) -> list[Message]:
        """Read entries, each a message or a prompt with its reply. Unless `with_reply`, a last reply is not read."""
        placed = [each for number, entry in enumerate(entries, start=1) for each in _as_messages(entry, number)]
        while not with_reply and placed and role_of(placed[-1][0]) == "assistant":
            placed.pop()
        read = [each for message, place in placed for each in self._read(message, place)]
        messages = [each.message for each in _in_calling_order(read)]
        # Reasoning alone is no reply, unless the next message goes on with it.
        for index in reversed(range(len(messages))):
            if (message := messages[index]).trained and not _says_something(message):
                goes_on = index + 1 < len(messages) and messages[index + 1].trained
                messages[index] = replace(message, trained=bool(message.reasoning) and goes_on)
        return messages

    def _read(self, entry: Fields, place: str) -> list[_Read]:
        if not (role := role_of(entry)):
            named = entry.get("role") or entry.get("from")
            raise BadRecord(f"{place} has the role {named!r}, not system, user, assistant or tool")
        reasoning, reasoning_fields = reasoning_of(entry, self._reasoning_fields if role == "assistant" else (), place)
        for key, value in entry.items():
            if key not in _FIELDS and key not in reasoning_fields and not self._left_out.get(f"{self._column}.{key}"):
                self._left_out[f"{self._column}.{key}"] = value
        if role_spelling(entry) == "tool" and entry.get("observation") is not None:  # ChatGLM3's has both in one.
            call = Message("assistant", "", loss_flag(entry, place) is not False, calls=(read_call(entry, place),))
            result = read_content(entry["observation"], "observation", place).text
            return [_Read(call), _Read(Message("observation", result))]

        content = _content(entry, role, place, may_be_null=bool(reasoning))
        tools, calls = tool_list(content.tools), tuple(read_call(call, place) for call in content.calls)
        thoughts = "\n".join(part for part in content.reasoning if part.strip())
        for has, what, owners, owner in (
            (tools, "lists tools", ("system",), "a system message"),
            (calls, "calls tools", ("assistant",), "a reply"),
            (thoughts, "has reasoning", ("assistant",), "a reply"),
            (content.results, "has a tool's result", ("user", "observation"), "a user's or a tool's message"),
        ):
            if has and role not in owners:
                raise BadRecord(f"{place} {what}, which only {owner} may")
        if reasoning and thoughts and reasoning.strip() != thoughts.strip():
            raise BadRecord(f"{place} has one reasoning in a field, and another in its content")
        trained = role == "assistant" and loss_flag(entry, place) is not False and content.trained is not False
        metadata = as_text(entry.get("metadata") or "", f"{place}'s metadata")
        message = Message(role, content.text, trained, metadata, tools, calls, reasoning=reasoning or thoughts)
        results = [_Read(Message("observation", text), answers=call_id) for call_id, text in content.results]
        if results and not content.text.strip():
            return results
        call_ids = [call.get("id") for call in content.calls]
        return [*results, _Read(message, call_ids, entry.get("tool_call_id"), entry.get("name"))]


def _says_something(message: Message) -> bool:
    return bool(message.content.strip() or message.metadata or message.calls)


def _as_messages(entry: Any, number: int) -> list[tuple[Fields, str]]:
    """Expand an entry into messages, each with its position for errors."""
    if isinstance(entry, list) and len(entry) == 2:
        entry = {"user": entry[0], "assistant": entry[1]}
    if not isinstance(entry, dict):
        raise BadRecord(f"message {number} is not an object with a role, or a pair of a prompt and its reply")
    if "role" in entry or "from" in entry:
        return [(entry, f"message {number}")]
    if len(entry) == 1 and role_of(alone := {"role": next(iter(entry))}):  # As in {"user": "Hello"}.
        return [(alone | {"content": entry[alone["role"]]}, f"message {number}")]
    keys = {key.lower(): key for key in entry}
    asking = [pair for pair in _PAIRS if pair[0] in keys]
    if not asking:
        fields = first_few([repr(key[:30]) for key in entry], 6) or "no fields"
        raise BadRecord(f"message {number} has no 'role' (it has {fields}); --converter reads any other layout")
    pair = next((pair for pair in asking if pair[1] in keys), asking[0])
    rest = dict(entry)
    system, prompt, reply = (rest.pop(keys.get(name, name), None) for name in ("system", *pair))
    if pair[0] == "instruction" and isinstance(prompt, str) and isinstance(rest.get("input"), str):
        prompt = "\n".join(filter(None, [prompt, rest.pop("input")]))
    messages = [{"role": "user", "value": prompt}, rest | {"role": "assistant", "value": reply}]
    places = (f"turn {number}'s {keys.get(name, name)!r}" for name in pair)
    opening = [({"role": "system", "value": system}, f"turn {number}'s 'system'")] if system else []
    return [*opening, *zip(messages, places, strict=True)]


def _content(entry: Fields, role: Role, place: str, may_be_null: bool) -> Content:
    """Read a message's content, with its call and tool fields."""
    value = joined_lines(entry.get("value")) if entry.get("content") is None else entry["content"]
    calls = call_entries(entry.get("tool_calls") or entry.get("function_call"))
    if role_spelling(entry) in CALLING_ROLES:
        before = ""
        if isinstance(value, str) and value.lstrip().startswith("<think>"):  # LLaMA-Factory's place for reasoning.
            before, mark, value = value.partition("</think>")
            before += mark
        return Content(before, calls=call_entries(json_value(value, f"{place}'s call")) or [None])
    content = read_content((value or "") if may_be_null or calls or entry.get("tools") else value, role, place)
    if calls and content.calls and [read_call(c, place) for c in calls] != [read_call(c, place) for c in content.calls]:
        raise BadRecord(f"{place} has some calls in a field, and others in its content")
    return replace(content, calls=calls or content.calls, tools=entry.get("tools") or content.tools)


def _in_calling_order(read: list[_Read]) -> Iterator[_Read]:
    """Sort results into call order, which is how templates pair them."""
    ids: list[Any] = []
    names: list[str] = []
    for are_results, group in groupby(read, lambda each: each.message.role == "observation"):
        run = list(group)
        if are_results and all(each.answers and each.answers in ids for each in run):
            run.sort(key=lambda each: ids.index(each.answers))
        elif are_results and all(each.name in names for each in run):
            places = {name: iter([at for at, each in enumerate(names) if each == name]) for name in set(names)}
            run.sort(key=lambda each: next(places[each.name], len(names)))  # A tool may be called twice.
        yield from run
        ids = [call_id for each in run for call_id in each.call_ids]
        names = [call.name for each in run for call in each.message.calls]
