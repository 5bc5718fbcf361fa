"""Cut a forest of segments into chunks of one size, and order them so that many can be computed at once."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from glmtune.core.batch import Segment


class Link(NamedTuple):
    """Neighbouring chunks of a span that start from the final states of as many neighbouring chunks."""

    source: int
    target: int
    chunks: int

    @property
    def sources(self) -> slice:
        return slice(self.source, self.source + self.chunks)

    @property
    def targets(self) -> slice:
        return slice(self.target, self.target + self.chunks)


@dataclass(frozen=True)
class Span:
    """A run of tokens whose chunks are in memory together. They are ordered in waves, each following the one before.

    Between spans, a chunk's final state goes by the chunk's number, and segment n's initial state by `~n`.
    """

    tokens: slice
    chunk_size: int
    places: NDArray[np.int64]
    """Where each token is, among the chunks' tokens and padding."""
    waves: list[slice]
    links: list[list[Link]]
    """For each wave, how it leads to the next."""
    imports: list[int | None]
    """The state that each chunk of the first wave starts from. None is zeros."""
    exports: dict[int, int]
    """For each final state that is needed afterwards, its chunk's place."""

    @property
    def chunks(self) -> int:
        return self.waves[-1].stop


class _Chunk(NamedTuple):
    start: int
    length: int
    follows: int | None


def cut_into_spans(
    segments: Sequence[Segment], initial: Collection[int], wanted: Sequence[int], chunk_size: int, span_chunks: int
) -> tuple[list[Span], list[int]]:
    """Also return the numbers of the `wanted` segments' final states. Those in `initial` ignore their parents."""
    chunks: list[_Chunk] = []
    last: list[int] = []
    end = 0
    for index, segment in enumerate(segments):
        follows = ~index if index in initial else None if segment.parent is None else last[segment.parent]
        for start in range(end, end := end + segment.length, chunk_size):
            chunks.append(_Chunk(start, min(chunk_size, end - start), follows))
            follows = len(chunks) - 1
        last.append(len(chunks) - 1)
    final = [last[index] for index in wanted]
    needed: set[int | None] = set(final)
    spans = []
    for first in reversed(range(0, len(chunks), span_chunks)):
        spans.append(_span(dict(enumerate(chunks[first : first + span_chunks], first)), chunk_size, needed))
        needed.update(spans[-1].imports)
    return spans[::-1], final


def _span(chunks: dict[int, _Chunk], chunk_size: int, needed: Collection[int | None]) -> Span:
    followers: dict[int | None, list[int]] = {}
    for number, chunk in chunks.items():
        followers.setdefault(chunk.follows if chunk.follows in chunks else None, []).append(number)
    order = list(followers[None])
    waves, links = [], []
    done = 0
    while done < len(order):
        waves.append(range(done, done := len(order)))
        onward: list[Link] = []
        for place in waves[-1]:
            for follower in followers.get(order[place], ()):
                if onward and onward[-1].sources.stop == place:
                    onward[-1] = Link(onward[-1].source, onward[-1].target, onward[-1].chunks + 1)
                else:
                    onward.append(Link(place, len(order), 1))
                order.append(follower)
        links.append(onward)
    place_of = {number: place for place, number in enumerate(order)}
    places = np.concatenate([place_of[n] * chunk_size + np.arange(chunk.length) for n, chunk in chunks.items()])
    start = chunks[min(chunks)].start
    return Span(
        slice(start, start + len(places)),
        chunk_size,
        places,
        [slice(wave.start, wave.stop) for wave in waves],
        links,
        [chunks[number].follows for number in followers[None]],
        {number: place for number, place in place_of.items() if number in needed},
    )
