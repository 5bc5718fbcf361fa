"""Load a tokenized corpus from text files or Megatron's .bin and .idx."""

import errno
import hashlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from glmtune.core.chat.template import Template
from glmtune.core.errors import InputError
from glmtune.data.preprocessing.long_records import encode_documents
from glmtune.data.preprocessing.special_tokens import ControlTokenCount
from glmtune.data.pretraining.indexed import IndexedDataset, Writer
from glmtune.data.report import DataReport, Omission
from glmtune.data.schemas.conversations import Document, ItemReader
from glmtune.data.settings import ReadSettings
from glmtune.data.sources import Source
from glmtune.data.store import building
from glmtune.data.store.cache import Info, cached
from glmtune.data.store.mapped_file import BLOCK

log = logging.getLogger(__name__)

_MIN_CACHED_BYTES = 2**28
_TOKENS, _INDEX = "tokens.bin", "tokens.idx"


@dataclass(frozen=True)
class Corpus:
    indexed: IndexedDataset
    fingerprint: str
    omissions: list[Omission]


@dataclass(frozen=True)
class CorpusReader:
    template: Template
    vocab_size: int
    settings: ReadSettings

    def load(self, sources: Sequence[Source]) -> tuple[list[list[Corpus]], DataReport]:
        """Return each source's corpora, and the report of skipped records."""
        with building.reporting_bad_records(sources, self.settings):
            groups = [
                [*([self._from_text(source)] if source.files else []), *map(self.from_prefix, source.prefixes)]
                for source in sources
            ]
        report = DataReport.of(omission for group in groups for corpus in group for omission in corpus.omissions)
        if not self.settings.skip_bad_records:
            report.refuse_bad_records()
        return groups, report

    def from_prefix(self, prefix: str) -> Corpus:
        if self.settings.max_samples:
            raise InputError(f"--max-samples counts records, and {prefix} is a tokenized corpus.", "Use --split.")
        indexed, path = IndexedDataset.open(prefix), Path(f"{prefix}.bin")
        if indexed.tokens.size < _MIN_CACHED_BYTES:
            digest = self._scan(indexed, path)
        else:
            # Unlike the modification time, the time of the last change cannot be set back.
            status = path.stat()
            identity = [str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
            key = ["scan", identity, indexed.dtype.str, self.vocab_size]
            digest = cached(key, [], lambda _: {"digest": self._scan(indexed, path)}).info["digest"]
        log.info("%s: %d documents (Megatron, %s).", prefix, len(indexed.boundaries) - 1, indexed.dtype.name)
        return Corpus(indexed, _fingerprint(indexed, digest), [])

    def write_text(self, source: Source, writer: Writer, omit: Callable[[Omission], object]) -> list[tuple[int, str]]:
        """Tokenize a source into `writer`, and return the notes on its files."""
        items, form = ItemReader(source.files, self.settings), self.template.text_format
        controls = ControlTokenCount()
        with building.progress_bar(items.size) as show:
            for chunk in building.chunks_of(items, self.settings):
                documents = [item for item in chunk if isinstance(item, Document)]
                encoded = encode_documents(self.template, [document.text for document in documents])
                for document in documents:
                    controls.count(document, self.template)
                for omission in (item for item in chunk if isinstance(item, Omission)):
                    omit(omission)
                framed = list(map(form.around, encoded))
                tokens = np.fromiter(chain.from_iterable(framed), np.int32)
                if tokens.max(initial=0) >= self.vocab_size:
                    first = next(at for at, ids in enumerate(framed) if max(ids) >= self.vocab_size)
                    raise self._outside(f"The tokenizer gives {documents[first].origin}", max(framed[first]))
                writer.add(tokens, list(map(len, framed)))
                show(items.share_done())
        return items.notes.lines() + controls.lines()

    def _from_text(self, source: Source) -> Corpus:
        key = building.store_key(source, self.template, self.settings, "documents", self.vocab_size)
        entry = cached(key, source.paths, partial(self._build, source))
        building.log_notes(entry.info["notes"])
        indexed = IndexedDataset(source.name, entry.files[_INDEX], entry.files[_TOKENS])
        omissions = [omission for _, omission in building.stored_omissions(entry)]
        return Corpus(indexed, _fingerprint(indexed, entry.info["digest"]), omissions)

    def _build(self, source: Source, folder: Path) -> Info:
        with (folder / _TOKENS).open("wb") as tokens, (folder / building.OMISSIONS).open("wb") as omissions:
            writer = Writer(tokens, self.vocab_size)
            notes = self.write_text(source, writer, lambda each: omissions.write(building.omission_line(-1, each)))
        writer.write_index(folder / _INDEX)
        return {"notes": notes, "digest": self._scan(IndexedDataset.open(str(folder / "tokens")), folder / _TOKENS)}

    def _scan(self, indexed: IndexedDataset, path: Path) -> str:
        """Check every id, and return their digest."""
        digest, width = hashlib.sha256(), indexed.dtype.itemsize
        with building.progress_bar(indexed.tokens.size // 256) as show:  # About 256 times faster than tokenizing.
            for start, block in _blocks(path):
                ids = np.frombuffer(block, indexed.dtype, len(block) // width)
                is_whole = indexed.dtype.kind != "f" or bool((ids == np.floor(ids)).all())
                if not (is_whole and ids.min(initial=0) >= 0 and int(ids.max(initial=0)) < self.vocab_size):
                    at = int(((ids < 0) | (ids >= self.vocab_size) | (ids != np.floor(ids))).argmax())
                    raise self._outside(f"{indexed.name}.bin has, at byte {start + at * width},", ids[at])
                if ids.any():  # So that holes and written zeros agree.
                    digest.update(start.to_bytes(8) + hashlib.sha256(block).digest())
                show((start + len(block)) / indexed.tokens.size)
        return digest.hexdigest()

    def _outside(self, where: str, token: object) -> InputError:
        return InputError(
            f"{where} the id {token}, outside the model's vocabulary of {self.vocab_size} ids.",
            "Tokenize the text with the tokenizer that belongs to these weights, as glmtune prepare does.",
        )


def _blocks(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yield each block with its offset, skipping a sparse file's holes."""
    with path.open("rb", buffering=0) as file:
        start, size = 0, file.seek(0, os.SEEK_END)
        while start < size:
            try:
                start = file.seek(start, getattr(os, "SEEK_DATA", os.SEEK_SET)) // BLOCK * BLOCK
            except OSError as error:
                if error.errno == errno.ENXIO:  # Only a hole is left. Other errors mean that it cannot tell.
                    return
            file.seek(start)
            yield start, file.read(BLOCK)
            start += BLOCK


def _fingerprint(indexed: IndexedDataset, tokens_digest: str) -> str:
    digest = hashlib.sha256(f"{tokens_digest} {indexed.dtype.str} {len(indexed.lengths)}".encode())
    for part in (indexed.lengths, indexed.pointers, indexed.boundaries):
        digest.update(part.view(np.uint8).data)
    return digest.hexdigest()
