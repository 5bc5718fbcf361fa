"""The geometry of the report's charts, in SVG coordinates. A chart's size does not grow with the run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from glmtune.reporting.facts import Points

WIDTH, HEIGHT = 480, 190
LEFT, RIGHT, TOP, BOTTOM = 56, 462, 10, 166
_MAX_POINTS = 400
_MAX_BARS = 32


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    step: float
    start: int
    end: int

    @classmethod
    def covering(cls, low: float, high: float, start: int, end: int, min_step: float = 0) -> "Axis":
        """Make an axis whose ends and ticks are round numbers."""
        rough = max(high - low, abs(high) / 100) / 5 or 1
        power = 10.0 ** math.floor(math.log10(rough))
        step = max(next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= rough), min_step)
        first = math.floor(low / step)
        return cls(first * step, max(math.ceil(high / step), first + 1) * step, step, start, end)

    def place(self, values: ArrayLike) -> NDArray[np.float64]:
        share = (np.asarray(values, dtype=np.float64) - self.low) / (self.high - self.low)
        return (self.start + share * (self.end - self.start)).round(1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        values = (self.low + self.step * count for count in range(round((self.high - self.low) / self.step) + 1))
        return [(float(self.place(value)), _label(value)) for value in values]


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis
    lines: dict[str, list[list[float]]] = field(default_factory=dict)
    bars: list[tuple[float, float, float, str]] = field(default_factory=list)
    """Each bar's left edge, width, top and tooltip."""


def line_chart(curves: Mapping[str, Points], total_steps: int, keep_spikes: bool = False) -> Chart | None:
    """Lay out the curves, or return None if they have no finite point."""
    finite = {name: points[np.isfinite(points[:, 1])] for name, points in curves.items()}
    shown = {name: _downsampled(points, keep_spikes) for name, points in finite.items() if len(points)}
    if not shown:
        return None
    values = np.concatenate([points[:, 1] for points in shown.values()])
    x = Axis.covering(0, total_steps, LEFT, RIGHT, min_step=1)
    y = Axis.covering(values.min(), values.max(), BOTTOM, TOP)
    placed = {name: np.column_stack([x.place(each[:, 0]), y.place(each[:, 1])]) for name, each in shown.items()}
    return Chart(x, y, lines={name: points.tolist() for name, points in placed.items()})


def histogram(lengths: Sequence[int]) -> Chart:
    width = math.ceil(max(lengths) / _MAX_BARS)
    counts = np.bincount((np.array(lengths) - 1) // width)
    x = Axis.covering(0, len(counts) * width, LEFT, RIGHT, min_step=1)
    y = Axis.covering(0, counts.max(), BOTTOM, TOP, min_step=1)
    edges, tops = x.place(np.arange(len(counts) + 1) * width).tolist(), y.place(counts).tolist()
    bars = [
        (edges[at], round(edges[1] - edges[0], 1), tops[at], f"{at * width + 1} to {(at + 1) * width} tokens: {count}")
        for at, count in enumerate(counts.tolist())
        if count
    ]
    return Chart(x, y, bars=bars)


def _label(value: float) -> str:
    if 1e4 <= value < 1e6:
        return f"{value / 1e3:g}k"
    return f"{value / 1e6:g}M" if 1e6 <= value < 1e9 else f"{value:g}"


def _downsampled(points: Points, keep_spikes: bool) -> Points:
    """Replace each bucket of points by its mean, or by its maximum to keep spikes."""
    if len(points) <= _MAX_POINTS:
        return points
    parts = np.array_split(points, _MAX_POINTS)
    return np.array([part[part[:, 1].argmax()] if keep_spikes else part.mean(axis=0) for part in parts])
