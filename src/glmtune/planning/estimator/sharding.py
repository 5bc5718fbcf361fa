"""Derive one rank's memory under a sharding engine from the unsharded dry run."""

from dataclasses import dataclass

import numpy as np

from glmtune.core.parallel_layout import ParallelLayout
from glmtune.planning.estimator.dry_run import DryRun, Timeline
from glmtune.planning.estimator.memory_tracker import PARTS
from glmtune.planning.estimator.pinned import ZERO_BUCKET_BYTES, pinned_bytes


@dataclass(frozen=True)
class RankMemory:
    """One rank's memory, in bytes."""

    weights: int
    optimizer: int
    on_host: int = 0
    """What offloading takes off the GPU."""
    gathered: int = 0
    """Whole weights, and the buffers that they arrive in, during a pass."""
    gradient_share: float = 1.0
    gradient_buffers: int = 0
    last_reduction: int = 0
    """Extra bytes for the step's last gradient reduction, which runs after the activations are freed."""

    def gradients(self, timeline: Timeline) -> Timeline:
        shared, column = timeline.copy(), PARTS.index("gradients")
        shared[:, column] = (timeline[:, column] * self.gradient_share).astype(np.int64) + self.gradient_buffers
        shared[-1, column] += self.last_reduction
        return shared


def rank_memory(dry_run: DryRun, layout: ParallelLayout, on_gpu: bool) -> RankMemory:
    weights, optimizer, n = dry_run.weight_bytes, dry_run.optimizer_bytes, layout.replicas
    if layout.engine == "ddp" or (layout.engine == "deepspeed" and layout.zero_stage == 0):
        return RankMemory(weights, optimizer)
    layers = [list(layer.parameters()) for layer in dry_run.model.network.layers]
    trained = sum(weight.nbytes for weight in dry_run.trainable.values())
    layer = max(sum(weight.nbytes for weight in each) for each in layers)
    trained_by_layer = [
        sum(weight.nbytes for weight in each if weight.requires_grad) * bool(trained) for each in layers
    ]
    outside = weights - sum(weight.nbytes for each in layers for weight in each)
    trained_outside, trained_layer = trained - sum(trained_by_layer), max(trained_by_layer)
    away = layout.offload and on_gpu
    every, own_trained = dry_run.model.tensors, list(dry_run.trainable.values())
    on_host = pinned_bytes(every, own_trained, layout) + optimizer // n if away else 0
    if layout.engine == "fsdp":
        return RankMemory(
            weights=0 if away else weights // n,
            optimizer=0 if away else optimizer // n,
            on_host=on_host,
            gathered=outside + 3 * layer,
            gradient_share=0 if away else 1 / n,
            gradient_buffers=trained_outside + 2 * trained_layer,
            last_reduction=trained_outside,
        )
    # DeepSpeed keeps a second copy of its part of the trained weights, and of their gradients.
    state, is_third = (optimizer + 2 * trained) // n, layout.zero_stage == 3
    largest = max((weight.nbytes for weight in dry_run.trainable.values()), default=0)
    return RankMemory(
        weights=weights if not is_third else 0 if away else weights // n,
        optimizer=0 if away else state,
        on_host=on_host,
        gathered=is_third * (outside + 2 * layer),
        gradient_share=1 if layout.zero_stage == 1 else 0,
        gradient_buffers=2 * largest + 2 * min(ZERO_BUCKET_BYTES, trained),
        last_reduction=0 if is_third or away else trained // n,
    )
