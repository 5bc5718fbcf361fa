"""Build datasets from token stores: whole, with records held out, or mixed by weight."""

import hashlib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from glmtune.core.chat.conversation import Conversation
from glmtune.core.chat.usage import PromptSettings
from glmtune.core.errors import InputError
from glmtune.core.example import Example
from glmtune.data.batching.mixing import Mix
from glmtune.data.batching.order import endless_shuffle, held_out
from glmtune.data.dataset import Dataset, Examples, LazySequence, RecordStats
from glmtune.data.preprocessing.record_tokenizer import RecordTokenizer
from glmtune.data.report import DataReport, Omission
from glmtune.data.settings import ReadSettings
from glmtune.data.sources import Source
from glmtune.data.store.building import log_notes, reporting_bad_records
from glmtune.data.store.cache import cached
from glmtune.data.store.token_store import TokenStore, fingerprint_bytes

Item = TypeVar("Item")
Indices = NDArray[np.integer]

_MIN_CACHED_EXAMPLES = 50_000


class Selection:
    """A subset of the records of several stores."""

    def __init__(
        self, stores: Sequence[TokenStore], chosen: Sequence[NDArray[np.bool_]], is_held_out: bool = False
    ) -> None:
        self._stores, self._chosen, self._is_held_out = stores, chosen, is_held_out
        self._indices = [np.flatnonzero(mask[store.examples["record"]]) for store, mask in self._each(chosen)]
        self._group_size = stores[0].group_size
        self.sizes = [len(indices) // self._group_size for indices in self._indices]
        """How many examples, or pairs, each store gives."""
        self._examples = self._chained(TokenStore.example, self._indices)

    @classmethod
    def load(cls, sources: Sequence[Source], tokenizer: RecordTokenizer, settings: ReadSettings) -> "Selection":
        """Open or build each source's token store, and select all its records."""
        for prefix in (prefix for source in sources for prefix in source.prefixes):
            raise InputError(f"{prefix} is a tokenized corpus, with no prompts or replies.", "Use --task pretrain.")
        with reporting_bad_records(sources, settings):
            stores = [TokenStore(source, tokenizer, settings) for source in sources]
        log_notes(note for store in stores for note in store.notes)
        if not settings.skip_bad_records:
            DataReport.of(each for store in stores for _, each in store.omissions() if each.is_bad).refuse_bad_records()
        return cls(stores, [np.ones(len(store.records), dtype=np.bool_) for store in stores])

    @property
    def records(self) -> int:
        return sum(int(mask.sum()) for mask in self._chosen)

    @property
    def lengths(self) -> list[int]:
        """The tokens of each example."""
        return list(map(int, self._column("length")))

    def divide(self, fraction: float, seed: int) -> tuple["Selection", "Selection"]:
        """Split into training and held-out records. A `fraction` of 1 or more is their number."""
        ends = list(accumulate(map(len, self._chosen)))
        held = np.split(held_out(ends[-1], fraction, seed), ends[:-1])
        return Selection(self._stores, [~mask for mask in held]), Selection(self._stores, held, is_held_out=True)

    def extremes(self) -> list[Example]:
        """Return the examples with the most positions and the highest id."""
        return [self._examples[self._column(name).argmax()] for name in ("positions_needed", "highest_id")]

    def report(self) -> DataReport:
        report = DataReport.of(self._omissions())
        cut = np.flatnonzero(self._by_group(self._column("uncut_length") > self._column("length"))) * self._group_size
        report.truncated = LazySequence(len(cut), lambda index: self._examples[cut[index]].origin)
        report.cut_replies = int(self._column("reply_cut").sum())
        for store, mask in self._each(self._chosen):
            altered = store.records["altered"] * mask
            if altered.any() and not report.altered_replies:
                first = store.conversation(int((altered > 0).argmax()))
                report.show_alteration(first.origin, *next(store.tokenizer.alterations(first)))
            report.altered_replies += int(altered.sum())
        return report

    def dataset(self, report: DataReport) -> Dataset:
        examples = Examples(len(self._examples), self._examples.__getitem__, self._longest)
        dialogues = [used[store.records["size"][used] > 0] for store, used in self._each(self._records_used())]

        def count() -> tuple[int, int]:
            return int(self._column("length").sum()), int(self._column("targets").sum())

        conversations = self._chained(TokenStore.conversation, dialogues)
        layouts = tuple(dict.fromkeys(layout for store in self._stores for layout in store.layouts))
        found = self._fingerprint, self._stats, self._usage(), layouts, self._group_size
        return Dataset(examples, conversations, report, count, *found, desirable=self._desirable())

    def mixed(self, report: DataReport, weights: Sequence[float], seed: int, until: str = "first") -> Dataset:
        mix, plain, starts = Mix(weights), self.dataset(report), [0, *accumulate(self.sizes)]
        orders = [endless_shuffle(size, seed, source) for source, size in enumerate(self.sizes)]
        group_size = self._group_size
        length = group_size * mix.length_for(self.sizes, until)

        def get(index: int) -> Example:
            source, drawn = mix.locate(index // group_size)
            return self._examples[group_size * (starts[source] + orders[source](drawn)) + index % group_size]

        def mean(name: str) -> float:
            columns = np.split(self._column(name), [group_size * start for start in starts[1:-1]])
            return sum(float(share) * column.mean() for share, column in zip(mix.shares, columns, strict=True))

        def longest(count: int) -> list[Example]:
            # A source smaller than its share of a step repeats within it.
            found = self._longest(count)
            return [found[0]] * count if any(group_size * size < count for size in self.sizes) else found

        return Dataset(
            Examples(length, get, longest, endless=True),
            plain.conversations,
            report,
            lambda: (round(length * mean("length")), round(length * mean("targets"))),
            lambda: hashlib.sha256(f"{self.sizes} {self._fingerprint()}".encode()).hexdigest()[:16],
            self._stats,
            plain.usage,
            plain.layouts,
            group_size,
            desirable=plain.desirable,
        )

    def desirable_share(self, weights: Sequence[float] = ()) -> float:
        """The share of the examples whose reply is desirable, in a mix with these weights if any are given."""
        labels = [store.examples["is_desirable"][indices] for store, indices in self._each(self._indices)]
        if not weights:
            return float(np.concatenate(labels).mean())
        return float(np.average([each.mean() for each in labels], weights=weights))

    def _desirable(self) -> Sequence[Conversation] | None:
        if not self._stores[0].has_labels:
            return None
        records = [
            store.examples["record"][indices][store.examples["is_desirable"][indices] > 0]
            for store, indices in self._each(self._indices)
        ]
        return self._chained(TokenStore.conversation, records)

    def _by_group(self, values: NDArray[Any]) -> NDArray[Any]:
        """The largest value of each pair."""
        return values.reshape(-1, self._group_size).max(axis=1)

    def _usage(self) -> PromptSettings | None:
        usages = [store.usage for store in self._stores if store.usage]
        return reduce(PromptSettings.shared_with, usages) if usages else None

    def _each(self, values: Sequence[Item]) -> list[tuple[TokenStore, Item]]:
        return list(zip(self._stores, values, strict=True))

    def _chained(self, read: Callable[[TokenStore, int], Item], indices: Sequence[Indices]) -> LazySequence[Item]:
        starts = [0, *accumulate(map(len, indices))]

        def get(index: int) -> Item:
            source = bisect_right(starts, index) - 1
            return read(self._stores[source], int(indices[source][index - starts[source]]))

        return LazySequence(starts[-1], get)

    def _column(self, name: str) -> NDArray[Any]:
        return np.concatenate([store.examples[name][indices] for store, indices in self._each(self._indices)])

    def _records_used(self) -> list[Indices]:
        numbers = (store.examples["record"][indices] for store, indices in self._each(self._indices))
        return [rising[np.diff(rising, prepend=np.int32(-1)) > 0] for rising in numbers]

    def _omissions(self) -> list[Omission]:
        return [
            omission
            for store, mask in self._each(self._chosen)
            for record, omission in store.omissions()
            if (mask[record] if record >= 0 else not self._is_held_out)
        ]

    def _longest(self, count: int) -> list[Example]:
        return [self._examples[index] for index in np.argsort(-self._column("length"), kind="stable")[:count]]

    def _fingerprint(self) -> str:
        if len(self._stores) == 1 and len(self._examples) == len(self._stores[0].examples):
            return self._stores[0].fingerprint
        if len(self._examples) < _MIN_CACHED_EXAMPLES:
            return self._read_fingerprint()
        chosen = [
            [store.fingerprint, hashlib.sha256(rows.data).hexdigest()] for store, rows in self._each(self._indices)
        ]
        return cached(["fingerprint", chosen], [], lambda _: {"value": self._read_fingerprint()}).info["value"]

    def _read_fingerprint(self) -> str:
        digest = hashlib.sha256()
        for example in self._examples:
            digest.update(fingerprint_bytes(example))
        return digest.hexdigest()[:16]

    def _stats(self) -> RecordStats:
        used = self._each(self._records_used())
        digests = ([store.records[name][rows] for store, rows in used] for name in ("digest", "prompt_digest"))
        return RecordStats(self._by_group(self._column("uncut_length")), *map(np.concatenate, digests))
