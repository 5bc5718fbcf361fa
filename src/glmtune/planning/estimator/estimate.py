"""Estimate the peak memory of each phase of a job under a plan."""

from dataclasses import asdict, astuple, dataclass, replace
from functools import cache, cached_property

import torch

from glmtune.compat.torch import FakeTensorMode
from glmtune.core.plan import EVALUATION_PASS_TOKENS, Plan, Streaming
from glmtune.core.system.sizes import MIB
from glmtune.data.batching.packing import split_concurrent, split_evenly
from glmtune.devices import allocator, memory
from glmtune.models.loading.streamed import StreamingNeeds, streaming_needs
from glmtune.ops.attention.cached import KEYS_IN_A_CALL
from glmtune.ops.attention.kv_cache import snapshots_for
from glmtune.ops.attention.segments import MASKED_QUERIES
from glmtune.planning.estimator.cached_traces import CachedDryRun
from glmtune.planning.estimator.dry_run import DryRun, Timeline
from glmtune.planning.estimator.matrices import MatrixCounts, count_matrices
from glmtune.planning.estimator.memory_tracker import PARTS
from glmtune.planning.estimator.sharding import RankMemory, rank_memory
from glmtune.planning.job import Generation, Job
from glmtune.planning.workload import ExampleSize, MicroBatch, Steps, StepWork, fullest_pass, heaviest, mean_work

# What a first real pass adds outside any tensor: the kernels' code, their threads and their scratch space.
# docs/memory.md says how it was measured.
_FIRST_USE = {torch.float32: 12 * MIB, torch.bfloat16: 32 * MIB, torch.float16: 32 * MIB}
_MOST_SCRATCH = {torch.float32: 24 * MIB, torch.bfloat16: 40 * MIB, torch.float16: 40 * MIB}
# Fragmentation when freed memory is reused. A chunk of logits is too large for most holes, so it makes more.
_HOLES_IN_ACTIVATIONS, _HOLES_FOR_A_CHUNK = 0.11, 0.6
_LARGEST_CHUNK = 64 * MIB
_KEPT_FOR_REUSE = 64 * MIB
"""A streamed pass is near its peak in every layer, so without this the allocator would trim all the time."""
_LOADING_TILES = 24 * MIB
_PROBE = 16 * MIB
"""The model probe's logits and temporaries, and a tile of a weight in float32."""
_CUDA_ON_THE_HOST = 1536 * MIB
_PINNED_ROUNDING = 1.5
"""torch rounds a pinned piece up to a power of two, and keeps freed pieces of each size."""


@dataclass(frozen=True)
class Phase:
    """The parts of a phase's peak memory, in bytes."""

    process: int
    """Python, the libraries and the data; on a GPU, the CUDA context."""
    weights: int
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    loss: int = 0

    @property
    def total(self) -> int:
        return sum(astuple(self))

    def chunk(self, plan: Plan) -> int:
        """One micro-batch's chunk of logits. The rest of `loss` is a trained head's gradient."""
        return min(self.loss // plan.concurrency, _LARGEST_CHUNK)

    def as_json(self) -> dict[str, int]:
        return {"peak_bytes": self.total, **asdict(self)}


@dataclass(frozen=True)
class MemoryEstimate:
    plan: Plan
    phases: dict[str, Phase]
    host_bytes: int
    """Resident memory, over all local ranks."""
    worst_batch: MicroBatch | None
    trainable_parameters: int
    result_bytes: int
    checkpoint_bytes: int
    streamed: StreamingNeeds | None = None
    offloaded_bytes: int = 0
    """The most activations that wait off the device, over all local ranks."""
    offloaded_token_bytes: int = 0
    teacher_streamed: StreamingNeeds | None = None

    @property
    def peak_bytes(self) -> int:
        return max(phase.total for phase in self.phases.values())

    @property
    def peak_phase(self) -> str:
        return max(self.phases, key=lambda name: self.phases[name].total)


class MemoryEstimator:
    """Estimates one job's plans, which must share a device and a dtype."""

    def __init__(self, job: Job, mode: FakeTensorMode | None = None) -> None:
        self.job, self._mode = job, mode or FakeTensorMode(allow_non_fake_inputs=True)
        self.teacher: MemoryEstimator | None = MemoryEstimator(job.teacher, self._mode) if job.teacher else None
        self._dry_runs: dict[object, DryRun] = {}
        self._own_steps: dict[int, Steps] = {1: job.steps}
        self._trainings: dict[Plan, tuple[MicroBatch, Phase]] = {}
        self._estimates: dict[Plan, MemoryEstimate] = {}
        self._needs: dict[object, StreamingNeeds] = {}
        # The search asks for the same walk over the data many times.
        self._scoring_batch, self._fullest_pass = cache(self._find_scoring_batch), cache(self._find_fullest_pass)
        self._mean_step = cache(self._find_mean_step)

    def __call__(self, plan: Plan) -> MemoryEstimate:
        if plan not in self._estimates:
            self._estimates[plan] = self._estimate(plan)
        return self._estimates[plan]

    def on_other_data(self, job: Job) -> "MemoryEstimator":
        other = MemoryEstimator(job, self._mode)
        other._dry_runs, other.teacher = self._dry_runs, self.teacher
        return other

    def dry_run(self, plan: Plan) -> DryRun:
        form = plan.streaming and (plan.streaming.embeddings, plan.streaming.whole_layers)
        kind = plan.narrow_dtype, plan.layout.tensor_parallel, form
        if kind not in self._dry_runs:
            self._dry_runs[kind] = CachedDryRun(self.job, plan, self._mode, self._teachers_dry_run)
        return self._dry_runs[kind]

    def _teachers_dry_run(self, plan: Plan) -> DryRun | None:
        return self.teacher.dry_run(plan.for_teacher()) if self.teacher else None

    @cached_property
    def counts(self) -> MatrixCounts:
        """They are the same in every dry run, of which there must be one."""
        model = next(iter(self._dry_runs.values())).model
        return count_matrices(model.network, self.job.family.architecture, model.prefix_length)

    @property
    def key_value_width(self) -> int:
        """The values that the cache holds for a token."""
        return next(iter(self._dry_runs.values())).key_value_width

    def least_bytes(self, plan: Plan) -> int:
        """A lower bound on the peak, which needs no trace."""
        return self._at_rest(plan).total

    def fullest_pass(self, plan: Plan) -> tuple[int, int]:
        """The most tokens, and the most targets, that share a fetch of streamed weights in training."""
        return self._fullest_pass(plan.layout.replicas, plan.micro_batch_tokens, plan.pass_tokens)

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
        reading, network = self._at_peak(plan, dry_run.scoring(plan, batch)), dry_run.model.network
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
            phases["save"] = self._at_rest(plan)
        phases = {"load": self._loading(plan), **phases}
        streamed = self._streamed(plan) if plan.streaming else None
        taught = self.teacher._streamed(plan.for_teacher()) if self.teacher and plan.for_teacher().streaming else None
        host = max(each.total for each in phases.values())
        if on_gpu:
            reading = min(_LOADING_TILES, self._model_bytes(plan)) + self._unstreamed_bytes(plan)
            host = self._resident + _CUDA_ON_THE_HOST + reading + self._share(plan).on_host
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

    def _streamed(self, plan: Plan) -> StreamingNeeds:
        if (key := (plan.streaming, plan.narrow_dtype)) not in self._needs:
            self._needs[key] = streaming_needs(self.dry_run(plan).model.network, self.job.family, plan)
        return self._needs[key]

    def _scoring(self, plan: Plan) -> Phase:
        dry_run, batch = self.dry_run(plan), self._scoring_batch(plan.micro_batch_tokens, plan.loss_chunk_tokens)
        timeline = dry_run.scoring(plan, batch)
        if not plan.streams:
            return self._at_peak(plan, timeline)
        tokens, targets = self._fullest_pass(0, plan.micro_batch_tokens, plan.pass_tokens or EVALUATION_PASS_TOKENS)
        waiting = self._teachers_states(plan, batch, tokens, targets)
        if plan.streaming:
            timeline = _with_fuller_chunks(timeline, plan, batch, targets)
            waiting += (max(tokens - batch.tokens, 0) + 2 * max(targets - batch.targets, 0)) * dry_run.state_bytes
        phase = self._at_peak(plan, timeline)
        return replace(phase, activations=phase.activations + waiting)

    def _teachers_states(self, plan: Plan, traced: MicroBatch, tokens: int, targets: int) -> int:
        """What the teacher holds for the other micro-batches of a pass of that many tokens and targets."""
        if not (teacher := self._teachers_dry_run(plan)):
            return 0
        in_layers = max(tokens - traced.tokens, 0) if plan.for_teacher().streaming else 0
        return max(in_layers, targets - traced.targets, 0) * teacher.state_bytes

    def _find_scoring_batch(self, budget: int, chunk: int) -> MicroBatch:
        return heaviest(self.job.scoring, budget, lambda batch: batch.tokens + min(batch.targets, chunk))

    def _find_fullest_pass(self, replicas: int, budget: int, most_tokens: int | None) -> tuple[int, int]:
        """No replicas stands for the scoring."""
        return fullest_pass(self._own(replicas) if replicas else self.job.scoring, budget, most_tokens)

    def _find_mean_step(self, replicas: int, budget: int, most_tokens: int | None) -> StepWork:
        return mean_work(self._own(replicas) if self.job.steps else self.job.scoring[:1], budget, most_tokens)

    def _loading(self, plan: Plan) -> Phase:
        """The load phase: the larger of reading the files and probing the model."""
        rest, tiles = self._at_rest(plan), min(_LOADING_TILES, self._model_bytes(plan))
        reading = Phase(rest.process, rest.weights, activations=tiles)
        if plan.device.type == "cpu":  # No matmul has taken its scratch space yet.
            process = self._resident + _FIRST_USE[plan.dtype]
            reading = Phase(process, rest.weights, activations=tiles + self._unstreamed_bytes(plan))
        held = min(_PROBE, self._model_bytes(plan)) + max(each.unpacked_bytes for each in self._both(plan))
        probing = Phase(rest.process, rest.weights + self._share(plan).gathered, activations=held)
        return max(reading, probing, key=lambda phase: phase.total)

    @cached_property
    def steps_by_thread(self) -> list[Steps]:
        """Each thread's part of the steps, with two concurrent micro-batches."""
        divided = [split_concurrent(step, 2) for step in self.job.steps]
        return [[step[0] for step in divided], [step[1] for step in divided if len(step) > 1]]

    def _training(self, plan: Plan) -> tuple[MicroBatch, Phase]:
        if plan.reuses_memory:
            worst, phase = self._training(replace(plan, reuses_memory=False))
            holes = _HOLES_IN_ACTIVATIONS * phase.activations + _HOLES_FOR_A_CHUNK * plan.concurrency * phase.chunk(
                plan
            )
            return worst, replace(phase, process=phase.process + int(holes))
        if plan.streaming:
            return self._streamed_training(plan, plan.streaming)
        if not plan.streams:
            return self._one_at_a_time(plan)
        worst, phase = self._one_at_a_time(plan)
        waiting = self._teachers_states(plan, worst, *self.fullest_pass(plan))
        return worst, replace(phase, activations=phase.activations + waiting)

    def _one_at_a_time(self, plan: Plan) -> tuple[MicroBatch, Phase]:
        if plan not in self._trainings:
            own = self._own(plan.layout.replicas)
            self._trainings[plan] = self._concurrent(plan) if plan.concurrency > 1 else self._at_worst(plan, own)
        return self._trainings[plan]

    def _streamed_training(self, plan: Plan, streaming: Streaming) -> tuple[MicroBatch, Phase]:
        """The heaviest micro-batch, and what the others of its pass hold meanwhile."""
        every_layer = replace(streaming, layers=self.job.frozen_layers, source="disk")
        worst, _ = self._one_at_a_time(replace(plan, streaming=every_layer, pass_tokens=None))
        dry_run, (tokens, targets) = self.dry_run(plan), self.fullest_pass(plan)
        trace = dry_run.trace(plan, worst)
        phase = self._at_peak(plan, _with_fuller_chunks(trace.timeline, plan, worst, targets))
        a_token = trace.kept / worst.tokens + dry_run.state_bytes
        waiting = max(tokens - worst.tokens, 0) * a_token + 3 * max(targets - worst.targets, 0) * dry_run.state_bytes
        waiting += self._teachers_states(plan, worst, tokens, targets)
        phase = replace(phase, activations=phase.activations + int(waiting))
        if plan.device.type == "cpu" and streaming.whole_layers:
            phase = replace(phase, process=phase.process + min(phase.activations, _KEPT_FOR_REUSE))
        return worst, phase

    def _own(self, replicas: int) -> Steps:
        if replicas not in self._own_steps:
            self._own_steps[replicas] = [own for step in self.job.steps for own in split_evenly(step, replicas) if own]
        return self._own_steps[replicas]

    def _concurrent(self, plan: Plan) -> tuple[MicroBatch, Phase]:
        """Add up the two threads' heaviest micro-batches."""
        (worst, first), (_, second) = (self._at_worst(plan, steps) for steps in self.steps_by_thread)
        return worst, replace(first, **{part: getattr(first, part) + getattr(second, part) for part in PARTS})

    def _at_worst(self, plan: Plan, steps: Steps) -> tuple[MicroBatch, Phase]:
        """Find the heaviest micro-batch, by the cost of a token in a dry run of the fullest."""
        dry_run, budget, share = self.dry_run(plan), plan.micro_batch_tokens, self._share(plan)
        fullest = heaviest(steps, budget, lambda batch: batch.load + batch.follows_another / 2)
        phase = self._at_peak(plan, share.gradients(dry_run.training(plan, fullest)))
        per_target = (12 if self.teacher else 8) * self.job.family.architecture.vocab_size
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
        other_phase = self._at_peak(plan, share.gradients(dry_run.training(plan, other)))
        return (other, other_phase) if other_phase.total > phase.total else (fullest, phase)

    def _share(self, plan: Plan) -> RankMemory:
        return rank_memory(self.dry_run(plan), plan.layout, plan.device.type == "cuda")

    def _at_rest(self, plan: Plan) -> Phase:
        first_use = _FIRST_USE[plan.dtype] + min(_MOST_SCRATCH[plan.dtype], self._model_bytes(plan) // 4)
        process = memory.CUDA_CONTEXT if plan.device.type == "cuda" else self._resident + first_use
        return Phase(process, self.weight_bytes(plan), optimizer=self._share(plan).optimizer)

    def weight_bytes(self, plan: Plan) -> int:
        """One rank's weights on the device, with its teacher's, and the buffers that streamed ones arrive in."""
        weights, streamed_bytes = self._share(plan).weights, self.dry_run(plan).streamed_bytes
        if plan.streaming:
            staying = range(plan.streaming.layers, self.job.frozen_layers)
            weights += sum(streamed_bytes[layer] for layer in staying) + self._streamed(plan).device_buffers
        return weights + (self.teacher.weight_bytes(plan.for_teacher()) if self.teacher else 0)

    def _both(self, plan: Plan) -> list[DryRun]:
        """The dry run of the model, and that of any teacher."""
        return list(filter(None, [self.dry_run(plan), self._teachers_dry_run(plan)]))

    def _model_bytes(self, plan: Plan) -> int:
        return max(each.weight_bytes + each.streamed_bytes.total() for each in self._both(plan))

    def _unstreamed_bytes(self, plan: Plan) -> int:
        return max(each.unstreamed_bytes for each in self._both(plan))

    def _at_peak(self, plan: Plan, timeline: Timeline) -> Phase:
        rest, gathered = self._at_rest(plan), self._share(plan).gathered_in_a_pass.along(timeline)
        peak = (timeline.sum(axis=1) + gathered).argmax()
        parts = dict(zip(PARTS, timeline[peak].tolist(), strict=True))
        return replace(rest, weights=rest.weights + int(gathered[peak]), **parts)

    @cached_property
    def _resident(self) -> int:
        """Resident memory, read once the first dry run has made the job's imports."""
        allocator.give_back_free_memory()
        return memory.resident_bytes()


def _with_fuller_chunks(timeline: Timeline, plan: Plan, traced: MicroBatch, targets: int) -> Timeline:
    """The targets of a whole pass go through the head together, so they may fill a chunk that `traced` does not."""
    scaled, chunk, column = timeline.copy(), plan.loss_chunk_tokens, PARTS.index("loss")
    scaled[:, column] = timeline[:, column] * max(min(targets, chunk) / max(min(traced.targets, chunk), 1), 1)
    return scaled


def _segments(shapes: tuple[ExampleSize, ...]) -> int:
    return sum(shape.segments for shape in shapes)
