"""A micro-batch: a flat run of tokens with no padding, cut into segments."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, takewhile
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from glmtune.core.example import NO_TARGET, Example


@dataclass(frozen=True, slots=True)
class Segment:
    """A run of tokens. They see all of the segment's ancestors, and their own segment (up to themselves, if causal)."""

    length: int
    causal: bool = True
    parent: int | None = None
    """Index of an earlier segment."""


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False)
class Batch:
    """The tensors of one micro-batch. Its segments form a tree, which is the attention mask."""

    input_ids: torch.Tensor  # [tokens]
    positions: torch.Tensor  # [rows, tokens]
    segments: tuple[Segment, ...]
    target_index: torch.Tensor  # [targets]: each target's token, which a shared prefix may have several times
    target_ids: torch.Tensor  # [targets]
    last_segments: tuple[int, ...]
    """For each example, the segment that it ends in."""
    example_tokens: tuple[NDArray[np.int64], ...] = ()
    """For each example, where its tokens are, those of a shared prefix included."""
    examples: tuple[Example, ...] = ()

    @classmethod
    def of(cls, examples: Sequence[Example], device: torch.device) -> "Batch":
        """Pack examples end to end. A prefix that an example shares with the one before it is stored once."""
        starts = [0, *(example.shared for example in examples[1:])]
        segments: list[Segment] = []
        last_segments, target_index, example_tokens = [], [], []
        path: list[tuple[int, int]] = []  # The latest example's segments: where each ends in it, and its number.
        places, tokens = np.zeros(0, dtype=np.int64), 0  # Where that example's tokens are in the batch.
        for number, (example, start) in enumerate(zip(examples, starts, strict=True)):
            path = [(end, segment) for end, segment in path if end <= start]
            for first, end, causal, follows in _segment_bounds(example, start, starts[number + 1 :]):
                segments.append(Segment(end - first, causal, path[-1][1] if follows else None))
                path.append((end, len(segments) - 1))
            last_segments.append(path[-1][1])
            places = np.concatenate([places[:start], np.arange(tokens, tokens := tokens + len(example) - start)])
            target_index.append(places[example.target_ids != NO_TARGET])
            example_tokens.append(places)

        def tensor(values: list[NDArray[Any]]) -> torch.Tensor:
            return send(np.concatenate(values, axis=-1).astype(np.int64), device)

        new = list(zip(examples, starts, strict=True))
        return cls(
            input_ids=tensor([example.input_ids[start:] for example, start in new]),
            positions=tensor([example.positions[:, start:] for example, start in new]),
            segments=tuple(segments),
            target_index=tensor(target_index),
            target_ids=tensor([example.target_ids[example.target_ids != NO_TARGET] for example in examples]),
            last_segments=tuple(last_segments),
            example_tokens=tuple(example_tokens),
            examples=tuple(examples),
        )


def send(values: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Copy an array to a device, through pinned memory so that the host need not wait for a GPU."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def _segment_bounds(example: Example, start: int, later_starts: list[int]) -> Iterator[tuple[int, int, bool, bool]]:
    """Cut an example's unshared tokens into segments: (first, end, is causal, sees the tokens before it)."""
    forks = list(takewhile(lambda fork: fork > start, accumulate(later_starts, min)))
    offset = 0
    for length, bidirectional in example.parts or [(len(example), example.bidirectional)]:
        ends = sorted(end for end in {offset + bidirectional, offset + length, *forks} if end > max(start, offset))
        for first, end in pairwise([max(start, offset), *ends]):
            yield first, end, end > offset + bidirectional, first > offset
        offset += length
