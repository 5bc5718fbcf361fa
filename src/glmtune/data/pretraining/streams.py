"""Cut concatenated documents into windows. Any window costs at most one epoch's shuffle."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from glmtune.data.batching.order import seeded
from glmtune.data.pretraining.indexed import IndexedDataset

Ids = NDArray[np.int32]


class Documents:
    """The documents of one split."""

    def __init__(self, indexed: IndexedDataset, sequences: range, by_sequence: bool = False) -> None:
        """With `by_sequence`, each sentence counts as a document, as in Megatron."""
        self.name, self._indexed = indexed.name, indexed
        first, last, bounds = sequences.start, sequences.stop, indexed.boundaries
        lengths = indexed.lengths[first:last].astype(np.int64)
        self._first, self._bounds = first, None
        if not by_sequence and not (np.diff(bounds) == 1).all():
            self._bounds = np.concatenate([[first], bounds[(bounds > first) & (bounds < last)], [last]])
            lengths = np.diff(np.concatenate([[0], np.cumsum(lengths)])[self._bounds - first])
        self.lengths: NDArray[np.int64] = lengths
        self.tokens = int(lengths.sum())

    def read(self, document: int, start: int, stop: int) -> Ids:
        if self._bounds is None:
            return self._indexed.read(self._first + document, start, stop)
        pieces = [np.zeros(0, dtype=np.int32)]
        for sequence in range(self._bounds[document], self._bounds[document + 1]):
            length = int(self._indexed.lengths[sequence])
            if start < length and stop > 0:
                pieces.append(self._indexed.read(sequence, max(start, 0), min(stop, length)))
            start, stop = start - length, stop - length
        return np.concatenate(pieces)

    def pieces(self, order: Iterator[int], start: int, count: int, spare: int = 0) -> list[Ids]:
        """Read up to `count` tokens from `start` in the first document, with `spare` zeros after each."""
        pieces = []
        for document in order:
            if length := int(self.lengths[document]):
                stop = min(length + spare, start + count)
                piece = self.read(document, start, min(stop, length))
                pieces.append(np.append(piece, np.zeros(stop - length, np.int32)) if stop > length else piece)
                count, start = count - len(pieces[-1]), 0
            if not count:
                break
        return pieces


class Stream:
    """Windows of `stride` + 1 tokens that overlap by one. Its length is that of one epoch."""

    def __init__(self, documents: Documents, stride: int, seed: int | None, source: int = 0, spare: int = 0) -> None:
        """With no seed, make one pass in order, whose last window may be short."""
        self._documents, self._stride, self._seed, self._source, self._spare = documents, stride, seed, source, spare
        self._sizes = documents.lengths + spare * (documents.lengths > 0) if spare else documents.lengths
        self._total = int(self._sizes.sum())
        # A step may straddle two epochs, and a window of the second may reach into a third.
        self._epoch = lru_cache(maxsize=3)(self._lay_out)
        self._window_order = lru_cache(maxsize=2)(self._shuffle_windows)

    def __len__(self) -> int:
        whole, rest = divmod(self._total - 1, self._stride)
        return max(whole + (self._seed is None and rest > 0), 1)

    def window(self, index: int) -> list[Ids]:
        """Return a window as one piece per document."""
        if self._seed is not None:
            epoch = index * self._stride // self._total
            first = self._first_window(epoch)
            index = first + int(self._window_order(epoch)[index - first])
        epoch, offset = divmod(index * self._stride, self._total)
        ends = self._epoch(epoch)[1]
        place = int(np.searchsorted(ends, offset, side="right"))
        start = offset - (int(ends[place - 1]) if place else 0)
        return self._documents.pieces(self._order_from(epoch, place), start, self._stride + 1, self._spare)

    def _order_from(self, epoch: int, place: int) -> Iterator[int]:
        while True:
            yield from map(int, self._epoch(epoch)[0][place:])
            if self._seed is None:
                return
            epoch, place = epoch + 1, 0

    def _lay_out(self, epoch: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return an epoch's document order, and where each document ends."""
        order = np.arange(len(self._sizes), dtype=np.int64)
        if self._seed is not None:
            seeded(self._seed, self._source, epoch, 0).shuffle(order)
        return order, np.cumsum(self._sizes[order])

    def _first_window(self, epoch: int) -> int:
        return -(-epoch * self._total // self._stride)

    def _shuffle_windows(self, epoch: int) -> NDArray[np.int64]:
        """Shuffle an epoch's windows, so that one long document cannot fill a step."""
        assert self._seed is not None
        count = self._first_window(epoch + 1) - self._first_window(epoch)
        return seeded(self._seed, self._source, epoch, 1).permutation(count)
