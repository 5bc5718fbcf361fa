"""Find the prefixes that a step's examples share: a system prompt, a schema, earlier turns."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from glmtune.core.example import Example
from glmtune.data.batching.packing import tied_runs

_MIN_SEGMENT = 16


def with_shared_prefixes(examples: Sequence[Example]) -> list[Example]:
    """Sort examples by prefix and set `shared`. If none share one, keep the order. Tied examples move together."""
    arranged: list[Example] = []
    forks = [0]
    runs = sorted(tied_runs(examples), key=lambda run: (run[0].bidirectional, run[0].input_ids.tobytes()))
    for example in chain(*runs):
        alike = _common_prefix(arranged[-1], example) if arranged else 0
        while forks[-1] > alike:
            forks.pop()
        if alike >= forks[-1] + _MIN_SEGMENT:
            forks.append(alike)
        arranged.append(replace(example, shared=forks[-1]))
    return arranged if any(example.shared for example in arranged) else list(examples)


def _common_prefix(one: Example, other: Example) -> int:
    """Measure the common prefix. A bidirectional prompt is shared whole or not at all."""
    if one.parts or other.parts or one.bidirectional != other.bidirectional:
        return 0
    length = min(len(one), len(other))
    same = one.input_ids[:length] == other.input_ids[:length]
    same &= (one.positions[:, :length] == other.positions[:, :length]).all(axis=0)
    common = length if same.all() else int(np.argmin(same))
    return common if common >= one.bidirectional else 0
