"""A comparison's table as text, for the terminal and the page alike."""

from datetime import timedelta
from typing import Any

from glmtune.core.system.sizes import show_size

Rows = dict[str, list[str]]
"""Each row's label, and its cell for each run."""


def comparison_table(runs: list[dict[str, Any]]) -> dict[str, Rows]:
    """The rows under each heading, from `compare`'s `runs`."""
    options = {name: [_option(name, run["options"][name]) for run in runs] for name in runs[0]["options"]}
    results = {
        "state": [run["state"] for run in runs],
        "steps": [f"{run['steps']:,} of {_result('', run['total_steps'])}" for run in runs],
    }
    results |= {name: [_result(name, run["results"][name]) for run in runs] for name in runs[0]["results"]}
    return {"Options that differ": options, "Results": results}


def _option(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if name == "memory_limit" and isinstance(value, int):
        return show_size(value)
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    return "-" if value is None or not text else text


def _result(name: str, value: float | None) -> str:
    if value is None:
        return "-"
    if name == "peak_bytes":
        return show_size(value)
    if name == "train_seconds" and 60 <= value < 1e9:
        return str(timedelta(seconds=round(value)))
    if isinstance(value, int) or 1000 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:.4f}" if 0.01 <= abs(value) < 1000 else f"{value:.3g}"
