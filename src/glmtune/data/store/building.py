"""Shared steps of building a store: its key, chunks, progress and skipped records."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from glmtune.core.chat.conversation import Conversation, Judged
from glmtune.core.chat.template import Template
from glmtune.core.config.user_code import source_digest
from glmtune.core.errors import InputError
from glmtune.core.system.progress import Progress
from glmtune.data.report import DataReport, Omission
from glmtune.data.schemas.conversations import Document, Item, ItemReader
from glmtune.data.settings import ReadSettings
from glmtune.data.sources import Source
from glmtune.data.store.cache import Entry

log = logging.getLogger(__name__)

OMISSIONS = "omissions.jsonl"
_CHUNK_RECORDS, _CHUNK_CHARACTERS = 1000, 2**20
_MIN_BAR_BYTES = 2**20


class _BadRecordFound(Exception):
    pass


@contextmanager
def reporting_bad_records(sources: Sequence[Source], settings: ReadSettings) -> Iterator[None]:
    """When `chunks_of` stops at a bad record, raise an error that counts the bad records of all files."""
    try:
        yield
    except _BadRecordFound:
        check_records(sources, settings)
        raise InputError("The data changed while it was read.", "Start again.") from None


@contextmanager
def progress_bar(size: int) -> Iterator[Callable[[float], None]]:
    """Yield a function that shows the fraction done of `size` bytes."""
    if size < _MIN_BAR_BYTES:
        yield lambda share: None
        return
    shown = 0

    def show(share: float) -> None:
        nonlocal shown
        if (percent := min(max(int(100 * share), 1), 99)) > shown:
            progress.update(shown := percent)

    with Progress("reading data, %", 100) as progress:
        yield show
        progress.update(100)


def store_key(source: Source, template: Template, settings: ReadSettings, *more: Any) -> list[Any]:
    names = [(file.name, repr(file.entry)) for file in source.files]  # A store holds each record's file and line.
    converter = settings.converter and source_digest(settings.converter)
    return [names, template.fingerprint(), repr(settings), converter, *more]


def chunks_of(items: Iterable[Item], settings: ReadSettings) -> Iterator[list[Item]]:
    chunk: list[Item] = []
    size = 0
    for item in items:
        if isinstance(item, Document):
            size += len(item.text)
        elif isinstance(item, Conversation | Judged):
            sides = item.conversations if isinstance(item, Judged) else [item]
            size += sum(len(message.content) + len(message.reasoning) for side in sides for message in side.messages)
        elif item.is_bad and not settings.skip_bad_records:
            raise _BadRecordFound
        chunk.append(item)
        if len(chunk) >= _CHUNK_RECORDS or size >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def check_records(sources: Sequence[Source], settings: ReadSettings) -> int:
    """Validate records without tokenizing, and count the good ones."""
    good, bad = 0, []
    for item in (item for source in sources for item in ItemReader(source.files, settings)):
        if not isinstance(item, Omission):
            good += 1
        elif item.is_bad:
            bad.append(item)
    if not settings.skip_bad_records:
        DataReport.of(bad).refuse_bad_records()
    return good


def omission_line(record: int, omission: Omission) -> bytes:
    """Serialize a skipped record. `record` is its index in the store, or -1."""
    return json.dumps([record, *omission]).encode() + b"\n"


def stored_omissions(entry: Entry) -> Iterator[tuple[int, Omission]]:
    rest = b""
    for block in entry.files[OMISSIONS].blocks():
        *lines, rest = (rest + block).split(b"\n")
        for record, *omission in map(json.loads, lines):
            yield record, Omission(*omission)


def log_notes(notes: Iterable[Sequence[Any]]) -> None:
    for level, text in notes:
        log.log(level, "%s", text)
