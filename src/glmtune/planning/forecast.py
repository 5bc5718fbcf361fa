"""Predict a whole training run's time, as its summary's `train_seconds` counts it. No plan depends on this."""

from dataclasses import dataclass, replace
from statistics import fmean

from glmtune.core.tasks import CORPUS_TASKS
from glmtune.data.batching.order import steps_per_epoch
from glmtune.data.batching.packing import computed_tokens, split_concurrent, split_evenly
from glmtune.devices.rates import Rates
from glmtune.planning import timing
from glmtune.planning.estimator.estimate import MemoryEstimator
from glmtune.planning.estimator.phases import MemoryEstimate
from glmtune.planning.workload import ExampleSize, StepWork, mean_work
from glmtune.training.schedule import Schedule

_STEPS_TIMED = 100
_OPTIMIZER_PASSES = 10
"""Over the trained weights in float32, to clip the gradients and to update."""
_HOST_BYTES_A_SECOND = 20e9
"""For an optimizer that is offloaded from a GPU."""
_SAVED_BYTES_A_SECOND = 0.5e9


@dataclass(frozen=True)
class Forecast:
    step: float
    """The mean seconds of a step."""
    parts: dict[str, float]
    """The run's seconds, by what takes them."""

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())


def forecast(
    estimator: MemoryEstimator, estimate: MemoryEstimate, schedule: Schedule, rates: Rates, held_out: int
) -> Forecast:
    """`rates` are a whole GPU's or CPU's, and `held_out` counts the examples of an evaluation."""
    plan, options, total = estimate.plan, schedule.options, schedule.total
    touched = max(estimate.phases["train"].total - estimate.phases["save"].total, 0) / rates.first_touch
    if plan.device.type == "cpu":
        rates = rates.shared_by(estimator.job.local_processes)
    steps = estimator.job.steps[: min(total, _STEPS_TIMED)]
    # A corpus's steps are cut to what a micro-batch can hold.
    whole = options.batch_size / len(steps[0]) if options.task in CORPUS_TASKS else 1

    def mean_seconds(reference: float, moved: float = 1) -> float:
        return whole * fmean(_step_seconds(estimator, estimate, step, rates, reference, moved) for step in steps)

    step, reference, spared = mean_seconds(0), 0.0, 0.0
    evaluation = _evaluation_seconds(estimator, estimate, rates, held_out) if held_out else 0.0
    if options.task in ("dpo", "kto"):  # The first step is its own reference, unless dropout disturbs it.
        skipped = int(not options.has_dropout)
        scored = min(total, steps_per_epoch(schedule.examples, options.batch_size)) - skipped
        reference, spared = scored * (mean_seconds(1) - step) + evaluation, skipped * (step - mean_seconds(0, 0))
    step += _update_seconds(estimate, rates) - spared / total
    # The clock stops with the last step, before its evaluation and its checkpoint.
    evaluations, saves = (
        (total - 1) // (each or schedule.default_interval) for each in (options.eval_steps, options.save_steps)
    )
    parts = {
        "steps": total * step + touched * estimator.job.local_processes,
        "reference": reference,
        "evaluation": evaluations * evaluation,
        "checkpoints": saves * estimate.checkpoint_bytes / _SAVED_BYTES_A_SECOND,
    }
    return Forecast(parts["steps"] / total, parts)


def _step_seconds(
    estimator: MemoryEstimator,
    estimate: MemoryEstimate,
    step: list[ExampleSize],
    rates: Rates,
    reference: float,
    moved: float,
) -> float:
    """A step lasts as long as its busiest rank or thread."""
    plan = estimate.plan
    parts = split_evenly(step, plan.layout.replicas)
    if plan.concurrency > 1:
        parts = split_concurrent(step, plan.concurrency)
        rates = rates.shared_by(len(parts))
    together = plan.pass_tokens if plan.streams else 1
    work = mean_work([max(parts, key=computed_tokens)], plan.micro_batch_tokens, together)
    scorings = timing.scorings(estimator, work, reference, moved)
    return _with_transfers(estimator, estimate, timing.Load(work, scorings, rates))


def _evaluation_seconds(estimator: MemoryEstimator, estimate: MemoryEstimate, rates: Rates, examples: int) -> float:
    job, generation = estimator.job, estimator.job.generation
    scoring, plan = job.scoring[:1], replace(estimate.plan, offloaded_activations=None)
    if generation:  # GRPO answers each prompt once.
        reply = generation.new_tokens
        scoring = [[ExampleSize((generation.mean_prompt_tokens or generation.prompt.tokens) + reply, reply)]]
    scorer = estimator.on_other_data(replace(job, training=None, steps=[], scoring=scoring))
    once = _with_transfers(scorer, replace(estimate, plan=plan), timing.Load(scorer.mean_step(plan), 0, rates))
    return once * max(examples / len(scoring[0]), 1) / plan.layout.replicas


def _with_transfers(estimator: MemoryEstimator, estimate: MemoryEstimate, load: timing.Load) -> float:
    plan = estimate.plan
    seconds = timing.step_time(estimator, estimate, load).seconds / plan.layout.tensor_parallel
    if plan.device.type == "cpu" and not plan.reuses_memory:
        seconds *= timing.NEAR_THE_LIMIT
    passes = 1 + bool(estimator.job.training) + load.scorings
    return seconds + _exchange_seconds(estimator, estimate, load.work, passes, load.rates)


def _exchange_seconds(
    estimator: MemoryEstimator, estimate: MemoryEstimate, work: StepWork, passes: float, rates: Rates
) -> float:
    """What the passes through the layers wait for from other ranks. None of it is taken to overlap."""
    plan, shape = estimate.plan, estimator.job.family.architecture
    layout, size, trains = plan.layout, plan.dtype.itemsize, bool(estimator.job.training)
    # Tensor parallelism sums the outputs of attention and of the feed-forward block: each goes out and comes back.
    sent = 4 * passes * shape.layers * work.tokens * shape.hidden_size * size * _remote(layout.tensor_parallel)
    copied = 0.0
    if layout.shards_weights:
        weights, gradients = estimator.counts.layers + estimator.counts.head, estimate.trainable_parameters * trains
        moved = work.micro_batches * (passes * weights * size + 4 * gradients) / layout.tensor_parallel
        sent, copied = sent + moved * _remote(layout.replicas), moved / layout.replicas * layout.offload
    return sent / rates.link + copied / rates.host


def _update_seconds(estimate: MemoryEstimate, rates: Rates) -> float:
    """Summing the replicas' gradients, and the optimizer's step."""
    layout = estimate.plan.layout
    size = 4 * estimate.trainable_parameters / layout.tensor_parallel
    own = size / layout.replicas if layout.shards_weights or layout.zero_stage else size
    seconds = 0 if layout.shards_weights else 2 * size * _remote(layout.replicas) / rates.link
    if layout.offload and estimate.plan.device.type == "cuda":
        copied = 0 if layout.shards_weights else 2 * own / rates.host
        return seconds + copied + _OPTIMIZER_PASSES * size / _HOST_BYTES_A_SECOND
    return seconds + _OPTIMIZER_PASSES * own / rates.memory


def _remote(ranks: int) -> float:
    """The share of a sharded tensor that the other ranks hold."""
    return 1 - 1 / ranks
