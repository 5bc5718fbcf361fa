"""One tokenized sequence, with everything the network needs stated as data."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

NO_TARGET = -100


@dataclass(frozen=True, slots=True, eq=False)
class Example:
    input_ids: NDArray[np.int32]
    target_ids: NDArray[np.int32]
    """Aligned with the inputs: entry t is what position t must predict. Nothing shifts them again."""
    positions: NDArray[np.int32]
    """[rows, tokens]: one row for a causal model, two for GLM."""
    bidirectional: int = 0
    """How many leading tokens see each other in both directions."""
    origin: str = ""
    parts: tuple[tuple[int, int], ...] = ()
    """The length and `bidirectional` of each document, if it holds several that must not see each other."""
    shared: int = 0
    """How many leading tokens are those of the example before it in its step, and need not be computed again."""
    reward: float = 0.0
    """How good its reply is: a KTO label as 1 or 0, or a reward function's score."""
    index: int = 0
    """Its place in its step, by which a loss knows it after the engine has reordered the step."""
    tied: bool = False
    """Whether its loss depends on the example before it, so that the two are best computed together."""

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def positions_needed(self) -> int:
        return int(self.positions.max()) + 1

    @property
    def target_count(self) -> int:
        return int(np.count_nonzero(self.target_ids != NO_TARGET))


Group = tuple[Example, ...]
"""The examples that an objective scores together. In supervised training, a group is one example."""


def causal_example(ids: Sequence[int], learnt: Sequence[bool], origin: str = "") -> Example:
    """Build a next-token example. `learnt[t]` says whether token t is a target of the position before it."""
    positions = np.arange(len(ids), dtype=np.int32)[None]
    return Example(np.array(ids, dtype=np.int32), _aligned_targets(ids, learnt), positions, 0, origin)


def blank_filling_example(context: Sequence[int], span: Sequence[int], mask_index: int, origin: str = "") -> Example:
    """Build GLM's layout: a bidirectional context, then a span that opens with its start token and fills the mask."""
    ids = [*context, *span]
    learnt = [False] * (len(context) + 1) + [True] * (len(span) - 1)
    in_text = [*range(len(context)), *[mask_index] * len(span)]
    in_span = [*[0] * len(context), *range(1, len(span) + 1)]
    positions = np.array([in_text, in_span], dtype=np.int32)
    return Example(np.array(ids, dtype=np.int32), _aligned_targets(ids, learnt), positions, len(context), origin)


def with_reply(prompt: Example, reply_ids: Sequence[int], position_step: Sequence[int]) -> Example:
    """Append a reply, all of which is learnt. Each token adds `position_step` to the rows of the positions."""
    ids = np.concatenate([prompt.input_ids, np.asarray(reply_ids, dtype=np.int32)])
    targets = np.full(len(ids), NO_TARGET, dtype=np.int32)
    targets[len(prompt) - 1 : -1] = reply_ids
    later = prompt.positions[:, -1:] + np.outer(position_step, np.arange(1, len(reply_ids) + 1))
    positions = np.concatenate([prompt.positions, later], axis=1, dtype=np.int32)
    return Example(ids, targets, positions, prompt.bidirectional, prompt.origin)


def joined(examples: Sequence[Example], origin: str) -> Example:
    """Concatenate examples into one, in which none attends to another."""
    return Example(
        np.concatenate([example.input_ids for example in examples]),
        np.concatenate([example.target_ids for example in examples]),
        np.concatenate([example.positions for example in examples], axis=1),
        examples[0].bidirectional,
        origin,
        tuple((len(example), example.bidirectional) for example in examples) if len(examples) > 1 else (),
    )


def _aligned_targets(ids: Sequence[int], learnt: Sequence[bool]) -> NDArray[np.int32]:
    targets = np.full(len(ids), NO_TARGET, dtype=np.int32)
    targets[:-1] = np.where(learnt[1:], ids[1:], NO_TARGET)
    return targets
