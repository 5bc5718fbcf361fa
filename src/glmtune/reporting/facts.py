"""What the report shows of a run, as plain data."""

import math
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from glmtune.core.expert_load import ExpertLoad

Points = NDArray[np.float64]
"""A curve as [points, 2]: step and value."""

_LARGEST = 1e100
"""A larger value counts as not finite, since an axis could not hold it."""


class History:
    """The curves of the metrics log, at 16 bytes a point."""

    def __init__(self) -> None:
        self.step = 0
        self._curves: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))

    def add(self, row: dict[str, Any]) -> None:
        self.step = row["step"]
        for name, value in row.items():
            if name != "step" and isinstance(value, int | float | None):
                point = math.nan if value is None or abs(value) > _LARGEST else value
                self._curves[name].extend([row["step"], point])

    @property
    def names(self) -> list[str]:
        return list(self._curves)

    def points(self, name: str) -> Points:
        return np.array(self._curves.get(name, []), dtype=np.float64).reshape(-1, 2)


@dataclass(frozen=True)
class DataFacts:
    name: str
    examples: int
    lengths: list[int]
    """Token counts of all the examples, or of an evenly spaced sample."""
    truncated: int
    truncated_replies: int
    skipped: int
    lines: list[str]
    """Descriptions of the first truncated or skipped records."""
    are_pairs: bool = False
    """If so, `truncated` counts pairs, each of which is two examples."""


@dataclass(frozen=True)
class SampleReply:
    text: str
    stopped: bool
    ran_on: bool
    """Whether it went far past the reference's length without stopping."""
    repeats: bool


@dataclass
class Sample:
    record: str
    prompt: str
    reference: str
    before: SampleReply | None = None
    after: SampleReply | None = None


@dataclass
class RunFacts:
    name: str
    settings: dict[str, str]
    total_steps: int
    max_length: int
    predicted: dict[str, int]
    """Peak memory by phase, in bytes."""
    task: str = "sft"
    keeps_best: bool = False
    state: Literal["running", "finished", "stopped", "failed"] = "running"
    error: str = ""
    history: History = field(default_factory=History)
    peak_bytes: int = 0
    summary: dict[str, Any] = field(default_factory=dict)
    data: list[DataFacts] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    sampled_step: int | None = None
    samples_note: str = ""
    first_groups: list[dict[str, Any]] = field(default_factory=list)
    """Some prompts of GRPO's first step, each with its sampled replies and their rewards."""
    latest_groups: list[dict[str, Any]] = field(default_factory=list)
    expert_layers: list[int] = field(default_factory=list)
    """The numbers of the layers that have routed experts."""
    expert_load: ExpertLoad = field(default_factory=ExpertLoad)
