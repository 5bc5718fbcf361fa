"""Search for the fastest plan that fits, trying the cheapest memory savings first."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from glmtune.core.config.options import PlanOptions
from glmtune.core.parallel_layout import ParallelLayout
from glmtune.core.plan import Plan
from glmtune.core.system.sizes import show_size
from glmtune.data.batching.packing import computed_tokens, micro_batches
from glmtune.planning.estimator.estimate import MemoryEstimate, MemoryEstimator
from glmtune.planning.job import Job
from glmtune.planning.layouts import layouts_for

# Largest first. Below the last, matmuls are too small to keep the device busy.
_MICRO_BATCH_TOKENS = {"cpu": (1024, 512, 256), "cuda": (8192, 4096, 2048, 1024, 512)}
# On a CPU, the most that fits in one of the heaps that glibc gives a second thread.
_LOGITS_IN_A_CHUNK = {"cpu": 15 * 2**20, "cuda": 2**26}
_SMALL_CHUNK, _SMALLEST_CHUNK = 64, 16
# The share of the limit that a prediction may take. A GPU's allocator also loses some to fragmentation.
_USABLE = {"cpu": 0.97, "cuda": 0.92}
# Smallest first. The larger ones only keep examples with a shared prefix together.
_CONCURRENT_TOKENS = (512, 640, 768, 1024)
_MOST_REPEATED_FOR_LESS_MEMORY = 1.02
_STEPS_COMPARED = 200
_ROOM_TO_REUSE_MEMORY = 1.5


@dataclass(frozen=True)
class MemoryBudget:
    """A memory budget in bytes. None where it is unknown."""

    limit: int | None
    """The budget of each rank."""
    source: str
    host: int | None = None
    """Host memory for all local ranks, where `limit` is the GPU's."""

    def holds(self, estimate: MemoryEstimate) -> bool:
        on_host = self.host is None or estimate.host_bytes <= self.host
        return on_host and (self.limit is None or limit_for(estimate) <= self.limit)


def limit_for(estimate: MemoryEstimate) -> int:
    """The lowest limit that holds the estimate with its margin."""
    return int(estimate.peak_bytes / _USABLE[estimate.plan.device.type])


def usable_bytes(limit: int, device: torch.device) -> int:
    """The highest predicted peak that `limit` allows. The rest is the margin."""
    return int(limit * _USABLE[device.type])


def explain_margin(limit: int, device: torch.device) -> str:
    usable, share = usable_bytes(limit, device), _USABLE[device.type]
    reason = "the allocator's fragmentation and " * (device.type == "cuda") + "error in the prediction"
    return (
        f"A plan may use {share:.0%} of the limit, {show_size(usable)}. "
        f"The other {show_size(limit - usable)} is a margin for {reason}."
    )


def fastest_plans(job: Job, options: PlanOptions, device: torch.device, dtype: torch.dtype) -> list[Plan]:
    """One plan for each allowed layout, fastest first."""
    layouts = layouts_for(job.training or options, job.quantization, device.type == "cuda")
    return [replace(_fastest_plan(job, options, device, dtype), layout=layout) for layout in layouts]


def _fastest_plan(job: Job, options: PlanOptions, device: torch.device, dtype: torch.dtype) -> Plan:
    architecture = job.family.architecture
    chunk = max(_LOGITS_IN_A_CHUNK[device.type] // architecture.vocab_size, _SMALL_CHUNK)
    return Plan(
        device=device,
        dtype=dtype,
        micro_batch_tokens=options.micro_batch_tokens or _MICRO_BATCH_TOKENS[device.type][0],
        loss_chunk_tokens=options.loss_chunk_tokens or chunk,
        checkpointed_layers=architecture.layers if job.training and job.training.recompute else 0,
        # Whoever quantizes the layers does not want the embedding upcast.
        narrow_dtype=_narrow_dtype(job, dtype) if job.quantization else None,
        generation_batch_size=job.generation.replies if job.generation else 1,
    )


def leanest_plan(job: Job, options: PlanOptions, fastest: Plan) -> Plan:
    """The plan with the least memory that the options allow."""
    may_recompute = job.training and job.training.recompute is not False
    return replace(
        fastest,
        micro_batch_tokens=options.micro_batch_tokens or 1,
        loss_chunk_tokens=options.loss_chunk_tokens or _SMALLEST_CHUNK,
        checkpointed_layers=job.family.architecture.layers if may_recompute else 0,
        narrow_dtype=_narrow_dtype(job, fastest.dtype) if fastest.layout.holds_whole_layers else None,
        generation_batch_size=1,
    )


def choose(estimate: MemoryEstimator, options: PlanOptions, plans: list[Plan], room: MemoryBudget) -> MemoryEstimate:
    """Estimate the fastest plan that fits or, if none does, the nearest miss."""

    def is_roomy(plan: Plan) -> bool:
        return plan.device.type == "cpu" and _ROOM_TO_REUSE_MEMORY * estimate(plan).peak_bytes <= (room.limit or 0)

    if (concurrent := _concurrent_plan(estimate, options, plans[0])) and is_roomy(concurrent):
        return estimate(concurrent)
    found = _fastest_that_fits(estimate, options, plans, room)
    return estimate(replace(found.plan, reuses_memory=True)) if is_roomy(found.plan) else found


def _concurrent_plan(estimate: MemoryEstimator, options: PlanOptions, plan: Plan) -> Plan | None:
    training = estimate.job.training
    is_one_cpu_process = plan.device.type == "cpu" and plan.layout == ParallelLayout() and torch.get_num_threads() > 1
    if not (
        is_one_cpu_process and training and training.allows_concurrent_micro_batches and estimate.steps_by_thread[1]
    ):
        return None
    steps = [step for own in estimate.steps_by_thread for step in own[:_STEPS_COMPARED]]

    def work(budget: int) -> int:
        return sum(computed_tokens(pack) for step in steps for pack in micro_batches(step, budget))

    most = _MOST_REPEATED_FOR_LESS_MEMORY * work(_CONCURRENT_TOKENS[-1])
    tokens = options.micro_batch_tokens or next(budget for budget in _CONCURRENT_TOKENS if work(budget) <= most)
    return replace(plan, micro_batch_tokens=tokens, concurrency=2, reuses_memory=True)


def _fastest_that_fits(
    estimate: MemoryEstimator, options: PlanOptions, plans: list[Plan], room: MemoryBudget
) -> MemoryEstimate:
    """Search within the first layout whose smallest plan fits."""

    def fits(plan: Plan) -> bool:
        return room.holds(estimate(plan))

    misses = []
    for fastest in plans:
        if fits(fastest):
            return estimate(fastest)
        leanest = leanest_plan(estimate.job, options, fastest)
        savings = list(dict.fromkeys([fastest, *_savings(options, fastest, leanest)]))
        if fits(savings[-1]):
            return estimate(savings[bisect_left(savings, True, lo=1, hi=len(savings) - 1, key=fits)])
        if fits(checkpointed := replace(savings[-1], checkpointed_layers=leanest.checkpointed_layers)):
            return _fewest_checkpointed(estimate, estimate(savings[-1]), estimate(checkpointed), room)
        if fits(leanest):
            return estimate(leanest)
        misses.append(estimate(leanest))
    return min(misses, key=lambda miss: (miss.host_bytes > (room.host or miss.host_bytes), miss.peak_bytes))


def _fewest_checkpointed(
    estimate: MemoryEstimator, too_few: MemoryEstimate, enough: MemoryEstimate, room: MemoryBudget
) -> MemoryEstimate:
    """Find the fewest layers to checkpoint. All save about the same, so interpolation needs few dry runs."""
    while (span := enough.plan.checkpointed_layers - too_few.plan.checkpointed_layers) > 1:
        excess, saved = limit_for(too_few) - (room.limit or 0), limit_for(too_few) - limit_for(enough)
        more = min(max(math.ceil(span * excess / max(saved, 1)), 1), span - 1)
        guess = estimate(replace(too_few.plan, checkpointed_layers=too_few.plan.checkpointed_layers + more))
        too_few, enough = (too_few, guess) if room.holds(guess) else (guess, enough)
    return enough


def _savings(options: PlanOptions, plan: Plan, leanest: Plan) -> Iterator[Plan]:
    """Ever smaller plans that cost less time than gradient checkpointing."""
    for tokens in _MICRO_BATCH_TOKENS[plan.device.type][1:]:
        chunk = options.loss_chunk_tokens or max(plan.loss_chunk_tokens // 2, _SMALL_CHUNK)
        yield (plan := replace(plan, micro_batch_tokens=options.micro_batch_tokens or tokens, loss_chunk_tokens=chunk))
    yield (plan := replace(plan, narrow_dtype=leanest.narrow_dtype))
    while plan.generation_batch_size > 1:
        yield (plan := replace(plan, generation_batch_size=plan.generation_batch_size // 2))


def _narrow_dtype(job: Job, dtype: torch.dtype) -> torch.dtype | None:
    stored = job.family.matrix_dtype
    return (
        stored if stored and stored.itemsize < dtype.itemsize and job.method().allows_half_precision_weights else None
    )
