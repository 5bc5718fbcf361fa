"""Fit a job to the memory here before anything is loaded, or refuse it."""

import logging
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from glmtune.builders.hardware import choose_device, choose_dtype, memory_budget
from glmtune.core.config.options import PlanOptions
from glmtune.core.errors import GlmtuneError, InputError, first_line
from glmtune.core.plan import Plan
from glmtune.core.system.launcher_environment import rank_info
from glmtune.core.system.sizes import show_size
from glmtune.devices import allocator
from glmtune.distributed.context import DistributedContext
from glmtune.distributed.zero3 import deepspeed
from glmtune.planning.advice import advise
from glmtune.planning.budget import MemoryBudget
from glmtune.planning.costs import activations_cost, offload_cost, streaming_cost
from glmtune.planning.disk import check_disk
from glmtune.planning.estimator.estimate import MemoryEstimator
from glmtune.planning.estimator.phases import MemoryEstimate
from glmtune.planning.job import Job
from glmtune.planning.plans import fastest_plans, smallest_batches, streams_teacher
from glmtune.planning.search import choose

log = logging.getLogger(__name__)

_MOST_OF_THE_PREDICTION = 1.015
"""Past this share, the allocator trims. Touching the pages again can cost a fifth of a step."""
_MOST_WITH_A_CHUNK = 1.04
"""Cap on resident memory plus one chunk of logits, as a multiple of the predicted peak."""


@dataclass(frozen=True)
class PlanSelection:
    plan: Plan
    room: MemoryBudget
    estimate: MemoryEstimate | None
    """None if the model's dry run fails."""
    costs: tuple[str, ...] = ()
    """What the user should know before waiting: the cost of streaming and of offloading."""

    def fastest_allocator(self) -> AbstractContextManager[None]:
        """The allocator's settings for training, once the weights are loaded."""
        if self.estimate and self.plan.device.type == "cpu" and self.plan.layout.in_lockstep:
            return allocator.reusing_near_the_limit(self.estimate.peak_bytes, self.room.limit, large_blocks=False)
        if self.estimate and self.plan.reuses_memory:
            peak = self.estimate.phases[self.estimate.peak_phase]
            before_a_chunk = _MOST_WITH_A_CHUNK * peak.total - peak.chunk(self.plan)
            return allocator.reusing(int(min(_MOST_OF_THE_PREDICTION * peak.total, before_a_chunk)))
        if self.estimate and self.plan.device.type == "cpu":
            return allocator.reusing_near_the_limit(self.estimate.peak_bytes, self.room.limit)
        return nullcontext()

    def allocator_for_decoding(self) -> AbstractContextManager[None]:
        """Decoding allocates little, except that each matmul with a packed or streamed matrix takes a tile."""
        plan = self.plan
        if self.estimate and plan.device.type == "cpu" and (plan.streaming or plan.narrow_dtype):
            return allocator.reusing_near_the_limit(self.estimate.peak_bytes, self.room.limit)
        return nullcontext()


def fit(job: Job, options: PlanOptions, dtype: str, world: DistributedContext | None = None) -> PlanSelection:
    """Choose the plan. A hub model is first planned from its config, so that a refusal needs no download."""
    world, place = world or DistributedContext(), rank_info()
    folders = [each.family.folder for each in (job, job.teacher) if each]
    world.begin("planning")
    job = replace(job, local_processes=place.local_size if place and world.size > 1 else 1)
    if not all(world.numbers("whether the weights are here", all(folder.has_weights_here for folder in folders))):
        _fit(job, options, dtype, world)
    assert all(folder.weight_files for folder in folders)
    found = _fit(job, options, dtype, world)
    if found.estimate and found.room.limit:
        peak, limit = show_size(found.estimate.peak_bytes), show_size(found.room.limit)
        log.info("Plan: %s. Predicted peak %s, of %s.", found.plan.summary(), peak, limit)
    for cost in found.costs:
        log.log(logging.INFO if options.stream_weights or streams_teacher(options) else logging.WARNING, "%s", cost)
    return found


def _fit(job: Job, options: PlanOptions, dtype: str, world: DistributedContext) -> PlanSelection:
    """Choose one plan that fits the rank with the least memory."""
    device = choose_device(options)
    plans = fastest_plans(job, options, device, choose_dtype(dtype, device, job.family.architecture.stored_dtype))
    if plans[0].layout.engine == "deepspeed":  # Now: it may be missing, and the plan must count its memory.
        world.connect(device)
        deepspeed(device.type)
    rooms = world.gather("the free memory", memory_budget(options, device, job.local_processes))
    room = min(rooms, key=lambda each: each.limit or 0)
    return world.from_main("the plan", lambda: _choose(job, options, plans, room))


def _choose(job: Job, options: PlanOptions, plans: list[Plan], room: MemoryBudget) -> PlanSelection:
    estimator = MemoryEstimator(job)
    try:
        estimate = choose(estimator, options, plans, room)
    except GlmtuneError:
        raise
    except Exception as error:  # A model's own code may need real values. The probe will judge whether it can run.
        log.warning("This model's memory cannot be predicted (%s), so it gets the smallest plan.", first_line(error))
        return PlanSelection(smallest_batches(job, options, plans[0]), room, None)
    if not room.holds(estimate):
        advice = advise(estimator, estimate, options, room)
        raise InputError(advice.cause, advice.remedy_text())
    check_disk(estimate)
    costs = offload_cost(estimate, plans[0]), streaming_cost(estimator, estimate, plans[0]), activations_cost(estimate)
    return PlanSelection(estimate.plan, room, estimate, tuple(filter(None, costs)))
