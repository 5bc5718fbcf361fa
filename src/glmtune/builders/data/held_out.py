"""Find the data that a training run held out, for `eval` with a training file."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from glmtune.builders.data import corpora
from glmtune.builders.data.datasets import load_dataset, load_fraction
from glmtune.builders.setup import Setup
from glmtune.core.config.options import RunEvalOptions
from glmtune.core.config.options.data import split_shares
from glmtune.core.errors import first_few
from glmtune.core.tasks import CORPUS_TASKS
from glmtune.data.dataset import Dataset
from glmtune.data.formats.paired_files import TRAINING_SPLITS, VALIDATION_SPLITS
from glmtune.data.sources import Source, find_source, find_source_quietly, has_validation

log = logging.getLogger(__name__)

_UNSEEN_FIRST = ("val", "test", "train")
_RECORDS_NAMED = 10


@dataclass(frozen=True)
class RunData:
    data: Dataset
    description: str
    is_held_out: bool | None = True
    """None if the data has changed since training."""
    records: list[str] | None = None
    """The `file:line` of each record that `--eval-fraction` picked."""

    def as_json(self) -> dict[str, Any]:
        listed = {"records": self.records} if self.records else {}
        return {"scored": self.description, "held_out": self.is_held_out, **listed}


def load_held_out(options: RunEvalOptions, setup: Setup) -> RunData:
    """Load the run's evaluation data, else a test split, else (with a warning) its training data."""
    found = _find(options, setup)
    if found.is_held_out:
        log.info("Scoring the run's held-out data: %s.", found.description)
    elif found.is_held_out is None:
        log.warning(
            "The data or its tokens have changed since training, so the run may have learnt what is scored: %s. "
            "Restore the data, or give --data.",
            found.description,
        )
    else:
        log.warning(
            "Nothing was held out, so this scores %s. That does not show how the model does on new records: "
            "give --data, or train with --eval-data or --eval-fraction.",
            found.description,
        )
    return found


def _find(options: RunEvalOptions, setup: Setup) -> RunData:
    names = ", ".join(options.data)
    if options.eval_data:
        whole = options.model_copy(update={"split": None})
        trained = {Path(name).resolve() for name in options.data}
        if all(Path(name).is_file() and Path(name).resolve() in trained for name in options.eval_data):
            return _training_data(options.eval_data, whole, setup)
        return RunData(load_dataset(options.eval_data, VALIDATION_SPLITS, whole, setup), ", ".join(options.eval_data))
    if options.held_out_amount and options.task not in CORPUS_TASKS:
        return _fraction(options, setup)
    if options.held_out_amount:
        data = corpora.load_share(_training_sources(options), "val", options, setup, options.held_out_amount)
        last = options.eval_size or f"{100 * options.held_out_amount:g}%"
        return RunData(data, f"the last {last} of the documents of {names}")
    if options.split and any((shares := split_shares(options.split))[1:]):
        share, word = ("val", "validation") if shares[1] else ("test", "test")
        data = corpora.load_share(_training_sources(options), share, options, setup)
        return RunData(data, f"the {word} share of {names}, by --split {options.split}")
    unseen = list(filter(has_validation, options.data)) or [
        name for name in options.data if _has_other_split(name, options)
    ]
    if not unseen:
        return _training_data(options.data, options, setup)
    files = [each for name in unseen for each in _file_names(name, _UNSEEN_FIRST, options)]
    return RunData(
        load_dataset(unseen, _UNSEEN_FIRST, options.model_copy(update={"split": None}), setup), first_few(files)
    )


def _fraction(options: RunEvalOptions, setup: Setup) -> RunData:
    data, training = load_fraction(_training_sources(options), options, setup)
    records = [conversation.origin for conversation in data.conversations]
    option = f"--eval-size {options.eval_size}" if options.eval_size else f"--eval-fraction {options.eval_fraction:g}"
    description = (
        f"the {len(records)} record{'s' * (len(records) != 1)} that {option} "
        f"picks with seed {options.training_seed} ({first_few(records, _RECORDS_NAMED)})"
    )
    is_same = not options.training_fingerprint or options.training_fingerprint == training.fingerprint()
    return RunData(data, description, is_same or None, records)


def _training_data(names: list[str], options: RunEvalOptions, setup: Setup) -> RunData:
    data = load_dataset(names, TRAINING_SPLITS, options, setup, "Training")
    return RunData(data, f"the training data, {', '.join(names)}", is_held_out=False)


def _training_sources(options: RunEvalOptions) -> list[Source]:
    return [find_source(name, TRAINING_SPLITS, options.hub) for name in options.data]


def _has_other_split(name: str, options: RunEvalOptions) -> bool:
    return _file_names(name, _UNSEEN_FIRST, options) != _file_names(name, TRAINING_SPLITS, options)


def _file_names(name: str, splits: tuple[str, ...], options: RunEvalOptions) -> list[str]:
    source = find_source_quietly(name, splits, options.hub)
    return [*(file.name for file in source.files), *source.prefixes]
