"""The report's warnings: what seems wrong with a run, and what to try."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from glmtune.core.system.sizes import show_size
from glmtune.core.tasks import PAIR_TASKS, PREFERENCE_TASKS
from glmtune.reporting.facts import RunFacts

_RISE, _MIN_RISE = 0.02, 0.01
_STEPS_FOR_A_TREND = 20
_MANY_TRUNCATED = 0.05
_MOSTLY_EQUAL = 0.5
_LOW_REWARD = -2.0
_OVER_PREDICTION = 1.15
# A pretrained router is uneven on narrow data, so a rise tells more than a level does.
_IMBALANCE_RISE, _IDLE_RISE = 2.0, 0.25
_MOSTLY_UNUSED, _TOKENS_TO_TELL = 0.5, 100


@dataclass(frozen=True)
class Finding:
    title: str
    evidence: str
    remedy: str


@dataclass(frozen=True)
class _Trend:
    """A metric's means over the first and the last quarter of the steps so far."""

    steps: int
    first: float
    last: float

    @property
    def evidence(self) -> str:
        steps = self.steps
        return f"It averaged {self.first:.4f} over the first {steps} steps, and {self.last:.4f} over the last {steps}."


def find_problems(run: RunFacts) -> list[Finding]:
    learning = _check_reward(run) if run.task == "grpo" else [*_check_eval_loss(run), *_check_loss(run)]
    return [*learning, *_check_likelihood(run), *_check_routing(run), *_check_replies(run), *_check_limits(run)]


def _check_eval_loss(run: RunFacts) -> Iterator[Finding]:
    evaluations, losses = run.history.points("eval_loss"), run.history.points("loss")
    if not len(evaluations):
        return
    last_step, last = evaluations[-1]
    if not np.isfinite(last):
        yield Finding(
            "The evaluation loss is not finite",
            f"At step {last_step:.0f} it is not a number.",
            "Lower --learning-rate, or use --dtype bfloat16 or float32 instead of float16.",
        )
        return
    best_step, lowest = evaluations[np.nanargmin(evaluations[:, 1])]
    if last - lowest <= max(_RISE * lowest, _MIN_RISE):
        return
    rise = f"The evaluation loss was {lowest:.4f} at step {best_step:.0f}, and is {last:.4f} at step {last_step:.0f}"
    earlier, later = (losses[losses[:, 0] <= step, 1] for step in (best_step, last_step))
    window = max(min(len(earlier), len(later) - len(earlier)), 1)
    if len(earlier) and later[-window:].mean() < earlier[-window:].mean():
        earlier_weights = "in best/" if run.keeps_best else "(--keep-best keeps them)"
        remedy = f"Use the earlier weights {earlier_weights}, train for fewer steps, or add data."
        yield Finding("Overfitting", f"{rise}, while the training loss fell.", remedy)
    else:
        yield Finding("The model is getting worse", f"{rise}, with no fall in training.", "Lower --learning-rate.")


def _check_loss(run: RunFacts) -> Iterator[Finding]:
    if (trend := _trend(run, "loss")) and trend.last >= trend.first:
        checked = "that the better reply is the chosen one" if run.task in PAIR_TASKS else "the trained tokens"
        checked = "the labels" if run.task == "kto" else checked
        remedy = f"Try another --learning-rate, and check {checked} with glmtune inspect."
        yield Finding("The loss is not falling", trend.evidence, remedy)


def _check_reward(run: RunFacts) -> Iterator[Finding]:
    """GRPO's loss says nothing of its progress, so its reward is checked instead."""
    equal, trend = _trend(run, "equal_groups"), _trend(run, "reward")
    if equal and equal.last > _MOSTLY_EQUAL:
        yield Finding(
            "Most groups teach nothing",
            f"In {equal.last:.0%} of the groups of the last {equal.steps} steps, all replies had equal rewards.",
            "Unless the task is solved, give partial rewards, or raise --group-size or --temperature.",
        )
    elif trend and trend.last <= trend.first:
        yield Finding("The reward is not rising", trend.evidence, "Try another --learning-rate, and check the reward.")


def _check_likelihood(run: RunFacts) -> Iterator[Finding]:
    """A margin can grow while both replies become less likely, in favour of text that is neither."""
    trend = _trend(run, "chosen_reward") if run.task in ("dpo", "kto") else None
    if trend and trend.last < _LOW_REWARD:
        yield Finding(
            f"The {'desirable' if run.task == 'kto' else 'chosen'} replies are becoming unlikely",
            f"Their implicit reward, which starts at 0, averaged {trend.last:.2f} over the last {trend.steps} steps.",
            "Read the sample replies. If they are worse, lower --learning-rate, raise --beta or train for fewer steps.",
        )


def _trend(run: RunFacts, name: str) -> _Trend | None:
    values = run.history.points(name)[:, 1]
    # Early in a run, the warm-up may still hold the rate near 0.
    if len(values) < max(_STEPS_FOR_A_TREND, run.total_steps / 4):
        return None
    quarter = len(values) // 4
    return _Trend(quarter, values[:quarter].mean(), values[-quarter:].mean())


def _check_routing(run: RunFacts) -> Iterator[Finding]:
    if evidence := next(_signs_of_collapse(run), None):
        has_loss = len(run.history.points("router_loss"))
        remedy = "Raise --router-loss" if has_loss else "Try --router-loss 0.001"
        yield Finding("Routing has collapsed onto few experts", evidence, f"{remedy}, or lower --learning-rate.")


def _signs_of_collapse(run: RunFacts) -> Iterator[str]:
    idle, busiest = (run.history.points(name)[:, 1] for name in ("idle_experts", "expert_imbalance"))
    if len(idle) >= _STEPS_FOR_A_TREND:
        # The last step of an epoch may be small, and leave many experts idle: hence medians.
        window = _STEPS_FOR_A_TREND // 4
        first, last = np.median(idle[:window]), np.median(idle[-window:])
        if last - first >= _IDLE_RISE:
            yield f"{first:.0%} of the experts got no token in a step at first, and {last:.0%} now."
        first, last = np.median(busiest[:window]), np.median(busiest[-window:])
        if last >= _IMBALANCE_RISE * first:
            yield f"A layer's busiest expert got {first:.1f} times the mean at first, and {last:.1f} times now."
    counts = run.expert_load.counts
    if counts is not None and counts.mean() >= _TOKENS_TO_TELL and (unused := (counts == 0).mean()) >= _MOSTLY_UNUSED:
        yield f"{unused:.0%} of the experts have got no token at all."


def _check_replies(run: RunFacts) -> Iterator[Finding]:
    replies = [sample.after for sample in run.samples if sample.after]
    if count := sum(reply.repeats for reply in replies):
        yield Finding(
            "Repetition",
            f"The model repeats itself in {count} of {len(replies)} sample replies.",
            "Measure it with glmtune eval --generate. Try another --learning-rate, or more varied data.",
        )
    # These tasks do not teach the length of the data's replies, so only a reply that used to stop counts.
    is_free = run.task in (*PREFERENCE_TASKS, "grpo")
    ran_on = [each for each in run.samples if each.after and each.after.ran_on]
    if count := sum(not is_free or bool(each.before and each.before.stopped) for each in ran_on):
        yield Finding(
            "Replies that never stop",
            f"The model goes far past the reference's length in {count} of {len(replies)} sample replies.",
            "Measure it with glmtune eval --generate. "
            + (
                "Check whether training favours long replies." if is_free else "Train for longer, and check --template."
            ),
        )


def _check_limits(run: RunFacts) -> Iterator[Finding]:
    for data in run.data:
        if data.truncated_replies >= _MANY_TRUNCATED * data.examples:
            yield Finding(
                "Replies are truncated",
                f"{data.name}: {data.truncated_replies} of {data.examples} replies lose their end.",
                "Raise --max-length, or use --overflow skip.",
            )
    predicted = max(run.predicted.values(), default=0)
    if predicted and run.peak_bytes > _OVER_PREDICTION * predicted:
        yield Finding(
            "More memory than predicted",
            f"The process peaked at {show_size(run.peak_bytes)}, against a predicted {show_size(predicted)}.",
            "If memory is short, give a --memory-limit that is lower by the difference.",
        )
