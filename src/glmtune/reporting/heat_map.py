"""The geometry of the heat map of the experts' load. Its size does not grow with the model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from glmtune.core.expert_load import Counts
from glmtune.reporting.charts import BOTTOM, LEFT, RIGHT, TOP

LEVELS = ("none", "under ¼", "¼ to ½", "½ to ¾", "¾ to 1½", "1½ to 2", "2 to 4", "4 or more")
"""An expert's tokens over its layer's mean."""
_BOUNDS = (0.25, 0.5, 0.75, 1.5, 2, 4)
_MAX_CELLS = 8192
_MAX_TICKS = 8


@dataclass(frozen=True)
class HeatMap:
    """A row for each layer, the lowest at the top. Paths are in cells, and ticks in the charts' coordinates."""

    rows: int
    columns: int
    experts_per_column: int
    paths: dict[int, str]
    """By place in `LEVELS`, strokes along the rows."""
    x_ticks: list[tuple[float, int]]
    y_ticks: list[tuple[float, int]]


def heat_map(counts: Counts, layers: Sequence[int]) -> HeatMap:
    """`layers` has each row's number in the model. A column of several experts shows the busiest of them."""
    rows, experts = counts.shape
    each = math.ceil(experts / max(_MAX_CELLS // rows, 1))
    ratios = counts * experts / counts.sum(axis=1, keepdims=True).clip(min=1)
    cells = np.maximum.reduceat(ratios, np.arange(0, experts, each), axis=1)
    levels, columns = np.where(cells > 0, 1 + np.digitize(cells, _BOUNDS), 0), cells.shape[1]
    paths: dict[int, str] = {}
    for row, own in enumerate(levels.tolist()):
        ends: dict[int, int] = {}  # Where each level's last stroke in this row ended.
        column = 0
        for level, run in groupby(own):
            length = len(list(run))
            move = f"m{column - ends[level]} 0" if level in ends else f"M{column} {row}"
            paths[level] = f"{paths.get(level, '')}{move}h{length}"
            ends[level] = column = column + length
    x_ticks = [(_middle(at, columns * each, LEFT, RIGHT), at) for at in _ticks(experts)]
    y_ticks = [(_middle(at, rows, TOP, BOTTOM), layers[at]) for at in _ticks(rows)]
    return HeatMap(rows, columns, each, paths, x_ticks, y_ticks)


def _ticks(count: int) -> range:
    return range(0, count, math.ceil(count / _MAX_TICKS))


def _middle(place: int, count: int, start: int, end: int) -> float:
    return round(start + (place + 0.5) / count * (end - start), 1)
