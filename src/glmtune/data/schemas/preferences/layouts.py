"""The kinds of preference layout: each turns a record's fields into a prompt with its judged replies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from glmtune.core.chat.conversation import Conversation, Judged, Message
from glmtune.core.errors import BadRecord
from glmtune.core.storage.cells import Number
from glmtune.data.formats.records import Fields
from glmtune.data.schemas.columns import is_metadata
from glmtune.data.schemas.layouts import FRAME, Columns, Layout, Messages, framed, text_reply
from glmtune.data.schemas.media import check_parts
from glmtune.data.schemas.messages.reader import MessageReader
from glmtune.data.schemas.messages.roles import is_message, is_message_list
from glmtune.data.schemas.preferences.labels import read_label
from glmtune.data.schemas.preferences.transcripts import common_length, read_transcript, split_at_difference
from glmtune.data.schemas.values import as_text, as_written, unpacked

Turns = Sequence[Message]


@dataclass(frozen=True)
class Pair:
    """A layout with a chosen and a rejected reply. Either may be a whole conversation, which then has the prompt."""

    prompt: Columns | Messages | None
    replies: tuple[str, ...]
    """The columns of the two, or one column that lists them."""
    reasoning: tuple[str, ...]
    """The fields of a message that hold reasoning. A column could not say whose it is."""

    @property
    def name(self) -> str:
        return "/".join(self.required)

    @property
    def required(self) -> tuple[str, ...]:
        return (*(self.prompt.required if self.prompt else ()), *self.replies)

    @property
    def optional(self) -> tuple[str, ...]:
        return tuple(name for name in self.prompt.optional if name not in self.reasoning) if self.prompt else FRAME

    def read(self, fields: Fields, left_out: Fields, origin: str) -> Judged:
        prompt, replies = self._parts(fields, left_out, origin)
        return Judged(tuple(replace(prompt, messages=(*prompt.messages, *each)) for each in replies), (True, False))

    def read_prompt(self, fields: Fields, left_out: Fields, origin: str) -> Conversation:
        """Read what comes before the replies, which matter only if they hold it."""
        if self.prompt and not all(may_hold_prompt(fields[name]) for name in self.replies):
            return _without_last_reply(self._asked(fields, left_out, origin))
        return self._parts(fields, left_out, origin)[0]

    def _parts(self, fields: Fields, left_out: Fields, origin: str) -> tuple[Conversation, list[Turns]]:
        values = self._values(fields)
        _check_roles([*values, *((name, fields[name]) for name in self.required if name not in self.replies)])
        _check_one_rejected(values)
        sides = [self._side(name, value, fields, left_out) for name, value in values]
        if self.prompt and not all(map(_has_prompt, sides)):
            asked = _without_repeated_reply(self._asked(fields, left_out, origin), sides)
            return asked, [_after(asked.messages, side) for side in sides]
        if self.prompt:  # It only repeats the conversations' prompt, or their first question.
            unread = {*self.prompt.required, *self.optional} - {*FRAME}
            left_out |= {name: value for name, value in fields.items() if name in unread}
        context, sides = _divided(sides) if any(map(_has_prompt, sides)) else _divided_texts(values, left_out)
        if context[0].role == "system" and context[0].content == fields.get("system"):
            fields = fields | {"system": None}
        return framed(_untrained(context), fields, (), left_out, origin), sides

    def _values(self, fields: Fields) -> list[tuple[str, Any]]:
        if len(self.replies) == 2:
            return [(name, fields[name]) for name in self.replies]
        [name] = self.replies
        if len(listed := unpacked(fields[name])) != 2:
            raise BadRecord(f"{name!r} lists {len(listed)} replies, not a chosen and a rejected one")
        return [(name, value) for value in listed]

    def _side(self, name: str, value: Any, fields: Fields, left_out: Fields) -> Turns:
        if entries := _entries(value):
            return MessageReader(name, self.reasoning, left_out).read(entries)
        if name == "rejected_response" and isinstance(value, list) and len(value) == 1:  # As ms-swift allows.
            [value] = value
        check_parts(value, repr(name))
        text = "" if value == [] else as_written(value, name)
        return (self._may_be_transcript(text, fields) and read_transcript(text)) or [text_reply(text)]

    def _may_be_transcript(self, text: str, fields: Fields) -> bool:
        """Beside a prompt that it does not repeat, a dialogue is a reply like any other."""
        if not self.prompt or is_metadata(column := self.prompt.required[0]):
            return True
        return isinstance(asked := fields[column], str) and asked.strip() in text

    def _asked(self, fields: Fields, left_out: Fields, origin: str) -> Conversation:
        assert self.prompt
        fields = {name: value for name, value in fields.items() if name not in self.replies}
        column = self.prompt.required[0]
        if isinstance(given := unpacked(fields[column]), dict) and is_message_list(given.get("messages")):  # OpenAI's.
            fields |= {column: given["messages"], "tools": given.get("tools") or fields.get("tools")}
        elif is_message(given):
            fields[column] = [given]
        read = self.prompt.read if isinstance(self.prompt, Messages) else self.prompt.read_prompt
        asked = _with_transcript_as_turns(read(fields, left_out, origin))
        return replace(asked, messages=tuple(_untrained(asked.messages)))


@dataclass(frozen=True)
class Labelled:
    """A layout of supervised data, with a column that says whether the last reply is desirable."""

    layout: Columns | Messages
    label: str

    @property
    def name(self) -> str:
        return f"{self.layout.name} with {self.label}"

    @property
    def required(self) -> tuple[str, ...]:
        return (*self.layout.required, self.label)

    @property
    def optional(self) -> tuple[str, ...]:
        return self.layout.optional

    @property
    def yields_to(self) -> tuple[str, ...]:
        return self.layout.yields_to if isinstance(self.layout, Columns) else ()

    @property
    def never_with(self) -> tuple[str, ...]:
        return self.layout.never_with if isinstance(self.layout, Columns) else ()

    def read(self, fields: Fields, left_out: Fields, origin: str) -> Judged:
        label = read_label(fields[self.label], self.label)
        _check_roles([(name, fields[name]) for name in self.layout.required])
        whole = _with_transcript_as_turns(self.layout.read(fields, left_out, origin))
        if isinstance(self.layout, Messages):
            start = _last_reply_start(whole.messages)
            whole = replace(whole, messages=(*_untrained(whole.messages[:start]), *whole.messages[start:]))
        return Judged((whole,), (label,))

    def read_prompt(self, fields: Fields, left_out: Fields, origin: str) -> Conversation:
        return _with_transcript_as_turns(self.layout.read_prompt(fields, left_out, origin))


def prompt_layout(layout: Layout) -> Layout | None:
    """The part of a layout that reads the prompt. None if the replies hold it."""
    return layout.prompt if isinstance(layout, Pair) else layout.layout if isinstance(layout, Labelled) else layout


def _entries(value: Any) -> list[Any]:
    """The messages that a value is or lists, which a table holds as text."""
    value = unpacked(value)
    return [value] if is_message(value) else value if is_message_list(value) else []


def _check_roles(values: list[tuple[str, Any]]) -> None:
    """Beside messages, one whose role is wrong or missing is a mistake, and not an object to write as JSON."""
    for name, value in values:
        entries = [value] if isinstance(value, dict) else value if isinstance(value, list) else []
        is_unread = any(isinstance(each, dict) and each.keys() & {"content", "from"} for each in entries)
        if is_unread and not _entries(value) and any(_entries(other) for _, other in values):
            raise BadRecord(f"{name!r} has a message whose role is not system, user, assistant or tool")


def _check_one_rejected(values: list[tuple[str, Any]]) -> None:
    """Beside a chosen reply that is no JSON list, a list holds several rejected replies, and is not one in JSON."""
    (_, chosen), (name, rejected) = values
    if not isinstance(rejected, list) or len(rejected) < 2 or not all(isinstance(each, str) for each in rejected):
        return
    if _entries(chosen) or not isinstance(unpacked(chosen), list):
        raise BadRecord(f"{name!r} lists {len(rejected)} replies; give each a pair of its own, as a --converter can")


def may_hold_prompt(value: Any) -> bool:
    return len(_entries(value)) > 1 or bool(read_transcript(value))


def _has_prompt(side: Turns) -> bool:
    return bool(side) and side[0].role in ("system", "user")


def _ends_in_reply(messages: Turns) -> bool:
    return bool(messages) and messages[-1].role == "assistant"


def _untrained(messages: Turns) -> list[Message]:
    return [replace(each, trained=False) if each.trained else each for each in messages]


def _last_reply_start(messages: Turns) -> int:
    """Where the model's last messages begin. Text and calls may be several."""
    return next((at + 1 for at in reversed(range(len(messages))) if messages[at].role != "assistant"), 0)


def _without_last_reply(conversation: Conversation) -> Conversation:
    return conversation.before(_last_reply_start(conversation.messages))


def _without_repeated_reply(asked: Conversation, sides: list[Turns]) -> Conversation:
    last = asked.messages[_last_reply_start(asked.messages) :]
    replies = (_untrained(side[_last_reply_start(side) :]) for side in sides)
    if any(each.text.strip() for each in last) and list(last) not in replies:
        raise BadRecord("its prompt ends with a reply, which is neither the chosen nor the rejected one")
    return _without_last_reply(asked)


def _after(prompt: Turns, side: Turns) -> Turns:
    """Leave out the prompt, if the side repeats it."""
    if not _has_prompt(side):
        return side
    known, own = ([each for each in turns if each.role != "system"] for turns in (prompt, side))
    if _untrained(own[: len(known)]) != known or _has_prompt(own[len(known) :]):
        raise BadRecord("one of its replies comes with another prompt than the record's")
    return own[len(known) :]


def _divided(sides: list[Turns]) -> tuple[Turns, list[Turns]]:
    """Divide conversations into the prompt and the replies, which begin where they differ. One may be only a reply."""
    whole = [side for side in sides if _has_prompt(side)]
    one, other = _untrained(whole[0]), _untrained(whole[-1])
    start = _last_reply_start(one[: common_length(one, other)])
    if not start or any(_has_prompt(side[start:]) for side in whole):
        raise BadRecord("its chosen and rejected conversations have different prompts")
    return one[:start], [side[start:] if _has_prompt(side) else side for side in sides]


def _divided_texts(values: list[tuple[str, Any]], left_out: Fields) -> tuple[Turns, list[Turns]]:
    """Take the beginning that two texts have in common for their prompt, as TRL does."""
    for name, value in left_out.items():
        if not is_metadata(name) and not isinstance(value, Number | bool):
            raise BadRecord(f"has no prompt; if {name[:60]!r} should hold it, see --prompt-column")
    if not all(isinstance(value, str) for _, value in values):
        raise BadRecord("has two replies, and no prompt")
    prompt, *replies = split_at_difference(*(as_text(value, name) for name, value in values))
    if not prompt:
        raise BadRecord("has no prompt, and its two texts do not begin with one")
    return [Message("user", prompt)], [[text_reply(text)] for text in replies]


def _with_transcript_as_turns(conversation: Conversation) -> Conversation:
    """Read a prompt that is a transcript and stops at `Assistant:` as its turns."""
    messages = conversation.messages
    end = _last_reply_start(messages)
    turns = read_transcript(messages[end - 1].content) if end and messages[end - 1].role == "user" else []
    if not _ends_in_reply(turns) or turns[-1].content:
        return conversation
    return replace(conversation, messages=(*messages[: end - 1], *_untrained(turns[:-1]), *messages[end:]))
