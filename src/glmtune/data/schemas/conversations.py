"""Read data files, a record at a time, into conversations and documents."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from glmtune.core.chat.conversation import Conversation, Judged
from glmtune.core.errors import BadRecord, InputError, first_few, nearest
from glmtune.data.dataset_info.mapping import EntryMapper
from glmtune.data.dataset_info.sampling import RecordSampler
from glmtune.data.formats.readers import read_records
from glmtune.data.formats.records import AmbiguousCell, DataFile, Fields, Notes, ReadContext, Record
from glmtune.data.formats.tables import DECOMPOSED
from glmtune.data.formats.text_files import open_bytes
from glmtune.data.report import Omission
from glmtune.data.schemas.columns import LayoutDetector, Match
from glmtune.data.schemas.converter import Converter
from glmtune.data.schemas.known_layouts import candidate_layouts
from glmtune.data.schemas.layouts import Columns, Layout
from glmtune.data.schemas.media import check_media
from glmtune.data.schemas.preferences.known import holds_its_replies, preference_layouts
from glmtune.data.schemas.preferences.layouts import prompt_layout
from glmtune.data.schemas.preferences.other_tasks import FOR_PAIRS, OtherTasks
from glmtune.data.schemas.unknown_layouts import unknown_layout, unmatched
from glmtune.data.schemas.unused_fields import warn_of_left_out
from glmtune.data.settings import ReadSettings

RECORDS_SEARCHED = 1000
_INVISIBLE = re.compile(r"[\x00-\x08\x0e-\x1f\xa0\u200b\ufeff]")


class Document(NamedTuple):
    origin: str
    text: str


Item = Conversation | Judged | Document | Omission
"""What a record becomes. A conversation ends in a trained reply."""


@dataclass
class _Found:
    records: int = 0
    layouts: dict[str, None] = field(default_factory=dict)
    unused: dict[str, None] = field(default_factory=dict)
    has_reasoning: bool = False
    second_replies: set[str | None] = field(default_factory=set)
    """Of each supervised record, the column that may hold a rejected reply."""


class ItemReader:
    """A single pass over the items of one data set's files."""

    def __init__(self, files: Sequence[DataFile], settings: ReadSettings) -> None:
        self._files, self._settings = files, settings
        self._candidates, self._others = task_layouts(settings), OtherTasks(settings)
        self.notes = Notes()
        self.layouts: dict[tuple[tuple[str, ...], str], set[str]] = {}
        """The optional columns that were joined to the prompt, for each pair of prompt and reply columns found."""
        self._convert = Converter(settings.converter, self.notes) if settings.converter else None
        self._sampler = RecordSampler(files, settings)
        self._sizes = [_size(file) for file in files]
        self.size = sum(self._sizes)
        self._current: tuple[int, ReadContext] | None = None

    def share_done(self) -> float:
        if self._current is None or not self.size:
            return 0.0
        number, reading = self._current
        return (sum(self._sizes[:number]) + self._sizes[number] * reading.share_done()) / self.size

    def __iter__(self) -> Iterator[Item]:
        for number, file in enumerate(self._files):
            if self._sampler.is_done:
                return
            candidates = task_layouts(self._settings.without_columns()) if file.entry else self._candidates
            detector = LayoutDetector(candidates, file.name)
            reading = ReadContext.of(file, self._settings, partial(_is_header, detector, self._others), self.notes)
            self._current = number, reading
            yield from self._read_file(reading, detector)

    def _read_file(self, reading: ReadContext, detector: LayoutDetector) -> Iterator[Item]:
        found, first, omitted = _Found(), None, 0
        waiting: list[Record] = []  # What a record lacks is known only once another has shown the layout.
        for record in self._records(reading):
            found.records += 1
            if isinstance(record, Omission):
                omitted += 1
                yield record
                continue
            match = self._match(record, detector, first, found)
            first = first or match
            if not match:
                waiting.append(record)
            if not first:
                if len(waiting) >= RECORDS_SEARCHED:
                    break
                continue
            while waiting:
                yield unmatched(waiting.pop(0), first)
            if match:
                found.layouts[match.layout.name] = None
                yield self._item(record, match, found, reading.is_table)
        if not first and (waiting or not (omitted or self._sampler.is_active)):
            raise unknown_layout(reading.name, waiting, self._settings, refusal=self._others.refusal)
        if first:
            self._check_reasoning_column(reading.name, found)
            if found.second_replies and None not in found.second_replies:
                what = f"This looks like preference data, with a rejected reply in {found.second_replies.pop()!r}"
                self.notes.count(what, reading.name, logging.WARNING, FOR_PAIRS)
            columns = f" Columns not used: {first_few(found.unused, 8)}." if found.unused else ""
            self.notes.say(f"{reading.name}: {found.records} records ({' and '.join(found.layouts)}).{columns}")

    def _match(self, record: Record, detector: LayoutDetector, first: Match | None, found: _Found) -> Match | None:
        match, is_preference = detector.find(record.fields)
        if self._settings.judged:
            # A null may have made a layout win that the values rule out. The first one then reports the null.
            matches = filter(None, (match, detector.by_names(tuple(record.fields))))
            return next((each for each in matches if holds_its_replies(each, record.fields, first)), None)
        if self._are_columns_chosen(match):
            return match
        if is_preference and (refusal := self._others.refusal(record, is_preference)):
            raise refusal
        if match and self._settings.is_sft:
            found.second_replies.add(self._others.second_reply(record.fields))
            if column := self._others.negative_label(record.fields):
                what = f"A reply is learnt although its {column!r} is negative"
                self.notes.count(what, record.origin, logging.WARNING, "If this is preference data, use --task kto.")
        return match

    def _records(self, reading: ReadContext) -> Iterator[Record | Omission]:
        records = self._sampler.take(read_records(reading), self.notes)
        if reading.entry:
            yield from EntryMapper(reading.entry, reading).map(records)
            return
        for record in records:
            if not self._convert:
                yield record
                continue
            self._note_ambiguous(record.fields, record.origin)
            converted = self._convert(record)
            yield from [converted] if isinstance(converted, Omission) else converted

    def _item(self, record: Record, match: Match, found: _Found, in_table: bool) -> Item:
        origin, fields = record.origin, match.fields(record.fields)
        left_out = {name: record.fields[name] for name in match.unused}
        found.has_reasoning |= self._settings.reasoning_column in fields
        try:
            read = match.layout.read(fields, left_out, origin)
            if not isinstance(read, str):
                asked = read.conversations[0] if isinstance(read, Judged) else read
                check_media(left_out, asked, record.fields | fields, self._are_columns_chosen(match), self.notes)
        except BadRecord as error:
            return Omission(origin, str(error), is_bad=True)
        found.unused |= dict.fromkeys(left_out)
        if isinstance(layout := prompt_layout(match.layout), Columns):
            joined = self.layouts.setdefault((layout.prompt, layout.response), set())
            joined.update(name for name in (*layout.before, *layout.after) if fields.get(name))
        if in_table and not self._convert:
            self._note_ambiguous(fields, origin)
        if isinstance(read, str):
            return Document(origin, read) if read and not read.isspace() else Omission(origin, "no text")
        if isinstance(read, Judged):
            return self._judged(read, left_out, [*record.fields, *fields], found, in_table)
        whole = self._with_opening_as_context(read)
        if not found.has_reasoning and self._settings.reasoning_column:
            found.has_reasoning = any(each.reasoning for each in whole.messages)
        warn_of_left_out(left_out, whole, [*record.fields, *fields], self.notes)
        return self._checked(whole, in_table)

    def _judged(self, read: Judged, left_out: Fields, columns: list[str], found: _Found, in_table: bool) -> Item:
        """Check each reply as a supervised record's. If either is skipped, so is the pair."""
        everything = tuple(message for each in read.conversations for message in each.messages)
        found.has_reasoning |= any(message.reasoning for message in everything)
        option = "--chosen-column" if len(read.conversations) > 1 else "--response-column"
        warn_of_left_out(left_out, Conversation(everything, read.origin), columns, self.notes, reply_option=option)
        sides = []
        for conversation in read.conversations:
            if isinstance(side := self._checked(conversation, in_table), Omission):
                return side
            if not any(message.role == "user" for message in side.messages[: side.trained_indices[0]]):
                return Omission(read.origin, "has no question before its reply", is_bad=True)
            sides.append(side)
        if len(sides) > 1 and sides[0] == sides[1]:
            return Omission(read.origin, "its replies are equal")
        if len(sides) > 1 and self._settings.judged == "labels":
            self.notes.count("A pair is read as a desirable and an undesirable example", read.origin)
        return Judged(tuple(sides), read.labels)

    def _checked(self, whole: Conversation, in_table: bool) -> Conversation | Omission:
        origin = whole.origin
        if not (trained := whole.trained_indices):
            return Omission(origin, "no reply, or an empty one")
        if trained[-1] + 1 < len(whole.messages):
            self.notes.count("Messages after the last trained reply are not used", origin)
            whole = whole.before(trained[-1] + 1)
        if any(message.role == "user" and not message.content.strip() for message in whole.messages):
            if in_table:  # A row of totals or units.
                return Omission(origin, "an empty prompt")
            self.notes.count("A prompt is empty, and its reply is still trained on", origin, logging.WARNING)
        self._note_invisible(whole)
        return whole.only_reply(trained[-1]) if self._settings.mask_history else whole

    def _are_columns_chosen(self, match: Match | None) -> bool:
        """Whether the user has named the column to learn, now or in the training of the result in use."""
        settings, trained = self._settings, self._settings.trained
        remembered = {trained.response_column, trained.text_column} if trained else set()
        named = settings.response_column or settings.text_column or settings.chosen_column
        return bool(named or (match and remembered & {*match.columns}))

    def _with_opening_as_context(self, conversation: Conversation) -> Conversation:
        """Stop training on replies before the first question, such as greetings."""
        messages = conversation.messages
        if messages and messages[0].role == "user":
            return conversation
        asked = next((index for index, message in enumerate(messages) if message.role == "user"), 0)
        if not any(message.trained for message in messages[:asked]):
            return conversation
        self.notes.count("A reply before the first question is context, and is not trained on", conversation.origin)
        opening = (replace(message, trained=False) for message in messages[:asked])
        return replace(conversation, messages=(*opening, *messages[asked:]))

    def _check_reasoning_column(self, name: str, found: _Found) -> None:
        if not (column := self._settings.reasoning_column) or found.has_reasoning:
            return
        likely = nearest(column, list(found.unused)[:200])
        if self._settings.requires_reasoning_column and len(self._files) == 1:
            remedy = f"Did you mean {likely!r}?" if likely else "Name another with --reasoning-column."
            raise InputError(f"{name} has no column {column!r} beside those of its prompt and reply.", remedy)
        remedy = f"Did you mean {likely!r}?" if likely else ""
        self.notes.count(f"No record has the --reasoning-column {column!r}", name, logging.WARNING, remedy)

    def _note_ambiguous(self, fields: Fields, origin: str) -> None:
        for value in fields.values():
            if isinstance(value, AmbiguousCell):
                self.notes.count(value.warning, origin, logging.WARNING, value.remedy)

    def _note_invisible(self, conversation: Conversation) -> None:
        """Note invisible characters that change the tokens."""
        texts, origin = [message.content for message in conversation.messages], conversation.origin
        for text in texts:
            if text.strip(" ") != text:
                self.notes.count("Spaces around a text are kept", origin)
                break
        joined = "".join(texts)
        if not joined.replace("\n", "").isprintable() and _INVISIBLE.search(joined):  # The first test is quicker.
            self.notes.count("No-break spaces and other invisible characters are kept", origin)
        if not joined.isascii() and DECOMPOSED.search(joined):
            self.notes.count("Accents stored apart from their letters (NFD) are kept so", origin)


def task_layouts(settings: ReadSettings) -> list[Layout]:
    return preference_layouts(settings) if settings.judged else candidate_layouts(settings)


def _is_header(detector: LayoutDetector, others: OtherTasks, columns: Sequence[str]) -> bool:
    """A table for another task has a header too, by which the error names that task."""
    return detector.is_header(columns) or others.is_header(tuple(columns))


def _size(file: DataFile) -> int:
    with open_bytes(file.path) as opened:
        return opened.seek(0, 2)
