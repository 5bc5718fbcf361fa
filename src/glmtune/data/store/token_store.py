"""The token store of one `--data`: its examples, and the conversations that they came from."""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from glmtune.core.chat.columns import PromptColumns
from glmtune.core.chat.conversation import Call, Conversation, Judged, Message
from glmtune.core.chat.usage import PromptSettings
from glmtune.core.errors import BadRecord
from glmtune.core.example import Example
from glmtune.data.formats.records import Notes
from glmtune.data.preprocessing.judged_records import adapt_judged, encode_judged
from glmtune.data.preprocessing.record_tokenizer import Encoded, RecordTokenizer
from glmtune.data.preprocessing.special_tokens import ControlTokenCount
from glmtune.data.preprocessing.template_input import Adapted
from glmtune.data.report import Omission
from glmtune.data.schemas.conversations import Document, Item, ItemReader
from glmtune.data.settings import ReadSettings
from glmtune.data.sources import Source
from glmtune.data.store.building import OMISSIONS, chunks_of, omission_line, progress_bar, store_key, stored_omissions
from glmtune.data.store.cache import Info, cached
from glmtune.data.store.workers import in_order

# In tokens.bin an example is its ids, its targets, any positions but 0, 1, 2..., then its origin.
_EXAMPLE = np.dtype(
    [
        ("start", "<i8"),
        *((name, "<i4") for name in ("record", "length", "uncut_length", "bidirectional", "targets")),
        *(("positions_needed", "<i4"), ("highest_id", "<i4"), ("origin_bytes", "<u2")),
        *(("position_rows", "u1"), ("reply_cut", "u1"), ("is_desirable", "u1")),
    ]
)
# A plain text has no conversation, so its size is 0.
_RECORD = np.dtype([("start", "<i8"), ("size", "<i4"), ("altered", "<i4"), ("digest", "<u8"), ("prompt_digest", "<u8")])
_TOKENS, _EXAMPLES, _RECORDS, _CONVERSATIONS = "tokens.bin", "examples.bin", "records.bin", "conversations.jsonl"
_MESSAGE_FIELDS = [each.name for each in fields(Message)]


class TokenStore:
    def __init__(self, source: Source, tokenizer: RecordTokenizer, settings: ReadSettings) -> None:
        fitting = [value for name, value in vars(tokenizer).items() if name != "template"]
        key = store_key(source, tokenizer.template, settings, "examples", fitting)
        self._entry = cached(key, source.paths, partial(_build, source, tokenizer, settings))
        self.tokenizer = tokenizer
        self.group_size = 2 if settings.judged == "pairs" else 1
        self.has_labels = settings.judged == "labels"
        self.examples = self._entry.files[_EXAMPLES].view(_EXAMPLE)
        self.records = self._entry.files[_RECORDS].view(_RECORD)
        self.fingerprint: str = self._entry.info["fingerprint"]
        self.notes: list[list[Any]] = self._entry.info["notes"]
        usage = self._entry.info["usage"]
        self.usage = PromptSettings(**usage) if usage else None
        """None if the store has only plain text."""
        self.layouts = [
            PromptColumns(prompt=prompt, response=response, joined=joined)
            for prompt, response, joined in self._entry.info["layouts"]
        ]

    def example(self, index: int) -> Example:
        start, _, length, _, bidirectional, *_, origin_bytes, rows, _, is_desirable = self.examples.item(index)
        size = 4 * length * (2 + rows)
        data = self._entry.files[_TOKENS].read(start, size + origin_bytes)
        table = np.frombuffer(data, "<i4", size // 4).astype(np.int32).reshape(-1, length)
        positions = table[2:] if rows else np.arange(length, dtype=np.int32)[None]
        origin = data[size:].decode(errors="surrogatepass")
        return Example(table[0], table[1], positions, bidirectional, origin, reward=float(is_desirable))

    def conversation(self, record: int) -> Conversation:
        start, size, *_ = self.records.item(record)
        messages, *rest = json.loads(self._entry.files[_CONVERSATIONS].read(start, size))
        return Conversation(tuple(map(_message, messages)), *rest)

    def omissions(self) -> Iterator[tuple[int, Omission]]:
        return stored_omissions(self._entry)


def fingerprint_bytes(example: Example) -> bytes:
    """Return the bytes of an example's fingerprint. Resuming depends on them: never change them."""
    tokens = example.input_ids.astype("<i4").tobytes() + example.target_ids.astype("<i4").tobytes()
    return f"{len(example)} {example.bidirectional}".encode() + tokens + b"desirable" * bool(example.reward)


@dataclass
class _Chunk:
    """Part of a store, with offsets relative to its own start."""

    tokens: bytearray = field(default_factory=bytearray)
    conversations: bytearray = field(default_factory=bytearray)
    fingerprint_bytes: bytearray = field(default_factory=bytearray)
    examples: list[tuple[int, ...]] = field(default_factory=list)
    records: list[tuple[int, ...]] = field(default_factory=list)
    omissions: list[tuple[int, Omission]] = field(default_factory=list)
    warnings: list[tuple[str, str]] = field(default_factory=list)
    controls: ControlTokenCount = field(default_factory=ControlTokenCount)
    usage: PromptSettings | None = None

    def add_example(self, encoded: Encoded) -> None:
        example, origin = encoded.example, encoded.example.origin.encode(errors="surrogatepass")
        is_plain = np.array_equal(example.positions, np.arange(len(example))[None])
        self.examples.append(
            (
                *(len(self.tokens), len(self.records), len(example), encoded.uncut_length, example.bidirectional),
                *(example.target_count, example.positions_needed, int(example.input_ids.max()), len(origin)),
                *(0 if is_plain else len(example.positions), encoded.reply_cut, bool(example.reward)),
            )
        )
        for array in (example.input_ids, example.target_ids, *([] if is_plain else [example.positions])):
            self.tokens += array.astype("<i4").tobytes()
        self.tokens += origin
        self.fingerprint_bytes += fingerprint_bytes(example)

    def add_record(self, item: Conversation | Judged | Document, altered: int) -> None:
        """Store a record's conversation: of a pair, the chosen one."""
        judgement = ""
        if isinstance(item, Judged):
            judgement = repr([item.labels, *(each.messages for each in item.conversations[1:])])
            item = item.conversations[0]
        if isinstance(item, Document):
            line, content, prompt = b"", item.text, item.text
        else:
            messages = [[getattr(message, name) for name in _MESSAGE_FIELDS] for message in item.messages]
            stored = [messages, item.origin, item.template_kwargs, item.thinks]
            line = json.dumps(stored, ensure_ascii=False).encode(errors="surrogatepass") + b"\n"
            content, prompt = repr(messages) + judgement, repr(messages[:-1])
        self.records.append((len(self.conversations), len(line), altered, _digest(content), _digest(prompt)))
        self.conversations += line


def _build(source: Source, tokenizer: RecordTokenizer, settings: ReadSettings, folder: Path) -> Info:
    items, fingerprint, records_before = ItemReader(source.files, settings), hashlib.sha256(), 0
    warnings, controls, usage = Notes(), ControlTokenCount(), None
    work = partial(_tokenize, tokenizer)
    chunks = in_order(work, chunks_of(items, settings), settings.data_workers, items.share_done)
    with progress_bar(items.size) as show, closing(chunks), ExitStack() as stack:
        names = _TOKENS, _EXAMPLES, _RECORDS, _CONVERSATIONS, OMISSIONS
        files = {name: stack.enter_context((folder / name).open("wb")) for name in names}
        for chunk in chunks:
            examples, records = np.array(chunk.examples, _EXAMPLE), np.array(chunk.records, _RECORD)
            examples["start"] += files[_TOKENS].tell()
            examples["record"] += records_before
            records["start"] += files[_CONVERSATIONS].tell()
            files[_TOKENS].write(chunk.tokens)
            files[_EXAMPLES].write(examples.tobytes())
            files[_RECORDS].write(records.tobytes())
            files[_CONVERSATIONS].write(chunk.conversations)
            for record, omission in chunk.omissions:
                files[OMISSIONS].write(omission_line(record if record < 0 else records_before + record, omission))
            for warning, origin in chunk.warnings:
                warnings.count(warning, origin, logging.WARNING)
            controls.add(chunk.controls)
            usage = chunk.usage.shared_with(usage) if chunk.usage else usage
            fingerprint.update(chunk.fingerprint_bytes)
            records_before += len(records)
            show(items.share_done())
    notes = items.notes.lines() + warnings.lines() + controls.lines()
    layouts = [[*pair, sorted(joined)] for pair, joined in items.layouts.items()]
    found = {"notes": notes, "usage": usage and usage.model_dump(), "layouts": layouts}
    return {"fingerprint": fingerprint.hexdigest()[:16], **found}


def _tokenize(tokenizer: RecordTokenizer, items: list[Item]) -> _Chunk:
    chunk = _Chunk()
    for item in items:
        if isinstance(item, Omission):
            chunk.omissions.append((-1, item))
            continue
        altered = 0
        try:
            if isinstance(item, Document):
                results = [tokenizer.encode_text(item)]
            else:
                item, sides, results = _encode(tokenizer, item)
                altered = sum(1 for _ in tokenizer.alterations(sides[0].conversation))
                chunk.usage = sides[0].usage.shared_with(chunk.usage)
                warnings = dict.fromkeys(warning for side in sides for warning in side.warnings)
                chunk.warnings += [(warning, item.origin) for warning in warnings]
            chunk.controls.count(item, tokenizer.template)
        except BadRecord as error:
            results = [Omission(item.origin, str(error), is_bad=True)]
        for result in results:
            if isinstance(result, Omission):
                chunk.omissions.append((len(chunk.records), result))
            else:
                chunk.add_example(result)
        chunk.add_record(item, altered)
    return chunk


def _encode(
    tokenizer: RecordTokenizer, item: Conversation | Judged
) -> tuple[Conversation | Judged, list[Adapted], list[Encoded | Omission]]:
    """Return the record as adapted to the template, how each of its conversations was, and its examples."""
    if isinstance(item, Conversation):
        adapted = tokenizer.adapt(item)
        return adapted.conversation, [adapted], list(tokenizer.encode(adapted.conversation))
    sides = adapt_judged(tokenizer, item)
    item = Judged(tuple(side.conversation for side in sides), item.labels)
    encoded = encode_judged(tokenizer, item)
    return item, sides, [encoded] if isinstance(encoded, Omission) else [*encoded]


def _message(values: list[Any]) -> Message:
    named = dict(zip(_MESSAGE_FIELDS, values, strict=True))
    named["calls"] = tuple(Call(*call) for call in named["calls"])
    return Message(**named)


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
