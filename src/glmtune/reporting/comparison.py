"""Set runs side by side: the options in which they differ, their results, and what makes those hard to compare."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np

from glmtune.core.config.options import TrainOptions
from glmtune.reporting.facts import History

_NOT_COMPARED = ("output", "overwrite")
_SUMMED = ("tokens", "seconds")
_FIRST = ("loss", "eval_loss")
_DECIDE_THE_LOSS = ("task", "template", "max_length", "eval_data", "eval_fraction", "eval_size", "split")
_NOT_USED = object()


@dataclass(frozen=True)
class StoredRun:
    """What a run's folder says of it."""

    name: str
    path: str
    record: dict[str, Any]
    history: History
    summary: dict[str, Any] | None
    is_running: bool
    eval_set: str | None = None
    """A hash of the evaluation data's tokens, where the run logged one."""

    @property
    def state(self) -> str:
        if self.summary is None:
            return "running" if self.is_running else "unfinished"
        return "stopped early" if self.summary.get("stopped_early") else "finished"


def compare_runs(runs: Sequence[StoredRun]) -> dict[str, Any]:
    """The comparison as plain data. Every run has the same keys, with None for what it lacks."""
    options = {name: values for name in TrainOptions.model_fields if (values := _differing(runs, name))}
    metrics = metric_names(runs)
    described = [
        {
            "name": run.name,
            "path": run.path,
            "state": run.state,
            "steps": run.history.step,
            "total_steps": _number(run.record.get("total_steps")),
            "options": {name: values[at] for name, values in options.items()},
            "results": _results(run, metrics),
        }
        for at, run in enumerate(runs)
    ]
    return {"runs": described, "notes": list(_notes(runs, options))}


def metric_names(runs: Sequence[StoredRun]) -> list[str]:
    """The metrics that any of the runs logged, with the losses first and the optimizer's last."""
    names = dict.fromkeys(name for run in runs for name in run.history.names if name not in _SUMMED)
    return sorted(names, key=lambda name: (name not in _FIRST, name in ("grad_norm", "learning_rate")))


def _differing(runs: Sequence[StoredRun], name: str) -> list[Any] | None:
    values = [_option(run.record, name) for run in runs]
    used = [value for value in values if value is not _NOT_USED]
    if name in _NOT_COMPARED or all(value == used[0] for value in used):
        return None
    return [None if value is _NOT_USED else _plain(value) for value in values]


def _option(record: dict[str, Any], name: str) -> Any:
    """The run's value. An option that is newer than the run had its default there."""
    spec, field = TrainOptions.spec(name), TrainOptions.model_fields[name]
    if spec.method not in (None, record.get("method")) or (spec.tasks and record.get("task") not in spec.tasks):
        return _NOT_USED
    if name == "hub":
        return record.get(name) or "huggingface"
    if name == "thinking":  # None where the template has no such switch.
        return record.get(name) or _NOT_USED
    return record.get(name, None if field.is_required() else field.default)


def _results(run: StoredRun, metrics: Sequence[str]) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for name in metrics:
        points = run.history.points(name)
        results[name] = _number(points[-1, 1]) if len(points) else None
        if name == "eval_loss":
            finite = points[np.isfinite(points[:, 1])]
            step, loss = finite[finite[:, 1].argmin()] if len(finite) else (None, None)
            results |= {"best_eval_loss": _number(loss), "best_step": None if step is None else int(step)}
    summary = run.summary or {}
    tokens, seconds = (float(np.nansum(run.history.points(name)[:, 1])) for name in _SUMMED)
    return results | {
        "tokens": _number(summary.get("tokens")) or int(tokens),
        "train_seconds": _number(summary.get("train_seconds")) or seconds,
        "tokens_per_second": _number(tokens / seconds) if seconds else None,
        "peak_bytes": _number(summary.get("peak_bytes")),
    }


def _notes(runs: Sequence[StoredRun], options: dict[str, list[Any]]) -> Iterable[str]:
    for name in ("model", "data"):
        recorded = [run.record.get("fingerprints") for run in runs]
        hashes = {str(each.get(name)) for each in recorded if isinstance(each, dict)}
        if name not in options and len(hashes) > 1:
            what = "other weights" if name == "model" else "other tokens: through an option, or because it changed"
            yield f"The runs name the same --{name}, but it gave them {what}."
    scored = [run for run in runs if len(run.history.points("eval_loss"))]
    if all(run.eval_set for run in scored):
        is_other = len({(run.eval_set, str(run.record.get("task"))) for run in scored}) > 1
    else:
        held_out = ["data", "seed"] * any(not run.record.get("eval_data") for run in scored)
        is_other = any(_differing(scored, name) for name in (*_DECIDE_THE_LOSS, *held_out) if name in options)
    if is_other:
        yield "The evaluation losses are of different tokens or tasks, so a lower one need not be better."
    for run in runs:
        for name in _FIRST:
            if len(points := run.history.points(name)) and not math.isfinite(points[-1, 1]):
                yield f"The last {name} of {run.name} is not finite."


def _number(value: Any) -> float | None:
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value if isinstance(value, int) and abs(value) < 2**63 else None


def _plain(value: Any) -> Any:
    """A value that JSON can hold, whatever an edit has put into run.yaml."""
    if isinstance(value, list):
        return [_plain(each) for each in value]
    is_odd = isinstance(value, dict | set | bytes | date) or (isinstance(value, float) and not math.isfinite(value))
    return str(value) if is_odd else value
