"""The fastest plan that fits. Savings are tried from the cheapest in time to the dearest."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from glmtune.core.layout import Layout
from glmtune.core.options import PlanOptions
from glmtune.core.plan import Plan
from glmtune.core.sizes import show_size
from glmtune.data.packing import computed_tokens, micro_batches
from glmtune.planning.forecast import Forecast, Forecaster
from glmtune.planning.job import Job
from glmtune.planning.layouts import layouts_for

# Largest first. Below the last, products are too small to keep the device busy.
_MICRO_BATCH_TOKENS = {"cpu": (1024, 512, 256), "cuda": (8192, 4096, 2048, 1024, 512)}
# On a CPU, the most that fits in one of the heaps that glibc gives a second lane.
_LOGITS_IN_A_CHUNK = {"cpu": 15 * 2**20, "cuda": 2**26}
_SMALL_CHUNK, _SMALLEST_CHUNK = 64, 16
# The share of the limit that a prediction may take. A GPU's allocator also loses some to fragmentation.
_USABLE = {"cpu": 0.97, "cuda": 0.92}
# Smallest first. Above the first, they are only for keeping examples with a shared start together.
_LANE_TOKENS = (512, 640, 768, 1024)
_MOST_REPEATED_FOR_LESS_MEMORY = 1.02
_STEPS_COMPARED = 200
_ROOM_TO_REUSE_MEMORY = 1.5


@dataclass(frozen=True)
class Room:
    """In bytes. None where there is no telling."""

    limit: int | None
    """For each process."""
    source: str
    host: int | None = None
    """For all the processes together, where `limit` is the GPU's."""

    def holds(self, forecast: Forecast) -> bool:
        on_host = self.host is None or forecast.host_bytes <= self.host
        return on_host and (self.limit is None or limit_for(forecast) <= self.limit)


def limit_for(forecast: Forecast) -> int:
    """The lowest that it is held to fit in."""
    return int(forecast.peak_bytes / _USABLE[forecast.plan.device.type])


def usable_bytes(limit: int, device: torch.device) -> int:
    """The highest predicted peak that is held to fit in `limit`. The rest is the margin."""
    return int(limit * _USABLE[device.type])


def explain_margin(limit: int, device: torch.device) -> str:
    usable, share = usable_bytes(limit, device), _USABLE[device.type]
    reason = "the allocator's fragmentation and " * (device.type == "cuda") + "error in the prediction"
    return (
        f"A plan may use {share:.0%} of the limit, {show_size(usable)}. "
        f"The other {show_size(limit - usable)} is a margin for {reason}."
    )


def fastest_plans(job: Job, options: PlanOptions, device: torch.device, dtype: torch.dtype) -> list[Plan]:
    """One for each layout that is allowed, the fastest first."""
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
        recomputed_layers=architecture.layers if job.training and job.training.recompute else 0,
        # Whoever quantises the layers does not want the embedding widened.
        narrow_dtype=_narrow_dtype(job, dtype) if job.quantization else None,
        replies_at_once=job.generation.replies if job.generation else 1,
    )


def leanest_plan(job: Job, options: PlanOptions, fastest: Plan) -> Plan:
    """Whatever the options fix stays as they have it."""
    may_recompute = job.training and job.training.recompute is not False
    return replace(
        fastest,
        micro_batch_tokens=options.micro_batch_tokens or 1,
        loss_chunk_tokens=options.loss_chunk_tokens or _SMALLEST_CHUNK,
        recomputed_layers=job.family.architecture.layers if may_recompute else 0,
        narrow_dtype=_narrow_dtype(job, fastest.dtype) if fastest.layout.holds_whole_layers else None,
        replies_at_once=1,
    )


def choose(forecast: Forecaster, options: PlanOptions, plans: list[Plan], room: Room) -> Forecast:
    """If no plan fits, the one that comes nearest."""

    def is_roomy(plan: Plan) -> bool:
        return plan.device.type == "cpu" and _ROOM_TO_REUSE_MEMORY * forecast(plan).peak_bytes <= (room.limit or 0)

    if (in_lanes := _in_lanes(forecast, options, plans[0])) and is_roomy(in_lanes):
        return forecast(in_lanes)
    found = _fastest_that_fits(forecast, options, plans, room)
    return forecast(replace(found.plan, reuses_memory=True)) if is_roomy(found.plan) else found


def _in_lanes(forecast: Forecaster, options: PlanOptions, plan: Plan) -> Plan | None:
    training = forecast.job.training
    is_one_cpu_process = plan.device.type == "cpu" and plan.layout == Layout() and torch.get_num_threads() > 1
    if not (is_one_cpu_process and training and training.allows_lanes and forecast.steps_by_lane[1]):
        return None
    steps = [step for lane in forecast.steps_by_lane for step in lane[:_STEPS_COMPARED]]

    def work(budget: int) -> int:
        return sum(computed_tokens(pack) for step in steps for pack in micro_batches(step, budget))

    most = _MOST_REPEATED_FOR_LESS_MEMORY * work(_LANE_TOKENS[-1])
    tokens = options.micro_batch_tokens or next(budget for budget in _LANE_TOKENS if work(budget) <= most)
    return replace(plan, micro_batch_tokens=tokens, lanes=2, reuses_memory=True)


def _fastest_that_fits(forecast: Forecaster, options: PlanOptions, plans: list[Plan], room: Room) -> Forecast:
    """In the first layout that can be made to."""

    def fits(plan: Plan) -> bool:
        return room.holds(forecast(plan))

    misses = []
    for fastest in plans:
        if fits(fastest):
            return forecast(fastest)
        if fits(leanest := leanest_plan(forecast.job, options, fastest)):
            break
        misses.append(forecast(leanest))
    else:
        return min(misses, key=lambda miss: (miss.host_bytes > (room.host or miss.host_bytes), miss.peak_bytes))
    savings = list(dict.fromkeys([fastest, *_savings(options, fastest, leanest)]))
    if fits(savings[-1]):
        return forecast(savings[bisect_left(savings, True, lo=1, hi=len(savings) - 1, key=fits)])
    if not fits(recomputed := replace(savings[-1], recomputed_layers=leanest.recomputed_layers)):
        return forecast(leanest)
    return _fewest_recomputed(forecast, forecast(savings[-1]), forecast(recomputed), room)


def _fewest_recomputed(forecast: Forecaster, too_few: Forecast, enough: Forecast, room: Room) -> Forecast:
    """Each layer saves about as much as the last, so interpolating finds it in two or three rehearsals."""
    while (span := enough.plan.recomputed_layers - too_few.plan.recomputed_layers) > 1:
        excess, saved = limit_for(too_few) - (room.limit or 0), limit_for(too_few) - limit_for(enough)
        more = min(max(math.ceil(span * excess / max(saved, 1)), 1), span - 1)
        guess = forecast(replace(too_few.plan, recomputed_layers=too_few.plan.recomputed_layers + more))
        too_few, enough = (too_few, guess) if room.holds(guess) else (guess, enough)
    return enough


def _savings(options: PlanOptions, plan: Plan, leanest: Plan) -> Iterator[Plan]:
    """Those that cost less time than recomputation. Each needs no more memory than the one before."""
    for tokens in _MICRO_BATCH_TOKENS[plan.device.type][1:]:
        chunk = options.loss_chunk_tokens or max(plan.loss_chunk_tokens // 2, _SMALL_CHUNK)
        yield (plan := replace(plan, micro_batch_tokens=options.micro_batch_tokens or tokens, loss_chunk_tokens=chunk))
    yield (plan := replace(plan, narrow_dtype=leanest.narrow_dtype))
    while plan.replies_at_once > 1:
        yield (plan := replace(plan, replies_at_once=plan.replies_at_once // 2))


def _narrow_dtype(job: Job, dtype: torch.dtype) -> torch.dtype | None:
    stored = job.family.matrix_dtype
    return stored if stored and stored.itemsize < dtype.itemsize and job.method().allows_narrow_weights else None
