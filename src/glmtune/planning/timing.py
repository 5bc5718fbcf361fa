"""Estimate a step's time from counts of arithmetic and bytes, at assumed rates. It ranks plans and states a cost."""

from dataclasses import dataclass

import torch

from glmtune.core.plan import Plan, Tier
from glmtune.models.loading.streamed import StreamingNeeds
from glmtune.planning.estimator.estimate import MemoryEstimate, MemoryEstimator
from glmtune.planning.job import Job
from glmtune.planning.workload import StepWork

BYTES_A_SECOND: dict[Tier, float] = {"disk": 2e9, "host": 12e9}
"""From an NVMe disk or the page cache, and over PCIe 3.0 x16."""
_OFFLOADED_BYTES_A_SECOND: dict[Tier, float] = {"disk": 1.2e9, "host": 12e9}
_FLOPS_OF_A_THREAD, _FLOPS_OF_A_GPU, _FLOAT32_FLOPS_OF_A_GPU = 80e9, 100e12, 25e12
# However few its tokens, a matmul reads each weight, and it may have to unpack it first.
_SECONDS_TO_READ_A_WEIGHT = {"cpu": 0.3e-9, "cuda": 2.5e-12}
_SECONDS_TO_UNPACK_A_WEIGHT = {"cpu": 0.4e-9, "cuda": 5e-12}
_RECOMPUTED_SHARE, _FEED_FORWARD_SHARE = 3 / 4, 2 / 3
"""Of a layer's matmuls: those that checkpointing repeats, which leaves out the last, and those that tiles repeat."""
_ATTENTION_BACKWARD = 1.5
"""What attention's backward pass costs beyond a frozen matrix's, in forward passes."""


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


def flops(plan: Plan) -> float:
    if plan.device.type == "cpu":
        return _FLOPS_OF_A_THREAD * torch.get_num_threads()
    return _FLOAT32_FLOPS_OF_A_GPU if plan.dtype == torch.float32 else _FLOPS_OF_A_GPU


def step_time(estimator: MemoryEstimator, estimate: MemoryEstimate) -> StepTime:
    plan, work = estimate.plan, estimator.mean_step(estimate.plan)
    computing = computing_seconds(estimator, plan)
    if tier := plan.offloaded_activations:  # Out and back, and the pass waits for both.
        computing += 2 * estimate.offloaded_token_bytes * work.tokens / _OFFLOADED_BYTES_A_SECOND[tier]
    fetches = [(plan.streaming, _fetched_bytes(estimator, estimate))] if plan.streaming else []
    if plan.teacher and plan.teacher.streaming:
        fetches.append((plan.teacher.streaming, _teachers_fetched_bytes(estimator, estimate)))
    fetching = sum(size / BYTES_A_SECOND[streaming.source] for streaming, size in fetches)
    overlaps = bool(fetches) and all(streaming.whole_layers for streaming, _ in fetches)
    return StepTime(computing, fetching, int(sum(size for _, size in fetches)), overlaps)


def _fetched_bytes(estimator: MemoryEstimator, estimate: MemoryEstimate) -> float:
    plan, job, work = estimate.plan, estimator.job, estimator.mean_step(estimate.plan)
    assert plan.streaming and estimate.streamed
    scorings = _scorings(estimator, work)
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


def _teachers_fetched_bytes(estimator: MemoryEstimator, estimate: MemoryEstimate) -> float:
    teacher, needs, plan = estimator.teacher, estimate.teacher_streamed, estimate.plan.for_teacher()
    assert teacher and needs and plan.streaming
    work = estimator.mean_step(estimate.plan)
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


def computing_seconds(estimator: MemoryEstimator, plan: Plan) -> float:
    """The time without transfers. It needs no dry run of `plan`."""
    work, teacher = estimator.mean_step(plan), estimator.teacher
    seconds = _model_seconds(estimator, plan, work, distils=bool(teacher))
    return seconds + (_model_seconds(teacher, plan.for_teacher(), work, distils=True) if teacher else 0)


def _model_seconds(estimator: MemoryEstimator, plan: Plan, work: StepWork, distils: bool) -> float:
    job, counts, device, scorings = estimator.job, estimator.counts, plan.device.type, _scorings(estimator, work)
    shape, matmuls = job.family.architecture, _matmuls(estimator, plan) + scorings
    head_matmuls = (2 if job.training else 1) + scorings
    unpacks = bool(plan.narrow_dtype or job.quantization)
    a_weight = _SECONDS_TO_READ_A_WEIGHT[device] + unpacks * _SECONDS_TO_UNPACK_A_WEIGHT[device]
    attention = 2 * shape.layers * shape.hidden_size * work.attended_pairs
    attention *= matmuls + _ATTENTION_BACKWARD * bool(job.training)
    arithmetic = 2 * (matmuls * counts.active * work.tokens + attention + head_matmuls * counts.head * work.targets)
    runs = max(work.micro_batches, work.tokens / (plan.feed_forward_tokens or work.tokens or 1))
    reads_head_once = plan.streaming and plan.streaming.embeddings and not distils
    read = runs * matmuls * counts.layers * counts.share_used(work.tokens / max(runs, 1))
    read += (work.passes if reads_head_once else _chunks(work, plan)) * head_matmuls * counts.head
    if job.generation:
        together = plan.generation_batch_size
        read += _decoded_tokens(job, work) * (counts.layers * counts.share_used(together) + counts.head) / together
    return arithmetic / flops(plan) + read * a_weight


def _decoded_tokens(job: Job, work: StepWork) -> float:
    """One reply's, or in training those of all the replies that a step samples."""
    assert job.generation
    return work.targets if job.training else job.generation.new_tokens


def _chunks(work: StepWork, plan: Plan) -> float:
    return max(work.targets / plan.loss_chunk_tokens, work.passes)


def _scorings(estimator: MemoryEstimator, work: StepWork) -> float:
    """The forward passes without gradients that a training step's tokens take, on average."""
    if not (training := estimator.job.training):
        return 0
    reference = 1 / max(training.epochs or 1, 1)  # It scores a reply once for all epochs.
    # KTO also scores a mismatched reply for each example: with the reference, and in every step.
    # GRPO samples each token, and its KL term scores it with the starting weights.
    by_task = {"dpo": reference, "kto": 2 * reference + 1, "grpo": 1 + bool(training.beta)}.get(training.task, 0)
    return by_task + work.divided_tokens / max(work.tokens, 1)


def _matmuls(estimator: MemoryEstimator, plan: Plan) -> float:
    """How many matmuls a layer's matrix takes part in, on average, for each token."""
    job = estimator.job
    if not job.training:
        return 1
    layers = job.family.architecture.layers
    share = plan.checkpointed_layers / layers
    recomputed = share * _RECOMPUTED_SHARE + (1 - share) * _FEED_FORWARD_SHARE * bool(plan.feed_forward_tokens)
    if trained := 1 - job.frozen_layers / layers:  # The backward pass ends at the lowest trained layer.
        return 1 + (2 + recomputed) * trained
    return 2 + recomputed
