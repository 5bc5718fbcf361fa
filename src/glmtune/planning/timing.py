"""Estimate a step's time from counts of arithmetic and bytes: at assumed rates to rank plans, or at a device's own."""

from dataclasses import dataclass

from glmtune.core.plan import Plan, Tier
from glmtune.devices.rates import Rates, assumed_rates
from glmtune.models.loading.streamed import StreamingNeeds
from glmtune.planning.estimator.estimate import MemoryEstimator
from glmtune.planning.estimator.phases import MemoryEstimate
from glmtune.planning.job import Job
from glmtune.planning.workload import StepWork

# Fitted to benchmarks/speed.py: how often a pass through the model goes over each kind of value in memory.
_ACTIVATION_PASSES, _LORA_PASSES, _LOGIT_PASSES = 3.0, 2.0, 2.0
NEAR_THE_LIMIT = 1.1
"""What a CPU loses to page faults when its allocator has to give memory back."""
_READ_BYTES_A_SECOND, _OFFLOADED_BYTES_A_SECOND = 2e9, 1.2e9
"""An NVMe disk's or the page cache's."""
_RECOMPUTED_SHARE, _FEED_FORWARD_SHARE = 3 / 4, 2 / 3
"""Of a layer's matmuls: those that checkpointing repeats, which leaves out the last, and those that tiles repeat."""
_ATTENTION_BACKWARD = 1.5
"""What attention's backward pass costs beyond a frozen matrix's, in forward passes."""


@dataclass(frozen=True)
class Load:
    """What is timed, and at which rates."""

    work: StepWork
    scorings: float
    """The forward passes without gradients that each of a training step's tokens takes."""
    rates: Rates


@dataclass(frozen=True)
class StepTime:
    """A training step's seconds; for a job that does not train, those of its scoring and of one reply."""

    computing: float
    fetching: float = 0.0
    fetched_bytes: int = 0
    overlaps: bool = False
    """Whether weights are fetched while the device computes."""

    @property
    def least(self) -> float:
        return max(self.computing, self.fetching) if self.overlaps else self.most

    @property
    def most(self) -> float:
        return self.computing + self.fetching

    @property
    def seconds(self) -> float:
        return (self.least + self.most) / 2


def mean_load(estimator: MemoryEstimator, plan: Plan, rates: Rates | None = None) -> Load:
    """One rank's mean step. The reference scores a reply once for all epochs."""
    work, training = estimator.mean_step(plan), estimator.job.training
    reference = 1 / max(training.epochs or 1, 1) if training else 0
    return Load(work, scorings(estimator, work, reference), rates or assumed_rates(plan.device, plan.dtype))


def fetching_rate(source: Tier, rates: Rates) -> float:
    return rates.host if source == "host" else _READ_BYTES_A_SECOND


def step_time(estimator: MemoryEstimator, estimate: MemoryEstimate, load: Load | None = None) -> StepTime:
    plan, load = estimate.plan, load or mean_load(estimator, estimate.plan)
    computing = computing_seconds(estimator, plan, load)
    if tier := plan.offloaded_activations:  # Out and back, and the pass waits for both.
        rate = load.rates.host if tier == "host" else _OFFLOADED_BYTES_A_SECOND
        computing += 2 * estimate.offloaded_token_bytes * load.work.tokens / rate
    fetches = [(plan.streaming, _fetched_bytes(estimator, estimate, load))] if plan.streaming else []
    if plan.teacher and plan.teacher.streaming:
        fetches.append((plan.teacher.streaming, _teachers_fetched_bytes(estimator, estimate, load.work)))
    fetching = sum(size / fetching_rate(streaming.source, load.rates) for streaming, size in fetches)
    overlaps = bool(fetches) and all(streaming.whole_layers for streaming, _ in fetches)
    return StepTime(computing, fetching, int(sum(size for _, size in fetches)), overlaps)


def _fetched_bytes(estimator: MemoryEstimator, estimate: MemoryEstimate, load: Load) -> float:
    plan, job, work, scorings = estimate.plan, estimator.job, load.work, load.scorings
    assert plan.streaming and estimate.streamed
    reads = work.passes * ((2 if job.training else 1) + scorings)
    if not plan.streaming.whole_layers:
        reads = work.micro_batches * (_matmuls(estimator, plan) + scorings)
    fetched = (
        reads * sum(estimate.streamed.layer_bytes) * estimator.counts.share_used(work.tokens / max(work.passes, 1))
    )
    head_reads = (2 if job.training else 1) * _chunks(work, plan) if job.teacher else work.passes * (1 + scorings)
    fetched += head_reads * _head_bytes(estimator, plan, estimate.streamed)
    if job.generation:
        together = plan.generation_batch_size
        fetched += _decoded_tokens(job, work) * token_bytes(estimator, estimate, together) / together
    return fetched


def _teachers_fetched_bytes(estimator: MemoryEstimator, estimate: MemoryEstimate, work: StepWork) -> float:
    teacher, needs, plan = estimator.teacher, estimate.teacher_streamed, estimate.plan.for_teacher()
    assert teacher and needs and plan.streaming
    reads = work.passes if plan.streaming.whole_layers else work.micro_batches
    layers = sum(needs.layer_bytes) * teacher.counts.share_used(work.tokens / max(reads, 1))
    return reads * layers + _chunks(work, plan) * _head_bytes(teacher, plan, needs)


def token_bytes(estimator: MemoryEstimator, estimate: MemoryEstimate, replies: int = 1) -> int:
    """The streamed bytes that are read for the next token of that many replies."""
    assert estimate.streamed
    layers = sum(estimate.streamed.layer_bytes) * estimator.counts.share_used(replies)
    return int(layers) + _head_bytes(estimator, estimate.plan, estimate.streamed)


def _head_bytes(estimator: MemoryEstimator, plan: Plan, streamed: StreamingNeeds) -> int:
    """Of a streamed embedding, only a few rows are read."""
    return min(streamed.embedding_bytes, estimator.counts.head * (plan.narrow_dtype or plan.dtype).itemsize)


def computing_seconds(estimator: MemoryEstimator, plan: Plan, load: Load | None = None) -> float:
    """The time without transfers. It needs no dry run of `plan`."""
    load, teacher = load or mean_load(estimator, plan), estimator.teacher
    seconds = _model_seconds(estimator, plan, load, distils=bool(teacher))
    if teacher:
        seconds += _model_seconds(teacher, plan.for_teacher(), Load(load.work, 0, load.rates), distils=True)
    return seconds


def _model_seconds(estimator: MemoryEstimator, plan: Plan, load: Load, distils: bool) -> float:
    job, counts, work, rates = estimator.job, estimator.counts, load.work, load.rates
    shape, trains = job.family.architecture, bool(job.training)
    matmuls = _matmuls(estimator, plan) + load.scorings
    passes = matmuls - trains * _trained_share(job)  # A weight's gradient is no further pass through its layer.
    head_matmuls = 1 + trains * (1 + counts.trains_head) + load.scorings

    arithmetic = 2 * (matmuls * counts.active * work.tokens + head_matmuls * counts.head * work.targets)
    arithmetic += 2 * (passes + trains) * counts.adapter * work.tokens
    pairs = work.attended_pairs + counts.prefix * work.tokens
    attention = 4 * counts.attending_layers * shape.hidden_size * pairs
    attention *= passes + _ATTENTION_BACKWARD * trains * (_trained_share(job) or 1)

    runs = max(work.micro_batches, work.tokens / (plan.feed_forward_tokens or work.tokens or 1))
    reads_head_once = plan.streaming and plan.streaming.embeddings and not distils
    read = runs * matmuls * counts.layers * counts.share_used(work.tokens / max(runs, 1))
    read += (work.passes if reads_head_once else _chunks(work, plan)) * head_matmuls * counts.head
    issued = work.micro_batches * passes * shape.layers

    adapted = counts.adapter / job.training.lora_rank if job.training else 0
    moved = passes * work.tokens * (_ACTIVATION_PASSES * counts.widths + _LORA_PASSES * adapted) * plan.dtype.itemsize
    moved += _LOGIT_PASSES * head_matmuls * work.targets * shape.vocab_size * 4
    if job.generation:
        together, decoded = plan.generation_batch_size, _decoded_tokens(job, work)
        read += decoded * (counts.layers * counts.share_used(together) + counts.head) / together
        issued += decoded / together * shape.layers
        seen = (job.generation.mean_prompt_tokens or job.generation.prompt.tokens) + job.generation.new_tokens / 2
        moved += decoded * seen * estimator.key_value_width * plan.dtype.itemsize

    unpacked = read * bool(plan.narrow_dtype or job.quantization)
    seconds = arithmetic / rates.flops + attention / rates.attention_flops + moved / rates.memory
    return seconds + read / rates.read_weights + unpacked / rates.unpacked_weights + issued * rates.layer_seconds


def _decoded_tokens(job: Job, work: StepWork) -> float:
    """One reply's, or in training those of all the replies that a step samples."""
    assert job.generation
    return work.targets if job.training else job.generation.new_tokens


def _chunks(work: StepWork, plan: Plan) -> float:
    return max(work.targets / plan.loss_chunk_tokens, work.passes)


def scorings(estimator: MemoryEstimator, work: StepWork, reference: float, moved: float = 1) -> float:
    """The forward passes without gradients that a training step's tokens take, on average.

    `reference` is the share of the steps that the reference scores, and `moved` of those after the first.
    """
    if not (training := estimator.job.training):
        return 0
    # KTO also scores a mismatched reply for each example: with the reference, and in every step.
    # GRPO samples each token, and its KL term scores it with the starting weights.
    by_task = {"dpo": reference, "kto": 2 * reference + moved, "grpo": 1 + bool(training.beta)}.get(training.task, 0)
    return by_task + work.divided_tokens / max(work.tokens, 1)


def _matmuls(estimator: MemoryEstimator, plan: Plan) -> float:
    """How many matmuls a layer's matrix takes part in, on average, for each token."""
    job = estimator.job
    if not job.training:
        return 1
    layers = job.family.architecture.layers
    share = plan.checkpointed_layers / layers
    recomputed = share * _RECOMPUTED_SHARE + (1 - share) * _FEED_FORWARD_SHARE * bool(plan.feed_forward_tokens)
    if trained := _trained_share(job):  # The backward pass ends at the lowest trained layer.
        return 1 + (2 + recomputed) * trained
    return 2 + recomputed


def _trained_share(job: Job) -> float:
    """The share of the layers whose own weights are trained."""
    return 1 - job.frozen_layers / job.family.architecture.layers
