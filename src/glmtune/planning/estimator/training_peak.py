"""Find the heaviest micro-batch of a job's training steps, and the peak memory that it causes."""

from dataclasses import replace
from functools import cache, cached_property

from glmtune.core.plan import Plan, Streaming
from glmtune.core.system.sizes import MIB
from glmtune.data.batching.packing import split_concurrent, split_evenly
from glmtune.planning.estimator.footprint import Footprint, with_fuller_chunks
from glmtune.planning.estimator.memory_tracker import PARTS
from glmtune.planning.estimator.phases import Phase
from glmtune.planning.workload import ExampleSize, MicroBatch, Steps, fullest_pass, heaviest

# Fragmentation when freed memory is reused. A chunk of logits is too large for most holes, so it makes more.
_HOLES_IN_ACTIVATIONS, _HOLES_FOR_A_CHUNK = 0.11, 0.6
_KEPT_FOR_REUSE = 64 * MIB
"""A streamed pass is near its peak in every layer, so without this the allocator would trim all the time."""


class TrainingPeak:
    """Gives a plan's heaviest micro-batch and its training phase."""

    def __init__(self, footprint: Footprint) -> None:
        self.job, self._footprint = footprint.job, footprint
        self._own_steps: dict[int, Steps] = {1: self.job.steps}
        self._trainings: dict[Plan, tuple[MicroBatch, Phase]] = {}
        self._fullest_pass = cache(self._find_fullest_pass)  # The search asks for the same walk many times.

    def __call__(self, plan: Plan) -> tuple[MicroBatch, Phase]:
        if plan.reuses_memory:
            worst, phase = self(replace(plan, reuses_memory=False))
            holes = _HOLES_IN_ACTIVATIONS * phase.activations
            holes += _HOLES_FOR_A_CHUNK * plan.concurrency * phase.chunk(plan)
            return worst, replace(phase, process=phase.process + int(holes))
        if plan.streaming:
            return self._streamed_training(plan, plan.streaming)
        if not plan.streams:
            return self._one_at_a_time(plan)
        worst, phase = self._one_at_a_time(plan)
        waiting = self._footprint.teachers_states(plan, worst, *self.fullest_pass(plan))
        return worst, replace(phase, activations=phase.activations + waiting)

    def fullest_pass(self, plan: Plan) -> tuple[int, int]:
        """The most tokens, and the most targets, that share a fetch of streamed weights in training."""
        return self._fullest_pass(plan.layout.replicas, plan.micro_batch_tokens, plan.pass_tokens)

    def own_steps(self, replicas: int) -> Steps:
        if replicas not in self._own_steps:
            self._own_steps[replicas] = [own for step in self.job.steps for own in split_evenly(step, replicas) if own]
        return self._own_steps[replicas]

    @cached_property
    def steps_by_thread(self) -> list[Steps]:
        """Each thread's part of the steps, with two concurrent micro-batches."""
        divided = [split_concurrent(step, 2) for step in self.job.steps]
        return [[step[0] for step in divided], [step[1] for step in divided if len(step) > 1]]

    def _find_fullest_pass(self, replicas: int, budget: int, most_tokens: int | None) -> tuple[int, int]:
        return fullest_pass(self.own_steps(replicas), budget, most_tokens)

    def _one_at_a_time(self, plan: Plan) -> tuple[MicroBatch, Phase]:
        if plan not in self._trainings:
            own = self.own_steps(plan.layout.replicas)
            self._trainings[plan] = self._concurrent(plan) if plan.concurrency > 1 else self._at_worst(plan, own)
        return self._trainings[plan]

    def _streamed_training(self, plan: Plan, streaming: Streaming) -> tuple[MicroBatch, Phase]:
        """The heaviest micro-batch, and what the others of its pass hold meanwhile."""
        every_layer = replace(streaming, layers=self.job.frozen_layers, source="disk")
        worst, _ = self._one_at_a_time(replace(plan, streaming=every_layer, pass_tokens=None))
        dry_run, (tokens, targets) = self._footprint.dry_run(plan), self.fullest_pass(plan)
        trace = dry_run.trace(plan, worst)
        phase = self._footprint.at_peak(plan, with_fuller_chunks(trace.timeline, plan, worst, targets))
        a_token = trace.kept / worst.tokens + dry_run.state_bytes
        waiting = max(tokens - worst.tokens, 0) * a_token + 3 * max(targets - worst.targets, 0) * dry_run.state_bytes
        waiting += self._footprint.teachers_states(plan, worst, tokens, targets)
        phase = replace(phase, activations=phase.activations + int(waiting))
        if plan.device.type == "cpu" and streaming.whole_layers:
            phase = replace(phase, process=phase.process + min(phase.activations, _KEPT_FOR_REUSE))
        return worst, phase

    def _concurrent(self, plan: Plan) -> tuple[MicroBatch, Phase]:
        """Add up the two threads' heaviest micro-batches."""
        (worst, first), (_, second) = (self._at_worst(plan, steps) for steps in self.steps_by_thread)
        return worst, replace(first, **{part: getattr(first, part) + getattr(second, part) for part in PARTS})

    def _at_worst(self, plan: Plan, steps: Steps) -> tuple[MicroBatch, Phase]:
        """Find the heaviest micro-batch, by the cost of a token in a dry run of the fullest."""
        dry_run, budget, share = self._footprint.dry_run(plan), plan.micro_batch_tokens, self._footprint.share(plan)
        fullest = heaviest(steps, budget, lambda batch: batch.load + batch.follows_another / 2)
        phase = self._footprint.at_peak(plan, share.gradients(dry_run.training(plan, fullest)))
        per_target = (12 if self.job.teacher else 8) * self.job.family.architecture.vocab_size
        kept_share = 1 - plan.checkpointed_layers / self.job.family.architecture.layers
        prefix = dry_run.model.prefix_length
        per_segment = prefix * dry_run.key_value_width * plan.dtype.itemsize * kept_share if prefix else 0
        per_token = max(phase.activations - per_segment * _segments(fullest.shapes), 0) / fullest.load
        gradients = share.gradient_share * sum(weight.nbytes for weight in dry_run.trainable.values())

        def rough_bytes(batch: MicroBatch) -> float:
            held = per_token * batch.load + per_segment * _segments(batch.shapes) + gradients * batch.follows_another
            return held + per_target * min(batch.targets, plan.loss_chunk_tokens)

        other = heaviest(steps, budget, rough_bytes)
        if rough_bytes(other) <= rough_bytes(fullest):
            return fullest, phase
        other_phase = self._footprint.at_peak(plan, share.gradients(dry_run.training(plan, other)))
        return (other, other_phase) if other_phase.total > phase.total else (fullest, phase)


def _segments(shapes: tuple[ExampleSize, ...]) -> int:
    return sum(shape.segments for shape in shapes)
