"""The kinds of layout: each turns a record's fields into a conversation, or into a text."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

from glmtune.core.chat.conversation import Conversation, Judged, Message
from glmtune.core.errors import BadRecord
from glmtune.data.formats.records import Fields
from glmtune.data.schemas.media import check_parts
from glmtune.data.schemas.messages.calls import tool_list
from glmtune.data.schemas.messages.parts import read_content
from glmtune.data.schemas.messages.reader import MessageReader
from glmtune.data.schemas.messages.reasoning import REASONING_FIELDS, reasoning_of
from glmtune.data.schemas.messages.roles import is_message, is_message_list, role_of
from glmtune.data.schemas.values import as_text, as_written, joined_lines, json_line, json_value, unpacked

FRAME = ("system", "tools", "functions", "chat_template_kwargs")
# A shorter text may well be in the prompt by chance.
_MIN_QUOTE_LENGTH = 20


class Layout(Protocol):
    """The columns that a record has, and how they are read. Fields that go unused are added to `left_out`."""

    @property
    def name(self) -> str: ...

    @property
    def required(self) -> tuple[str, ...]: ...

    @property
    def optional(self) -> tuple[str, ...]: ...

    def read(self, fields: Fields, left_out: Fields, origin: str) -> Conversation | Judged | str: ...

    def read_prompt(self, fields: Fields, left_out: Fields, origin: str) -> Conversation: ...


@dataclass(frozen=True)
class Columns:
    """A layout with prompt and reply columns. Only the last reply is trained on."""

    name: str
    prompt: tuple[str, ...]
    response: str
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    """Optional columns that are joined to the prompt, in front of it and behind it."""
    unless_quoted: tuple[str, ...] = ()
    """Optional columns to skip if the prompt already contains them."""
    yields_to: tuple[str, ...] = ()
    """Columns whose presence makes other layouts win."""
    never_with: tuple[str, ...] = ()
    """Columns that rule this layout out."""
    history: str = "history"
    needs_history: bool = False
    reasoning: tuple[str, ...] = REASONING_FIELDS
    needs_response: bool = True

    @property
    def required(self) -> tuple[str, ...]:
        return (*self.prompt, *[self.response] * self.needs_response, *[self.history] * self.needs_history)

    @property
    def optional(self) -> tuple[str, ...]:
        return (*self.before, *self.after, self.history, *self.reasoning, *FRAME)

    def read_prompt(self, fields: Fields, left_out: Fields, origin: str) -> Conversation:
        """Read what comes before the reply. The reply and its reasoning, if there are any, play no part."""
        reply = fields.get(self.response)
        # Beside a plain reply, a prompt that looks like a list of messages is text, as it is in training.
        is_plain = isinstance(reply, str) and reply.strip() and not _has_messages(unpacked(reply))
        blank = {self.response: "" if is_plain else [{"role": "assistant", "content": ""}]}
        return self.read(_without(fields, self.reasoning) | blank, left_out, origin).before(-1)

    def read(self, fields: Fields, left_out: Fields, origin: str) -> Conversation:
        asked, answered = self._message_lists(fields)
        context = self._history(fields, left_out) if fields.get(self.history) else []
        if asked:
            context += MessageReader(self.prompt[0], self.reasoning, left_out).read(asked)
            left_out |= {name: fields[name] for name in (*self.before, *self.after) if name in fields}
        else:
            context.append(Message("user", self._question(fields)))
        if answered:
            replies = MessageReader(self.response, self.reasoning, left_out).read(answered)
        else:
            replies = [text_reply(as_written(fields[self.response], self.response))]
        messages = [*(replace(each, trained=False) if each.trained else each for each in context), *replies]
        return framed(messages, fields, self.reasoning, left_out, origin)

    def _message_lists(self, fields: Fields) -> tuple[list[Any], list[Any]]:
        """Return the prompt and reply as TRL-style message lists, or empty lists."""
        prompt, reply = fields[self.prompt[0]] if len(self.prompt) == 1 else None, fields[self.response]
        if isinstance(reply, str) and isinstance(prompt, str) and "[" not in prompt:
            return [], []
        # A table holds lists as text. One such cell beside a plain one may be a text about a dialogue.
        if (
            isinstance(prompt, str)
            and is_message_list(listed := unpacked(prompt))
            and _replies(unpacked(reply), listed)
        ):
            prompt, reply = listed, unpacked(reply)
        asked = prompt if isinstance(prompt, list) and is_message_list(prompt) else []
        return asked, _replies(reply, asked or [{"content": prompt}])

    def _history(self, fields: Fields, left_out: Fields) -> list[Message]:
        history = unpacked(fields.get(self.history)) or []
        if not isinstance(history, list) or not all(isinstance(turn, dict) or _is_pair(turn) for turn in history):
            raise BadRecord(f"{self.history!r} is not a list of [prompt, reply] pairs, or of messages")
        return MessageReader(self.history, self.reasoning, left_out).read(history)

    def _question(self, fields: Fields) -> str:
        asking = (*self.prompt, *self.after)
        if fields[asking[0]] is None and all(fields.get(name) is None for name in asking):
            raise BadRecord(f"{asking[0]!r} is null, not text")
        check_parts(fields[asking[0]], repr(asking[0]))
        texts = {
            name: as_written(value, name)
            for name in (*self.before, *asking)
            if (value := fields.get(name)) is not None and (name in self.prompt or value not in ([], {}))
        }
        prompt = texts.get(self.prompt[0], "")
        for name in self.unless_quoted:
            if name not in texts:
                continue
            text = texts[name].strip()
            if not text or text == prompt.strip() or (len(text) >= _MIN_QUOTE_LENGTH and text in prompt):
                texts.pop(name, None)
        return "\n".join(filter(None, map(texts.get, (*self.before, *asking))))


@dataclass(frozen=True)
class Messages:
    """A layout with a list of messages. Every reply is trained on, unless flagged."""

    name: str
    required: tuple[str]
    reasoning: tuple[str, ...] = REASONING_FIELDS

    @property
    def optional(self) -> tuple[str, ...]:
        return (*self.reasoning, *FRAME)

    def read(self, fields: Fields, left_out: Fields, origin: str, with_reply: bool = True) -> Conversation:
        [column] = self.required
        entries = unpacked(fields[column])
        if not isinstance(entries, list):
            raise BadRecord(f"{column!r} is not a list of messages; --converter reads any other layout")
        messages = MessageReader(column, self.reasoning, left_out).read(list(map(unpacked, entries)), with_reply)
        return framed(messages, fields, self.reasoning, left_out, origin)

    def read_prompt(self, fields: Fields, left_out: Fields, origin: str) -> Conversation:
        """Read the dialogue, without the reply that ends it."""
        return self.read(_without(fields, self.reasoning), left_out, origin, with_reply=False)


@dataclass(frozen=True)
class Text:
    required: tuple[str]
    name = "text"
    optional = ()
    alone: bool = False
    """Whether other columns must be metadata. Beside a label, a text is a prompt."""

    def read(self, fields: Fields, left_out: Fields, origin: str) -> str:
        return as_text(joined_lines(fields[self.required[0]]), self.required[0])

    def read_prompt(self, fields: Fields, left_out: Fields, origin: str) -> Conversation:
        return Conversation((Message("user", self.read(fields, left_out, origin)),), origin)


def _without(fields: Fields, names: tuple[str, ...]) -> Fields:
    return {name: value for name, value in fields.items() if name not in names}


def _has_messages(value: Any) -> bool:
    return is_message(value) or is_message_list(value)


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2


def text_reply(text: str) -> Message:
    return Message("assistant", text, trained=bool(text.strip()))


def _replies(value: Any, asked: list[Any]) -> list[Any]:
    """Return the reply messages in `value`, without a repeated `asked`."""
    entries = [value] if is_message(value) else value
    if not is_message_list(entries):
        return []
    contents = [[isinstance(each, dict) and each.get("content") for each in way] for way in (asked, entries)]
    if len(entries) > len(asked) and contents[0] == contents[1][: len(asked)] and not _is_reply(entries[0]):
        entries = entries[len(asked) :]
    return entries if _is_reply(entries[0]) else []


def _is_reply(entry: Any) -> bool:
    return isinstance(entry, dict) and role_of(entry) == "assistant"


def framed(
    messages: list[Message], fields: Fields, reasoning: tuple[str, ...], left_out: Fields, origin: str
) -> Conversation:
    """Add the record's system prompt, tools, reasoning and template arguments."""
    if fields.get("system"):
        if any(message.role == "system" for message in messages):
            raise BadRecord("has both a 'system' column and a system message")
        messages.insert(0, Message("system", read_content(fields["system"], "system", "'system'").text))
    if tools := tool_list(fields.get("tools") or fields.get("functions")):
        if any(message.tools for message in messages):
            raise BadRecord("lists tools both in a column and in a message")
        system = messages.pop(0) if messages and messages[0].role == "system" else Message("system", "")
        messages.insert(0, replace(system, tools=tools))
    if present := [name for name in reasoning if name in fields]:
        thoughts, used = reasoning_of(fields, present, "the record")
        left_out |= {name: fields[name] for name in present if name not in used}
        if thoughts:
            _give_to_last_reply(messages, thoughts)
    return Conversation(tuple(messages), origin, template_kwargs=_template_kwargs(fields.get("chat_template_kwargs")))


def _give_to_last_reply(messages: list[Message], reasoning: str) -> None:
    """Attach reasoning to the first message of the last reply."""
    replies = [index for index, message in enumerate(messages) if message.role == "assistant"]
    if not replies:
        return
    start = replies.pop()
    while replies and replies[-1] == start - 1 and messages[start - 1].trained:
        start = replies.pop()
    if messages[start].reasoning.strip() not in ("", reasoning.strip()):
        raise BadRecord("has one reasoning in a column, and another in its last reply")
    messages[start] = replace(messages[start], reasoning=reasoning)


def _template_kwargs(value: Any) -> str:
    name = "chat_template_kwargs"
    if value in (None, ""):
        return ""
    if not isinstance(value := unpacked(value), dict):
        raise BadRecord(f"{name!r} is not a JSON object")
    return json_line(json_value(value, name), name) if value else ""
