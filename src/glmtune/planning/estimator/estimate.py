"""Estimate the peak memory of each phase of a job under a plan."""

from dataclasses import replace
from functools import cache, cached_property, partial

from glmtune.compat.torch import FakeTensorMode
from glmtune.core.plan import EVALUATION_PASS_TOKENS, Plan
from glmtune.ops.attention.cached import KEYS_IN_A_CALL
from glmtune.ops.attention.kv_cache import snapshots_for
from glmtune.ops.attention.segments import MASKED_QUERIES
from glmtune.planning.estimator.dry_run import DryRun
from glmtune.planning.estimator.footprint import Footprint, with_fuller_chunks
from glmtune.planning.estimator.matrices import MatrixCounts, count_matrices
from glmtune.planning.estimator.phases import MemoryEstimate, Phase
from glmtune.planning.estimator.training_peak import TrainingPeak
from glmtune.planning.job import Generation, Job
from glmtune.planning.workload import ExampleSize, MicroBatch, Steps, StepWork, fullest_pass, heaviest, mean_work

_PINNED_ROUNDING = 1.5
"""torch rounds a pinned piece up to a power of two, and keeps freed pieces of each size."""


class MemoryEstimator:
    """Estimates one job's plans, which must share a device and a dtype."""

    def __init__(self, job: Job, mode: FakeTensorMode | None = None) -> None:
        self.job, mode = job, mode or FakeTensorMode(allow_non_fake_inputs=True)
        self.teacher: MemoryEstimator | None = MemoryEstimator(job.teacher, mode) if job.teacher else None
        self._footprint: Footprint = Footprint(job, mode, self.teacher._footprint if self.teacher else None)
        self._training = TrainingPeak(self._footprint)
        self._estimates: dict[Plan, MemoryEstimate] = {}
        # The search asks for the same walk over the data many times.
        self._scoring_batch, self._mean_step = cache(self._find_scoring_batch), cache(self._find_mean_step)
        self._scoring_pass = cache(partial(fullest_pass, job.scoring))

    def __call__(self, plan: Plan) -> MemoryEstimate:
        if plan not in self._estimates:
            self._estimates[plan] = self._estimate(plan)
        return self._estimates[plan]

    def on_other_data(self, job: Job) -> "MemoryEstimator":
        other = MemoryEstimator(job, self._footprint.mode)
        other.teacher, other._footprint.teacher = self.teacher, self._footprint.teacher
        other._footprint.dry_runs = self._footprint.dry_runs
        return other

    def dry_run(self, plan: Plan) -> DryRun:
        return self._footprint.dry_run(plan)

    @cached_property
    def counts(self) -> MatrixCounts:
        """They are the same in every dry run, of which there must be one."""
        model = next(iter(self._footprint.dry_runs.values())).model
        return count_matrices(model.network, self.job.family.architecture, model.prefix_length)

    @property
    def key_value_width(self) -> int:
        """The values that the cache holds for a token."""
        return next(iter(self._footprint.dry_runs.values())).key_value_width

    def least_bytes(self, plan: Plan) -> int:
        """A lower bound on the peak, which needs no trace."""
        return self._footprint.at_rest(plan).total

    def fullest_pass(self, plan: Plan) -> tuple[int, int]:
        return self._training.fullest_pass(plan)

    @property
    def steps_by_thread(self) -> list[Steps]:
        return self._training.steps_by_thread

    def mean_step(self, plan: Plan) -> StepWork:
        """One rank's work in a training step or, in a job that does not train, in all its scoring."""
        together = plan.pass_tokens or (None if self.job.steps else EVALUATION_PASS_TOKENS)
        return self._mean_step(plan.layout.replicas, plan.micro_batch_tokens, together if plan.streams else 1)

    def generating(self, plan: Plan, generation: Generation) -> Phase:
        dry_run, vocabulary = self.dry_run(plan), self.job.family.architecture.vocab_size
        prompt = replace(generation.prompt, targets=1)
        sequences = generation.beams * plan.generation_batch_size
        # A pass fills its budget with prompts, or else holds a longer prompt or the decoding batch.
        budget = min(plan.micro_batch_tokens, -(-plan.generation_batch_size // generation.group_size) * prompt.tokens)
        together, rest = divmod(max(budget, prompt.tokens, sequences), prompt.tokens)
        batch = MicroBatch((prompt,) * together + (ExampleSize(rest, 1),) * bool(rest), False)
        reading, network = self._footprint.at_peak(plan, dry_run.scoring(plan, batch)), dry_run.model.network
        capacity = dry_run.model.prefix_length + generation.cache_tokens(plan)
        token_bytes = dry_run.key_value_width * plan.dtype.itemsize
        # Attention copies one layer's keys out of the cache, and masks a prompt's tokens behind a reused prefix.
        longest = dry_run.model.prefix_length + prompt.tokens + generation.new_tokens
        copied = min(sequences * longest, KEYS_IN_A_CALL * capacity) * token_bytes
        cached = capacity * token_bytes + copied // max(len(network.layers) - len(network.recurrent), 1)
        cached += min(prompt.tokens // 2, MASKED_QUERIES) * prompt.tokens * (plan.dtype.itemsize + 1)
        if network.recurrent:  # A snapshot is made from a copy. Decoding holds one layer's new states beside the old.
            state = network.recurrent_state_bytes(plan.dtype)
            cached += (sequences + 2 * snapshots_for(plan.generation_batch_size)) * state
            cached += sequences * state // len(network.recurrent)
        optimizer = reading.optimizer if generation is self.job.generation else 0  # GRPO samples while it trains.
        return replace(
            reading, optimizer=optimizer, activations=reading.activations + cached, loss=12 * sequences * vocabulary
        )

    def _estimate(self, plan: Plan) -> MemoryEstimate:
        job, dry_run, on_gpu = self.job, self.dry_run(plan), plan.device.type == "cuda"
        phases, worst, offloaded, token_bytes = {}, None, 0, 0
        if job.steps:
            worst, phases["train"] = self._training(plan)
        if worst and plan.offloaded_activations:
            token_bytes = dry_run.trace(plan, worst).offloaded // worst.tokens
            offloaded = token_bytes * self.fullest_pass(plan if plan.streaming else replace(plan, pass_tokens=1))[0]
        if job.scoring:
            phases["evaluate"] = self._scoring(plan)
        if job.generation:
            phases["generate"] = self.generating(plan, job.generation)
        if job.steps:
            phases["save"] = self._footprint.at_rest(plan)
        phases = {"load": self._footprint.loading(plan), **phases}
        streamed = self._footprint.streamed(plan) if plan.streaming else None
        teacher = self._footprint.teacher
        taught = teacher.streamed(plan.for_teacher()) if teacher and plan.for_teacher().streaming else None
        host = max(each.total for each in phases.values())
        if on_gpu:
            host = self._footprint.beside_a_gpu(plan)
            host += sum(each.host_bytes for each in (streamed, taught) if each)
            host += int(_PINNED_ROUNDING * offloaded) if plan.offloaded_activations == "host" else 0
        trainable = sum(weight.numel() for weight in dry_run.whole_trained)
        if on_gpu and job.training and job.training.task == "grpo" and job.training.beta:
            # The trained weights wait there while the starting ones take their place.
            host += 4 * trainable // (plan.layout.replicas if plan.layout.shards_weights else 1)
        result = dry_run.whole_weight_bytes if job.method().trains_base else 4 * trainable
        checkpoint, ranks = result + dry_run.whole_optimizer_bytes, job.local_processes
        waiting = streamed, offloaded * ranks, token_bytes, taught
        return MemoryEstimate(plan, phases, host * ranks, worst, trainable, result, checkpoint, *waiting)

    def _scoring(self, plan: Plan) -> Phase:
        dry_run, batch = self.dry_run(plan), self._scoring_batch(plan.micro_batch_tokens, plan.loss_chunk_tokens)
        timeline = dry_run.scoring(plan, batch)
        if not plan.streams:
            return self._footprint.at_peak(plan, timeline)
        tokens, targets = self._scoring_pass(plan.micro_batch_tokens, plan.pass_tokens or EVALUATION_PASS_TOKENS)
        waiting = self._footprint.teachers_states(plan, batch, tokens, targets)
        if plan.streaming:
            timeline = with_fuller_chunks(timeline, plan, batch, targets)
            waiting += (max(tokens - batch.tokens, 0) + 2 * max(targets - batch.targets, 0)) * dry_run.state_bytes
        phase = self._footprint.at_peak(plan, timeline)
        return replace(phase, activations=phase.activations + waiting)

    def _find_scoring_batch(self, budget: int, chunk: int) -> MicroBatch:
        return heaviest(self.job.scoring, budget, lambda batch: batch.tokens + min(batch.targets, chunk))

    def _find_mean_step(self, replicas: int, budget: int, most_tokens: int | None) -> StepWork:
        steps = self._training.own_steps(replicas) if self.job.steps else self.job.scoring[:1]
        return mean_work(steps, budget, most_tokens)
