"""Build the datasets of `--task pretrain` and `--task infill`."""

import logging
from collections.abc import Sequence

import numpy as np

from glmtune.builders.data.settings import order_settings, read_settings
from glmtune.builders.setup import Setup
from glmtune.core.config.options import DataOptions, TrainOptions
from glmtune.core.config.options.data import split_shares
from glmtune.core.errors import InputError
from glmtune.core.example import Example
from glmtune.data.dataset import Dataset
from glmtune.data.pretraining.corpus import CorpusReader
from glmtune.data.pretraining.datasets import Part, in_megatron_order, in_one_pass, shuffled, split_parts
from glmtune.data.pretraining.sample_builders import Continuation, Infilling, NextToken, SampleBuilder
from glmtune.data.report import DataReport
from glmtune.data.sources import Source

log = logging.getLogger(__name__)

_MIN_INFILL_LENGTH = 8
_SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}


def load_scored(
    sources: Sequence[Source], splits: Sequence[str], options: DataOptions, setup: Setup, purpose: str
) -> Dataset:
    """Load corpora to evaluate on. `--split` applies to `--data` only, not to `--eval-data`."""
    split = None if isinstance(options, TrainOptions) else options.split
    builder, groups, report = _load(sources, options, setup, split)
    divided = [parts for group in groups for parts in group]
    chosen = next(name for name in (*splits, "train") if name in divided[0])
    if split:
        log.info("Scoring the %s share of --split %s.", _SPLIT_NAMES[chosen], split)
    return _evaluation([_nonempty(parts, chosen) for parts in divided], builder, report, purpose)


def load_share(
    sources: Sequence[Source], share: str, options: DataOptions, setup: Setup, fraction: float | None = None
) -> Dataset:
    """Load the "val" or "test" split of the training corpora."""
    builder, groups, _ = _load(sources, options, setup, options.split, fraction)
    return _evaluation([_nonempty(parts, share) for group in groups for parts in group], builder, DataReport())


def load_training(sources: Sequence[Source], options: TrainOptions, setup: Setup) -> tuple[Dataset, Dataset | None]:
    builder, divided, report = _load(sources, options, setup, options.split, options.held_out_amount)
    trained = [[_nonempty(parts, "train") for parts in group] for group in divided]
    held = [_nonempty(parts, "val") for group in divided for parts in group if "val" in parts]
    if not options.shuffle:
        data = in_one_pass([part for group in trained for part in group], builder, report)
    elif options.order == "shuffled":
        data = shuffled(trained, builder, order_settings(options), report)
    elif isinstance(builder, NextToken):
        data = in_megatron_order(trained, builder, order_settings(options), report)
    else:
        raise InputError(
            f"--order megatron gives a causal model's samples, and {setup.family.folder.name} is bidirectional.",
            "Leave --order out.",
        )
    _log_size("Training", [part for group in trained for part in group], data)
    if held and options.eval_data:
        log.info("The validation share of --split is not used, because there is --eval-data.")
    return data, _evaluation(held, builder, DataReport()) if held and not options.eval_data else None


def _load(
    sources: Sequence[Source], options: DataOptions, setup: Setup, split: str | None, fraction: float | None = None
) -> tuple[SampleBuilder, list[list[dict[str, Part]]], DataReport]:
    builder, shares = _sample_builder(options, setup), split_shares(split or "1")
    reader = CorpusReader(setup.template, setup.family.architecture.vocab_size, read_settings(options, setup.columns))
    groups, report = reader.load(sources)
    return builder, [[split_parts(corpus, shares, fraction) for corpus in group] for group in groups], report


def _sample_builder(options: DataOptions, setup: Setup) -> SampleBuilder:
    length, form, model = setup.max_length, setup.template.text_format, setup.family.folder.name
    blank = np.zeros(1, dtype=np.int32)
    setup.check_examples([Example(np.broadcast_to(blank, length), blank, blank[None] + length - 1, 0, "A sample")])
    if setup.system or setup.prompt_prefix:
        log.warning("--system and --prompt-prefix are not put in front of the documents of --task %s.", options.task)
    if options.task == "infill" and not (form.blanks and form.blanks.token_mask is not None):
        raise InputError(f"--task infill is for GLM-10B, and {model} does not fill blanks.", "Use --task pretrain.")
    if form.blanks is None:
        is_megatron = isinstance(options, TrainOptions) and options.order == "megatron"
        across = options.cross_document_attention
        boundary_loss = across or is_megatron if options.boundary_loss is None else options.boundary_loss
        return NextToken(length, across, boundary_loss)
    if length < _MIN_INFILL_LENGTH:
        raise InputError(f"--max-length {length} leaves no room for a blank.", f"Use {_MIN_INFILL_LENGTH} or more.")
    if options.boundary_loss is not None:
        log.warning("--boundary-loss is for causal models, so it has no effect here.")
    if options.task == "infill":
        return Infilling(length, setup.template)
    return Continuation(length, options.cross_document_attention, form)


def _nonempty(parts: dict[str, Part], split: str) -> Part:
    if split not in parts:
        raise InputError("--split gives training no share.", "Its first number is that share, as in 98,2,0.")
    part = parts[split]
    if part.documents.tokens > 1:
        return part
    name, count = part.documents.name, len(part.corpus.indexed.lengths)
    if len(part.sequences) == count:
        skipped = DataReport.of(part.corpus.omissions).skip_summaries()
        raise InputError("\n".join([f"{name} has no text to learn.", *skipped]), "Check that it was saved whole.")
    raise InputError(
        f"{name}: of its {count} sequences, the {_SPLIT_NAMES[split]} share gets none with text.",
        "Raise that share in --split or --eval-fraction, or add documents.",
    )


def _evaluation(parts: list[Part], builder: SampleBuilder, report: DataReport, purpose: str = "Evaluation") -> Dataset:
    data = in_one_pass(parts, builder, report)
    _log_size(purpose, parts, data)
    return data


def _log_size(purpose: str, parts: list[Part], data: Dataset) -> None:
    documents, tokens = sum(len(part.documents.lengths) for part in parts), sum(part.documents.tokens for part in parts)
    log.info("%s data: %d documents, %d tokens, %d samples.", purpose, documents, tokens, len(data.examples))
    for summary in data.report.skip_summaries():
        log.warning("%s", summary)
