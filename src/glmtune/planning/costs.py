"""Describe the time that a plan gives up to fit. Nothing here is measured."""

from dataclasses import replace

from glmtune.core.config.options import PlanOptions
from glmtune.core.plan import Plan, Tier
from glmtune.core.system.sizes import show_size
from glmtune.devices.rates import Rates
from glmtune.planning import timing
from glmtune.planning.advice import Remedy, advise
from glmtune.planning.budget import MemoryBudget
from glmtune.planning.estimator.estimate import MemoryEstimator
from glmtune.planning.estimator.phases import MemoryEstimate
from glmtune.planning.plans import leanest_plan

SOURCES: dict[Tier, str] = {"host": "host memory", "disk": "files"}


def offload_cost(estimate: MemoryEstimate, fastest: Plan) -> str | None:
    """Describe the cost of offloading. `fastest` is the plan with memory to spare."""
    layout = estimate.plan.layout
    if not layout.offload or estimate.plan.device.type != "cuda":
        return None
    opening = "Offloading keeps" if fastest.layout.offload else "It fits only by offloading, which keeps"
    kept, copied = ("weights and ", "weights and gradients") if layout.shards_weights else ("", "gradients and updates")
    return (
        f"{opening} the {kept}optimizer state in host memory: the machine needs {show_size(estimate.host_bytes)} of "
        f"RAM. Every step copies {copied} between the host and the GPU, and the CPU updates the weights. "
        "Expect much slower steps; how much slower depends on the machine, and has not been measured."
    )


def slowdown(
    estimator: MemoryEstimator, estimate: MemoryEstimate, fastest: Plan, rates: Rates | None = None
) -> tuple[float, float]:
    """The plan's time over that with memory to spare: if fetching overlaps computing, and if it does not."""
    teacher = fastest.teacher and replace(fastest.teacher, streaming=None)
    unlimited = replace(fastest, layout=estimate.plan.layout, streaming=None, teacher=teacher)
    time = timing.step_time(estimator, estimate, timing.mean_load(estimator, estimate.plan, rates))
    free = timing.computing_seconds(estimator, unlimited, timing.mean_load(estimator, unlimited, rates))
    if estimate.plan.device.type == "cpu" and not estimate.plan.reuses_memory:
        free /= timing.NEAR_THE_LIMIT
    return max(time.least / free, 1), max(time.most / free, 1)


def show_slowdown(least: float, most: float) -> str:
    low, high = (f"{each:.1f}" if each < 10 else f"{each:.0f}" for each in (least, most))
    return f"about {low} times as long" if low == high else f"{low} to {high} times as long"


def streaming_cost(
    estimator: MemoryEstimator, estimate: MemoryEstimate, fastest: Plan, rates: Rates | None = None
) -> str | None:
    """Say what streaming reads, how much longer the job takes, and what that figure rests on."""
    job, plan = estimator.job, estimate.plan
    if not (streaming := plan.streaming or (plan.teacher.streaming if plan.teacher else None)):
        return None
    source, fetched = SOURCES[streaming.source], timing.step_time(estimator, estimate).fetched_bytes
    if job.training:
        reads = f"{show_size(fetched)} from {source} in each step" + " of each process" * (plan.layout.processes > 1)
    elif job.generation and plan.streaming:
        reads = f"{show_size(timing.token_bytes(estimator, estimate))} from {source} for each token of a reply"
    else:
        reads = f"{show_size(fetched)} from {source}"
    rates = timing.mean_load(estimator, plan, rates).rates
    rate, times = timing.fetching_rate(streaming.source, rates) / 1e9, slowdown(estimator, estimate, fastest, rates)
    return (
        f"Streaming reads about {reads}. With all of this plan's savings, expect {'a step' if job.training else 'it'} "
        f"to take {show_slowdown(*times)} as with memory to spare. That is "
        f"calculated, not measured: it assumes {rate:g} GB/s from {source} and {rates.flops / 1e12:.4g} TFLOP/s."
    )


def activations_cost(estimate: MemoryEstimate) -> str | None:
    if not (tier := estimate.plan.offloaded_activations):
        return None
    place = "host memory" if tier == "host" else "a temporary file"
    return f"Up to {show_size(estimate.offloaded_bytes)} of activations go to {place} and back in each pass."


def time_costs(
    estimator: MemoryEstimator, estimate: MemoryEstimate, fastest: Plan, rates: Rates | None = None
) -> list[str]:
    """Describe each memory saving that the limit forces, the slowest first."""
    plan, layers = estimate.plan, estimator.job.family.architecture.layers
    costs = list(filter(None, [offload_cost(estimate, fastest), streaming_cost(estimator, estimate, fastest, rates)]))
    if plan.layout.shards_weights and not fastest.layout.shards_weights and plan.layout.replicas > 1:
        costs.append("The weights are sharded, so every micro-batch waits to gather each layer from the other devices.")
    if plan.checkpointed_layers > fastest.checkpointed_layers:
        costs.append(
            f"Gradient checkpointing runs the forward pass twice in {plan.checkpointed_layers} of the {layers} layers, "
            "which adds about a third to their arithmetic."
        )
    if cost := activations_cost(estimate):
        costs.append(cost)
    if plan.feed_forward_tokens:
        costs.append(
            f"Feed-forward blocks run {plan.feed_forward_tokens} tokens at a time, and again in the backward pass."
        )
    if plan.narrow_dtype and not fastest.narrow_dtype:
        costs.append("Frozen weights stay in 16 bits, and are upcast for every matmul.")
    if plan.teacher and plan.teacher.narrow_dtype and fastest.teacher and not fastest.teacher.narrow_dtype:
        costs.append("The teacher's weights stay in 16 bits, and are upcast for every matmul.")
    if (work := estimator.mean_step(plan)).divided_tokens:
        costs.append(
            f"{min(work.divided_tokens / work.tokens, 1):.0%} of the tokens are in pairs that no micro-batch holds "
            "whole. Those take one more forward pass."
        )
    if plan.concurrency == 1 and plan.micro_batch_tokens < fastest.micro_batch_tokens:
        size = "one example" if plan.micro_batch_tokens == 1 else f"{plan.micro_batch_tokens} tokens"
        costs.append(
            f"A micro-batch holds {size}, not {fastest.micro_batch_tokens} tokens, so a step may take more passes."
        )
    return costs


def without_offload(
    estimator: MemoryEstimator, options: PlanOptions, plans: list[Plan], room: MemoryBudget
) -> list[Remedy]:
    """The changes that would let a job fit on the device alone. Empty if the options ask for offloading."""
    job, on_device = estimator.job, [plan for plan in plans if not plan.layout.offload]
    if not on_device or not job.training:
        return []
    job = replace(job, training=job.training.model_copy(update={"offload": False}))
    leanest = estimator(leanest_plan(job, options, on_device[-1]))
    remedies = advise(estimator.on_other_data(job), leanest, options, room).remedies
    return [remedy for remedy in remedies if "--no-offload" not in remedy.flags]
