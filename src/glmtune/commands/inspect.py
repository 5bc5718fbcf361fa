"""`glmtune inspect`: show the tokenized data and its statistics."""

import logging
from collections.abc import Iterable
from itertools import groupby, islice
from typing import Any

import numpy as np

from glmtune.builders.data.datasets import load_training_data
from glmtune.builders.setup import Setup
from glmtune.core.chat.template import Template
from glmtune.core.config.options import InspectOptions
from glmtune.core.errors import InputError
from glmtune.core.example import NO_TARGET, Example
from glmtune.core.tasks import CORPUS_TASKS, PAIR_TASKS, PREFERENCE_TASKS
from glmtune.data.batching.shared_prefix import with_shared_prefixes
from glmtune.data.dataset import Dataset, RecordStats
from glmtune.training.schedule import Schedule

log = logging.getLogger(__name__)

_DEFAULT_ROWS = 5
_EXAMPLES_COMPARED = 5000
_TOKENS_DECODED = 2**18
_HISTOGRAM_BARS, _RECORDS_LISTED = 32, 100
_PERCENTILES = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}


def run(options: InspectOptions) -> dict[str, Any]:
    setup = Setup(options)
    data, held_out = load_training_data(options, setup)
    groups = data.groups
    indices = range(len(groups))[: _DEFAULT_ROWS if options.limit is None else options.limit]
    shown = (each for index in (_of_step(data, options) if options.step else indices) for each in groups[index])
    return {
        "examples": len(data.examples) // data.group_size,
        "skipped": data.report.skipped_count,
        "truncated": len(data.report.truncated),
        "tokens": data.tokens,
        "target_tokens": data.target_tokens,
        "shared_tokens": _shared_tokens(data, options),
        **_statistics(data, held_out),
        "rows": _rows(shown, setup, options.task),
    }


def _shared_tokens(data: Dataset, options: InspectOptions) -> int:
    """Estimate the tokens per epoch that shared prefixes save, with one micro-batch per step."""
    if not options.shares_prefixes or options.task in CORPUS_TASKS:
        return 0
    groups = data.groups
    schedule, steps = Schedule(options, len(groups)), -(-len(groups) // options.batch_size)
    walked = min(steps, max(_EXAMPLES_COMPARED // options.batch_size, 1))
    in_steps = ([each for index in schedule.indices(step + 1) for each in groups[index]] for step in range(walked))
    return sum(example.shared for step in in_steps for example in with_shared_prefixes(step)) * steps // walked


def _of_step(data: Dataset, options: InspectOptions) -> list[int]:
    assert options.step
    schedule = Schedule(options, len(data.groups))
    if (options.max_steps or options.epochs or options.order == "megatron") and options.step > schedule.total:
        raise InputError(f"--step {options.step} is past the run's last step, {schedule.total}.", "Lower it.")
    return schedule.indices(options.step)[: options.limit]


def _statistics(data: Dataset, held_out: Dataset | None) -> dict[str, Any]:
    own, other = data.stats(), held_out.stats() if held_out else None
    lengths = np.percentile(own.lengths, list(_PERCENTILES.values()), method="inverted_cdf")
    ordered = np.sort(own.digests)
    return {
        "truncated_share": len(data.report.truncated) / len(own.lengths),
        **{f"length_{name}": int(length) for name, length in zip(_PERCENTILES, lengths, strict=True)},
        "duplicates": int((ordered[1:] == ordered[:-1]).sum()),
        "eval_examples": len(held_out.groups) if held_out else None,
        "overlap": int(np.isin(other.digests, own.digests).sum()) if other else None,
        "prompt_overlap": int(np.isin(other.prompt_digests, own.prompt_digests).sum()) if other else None,
        "length_histogram": _histogram(own),
        "records": _flagged_records(data, own),
    }


def _histogram(stats: RecordStats) -> dict[str, Any]:
    """Count the lengths before truncation, in bars of `width` tokens that start at 1."""
    width = -(-int(stats.lengths.max()) // _HISTOGRAM_BARS)
    return {"width": width, "counts": np.bincount(np.maximum(stats.lengths.astype(np.int64) - 1, 0) // width).tolist()}


def _flagged_records(data: Dataset, stats: RecordStats) -> dict[str, Any]:
    """Name the first records that are bad, skipped, truncated or repeated."""
    report = data.report
    skipped = (f"{place}: {reason}" for reason, places in report.skipped.items() for place in places)
    repeated = np.setdiff1d(np.arange(len(stats.digests)), np.unique(stats.digests, return_index=True)[1])
    has_places = len(data.conversations) == len(stats.digests)  # A corpus keeps no place for its documents.
    return {
        "bad_count": len(report.bad),
        "bad": report.bad[:_RECORDS_LISTED],
        "skipped": list(islice(skipped, _RECORDS_LISTED)),
        "truncated": list(report.truncated[:_RECORDS_LISTED]),
        "duplicates": [data.conversations[index].origin for index in repeated[: _RECORDS_LISTED * has_places]],
    }


def _rows(examples: Iterable[Example], setup: Setup, task: str) -> list[dict[str, Any]]:
    # A large step has millions of ids, and an object for each would take most of the memory.
    numbers = np.array([*range(setup.family.architecture.vocab_size), *range(NO_TARGET, 0)], dtype=object)
    rows, tokens = [], 0
    for example in examples:
        lengths = [length for length, _ in example.parts] or [len(example)]
        rows.append(
            {
                "record": example.origin,
                **_judgement(example, task),
                "input_ids": numbers[example.input_ids].tolist(),
                "target_ids": numbers[example.target_ids].tolist(),
                "position_ids": example.positions.tolist(),
                "two_way_tokens": example.bidirectional,
                "document_lengths": lengths,
                "spans": _spans(example, lengths, setup.template) if tokens < _TOKENS_DECODED else [],
            }
        )
        tokens += len(example)
    if rows and not rows[-1]["spans"]:
        log.info("Only the first %d rows are shown as text too.", sum(bool(row["spans"]) for row in rows))
    return rows


def _judgement(example: Example, task: str) -> dict[str, str]:
    if task not in PREFERENCE_TASKS:
        return {}
    bad, good = ("rejected", "chosen") if task in PAIR_TASKS else ("undesirable", "desirable")
    return {"reply": good if example.reward else bad}


def _spans(example: Example, lengths: list[int], template: Template) -> list[dict[str, Any]]:
    ids = example.input_ids.tolist()
    is_target = [False, *(example.target_ids[:-1] != NO_TARGET).tolist()]
    spans: list[dict[str, Any]] = []
    done = 0
    for length in lengths:
        start, text = done, ""
        for target, run_of_tokens in groupby(is_target[start : start + length]):
            done += len(list(run_of_tokens))
            # Decoded from the document's start, because a decoder drops the space that opens its input.
            longer = template.decode(ids[start:done], show_special=True)
            spans.append({"text": longer[len(text) :], "target": target})
            text = longer
    return spans
