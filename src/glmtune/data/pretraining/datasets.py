"""Split, blend and order corpora into datasets."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import psutil

from glmtune.core.errors import InputError
from glmtune.core.example import Example
from glmtune.core.system.sizes import show_size
from glmtune.data.batching.mixing import Mix
from glmtune.data.batching.order import held_out_count
from glmtune.data.dataset import Dataset, LazySequence, RecordStats, Samples
from glmtune.data.pretraining.corpus import Corpus
from glmtune.data.pretraining.megatron_order import MegatronBlend
from glmtune.data.pretraining.sample_builders import NextToken, SampleBuilder
from glmtune.data.pretraining.streams import Documents
from glmtune.data.report import DataReport
from glmtune.data.settings import OrderSettings

log = logging.getLogger(__name__)

_SAMPLES_COUNTED = 128
_DOCUMENTS_SURVEYED, _TOKENS_SURVEYED, _TOKENS_COMPARED = 100_000, 2**26, 2**16


@dataclass(frozen=True)
class Part:
    """A range of a corpus's sequences."""

    corpus: Corpus
    sequences: range
    by_sequence: bool = False

    @cached_property
    def documents(self) -> Documents:
        return Documents(self.corpus.indexed, self.sequences, self.by_sequence)


def split_parts(corpus: Corpus, shares: Sequence[float], fraction: float | None = None) -> dict[str, Part]:
    """Divide into contiguous "train", "val" and "test" parts, as Megatron does."""
    count = len(corpus.indexed.lengths)
    bounds = [round(bound * count) for bound in accumulate([0.0, *shares])]
    if fraction:
        shares, bounds = [1, 1, 0], [0, max(count - held_out_count(count, fraction), 0), count, count]
    ranges = zip(("train", "val", "test"), shares, pairwise(bounds), strict=True)
    return {name: Part(corpus, range(*ends)) for name, share, ends in ranges if share}


def in_one_pass(parts: Sequence[Part], builder: SampleBuilder, report: DataReport) -> Dataset:
    """Build an unshuffled dataset for evaluation."""
    each = [builder.samples(part.documents, None, 0) for part in parts]
    starts = [0, *accumulate(map(len, each))]

    def get(index: int) -> Example:
        source = int(np.searchsorted(starts, index, side="right")) - 1
        return each[source][index - starts[source]]

    samples = Samples(starts[-1], get, max(samples.most_tokens for samples in each))
    return replace(_dataset(samples, parts, report), count=lambda: _count(samples))


def shuffled(
    groups: Sequence[Sequence[Part]], builder: SampleBuilder, order: OrderSettings, report: DataReport
) -> Dataset:
    """Build an endless shuffled blend. Each group is one `--data`; unweighted corpora count by size."""
    parts = [part for group in groups for part in group]
    each = [builder.samples(part.documents, order.seed, source) for source, part in enumerate(parts)]
    sizes = [len(samples) for samples in each]
    mix = Mix(_weights(groups, sizes, order) or sizes)

    def get(index: int) -> Example:
        source, drawn = mix.locate(index)
        return each[source][drawn]

    longest = max(samples.most_tokens for samples in each)
    return _dataset(Samples(mix.length_for(sizes, order.mix_epoch), get, longest, endless=True), parts, report)


def in_megatron_order(
    groups: Sequence[Sequence[Part]], builder: NextToken, order: OrderSettings, report: DataReport
) -> Dataset:
    if not order.max_steps and (order.data_weights or (order.epochs or 1) > 1):
        raise InputError(
            "--order megatron depends on the number of samples, unless it is one epoch with no weights.",
            "Give --max-steps.",
        )
    wanted = order.consumed_samples + order.max_steps * order.batch_size if order.max_steps else None
    parts = [replace(part, by_sequence=True) for group in groups for part in group]
    weights = _weights(groups, [part.documents.tokens for part in parts], order)
    blend = MegatronBlend([part.documents for part in parts], weights, builder.length, wanted, order.seed)
    if len(blend) < (wanted or 1):
        raise InputError(
            f"In Megatron's order this data is one epoch of {len(blend)} samples, and the run needs {wanted or 1}.",
            "Give --max-steps and --data-weights, or leave --order out.",
        )
    _check_cost(blend, order)

    def get(index: int) -> Example:
        source, drawn = blend.locate(index)
        origin = f"{parts[source].documents.name} sample {drawn + 1}"
        return builder.example(blend.streams[source].window(drawn), origin)

    # A longer run has the same order only while these stay the same.
    shuffles = [(stream.epochs, stream.separate_final_epoch) for stream in blend.streams]
    return _dataset(Samples(len(blend), get, builder.length), parts, report, shuffles)


def _weights(groups: Sequence[Sequence[Part]], sizes: Sequence[int], order: OrderSettings) -> list[float]:
    weights: list[float] = []
    for weight, group in zip(order.data_weights, groups, strict=False):
        own = sizes[len(weights) : len(weights) + len(group)]
        weights += [weight * (size / sum(own)) for size in own]
    return weights


def _check_cost(blend: MegatronBlend, order: OrderSettings) -> None:
    entries, epochs = sum(each.entries for each in blend.streams), max(each.epochs for each in blend.streams)
    cost = (
        f"--order megatron shuffles {entries:,} documents ({epochs:,} epochs) at every start, "
        f"and keeps {show_size(max(blend.index_bytes, 2**20))} in the memory of each process"
    )
    free = min(psutil.virtual_memory().available, order.host_memory_limit or 2**63)
    if blend.index_bytes > free:
        raise InputError(
            f"{cost}, but there is room for {show_size(free)}.", "Leave --order out: the default order needs no index."
        )
    log.info("%s. Both grow with --max-steps and --batch-size.", cost)


def _dataset(samples: Samples, parts: Sequence[Part], report: DataReport, *order: object) -> Dataset:
    def estimate() -> tuple[int, int]:
        counted = min(len(samples), _SAMPLES_COUNTED)
        tokens, targets = _count(LazySequence(counted, samples.__getitem__))
        return tokens * len(samples) // counted, targets * len(samples) // counted

    def fingerprint() -> str:
        content = [(part.corpus.fingerprint, part.sequences.start, part.sequences.stop) for part in parts]
        return hashlib.sha256(repr([content, *order]).encode()).hexdigest()[:16]

    return Dataset(samples, [], report, estimate, fingerprint, lambda: _stats([part.documents for part in parts]))


def _count(samples: Sequence[Example]) -> tuple[int, int]:
    tokens = targets = 0
    for sample in samples:
        tokens, targets = tokens + len(sample), targets + sample.target_count
    return tokens, targets


def _stats(parts: Sequence[Documents]) -> RecordStats:
    digests = bytearray()
    for documents in parts:
        lengths = documents.lengths[:_DOCUMENTS_SURVEYED]
        count = int(np.searchsorted(np.cumsum(np.minimum(lengths, _TOKENS_COMPARED)), _TOKENS_SURVEYED, side="right"))
        if count < len(documents.lengths):
            log.info("%s: duplicates and overlap are counted in its first %d documents.", documents.name, count)
        for document, length in enumerate(lengths[:count].tolist()):
            start = documents.read(document, 0, min(length, _TOKENS_COMPARED))
            digests += hashlib.blake2b(start.tobytes(), digest_size=8, salt=length.to_bytes(8)).digest()
    found = np.frombuffer(digests, np.uint64)
    return RecordStats(np.concatenate([documents.lengths for documents in parts]), found, found)
