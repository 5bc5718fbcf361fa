"""Load a command's training and evaluation datasets."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from glmtune.builders.data import corpora
from glmtune.builders.data.label_balance import check_balance
from glmtune.builders.data.reward_prompts import PromptSelection
from glmtune.builders.data.settings import read_settings
from glmtune.builders.setup import Setup
from glmtune.core.chat.columns import TrainedColumns
from glmtune.core.config.options import DataOptions, EvalOptions, RunEvalOptions, TrainOptions
from glmtune.core.config.user_code import split_reference
from glmtune.core.errors import InputError
from glmtune.core.storage.manifest import Manifest, TrainedObjective
from glmtune.core.tasks import CORPUS_TASKS, PREFERENCE_TASKS
from glmtune.data.batching.order import packs_of
from glmtune.data.dataset import Dataset
from glmtune.data.formats.paired_files import SCORING_SPLITS, TRAINING_SPLITS, VALIDATION_SPLITS
from glmtune.data.labels import labels_of
from glmtune.data.preprocessing.record_tokenizer import RecordTokenizer
from glmtune.data.report import DataReport
from glmtune.data.sources import Source, find_source, has_validation
from glmtune.data.store.building import check_records
from glmtune.data.store.selection import Selection

log = logging.getLogger(__name__)


def load_dataset(
    names: Sequence[str], splits: Sequence[str], options: DataOptions, setup: Setup, purpose: str = "Evaluation"
) -> Dataset:
    sources = [find_source(name, splits, setup.family.folder.hub) for name in names]
    if options.task not in CORPUS_TASKS:
        return _dataset(_select(sources, options, setup), purpose, sources, setup)
    return corpora.load_scored(sources, splits, options, setup, purpose)


def load_fraction(sources: Sequence[Source], options: RunEvalOptions, setup: Setup) -> tuple[Dataset, Dataset]:
    """Return the datasets that a run's `--eval-fraction` held out and trained on."""
    assert options.held_out_amount
    kept, held = _select(sources, options, setup).divide(options.held_out_amount, options.training_seed)
    weights, report = options.data_weights, DataReport()
    training = kept.mixed(report, weights, options.training_seed) if weights else kept.dataset(report)
    return _dataset(held, "Evaluation", sources, setup), training


def check_scoring_data(names: Sequence[str], options: TrainOptions | EvalOptions) -> None:
    """Check, before training, the data that will be evaluated after it."""
    for name in names:
        if not check_records([find_source(name, SCORING_SPLITS, options.hub)], read_settings(options)):
            raise InputError(f"{name}: the evaluation data has no targets.", "It needs a record with a reply.")


def load_training_data(options: TrainOptions, setup: Setup) -> tuple[Dataset, Dataset | None]:
    """Return the training and evaluation datasets."""
    sources = [find_source(name, TRAINING_SPLITS, options.hub) for name in options.data]
    load = _load_replies if options.task not in CORPUS_TASKS else corpora.load_training
    training, held_out = load(sources, options, setup)
    validation = options.eval_data
    if not validation and options.held_out_amount is None and not options.split:
        validation = list(filter(has_validation, options.data))
    return training, load_dataset(validation, VALIDATION_SPLITS, options, setup) if validation else held_out


def training_manifest(options: TrainOptions, setup: Setup, data: Dataset) -> Manifest:
    """What a run's results record of their training, with its columns and labels."""
    named = options.model_dump(include=set(TrainedColumns.model_fields) - {"converter"})
    path, function = split_reference(options.converter) if options.converter else (None, "")
    columns = TrainedColumns(**named, layouts=data.layouts, converter=f"{path.name}:{function}" if path else None)
    labels = [] if options.task == "kto" else labels_of(data.conversations, setup.template.markers)
    learnt = {"columns": columns, "labels": labels, "max_length": setup.max_length, "objective": _objective(options)}
    return setup.manifest(options.method, data.usage).model_copy(update=learnt)


def _objective(options: TrainOptions) -> TrainedObjective | None:
    if options.task not in PREFERENCE_TASKS:
        return None
    own = {name for name in TrainedObjective.model_fields if options.task in options.spec(name).tasks}
    return TrainedObjective(**options.model_dump(include={"task", *own}) | {"beta": options.settled_beta})


def _load_replies(sources: Sequence[Source], options: TrainOptions, setup: Setup) -> tuple[Dataset, Dataset | None]:
    kept = _select(sources, options, setup)
    held: Selection | PromptSelection | None = None
    if options.held_out_amount and kept.records:
        kept, held = kept.divide(options.held_out_amount, options.seed)
    training = _dataset(kept, "Training", sources, setup)
    if options.data_weights:
        if 0 in kept.sizes:
            raise InputError(
                f"{sources[kept.sizes.index(0)].name} has a weight, and no example to train on.", "Leave it out."
            )
        training = kept.mixed(training.report, options.data_weights, options.seed, options.mix_epoch)
        for source, size, weight in zip(sources, kept.sizes, options.data_weights, strict=True):
            share = weight / sum(options.data_weights)
            passes = share * len(training.groups) / size
            log.info("%s gives %.3g%% of the examples: %.3g passes over it an epoch.", source.name, 100 * share, passes)
    if options.pack_examples and isinstance(kept, Selection):
        training = replace(training, packs=packs_of(kept.lengths, setup.max_length))
        log.info("They make %d packs, which --batch-size counts.", len(training.groups))
    if options.task == "kto" and isinstance(kept, Selection):
        check_balance(kept.desirable_share(options.data_weights), options)
    return training, _dataset(held, "Evaluation", sources, setup) if held else None


def _select(sources: Sequence[Source], options: DataOptions, setup: Setup) -> Selection | PromptSelection:
    if options.task == "grpo":
        return PromptSelection.load(sources, options, setup)
    tokenizer = RecordTokenizer(
        setup.template,
        setup.max_length,
        options.overflow,
        setup.system,
        setup.prompt_prefix,
        setup.thinking,
        options.train_on_prompt,
    )
    return Selection.load(sources, tokenizer, read_settings(options, setup.columns))


def _dataset(chosen: Selection | PromptSelection, purpose: str, sources: Sequence[Source], setup: Setup) -> Dataset:
    report = chosen.report()
    dataset = chosen.dataset(report)
    if isinstance(chosen, PromptSelection):
        return chosen.announce(dataset, purpose, setup)
    if not dataset.examples:
        names = ", ".join(source.name for source in sources)
        raise InputError(
            "\n".join([f"{names}: the {purpose.lower()} data has no targets.", *report.skip_summaries()]),
            "It needs a pair whose replies differ within --max-length."
            if dataset.group_size == 2
            else "It needs a record with a reply that fits in --max-length.",
        )
    setup.check_examples(chosen.extremes())
    log.info(
        "%s data: %d %s, %d tokens, %d targets; %d cut, %d skipped. Template: %s.",
        purpose,
        len(dataset.groups),
        "pairs" if dataset.group_size == 2 else "examples",
        dataset.tokens,
        dataset.target_tokens,
        len(report.truncated),
        report.skipped_count,
        setup.template.name,
    )
    report.log_summary(len(dataset.examples), setup.max_length)
    return dataset
