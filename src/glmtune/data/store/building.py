"""What the stores of examples and of documents share: their key, and the way that records reach them."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from glmtune.core.chat.conversation import Conversation
from glmtune.core.chat.template import Template
from glmtune.core.config.options.data import FileOptions
from glmtune.core.config.user_code import source_digest
from glmtune.data.report import DataReport, Omission
from glmtune.data.schemas.conversations import Document, Item, Items
from glmtune.data.sources import Source
from glmtune.data.store.cache import Entry

log = logging.getLogger(__name__)

Meter = Callable[[int], AbstractContextManager[Callable[[float], None]]]
"""For files of so many bytes, something that shows the share that is done."""

OMISSIONS = "omissions.jsonl"
_RECORDS_A_CHUNK, _CHARACTERS_A_CHUNK = 1000, 2**20


class Unreadable(Exception):
    """A record is bad and must not be skipped, so tokenising the rest would be wasted."""


def store_settings(source: Source, template: Template, options: FileOptions, *more: Any) -> list[Any]:
    """Names are among them because a store holds each record's place."""
    names = {*FileOptions.model_fields, "reasoning_column"} - {"data", "skip_bad_records"}
    reading = options.model_dump(include=names)
    reading["converter_source"] = options.converter and source_digest(options.converter)
    return [[file.name for file in source.files], template.fingerprint(), sorted(reading.items()), *more]


def chunks_of(items: Iterable[Item], options: FileOptions) -> Iterator[list[Item]]:
    chunk: list[Item] = []
    size = 0
    for item in items:
        if isinstance(item, Document):
            size += len(item.text)
        elif isinstance(item, Conversation):
            size += sum(len(message.content) + len(message.reasoning) for message in item.messages)
        elif item.is_bad and not options.skip_bad_records:
            raise Unreadable
        chunk.append(item)
        if len(chunk) >= _RECORDS_A_CHUNK or size >= _CHARACTERS_A_CHUNK:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def check_records(sources: Sequence[Source], options: FileOptions) -> int:
    """Without tokenising. Returns the number of good ones."""
    good, bad = 0, []
    for item in Items([file for source in sources for file in source.files], options):
        if not isinstance(item, Omission):
            good += 1
        elif item.is_bad:
            bad.append(item)
    if not options.skip_bad_records:
        DataReport.of(bad).refuse_bad_records()
    return good


def omission_line(record: int, omission: Omission) -> bytes:
    """`record` is its number in the store, or -1 if it did not get that far."""
    return json.dumps([record, *omission]).encode() + b"\n"


def stored_omissions(entry: Entry) -> Iterator[tuple[int, Omission]]:
    rest = b""
    for block in entry.files[OMISSIONS].blocks():
        *lines, rest = (rest + block).split(b"\n")
        for record, *omission in map(json.loads, lines):
            yield record, Omission(*omission)


def announce(notes: Iterable[Sequence[Any]]) -> None:
    for level, text in notes:
        log.log(level, "%s", text)
