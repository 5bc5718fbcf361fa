"""The report's warnings: what seems wrong with a run, and what to try."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from glmtune.core.system.sizes import show_size
from glmtune.reporting.facts import RunFacts

_RISE, _MIN_RISE = 0.02, 0.01
_STEPS_FOR_A_TREND = 20
_MANY_TRUNCATED = 0.05
_OVER_PREDICTION = 1.15
# A pretrained router is uneven on narrow data, so a rise tells more than a level does.
_IMBALANCE_RISE, _IDLE_RISE = 2.0, 0.25
_MOSTLY_UNUSED, _TOKENS_TO_TELL = 0.5, 100


@dataclass(frozen=True)
class Finding:
    title: str
    evidence: str
    remedy: str


def find_problems(run: RunFacts) -> list[Finding]:
    return [*_check_eval_loss(run), *_check_loss(run), *_check_routing(run), *_check_replies(run), *_check_limits(run)]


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
    losses = run.history.points("loss")[:, 1]
    quarter = len(losses) // 4
    # Early in a run, the warm-up may still hold the rate near 0.
    if len(losses) >= max(_STEPS_FOR_A_TREND, run.total_steps / 4):
        first, last = losses[:quarter].mean(), losses[-quarter:].mean()
        if last >= first:
            yield Finding(
                "The loss is not falling",
                f"It averaged {first:.4f} over the first {quarter} steps, and {last:.4f} over the last {quarter}.",
                "Try another --learning-rate, and check the trained tokens with glmtune inspect.",
            )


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
    if count := sum(reply.ran_on for reply in replies):
        yield Finding(
            "Replies that never stop",
            f"The model goes far past the reference's length in {count} of {len(replies)} sample replies.",
            "Measure it with glmtune eval --generate. Train for longer, and check --template.",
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
