"""`glmtune predict`: answer each record of a file, and write a copy of it with the predictions."""

import logging
import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from glmtune.builders.data.prompts import Prompts
from glmtune.builders.data.settings import read_settings
from glmtune.builders.hardware import managing_memory
from glmtune.builders.planner import fit
from glmtune.builders.preflight import predictions_file
from glmtune.builders.setup import Setup
from glmtune.core.config.options import RECIPE, PredictOptions
from glmtune.core.errors import InputError, RunError, Stopped
from glmtune.core.storage.checksums import json_checksum
from glmtune.core.storage.spool import Spool
from glmtune.core.storage.table_formats import Columns
from glmtune.core.system.progress import Progress
from glmtune.data.formats.paired_files import SCORING_SPLITS
from glmtune.data.formats.records import DataFile
from glmtune.data.schemas.prompts import PromptReader, PromptRecord
from glmtune.data.sources import find_source
from glmtune.data.store.building import progress_bar
from glmtune.generation.sampling import warn_of_unused_options
from glmtune.prediction.constraint import AllowedAnswers, allowed_answers, constraint_for
from glmtune.prediction.journal import Header
from glmtune.prediction.output import OutputFile
from glmtune.prediction.predictor import NumberedAnswer, Predictor

log = logging.getLogger(__name__)

_LESS_MEMORY = "Give a lower --memory-limit or --batch-size. The same --output resumes."


def run(options: PredictOptions) -> dict[str, Any]:
    warn_of_unused_options(options)
    output = OutputFile(predictions_file(options), options.overwrite)
    files = data_files(options, output)
    try:
        with output.locked(), output.spool() as spool, managing_memory(options, _LESS_MEMORY):
            return _predict(options, files, output, spool)
    except KeyboardInterrupt:
        if not output.journal.path.exists():
            raise
        raise Stopped(f"Stopped, with {output.path} unfinished.", "The same command resumes.", signal.SIGINT) from None


def _predict(
    options: PredictOptions, files: list[DataFile], output: OutputFile, spool: Spool[PromptRecord]
) -> dict[str, Any]:
    earlier = output.journal.header()
    started = earlier.started if earlier else date.today()
    setup = Setup(options, started)
    allowed = allowed_answers(options, setup.labels)
    prompts = Prompts(setup, options, spool)
    predictor = Predictor(
        setup.template, prompts.encode, options, setup.position_limit, constraint_for(allowed, setup.template)
    )
    with output.table.explaining_failures():
        columns = read_prompts(files, PromptReader(read_settings(options, setup.columns)), prompts)
    output.table.check_holds(len(spool), len(columns) + 1)
    generation = prompts.generation
    job = setup.job(generation=generation)
    fitted = None if setup.family.folder.has_weights_here else fit(job, options, options.dtype)  # Before the download.
    header = Header(started=started, job=_what_decides_the_answers(options, setup, prompts, allowed))

    def result(counts: dict[str, Any], resumed: int, tokens: int, seconds: float) -> dict[str, Any]:
        work = {"resumed": resumed, "generated_tokens": tokens, "generate_seconds": seconds}
        return {"output": str(output.path), **counts, "truncated": len(prompts.truncated), **work}

    if counts := output.finished(header.job):
        log.info("%s is finished already. --overwrite makes it again.", output.path)
        return result(counts, prompts.usable, 0, 0.0)

    resumes, is_done = output.check(header.job, spool, columns), np.zeros(len(spool), dtype=np.bool_)
    for number, _ in output.journal if resumes else ():
        is_done[number : number + 1] = True
    if resumed := int(is_done.sum()):
        log.info("Resuming: %d of %d records have their answers.", resumed, prompts.usable)
    fitted = fitted or fit(job, options, options.dtype)
    model = setup.load(fitted.plan)
    began, tokens = time.perf_counter(), 0

    def counted(answers: Iterable[NumberedAnswer]) -> Iterator[NumberedAnswer]:
        nonlocal tokens
        for done, entry in enumerate(answers, start=resumed + 1):
            tokens += entry[1].tokens
            progress.update(done, f"{tokens / (time.perf_counter() - began):.0f} tokens/s")
            yield entry

    if not resumes:
        output.begin(header)
    waiting = ((number, record) for number, record in enumerate(spool) if not is_done[number])
    answers = predictor.answer(model, waiting, generation.cache_tokens(model.plan))
    with fitted.fastest_allocator(), Progress("predicting", prompts.usable, resumed) as progress, closing(answers):
        added = output.fill(spool, columns, counted(answers))
    seconds = time.perf_counter() - began
    return _unless_all_failed(result(output.finish(header, spool, columns, added), resumed, tokens, seconds))


def _unless_all_failed(result: dict[str, Any]) -> dict[str, Any]:
    """A script must not take a file of errors for a success."""
    if result["failed"] == result["examples"] and not result["generated_tokens"] and not result["resumed"]:
        raise RunError(
            f"The model failed on every record, and {result['output']} has the reasons.",
            "Mend their cause, and run again with --overwrite.",
        )
    return result


def data_files(options: PredictOptions, output: OutputFile | None) -> list[DataFile]:
    files: list[DataFile] = []
    for name in options.data:
        source = find_source(name, SCORING_SPLITS, options.hub)
        if source.prefixes:
            raise InputError(f"{source.prefixes[0]} is a tokenized corpus, with no prompts.", "Give a file of records.")
        if not output:
            files += source.files
            continue
        # A folder or a pattern takes in the output of the job that is being resumed.
        is_own = not Path(name).is_file() and output.journal.header()
        for file in source.files:
            if not any(path.exists() and path.samefile(file.path) for path in (output.path, output.journal.path)):
                files.append(file)
            elif not is_own:
                raise InputError(f"--output {output.path} would replace the data.", "Choose another name.")
    return files


def read_prompts(files: list[DataFile], reader: PromptReader, prompts: Prompts) -> Columns:
    with progress_bar(sum(file.path.stat().st_size for file in files)) as show:
        for number, file in enumerate(files):
            for record in reader.read_file(file):
                prompts.add(record)
                show((number + reader.share_done()) / len(files))
    prompts.report(reader.notes)
    return reader.columns


def _what_decides_the_answers(
    options: PredictOptions, setup: Setup, prompts: Prompts, allowed: AllowedAnswers
) -> dict[str, Any]:
    specs = {name: options.spec(name) for name in PredictOptions.model_fields}
    names = {name for name, spec in specs.items() if spec.role == RECIPE and not spec.indirect}
    return {
        **options.model_dump(mode="json", include={*names, "dtype"}),
        "model": setup.family.folder.fingerprint,
        "adapter": setup.adapter and json_checksum([setup.adapter.fingerprint, setup.adapter.options]),
        "allowed": json_checksum(repr(allowed)),  # Not sorted: the order of a schema's keys is the answer's.
        **prompts.fingerprints,
    }
