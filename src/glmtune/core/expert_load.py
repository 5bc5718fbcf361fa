"""How many tokens each expert of a mixture got: a step's figures, and a run's totals."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from glmtune.core.storage.files import read_json_object

Counts = NDArray[np.int64]
"""[layers with experts, experts]: tokens. A shared prefix counts for each example that has it."""

_FILE = "expert_load.json"


def load_metrics(counts: Counts) -> dict[str, float]:
    """The busiest expert's tokens over the mean, and the share of experts without any, each averaged over layers."""
    busiest = counts.max(axis=1) * counts.shape[1] / counts.sum(axis=1).clip(min=1)
    return {"expert_imbalance": float(busiest.mean()), "idle_experts": float((counts == 0).mean())}


@dataclass
class ExpertLoad:
    """A run's totals. A dense model has none."""

    counts: Counts | None = None
    steps: int = 0

    @classmethod
    def read(cls, checkpoint: Path | None) -> "ExpertLoad":
        if checkpoint is None or not (checkpoint / _FILE).is_file():
            return cls()
        stored = read_json_object(checkpoint / _FILE)
        return cls(np.array(stored["counts"], dtype=np.int64), stored["steps"])

    def add(self, counts: Counts) -> None:
        self.counts = counts if self.counts is None else self.counts + counts
        self.steps += 1

    def save(self, checkpoint: Path) -> None:
        if self.counts is not None:
            text = json.dumps({"steps": self.steps, "counts": self.counts.tolist()}, separators=(",", ":"))
            (checkpoint / _FILE).write_text(text + "\n", encoding="utf-8")
