"""Build the samples of `--task pretrain` and `--task infill` from documents."""

from dataclasses import dataclass
from functools import cache, partial
from typing import Protocol

import numpy as np

from glmtune.core.chat.template import Template, TextFormat
from glmtune.core.example import NO_TARGET, Example, joined
from glmtune.data.batching.order import endless_shuffle, seeded
from glmtune.data.dataset import Samples
from glmtune.data.preprocessing.blank_infilling import SENTENCE_ENDS, continuation, infilling, long_span, room_for_text
from glmtune.data.pretraining.streams import Documents, Ids, Stream


class SampleBuilder(Protocol):
    def samples(self, documents: Documents, seed: int | None, source: int) -> Samples:
        """Return endless shuffled samples, or with no seed one pass in order."""


@dataclass(frozen=True)
class NextToken:
    length: int
    cross_attention: bool
    boundary_loss: bool

    def samples(self, documents: Documents, seed: int | None, source: int) -> Samples:
        stream = Stream(documents, self.length, seed, source)

        def get(index: int) -> Example:
            return self.example(stream.window(index), _origin(documents.name, index))

        return Samples(len(stream), get, self.length, endless=seed is not None)

    def example(self, pieces: list[Ids], origin: str) -> Example:
        window = np.concatenate(pieces)
        inputs, targets, positions = window[:-1], window[1:].copy(), np.arange(len(window) - 1, dtype=np.int32)
        starts = np.cumsum([0, *map(len, pieces[:-1])])
        if not self.boundary_loss and len(pieces) < len(window):  # A sample must keep a target.
            targets[starts[1:] - 1] = NO_TARGET
        if self.cross_attention:
            return Example(inputs, targets, positions[None], 0, origin)
        starts = starts[starts < len(inputs)]
        lengths = np.diff(starts, append=len(inputs))
        positions -= np.repeat(starts, lengths).astype(np.int32)
        parts = tuple((length, 0) for length in lengths.tolist()) if len(lengths) > 1 else ()
        return Example(inputs, targets, positions[None], 0, origin, parts)


@dataclass(frozen=True)
class Continuation:
    """Prefix-LM samples for a bidirectional model: each piece is a start and its continuation."""

    length: int
    cross_attention: bool
    form: TextFormat

    def samples(self, documents: Documents, seed: int | None, source: int) -> Samples:
        # The form adds a token to each piece. A spare place after each document, and the one that a window shares
        # with the next, make room for it.
        stream = Stream(documents, self.length - 1, seed, source, spare=int(not self.cross_attention))
        blanks, opening = self.form.blanks, self.form.opening
        assert blanks is not None

        def get(index: int) -> Example:
            pieces, random, parts = stream.window(index), seeded(seed or 0, source, index, 2), []
            for piece in [np.concatenate(pieces)] if self.cross_attention else pieces:
                ids = piece[:-1].copy()
                start = len(ids) - long_span(len(ids), random)
                if start >= len(opening):  # Where a document is cut, it still opens as the model expects.
                    ids[: len(opening)] = opening
                parts.append(continuation(ids, start, blanks))
            return joined(parts, _origin(documents.name, index))

        return Samples(len(stream), get, self.length, endless=seed is not None)


@dataclass(frozen=True)
class Infilling:
    """Blank-infilling samples: one document or part of one, masked anew each epoch."""

    length: int
    template: Template

    def samples(self, documents: Documents, seed: int | None, source: int) -> Samples:
        form, room = self.template.text_format, room_for_text(self.length) - 2
        blanks, frame = form.blanks, {*form.opening, form.closing}
        assert blanks is not None
        counts = -(-documents.lengths // room)
        ends = np.cumsum(counts)
        order = int if seed is None else endless_shuffle(int(ends[-1]), seed, source)
        ends_sentence = cache(partial(_ends_sentence, self.template))

        def get(index: int) -> Example:
            number = order(index)
            document = int(np.searchsorted(ends, number, side="right"))
            count, size = int(counts[document]), int(documents.lengths[document])
            part = number - int(ends[document]) + count
            ids = documents.read(document, size * part // count, size * (part + 1) // count).tolist()
            text = ids[ids[0] in frame : len(ids) - (ids[-1] in frame)] or ids
            origin = f"{documents.name} document {document + 1}"
            random = seeded(seed or 0, source, index, 2)
            return infilling([*form.opening, *text, form.closing], self.length, blanks, ends_sentence, random, origin)

        longest = min(self.length, 2 * int(documents.lengths.max()) + 6)
        return Samples(int(ends[-1]), get, longest, endless=seed is not None)


def _origin(name: str, index: int) -> str:
    return f"{name} sample {index + 1}"


def _ends_sentence(template: Template, token: int) -> bool:
    return not SENTENCE_ENDS.isdisjoint(template.decode([token]))
