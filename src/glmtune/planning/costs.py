"""Describe the time that a plan gives up to fit. Nothing here is measured."""

from dataclasses import replace

from glmtune.core.config.options import PlanOptions
from glmtune.core.plan import Plan
from glmtune.core.system.sizes import show_size
from glmtune.planning.advice import Remedy, advise
from glmtune.planning.estimator.estimate import MemoryEstimate, MemoryEstimator
from glmtune.planning.job import Job
from glmtune.planning.search import MemoryBudget, leanest_plan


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


def time_costs(job: Job, estimate: MemoryEstimate, fastest: Plan) -> list[str]:
    """Describe each memory saving that the limit forces, the slowest first."""
    plan, layers = estimate.plan, job.family.architecture.layers
    costs = [cost] if (cost := offload_cost(estimate, fastest)) else []
    if plan.layout.shards_weights and not fastest.layout.shards_weights and plan.layout.replicas > 1:
        costs.append("The weights are sharded, so every micro-batch waits to gather each layer from the other devices.")
    if plan.checkpointed_layers > fastest.checkpointed_layers:
        costs.append(
            f"Gradient checkpointing runs the forward pass twice in {plan.checkpointed_layers} of the {layers} layers, "
            "which adds a third to a half to their arithmetic."
        )
    if plan.narrow_dtype and not fastest.narrow_dtype:
        costs.append("Frozen weights stay in 16 bits, and are upcast for every matmul.")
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
