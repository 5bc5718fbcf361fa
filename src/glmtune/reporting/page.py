"""Render `report.html` and the page of `compare`. Each is one file, with no script and nothing to fetch."""

from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from glmtune.core.system.messages import escape_controls
from glmtune.core.system.sizes import show_size
from glmtune.reporting import charts, heat_map
from glmtune.reporting.comparison import StoredRun, metric_names
from glmtune.reporting.comparison_table import comparison_table
from glmtune.reporting.facts import RunFacts
from glmtune.reporting.findings import find_problems
from glmtune.reporting.task_curves import task_charts

COMPARISON_MARK = "glmtune compare"
"""Near the top of a comparison's page, so that the next one may replace it."""
_FIGURES = {"loss": "Loss", "eval_loss": "Evaluation loss", "eval_accuracy": "Evaluation accuracy"}
_REWARD_FIGURES = {"reward": "Reward", "eval_reward": "Evaluation reward"}


def render(run: RunFacts) -> str:
    def chart(*names: str, keep_spikes: bool = False) -> charts.Chart | None:
        curves = {name: run.history.points(name) for name in names}
        return charts.line_chart(curves, run.total_steps, keep_spikes)

    memory = {"Measured peak": run.peak_bytes} if run.peak_bytes else {}
    if run.predicted:
        memory["Predicted peak"] = max(run.predicted.values())
    expert_curves = {
        "Busiest expert over the mean": chart("expert_imbalance"),
        "Share of experts that are idle in a step": chart("idle_experts"),
        "Router loss, before its coefficient": chart("router_loss"),
    }
    losses = {"Loss": chart("loss"), "Evaluation loss": chart("eval_loss")}
    counts = run.expert_load.counts
    page = _template("page").render(
        run=run,
        figures=_figures(run),
        findings=find_problems(run),
        task_charts=task_charts(run),
        curves={
            **({} if run.task == "grpo" else losses),  # Its loss stays near 0, however well it learns.
            "Learning rate": chart("learning_rate"),
            "Gradient norm, before clipping": chart("grad_norm", keep_spikes=True),
        },
        expert_curves={title: each for title, each in expert_curves.items() if each},
        expert_map=None if counts is None else heat_map.heat_map(counts, run.expert_layers),
        expert_levels=heat_map.LEVELS,
        memory=memory,
        lengths=[charts.histogram(data.lengths) for data in run.data],
        frame=charts,
    )
    return escape_controls(page)


def render_comparison(runs: Sequence[StoredRun], result: dict[str, Any]) -> str:
    """The page for `compare`'s result, with one chart for each metric and a curve in it for each run."""
    steps = max(1, *(run.history.step for run in runs))
    curves = {
        name: charts.line_chart(
            {f"run{at}": run.history.points(name) for at, run in enumerate(runs)}, steps, name == "grad_norm"
        )
        for name in metric_names(runs)
    }
    page = _template("comparison").render(
        mark=COMPARISON_MARK,
        names=[run.name for run in runs],
        notes=result["notes"],
        table=comparison_table(result["runs"]),
        curves=curves,
        frame=charts,
    )
    return escape_controls(page)


def _figures(run: RunFacts) -> dict[str, str]:
    figures, summary = {"Step": f"{run.history.step:,} of {run.total_steps:,}"}, run.summary
    is_rewarded = run.task == "grpo"
    for name, label in (_REWARD_FIGURES if is_rewarded else _FIGURES).items():
        if len(points := run.history.points(name)):
            figures[label] = f"{points[-1, 1]:.4f}" if np.isfinite(points[-1, 1]) else "not finite"
    if summary.get("best_step"):
        best = 0.0 - summary["best_eval_loss"] if is_rewarded else summary["best_eval_loss"]
        figures["Kept in best/"] = f"{best:.4f} at step {summary['best_step']:,}"
    if summary:
        figures["Tokens"] = f"{summary['tokens']:,}"
        figures["Training time"] = str(timedelta(seconds=round(summary["train_seconds"])))
    return figures


@cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["size"] = show_size
    return environment.get_template(f"{name}.html.jinja")
