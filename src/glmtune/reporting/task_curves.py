"""The report's charts of preferences, rewards and distillation: each shows training and evaluation together."""

from typing import NamedTuple

from glmtune.reporting import charts
from glmtune.reporting.facts import RunFacts

_CHARTS = {
    "Reward": {"reward": ""},
    "Preference accuracy": {"accuracy": ""},
    "Margin: the chosen reply's reward less the rejected one's": {"margin": ""},
    "Implicit rewards": {"chosen_reward": "chosen", "rejected_reward": "rejected"},
    "Reply length, in tokens": {"reply_length": ""},
    "KL divergence from the reference": {"kl": ""},
    "Share of groups whose rewards are all equal": {"equal_groups": ""},
    "Cross-entropy of the data's replies": {"cross_entropy": ""},
    "Share of tokens where the teacher's first choice is the model's": {"agreement": ""},
}
_KTO_WORDS = {"chosen": "desirable", "rejected": "undesirable"}
_SPLITS = {"training": "", "evaluation": "eval_"}


class TaskChart(NamedTuple):
    title: str
    chart: charts.Chart
    legend: dict[str, str]
    """The label of each line, by its CSS classes."""


def task_charts(run: RunFacts) -> list[TaskChart]:
    """A chart for each of these figures that the run has logged, and for each part of a reward."""
    parts = dict.fromkeys(name.removeprefix("eval_") for name in run.history.names if "rewards/" in name)
    wanted = _CHARTS | {f"Reward: {name.partition('/')[2]}": {name: ""} for name in parts}
    return [chart for title, metrics in wanted.items() if (chart := _chart(run, title, metrics))]


def _chart(run: RunFacts, title: str, metrics: dict[str, str]) -> TaskChart | None:
    curves, labels = {}, {}
    for split, prefix in _SPLITS.items():
        for name, side in metrics.items():
            style = f"{split} {side}".strip()
            curves[style] = run.history.points(prefix + name)
            labels[style] = _worded(f"{side} in {split}" if side else split, run)
    if not (chart := charts.line_chart(curves, run.total_steps)):
        return None
    return TaskChart(_worded(title, run), chart, {style: labels[style] for style in chart.lines})


def _worded(text: str, run: RunFacts) -> str:
    return " ".join(_KTO_WORDS.get(word, word) for word in text.split(" ")) if run.task == "kto" else text
