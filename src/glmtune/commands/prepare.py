"""`glmtune prepare`: tokenize a corpus into Megatron's .bin and .idx files."""

import logging
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from glmtune.builders.data.settings import read_settings
from glmtune.builders.preflight import corpus_files
from glmtune.builders.setup import Setup
from glmtune.core.config.options import PrepareOptions
from glmtune.core.errors import InputError
from glmtune.core.storage.files import sync
from glmtune.data.formats.paired_files import TRAINING_SPLITS
from glmtune.data.pretraining.corpus import CorpusReader
from glmtune.data.pretraining.indexed import IndexedDataset, Writer
from glmtune.data.report import DataReport, Omission
from glmtune.data.sources import Source, find_source
from glmtune.data.store.building import log_notes, reporting_bad_records

log = logging.getLogger(__name__)


def run(options: PrepareOptions) -> dict[str, Any]:
    targets = corpus_files(options)
    prefix = targets[0].with_suffix("")
    sources, setup = [find_source(name, TRAINING_SPLITS, options.hub) for name in options.data], Setup(options)
    reader = CorpusReader(setup.template, setup.family.architecture.vocab_size, read_settings(options))
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".prepare-", prefix.parent) as scratch:
            partials = [Path(scratch, target.name) for target in targets]
            with reporting_bad_records(sources, reader.settings):
                result = _write(sources, reader, *partials)
            targets[1].unlink(missing_ok=True)  # A crash must not leave the old index beside the new tokens.
            for partial, target in zip(partials, targets, strict=True):
                sync(partial)
                partial.replace(target)
    except OSError as error:
        raise InputError(
            f"--output {prefix} cannot be written: {error.strerror}.", "Free some space, or choose another."
        ) from error
    log.info("Wrote %s and %s.", *targets)
    return result


def _write(sources: list[Source], reader: CorpusReader, tokens: Path, index: Path) -> dict[str, Any]:
    omissions: list[Omission] = []
    with tokens.open("wb") as file:
        writer = Writer(file, reader.vocab_size)
        for source in sources:
            log_notes(reader.write_text(source, writer, omissions.append))
            for prefix in source.prefixes:
                _copy(reader.from_prefix(prefix).indexed, writer)
    report = DataReport.of(omissions)
    for summary in report.skip_summaries():
        log.warning("%s", summary)
    if not writer.token_count:
        raise InputError(f"{sources[0].name} has no text to learn.", "Check that it was saved whole.")
    writer.write_index(index)
    return {"documents": writer.documents, "tokens": writer.token_count, "skipped": report.skipped_count}


def _copy(indexed: IndexedDataset, writer: Writer) -> None:
    for first, last in pairwise(map(int, indexed.boundaries)):
        sequences = [indexed.read(sequence) for sequence in range(first, last)]
        writer.add(np.concatenate([np.zeros(0, np.int32), *sequences]), list(map(len, sequences)), one_document=True)
