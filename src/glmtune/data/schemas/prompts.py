"""Read records as prompts to answer. Each keeps its row, whether it can be used or not."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from glmtune.core.chat.conversation import Conversation
from glmtune.core.errors import BadRecord, first_few
from glmtune.core.storage.cells import Column
from glmtune.data.dataset_info.mapping import EntryMapper
from glmtune.data.formats.readers import read_records
from glmtune.data.formats.records import AmbiguousCell, DataFile, Fields, Notes, ReadContext, Record
from glmtune.data.report import Omission
from glmtune.data.schemas.columns import LayoutDetector, Match, spellings
from glmtune.data.schemas.conversations import RECORDS_SEARCHED
from glmtune.data.schemas.converter import Converter
from glmtune.data.schemas.known_layouts import candidate_layouts, prompt_layouts
from glmtune.data.schemas.layouts import Columns, Layout
from glmtune.data.schemas.media import check_media
from glmtune.data.schemas.preferences.known import holds_its_replies, pair_prompt_layouts
from glmtune.data.schemas.preferences.layouts import prompt_layout
from glmtune.data.schemas.unknown_layouts import unknown_layout, unmatched
from glmtune.data.schemas.unused_fields import warn_of_left_out
from glmtune.data.settings import ReadSettings

_Convert = Callable[[Record], list[Record] | Omission]


class PromptRecord(NamedTuple):
    origin: str
    row: Fields
    """Every value of the record, as it was."""
    conversation: Conversation | None = None
    """What the model is to answer, without any reply that the record has."""
    problem: str = ""
    """Why there is no conversation."""


class _Detector:
    """Finds the prompts of one file."""

    def __init__(
        self, layouts: tuple[list[Layout], list[Layout], list[Layout]], pairs: list[Layout], name: str
    ) -> None:
        self._tiers = [LayoutDetector(each, name) for each in (pairs, *layouts)]
        self.first: Match | None = None

    def is_header(self, names: Iterable[str]) -> bool:
        return any(tier.by_names(tuple(names)) for tier in self._tiers)

    def find(self, fields: Fields) -> Match | None:
        pairs, named, known, lone = self._tiers
        if (match := pairs.find(fields)[0]) and holds_its_replies(match, fields, self.first):
            self.first = self.first or match
            return match
        match = named.find(fields)[0]
        if not match or any(fields[match.columns[name]] is None for name in match.layout.required):
            # A table that merges two layouts has nulls in the other one's columns.
            match = known.find(fields)[0] or match
        if not match and (match := lone.by_names(tuple(fields))) and self.first:
            # What is left of a record that lacks its prompt, such as its `source`, is not a prompt.
            match = None if match.layout.required[0] in map(str.casefold, self.first.unused) else match
        self.first = self.first or match
        return match


class PromptReader:
    """Reads the prompts of files, or of records in memory, and collects their columns."""

    def __init__(self, settings: ReadSettings) -> None:
        self._settings, self._layouts = settings, prompt_layouts(settings)
        self._pairs = pair_prompt_layouts(settings)
        self.notes = Notes()
        self.columns: dict[str, Column] = {}
        self.share_done: Callable[[], float] = lambda: 0.0
        """Returns the fraction read of the current file."""
        self._convert = Converter(settings.converter, self.notes) if settings.converter else None

    def read_file(self, file: DataFile) -> Iterator[PromptRecord]:
        detector, whole = (
            _Detector(self._layouts, self._pairs, file.name),
            LayoutDetector(candidate_layouts(self._settings), file.name),
        )
        reading = ReadContext.of(file, self._settings, whole.has_replies, self.notes)
        reading.is_prompt_header = detector.is_header
        self.share_done = lambda: reading.share_done()
        convert: _Convert | None = self._convert
        if file.entry:
            detector = _Detector(prompt_layouts(self._settings.without_columns()), [], file.name)
            convert = EntryMapper(file.entry, reading).convert
        for each in self._read(self._converted(read_records(reading), convert), file.name, detector):
            self._add_columns(each.row, reading.columns)
            yield each

    def read_records(self, records: Iterable[Record], name: str) -> Iterator[PromptRecord]:
        for each in self._read(
            self._converted(records, self._convert), name, _Detector(self._layouts, self._pairs, name)
        ):
            self._add_columns(each.row, {})
            yield each

    def _add_columns(self, row: Fields, described: dict[str, Column]) -> None:
        for name in chain(described, row):
            column = described.get(name) or Column(name)
            if self.columns.setdefault(name, column) != column:  # Its type differs between files.
                self.columns[name] = Column(column.heading)

    def _read(self, records: Iterable[tuple[Fields, Record]], name: str, detector: _Detector) -> Iterator[PromptRecord]:
        waiting: list[tuple[Fields, Record]] = []  # What a record lacks is known only once another shows the layout.
        for row, record in records:
            is_first, match = not detector.first, detector.find(record.fields)
            if not match:
                waiting.append((row, record))
            if not detector.first:
                if len(waiting) >= RECORDS_SEARCHED:
                    break
                continue
            for its_row, each in waiting:
                yield PromptRecord(each.origin, its_row, problem=unmatched(each, detector.first).cause)
            waiting.clear()
            if match:
                if is_first:
                    self._describe(match, name)
                yield self._prompt(record, row, match)
        if not detector.first:
            raise unknown_layout(name, [record for _, record in waiting], self._settings, needs_reply=False)

    def _converted(self, records: Iterable[Record], convert: _Convert | None) -> Iterator[tuple[Fields, Record]]:
        for record in records:
            row = record.stored or record.fields or ({} if record.bare is None else {"value": record.bare})
            converted = convert(record) if convert else [record]
            if isinstance(converted, Omission):
                converted = [Record(record.origin, {}, converted.cause)]
            if len(converted) > 1:
                self.notes.count("The converter gives several records, so the row is repeated for each", record.origin)
            yield from ((row, each) for each in converted)

    def _prompt(self, record: Record, row: Fields, match: Match) -> PromptRecord:
        origin, fields = record.origin, match.fields(record.fields)
        left_out = {name: record.fields[name] for name in match.unused}
        is_named = match.layout in self._layouts[0]
        try:
            read = match.layout.read_prompt(fields, left_out, origin)
            check_media(left_out, read, record.fields | fields, is_named, self.notes)
        except BadRecord as error:
            return PromptRecord(origin, row, problem=str(error))
        asked = [message for message in read.messages if message.role == "user"]
        if not asked or not (asked[-1].content.strip() or read.messages[-1].role == "observation"):
            return PromptRecord(origin, row, problem="an empty prompt")
        if not is_named:
            warn_of_left_out(left_out, read, [*record.fields, *fields], self.notes, kinds=("question", "switch"))
        for value in fields.values():
            if isinstance(value, AmbiguousCell):
                self.notes.count(value.warning, origin, logging.WARNING)
        context = tuple(replace(each, trained=False) if each.trained else each for each in read.messages)
        return PromptRecord(origin, row, replace(read, messages=context))

    def _describe(self, match: Match, name: str) -> None:
        """Say which columns make the prompt, and warn if training had more of them."""
        layout, trained = prompt_layout(match.layout) or match.layout, self._settings.trained
        parts = (*layout.before, *layout.prompt, *layout.after) if isinstance(layout, Columns) else layout.required
        used = [match.columns[part] for part in parts if part in match.columns]
        self.notes.say(f"{name}: the prompt is read from {first_few(map(repr, used), 8)}.")
        if self._settings.prompt_column or not trained or len(trained.layouts) != 1:
            return
        [pair] = trained.layouts
        missing = [column for column in (*pair.prompt, *pair.joined) if not spellings(column, used)]
        if missing and len(missing) < len(pair.prompt) + len(pair.joined):
            what = f"The prompts of training also had {first_few(map(repr, missing))}, which these lack"
            self.notes.count(what, name, logging.WARNING, "The replies may be worse for it.")
