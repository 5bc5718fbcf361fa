"""Search for the fastest plan that fits, trying the cheapest memory savings first."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch

from glmtune.core.config.options import PlanOptions
from glmtune.core.parallel_layout import ParallelLayout
from glmtune.core.plan import Plan, Streaming, Tier
from glmtune.core.system.sizes import GIB
from glmtune.data.batching.packing import computed_tokens, micro_batches
from glmtune.planning import plans, timing
from glmtune.planning.budget import MemoryBudget, limit_for
from glmtune.planning.estimator.estimate import MemoryEstimator
from glmtune.planning.estimator.phases import MemoryEstimate

# Smallest first. The larger ones only keep examples with a shared prefix together.
_CONCURRENT_TOKENS = (512, 640, 768, 1024)
_MOST_REPEATED_FOR_LESS_MEMORY = 1.02
_STEPS_COMPARED = 200
_CONCURRENT_SPEED = 1.1
"""Assumed, to weigh two concurrent micro-batches against one that is larger."""
_ROOM_TO_REUSE_MEMORY = 1.5
_PASS_TOKENS = tuple(2**power for power in range(17, 7, -1))
_MOST_OF_THE_HOST = 0.85
"""Pinned memory cannot be swapped or reclaimed, so a plan leaves the machine some."""
_WORTH_A_DISK = 0.85
"""A job that fits without a disk uses one only if that cuts its time to this share."""
_MOST_OFFLOADED_FOR_SPEED = 4 * GIB
"""More than this in a pass is unlikely to stay in the page cache, and would wear the disk."""


def choose(estimate: MemoryEstimator, options: PlanOptions, fastest: list[Plan], room: MemoryBudget) -> MemoryEstimate:
    """Estimate the fastest plan that fits or, if none does, the nearest miss. `fastest` has a plan for each layout."""
    best = _choose(estimate, options, fastest, room)
    budget, usual = estimate.job.longest_tie_tokens, best.plan.micro_batch_tokens
    if options.micro_batch_tokens or not room.holds(best):
        return best

    def seconds(found: MemoryEstimate) -> float:
        return timing.step_time(estimate, found).seconds / (_CONCURRENT_SPEED if found.plan.concurrency > 1 else 1)

    # A pair that is divided takes one more forward pass, so try the budget that holds every pair, and then halves.
    while budget > usual:
        larger = [replace(plan, micro_batch_tokens=budget) for plan in fastest]
        if timing.computing_seconds(estimate, larger[0]) / _CONCURRENT_SPEED > seconds(best):
            break
        found = _choose(estimate, options.model_copy(update={"micro_batch_tokens": budget}), larger, room)
        if room.holds(found) and seconds(found) <= seconds(best):
            best = found
            if found.plan.concurrency > 1 or found.plan.reuses_memory or found.plan in larger:
                break
        budget //= 2
    return best


def _choose(estimate: MemoryEstimator, options: PlanOptions, fastest: list[Plan], room: MemoryBudget) -> MemoryEstimate:
    def is_roomy(plan: Plan) -> bool:
        if plan.device.type != "cpu" or not room.holds_on_device(estimate.least_bytes(plan), plan.device):
            return False
        return _ROOM_TO_REUSE_MEMORY * estimate(plan).peak_bytes <= (room.limit or 0)

    if (concurrent := _concurrent_plan(estimate, options, fastest[0])) and is_roomy(concurrent):
        return estimate(concurrent)
    search = _Search(estimate, options, room)
    found = search.with_a_teacher(fastest) if estimate.teacher else search.among(fastest)
    return estimate(replace(found.plan, reuses_memory=True)) if is_roomy(found.plan) else found


def _concurrent_plan(estimate: MemoryEstimator, options: PlanOptions, plan: Plan) -> Plan | None:
    training = estimate.job.training
    is_one_cpu_process = plan.device.type == "cpu" and plan.layout == ParallelLayout() and torch.get_num_threads() > 1
    if plan.streams or not (
        is_one_cpu_process and training and training.allows_concurrent_micro_batches and estimate.steps_by_thread[1]
    ):
        return None
    steps = [step for own in estimate.steps_by_thread for step in own[:_STEPS_COMPARED]]

    def work(budget: int) -> int:
        return sum(computed_tokens(pack) for step in steps for pack in micro_batches(step, budget))

    most = _MOST_REPEATED_FOR_LESS_MEMORY * work(_CONCURRENT_TOKENS[-1])
    tokens = options.micro_batch_tokens or next(budget for budget in _CONCURRENT_TOKENS if work(budget) <= most)
    return replace(plan, micro_batch_tokens=tokens, concurrency=2, reuses_memory=True)


@dataclass(frozen=True)
class _Search:
    """Each method that may return None returns only an estimate that fits."""

    estimate: MemoryEstimator
    options: PlanOptions
    room: MemoryBudget

    def among(self, layouts: list[Plan]) -> MemoryEstimate:
        """Sharding is tried before streaming, and streaming before the offloading of sharded weights."""
        job, options, first = self.estimate.job, self.options, layouts[0]
        for fastest in layouts:
            if not fastest.layout.offload and not fastest.streaming and (found := self._resident(fastest)):
                return found
        if not first.layout.in_lockstep and (found := self._beyond_checkpointing(first) or self._leanest(first)):
            return found
        for fastest in layouts:
            if fastest.layout.offload and (found := self._resident(fastest)):
                return found
        misses = [self.estimate(plans.leanest_student(job, options, fastest)) for fastest in layouts]
        return min(misses, key=lambda miss: (not self.room.holds_on_host(miss), miss.peak_bytes))

    def with_a_teacher(self, layouts: list[Plan]) -> MemoryEstimate:
        """Plan the student beside ever smaller forms of its teacher, for as long as that could save time."""
        job, options, best = self.estimate.job, self.options, None
        *larger, _ = ways = plans.teacher_plans(job, options, layouts[0].dtype)
        for way in ways:
            # The student is planned first, as if the teacher were fetched for each micro-batch.
            beside = [replace(plan, teacher=way) for plan in layouts]
            if best and timing.computing_seconds(self.estimate, beside[0]) >= self._seconds(best):
                break
            beside = [replace(plan, pass_tokens=1) if way.streaming and not plan.streaming else plan for plan in beside]
            leanest = (plans.leanest_student(job, options, plan) for plan in beside)
            if way in larger and not any(map(self._fits_on_device, leanest)):
                continue
            if self.room.holds(found := self.among(beside)):
                found = self._settled_teacher(found.plan) if way.streaming else found
                best = min(filter(None, [best, found]), key=self._seconds)
                if way.streaming and not found.plan.streaming and not found.plan.checkpointed_layers:
                    break  # The student lacks nothing that a smaller teacher would buy.
        return best or found

    def _settled_teacher(self, plan: Plan) -> MemoryEstimate:
        """Spend what the student leaves: on longer passes, then on resident layers, then on host memory."""
        teacher, options = plan.teacher, self.options
        assert teacher and teacher.streaming
        streaming = teacher.streaming
        if plan.streams and not plan.streaming:
            plan = next(filter(self._fits, (replace(plan, pass_tokens=each) for each in self._pass_sizes(plan))), plan)

        def with_teacher(layers: int, source: Tier = "disk") -> Plan:
            return replace(plan, teacher=replace(teacher, streaming=replace(streaming, layers=layers, source=source)))

        has_no_limit = plans.streams_teacher(options) and not options.memory_limit
        counts = range(streaming.layers if has_no_limit else 1, streaming.layers + 1)
        layers = counts[bisect_left(counts, True, hi=len(counts) - 1, key=lambda each: self._fits(with_teacher(each)))]
        if plan.device.type == "cuda":
            pinned, host = self.estimate(with_teacher(layers, "host")), self.room.host
            if self.room.holds(pinned) and (host is None or pinned.host_bytes <= _MOST_OF_THE_HOST * host):
                return pinned
        return self.estimate(with_teacher(layers))

    def _resident(self, fastest: Plan) -> MemoryEstimate | None:
        """The best plan of a layout in which the weights and the activations can all stay on the device."""
        estimate, job = self.estimate, self.estimate.job
        if self._fits(fastest):
            return estimate(fastest)
        savings = plans.cheap_savings(job, self.options, fastest)
        if self._fits(last := savings[-1]):
            return estimate(savings[bisect_left(savings, True, lo=1, hi=len(savings) - 1, key=self._fits)])
        if self._fits(checkpointed := plans.checkpointed(job, last)):
            fewest = self._fewest_checkpointed(estimate(last), estimate(checkpointed))
            return self._offloaded_if_faster(last, _WORTH_A_DISK * self._seconds(fewest)) or fewest
        if self._fits(smallest := plans.smallest_batches(job, self.options, fastest)):
            other = self._beyond_checkpointing(fastest)
            return min(filter(None, [estimate(smallest), other]), key=self._seconds)
        return None

    def _offloaded_if_faster(self, plan: Plan, seconds: float) -> MemoryEstimate | None:
        """A CPU can write its activations out and read them back in less time than it computes them again."""
        if plan.device.type != "cpu" or timing.computing_seconds(self.estimate, plan) >= seconds:
            return None
        found = self._settled(plans.offloaded(self.estimate.job, plan))
        return found if found and self._seconds(found) < seconds else None

    def _beyond_checkpointing(self, fastest: Plan) -> MemoryEstimate | None:
        """Tile and offload the activations and, where that is not enough, stream ever more of the weights."""
        job = self.estimate.job
        if not fastest.streaming and (found := self._with_any_activations(fastest)):
            return found
        if not plans.may_stream(job, self.options, fastest):
            return None
        if fastest.streaming:  # The options ask for it, so there may be memory to spare.
            least = replace(fastest, streaming=replace(fastest.streaming, layers=self._fewest_streamed))
            if job.training and self._fits_on_device(least) and (found := self._placed(least)):
                return found
        best = None
        for embeddings, whole_layers in ((False, True), (True, True), (True, False)):
            streaming = Streaming(job.frozen_layers, embeddings, whole_layers=whole_layers)
            found = self._with_any_activations(replace(plans.narrowed(job, fastest), streaming=streaming))
            best = min(filter(None, [best, found]), key=self._seconds, default=None)
            if found and found.plan.streaming and found.plan.streaming.layers < job.frozen_layers:
                break  # There is room for whole layers, so freeing more would buy little.
        return best

    def _leanest(self, fastest: Plan) -> MemoryEstimate | None:
        return self._settled(plans.leanest_student(self.estimate.job, self.options, fastest))

    def _with_any_activations(self, fastest: Plan) -> MemoryEstimate | None:
        """Choose how to keep activations, at the smallest sensible batches. Then try larger ones."""
        job = self.estimate.job
        *larger, small = plans.cheap_savings(job, self.options, fastest)
        ways = plans.activation_savings(job, self.options, small)
        if not self._fits_on_device(replace(ways[-1], pass_tokens=1) if small.streaming else ways[-1]):
            return None
        if not (best := self._quickest_of(ways)):
            return None
        kept = {name: getattr(best.plan, name) for name in plans.ACTIVATION_FIELDS}
        return self._quickest_of(
            [replace(plan, **kept) for plan in larger if plan.narrow_dtype == small.narrow_dtype], best
        )

    def _quickest_of(self, candidates: Iterable[Plan], best: MemoryEstimate | None = None) -> MemoryEstimate | None:
        """A candidate gets a dry run only if it could beat the best so far."""
        for plan in candidates:
            if best and timing.computing_seconds(self.estimate, plan) >= self._seconds(best):
                continue
            best = min(filter(None, [best, self._settled(plan)]), key=self._seconds, default=None)
        return best

    def _settled(self, plan: Plan) -> MemoryEstimate | None:
        """Settle what needs no further dry run: the size of a pass, the streamed layers, and where things wait."""
        if not plan.streaming:
            return self._placed(plan) if self._fits_on_device(plan) else None
        best = None
        for tokens in self._pass_sizes(plan):
            if found := self._most_resident(replace(plan, pass_tokens=tokens)):
                if best and self._seconds(found) >= self._seconds(best):
                    break
                best = found
        return best

    def _pass_sizes(self, plan: Plan) -> Iterator[int | None]:
        """Largest first: a training step or a long stretch of evaluation, down to a single micro-batch."""
        job = self.estimate.job
        if job.training or not job.scoring:
            yield None
        if job.training or job.scoring:
            whole = self.estimate.fullest_pass(replace(plan, pass_tokens=None))[0] if job.training else math.inf
            yield from (tokens for tokens in _PASS_TOKENS if plan.micro_batch_tokens < tokens < whole)
            yield 1

    def _most_resident(self, plan: Plan) -> MemoryEstimate | None:
        streaming = plan.streaming
        assert streaming
        if not self._fits_on_device(plan):
            return None
        counts = range(self._fewest_streamed, streaming.layers + 1)
        choices = [replace(plan, streaming=replace(streaming, layers=count)) for count in counts]
        return self._placed(choices[bisect_left(choices, True, hi=len(choices) - 1, key=self._fits_on_device)])

    @property
    def _fewest_streamed(self) -> int:
        has_no_limit = self.options.stream_weights and not self.options.memory_limit
        return self.estimate.job.frozen_layers if has_no_limit else 1

    def _placed(self, plan: Plan) -> MemoryEstimate | None:
        """Beside a GPU, keep in host memory what it has room for: the weights first, since they are the most."""
        tiers: list[Tier] = ["host", "disk"] if plan.device.type == "cuda" else ["disk"]
        for source in tiers if plan.streaming else tiers[:1]:
            for tier in tiers if plan.offloaded_activations else [None]:
                streaming = plan.streaming and replace(plan.streaming, source=source)
                found = self.estimate(replace(plan, streaming=streaming, offloaded_activations=tier))
                pins = tier == "host" or (streaming and source == "host")
                if pins and self.room.host is not None and found.host_bytes > _MOST_OF_THE_HOST * self.room.host:
                    continue
                if self.room.holds(found) and (tier != "disk" or self._suits_the_disk(found)):
                    return found
        return None

    def _suits_the_disk(self, found: MemoryEstimate) -> bool:
        could_checkpoint = plans.checkpointed(self.estimate.job, found.plan) != found.plan
        if could_checkpoint and found.offloaded_bytes > _MOST_OFFLOADED_FOR_SPEED:
            return False
        return self.room.disk is None or found.offloaded_bytes <= self.room.disk

    def _fewest_checkpointed(self, too_few: MemoryEstimate, enough: MemoryEstimate) -> MemoryEstimate:
        """Find the fewest layers to checkpoint. All save about the same, so interpolation needs few dry runs."""
        while (span := enough.plan.checkpointed_layers - too_few.plan.checkpointed_layers) > 1:
            excess, saved = limit_for(too_few) - (self.room.limit or 0), limit_for(too_few) - limit_for(enough)
            more = min(max(math.ceil(span * excess / max(saved, 1)), 1), span - 1)
            guess = self.estimate(replace(too_few.plan, checkpointed_layers=too_few.plan.checkpointed_layers + more))
            too_few, enough = (too_few, guess) if self.room.holds(guess) else (guess, enough)
        return enough

    def _fits(self, plan: Plan) -> bool:
        return self._fits_on_device(plan) and self.room.holds(self.estimate(plan))

    def _fits_on_device(self, plan: Plan) -> bool:
        return fits_on_device(self.estimate, plan, self.room)

    def _seconds(self, found: MemoryEstimate) -> float:
        return timing.step_time(self.estimate, found).seconds


def fits_on_device(estimate: MemoryEstimator, plan: Plan, room: MemoryBudget) -> bool:
    """Where the weights alone are too large, this needs no dry run of a step."""
    holds, device = room.holds_on_device, plan.device
    return holds(estimate.least_bytes(plan), device) and holds(estimate(plan).peak_bytes, device)
