"""Read records as prompts to sample replies for, with the columns and the answer that rewards compare them to."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

from glmtune.core.chat.columns import PromptColumns
from glmtune.core.chat.conversation import Conversation, Message
from glmtune.core.chat.parsing.reply import ParsedReply
from glmtune.core.errors import BadRecord
from glmtune.core.example import Example
from glmtune.core.storage.cells import Formatted, Number, cell_text
from glmtune.data.dataset_info.sampling import RecordSampler
from glmtune.data.formats.records import DataFile, Fields, Record, Unusable
from glmtune.data.report import Omission
from glmtune.data.schemas.columns import Match, spellings
from glmtune.data.schemas.layouts import Columns, Layout, Messages
from glmtune.data.schemas.messages.roles import is_message, is_message_list
from glmtune.data.schemas.prompts import PromptReader, PromptRecord
from glmtune.data.settings import ReadSettings

# Beside a worked solution or a whole dialogue, these hold just the result.
_SHORT_ANSWERS = ("answer", "ground_truth")
_OTHER_ANSWERS = ("solution", "output", "response", "target", "reference", "label")


class AskedRecord(NamedTuple):
    """A record before it is tokenized."""

    conversation: Conversation
    prompt: str | list[dict[str, str]]
    """What a reward function gets in `prompts`: text, or messages where the record has messages."""
    columns: Fields
    replies: tuple[Message, ...]
    """The answer that the built-in rewards compare with. It may be empty."""
    dialogue: Conversation | None = None
    """The record as supervised training reads it, if it is messages that end in that answer."""

    def at(self, reply: int) -> "AskedRecord":
        """Ask instead for the earlier reply that starts at this message."""
        later = takewhile(lambda each: each.role == "assistant", self.conversation.messages[reply:])
        prompt = self.prompt if isinstance(self.prompt, str) else self.prompt[:reply]
        return AskedRecord(self.conversation.before(reply), prompt, self.columns, tuple(later))


class Prompt(NamedTuple):
    """A record that is ready to be answered and rewarded."""

    example: Example
    conversation: Conversation
    prompt: str | list[dict[str, str]]
    columns: Fields
    answer: ParsedReply | None
    tools: str
    """What to parse a reply with."""

    @property
    def origin(self) -> str:
        return self.conversation.origin


class Completion(NamedTuple):
    """A generated reply, as rewards see it."""

    prompt: Prompt
    ids: list[int]
    """The generated tokens, with the one that ended the reply."""
    stopped: bool
    text: str
    """All that the model wrote, its reasoning included."""
    parsed: ParsedReply


class RewardReader(PromptReader):
    """Reads prompts as `predict` does, except that a column called `prompt` wins, as it does in TRL."""

    def __init__(self, settings: ReadSettings, files: Sequence[DataFile]) -> None:
        """The `files` are those of one source."""
        super().__init__(settings)
        self._sampler = RecordSampler(files, settings)
        named, known, lone = self._layouts
        self._layouts = named, [*filter(_reads_prompt, known), *filter(_reads_prompt, lone), *known], lone
        self._asked: AskedRecord | None = None
        self.layouts: dict[PromptColumns, None] = {}

    def read_asked(self, file: DataFile) -> Iterator[AskedRecord | Omission]:
        for record in () if self._sampler.is_done else self.read_file(file):
            yield self._asked if record.conversation and self._asked else Omission(record.origin, record.problem, True)

    def _converted(self, records: Iterable[Record], convert: Any) -> Iterator[tuple[Fields, Record]]:
        return super()._converted(self._sampler.take(records, self.notes), convert)

    def _prompt(self, record: Record, row: Fields, match: Match) -> PromptRecord:
        read, layout = super()._prompt(record, row, match), match.layout
        if not (conversation := read.conversation):
            return read
        fields, values = match.fields(record.fields), row | record.fields
        prompt: str | list[dict[str, str]] = conversation.messages[-1].content
        if isinstance(layout, Messages) or is_message_list(fields[layout.required[0]]):
            roles = {"observation": "tool"}
            prompt = [{"role": roles.get(each.role, each.role), "content": each.text} for each in conversation.messages]
        if isinstance(layout, Columns):
            joined = tuple(name for name in (*layout.before, *layout.after) if name in fields)
            self.layouts[PromptColumns(prompt=layout.prompt, response=layout.response, joined=joined)] = None
        columns = {name: _plain(value) for name, value in values.items()}
        replies, dialogue = self._answer(layout, fields, values, conversation), None
        if isinstance(layout, Messages) and replies and replies == _reply(layout, fields, conversation):
            dialogue = layout.read(fields, {}, conversation.origin)
        self._asked = AskedRecord(conversation, prompt, columns, replies, dialogue)
        return read

    def _answer(self, layout: Layout, fields: Fields, values: Fields, asked: Conversation) -> tuple[Message, ...]:
        if self._settings.response_column:
            return _in_column(values, (self._settings.response_column,))
        if isinstance(rule := values.get("reward_model"), dict):  # verl's layout.
            values = rule | values
        return _in_column(values, _SHORT_ANSWERS) or _reply(layout, fields, asked) or _in_column(values, _OTHER_ANSWERS)


def _reads_prompt(layout: Layout) -> bool:
    return isinstance(layout, Columns) and layout.prompt == ("prompt",)


def _reply(layout: Layout, fields: Fields, asked: Conversation) -> tuple[Message, ...]:
    """The reply that supervised training would learn, if the record has one that it could read."""
    if not isinstance(layout, Columns | Messages) or (
        isinstance(layout, Columns) and fields.get(layout.response) is None
    ):
        return ()
    with suppress(BadRecord):
        later = layout.read(fields, {}, asked.origin).messages[len(asked.messages) :]
        return tuple(each for each in later if each.role == "assistant" and each.text.strip())
    return ()


def _in_column(values: Fields, names: tuple[str, ...]) -> tuple[Message, ...]:
    for value in (values[column] for name in names for column in spellings(name, list(values))):
        if is_message(value) or is_message_list(value):
            layout = Columns("answer", ("prompt",), "answer")
            return _reply(layout, {"prompt": "?", "answer": value}, Conversation((Message("user", "?"),)))
        if not isinstance(value, Unusable) and (text := cell_text(value)).strip():
            return (Message("assistant", str(text), trained=True),)
    return ()


def _plain(value: Any) -> Any:
    """A cell as the Python value that a reward function expects."""
    if isinstance(value, dict):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, Formatted):
        return value.value if value.is_quantity else value.text
    if isinstance(value, Unusable):
        return value.shown or None
    if isinstance(value, Number):
        with suppress(ValueError):
            return json.loads(value)
    return str(value) if isinstance(value, str) else value
