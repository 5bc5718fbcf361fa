"""Derive one rank's memory under a sharding engine from the unsharded dry run.

An engine's buffers come and go, so each is counted only in the stages of a pass that hold it. On a CPU, gloo also
copies the whole buffer of every all-gather and reduce-scatter. A GPU's estimate keeps those copies, and holds each
stage's buffers throughout, since its streams overlap the stages and cache their memory apart.
"""

from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass, replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from glmtune.core.parallel_layout import ParallelLayout
from glmtune.core.system.sizes import MIB
from glmtune.planning.estimator.dry_run import DryRun, Timeline
from glmtune.planning.estimator.memory_tracker import PARTS
from glmtune.planning.estimator.pinned import ZERO_BUCKET_BYTES, pinned_bytes

Series = NDArray[np.int64]
"""Bytes at each moment of a pass."""

_GRADIENTS, _ACTIVATIONS, _LOSS = map(PARTS.index, ("gradients", "activations", "loss"))
_PERSISTENT_VALUES = 100_000
"""ZeRO 3 never releases a weight of fewer values."""
_ZERO_3_OBJECTS, _ZERO_3_OBJECTS_OF_A_MODULE = 32 * MIB, 32 * 1024
"""What ZeRO 3's engine holds outside tensors, as measured. It defines classes and hooks for each module."""


@dataclass(frozen=True)
class ByStage:
    """The bytes that are held in each stage of a pass."""

    start: int = 0
    """While the weights outside the layers arrive, before there are activations."""
    forward: int = 0
    loss: int = 0
    backward: int = 0
    end: int = 0
    """In the last gradient reduction, after the activations are freed."""

    def along(self, timeline: Timeline) -> Series:
        in_loss = timeline[:, _LOSS] > 0
        held = np.where(in_loss, self.loss, np.where(in_loss.cumsum() > 0, self.backward, self.forward))
        held[(timeline[:, _ACTIVATIONS] > 0).argmax()], held[-1] = self.start, self.end
        return held

    def overlapped(self) -> "ByStage":
        most = max(self.forward, self.loss, self.backward)
        return ByStage(max(self.start, most), most, most, most, max(self.end, most))


@dataclass(frozen=True)
class RankMemory:
    """One rank's memory, in bytes."""

    weights: int
    optimizer: int
    on_host: int = 0
    """What offloading takes off the GPU."""
    gathered: int = 0
    """Whole weights, and the buffers that they arrive in, while the model is probed."""
    gathered_in_a_pass: ByStage = ByStage()
    gradient_share: float = 1.0
    gradient_buffers: ByStage = ByStage()
    after_another: ByStage = ByStage()
    """What a later micro-batch of a step adds to `gradient_buffers`."""
    loss: Callable[[Series], Series] | None = None
    """The engine's loss memory from the traced one's, if they differ."""

    def gradients(self, timeline: Timeline) -> Timeline:
        """A training pass's timeline, as this rank holds it."""
        shared, loss = timeline.copy(), timeline[:, _LOSS]
        shared[:, _GRADIENTS] = timeline[:, _GRADIENTS] * self.gradient_share + self.gradient_buffers.along(timeline)
        if timeline[(loss > 0).argmax(), _GRADIENTS]:
            shared[:, _GRADIENTS] += self.after_another.along(timeline)
        if self.loss and loss.any():
            shared[loss > 0, _LOSS] = self.loss(loss[loss > 0])
        return shared


def rank_memory(dry_run: DryRun, layout: ParallelLayout, on_gpu: bool) -> RankMemory:
    if layout.engine == "ddp" or (layout.engine == "deepspeed" and layout.zero_stage == 0):
        return RankMemory(dry_run.weight_bytes, dry_run.optimizer_bytes)
    model = _fsdp if layout.engine == "fsdp" else _zero_3 if layout.zero_stage == 3 else _zero_1_or_2
    rank = model(dry_run, layout)
    if not on_gpu:
        return rank
    rank = replace(
        rank,
        gathered_in_a_pass=rank.gathered_in_a_pass.overlapped(),
        gradient_buffers=rank.gradient_buffers.overlapped(),
    )
    if not layout.offload:
        return rank
    pinned = pinned_bytes(dry_run.model.tensors, list(dry_run.trainable.values()), layout)
    rank = replace(rank, optimizer=0, on_host=pinned + dry_run.optimizer_bytes // layout.replicas)
    return rank if model is _zero_1_or_2 else replace(rank, weights=0, gradient_share=0)


@dataclass(frozen=True)
class _Units:
    """The sizes of some weights, by where they are."""

    layers: list[list[int]]
    outside: list[int]

    @classmethod
    def of(cls, dry_run: DryRun, weights: Iterable[Tensor]) -> "_Units":
        sizes = {id(weight): weight.nbytes for weight in weights}
        layers = [[sizes.pop(id(weight), 0) for weight in layer.parameters()] for layer in dry_run.model.network.layers]
        return cls(layers, list(sizes.values()) or [0])

    @property
    def layer(self) -> int:
        return max(map(sum, self.layers))

    @property
    def largest_in_a_layer(self) -> int:
        return max(max(layer, default=0) for layer in self.layers)

    @property
    def total(self) -> int:
        return sum(map(sum, self.layers)) + sum(self.outside)


def _fsdp(dry_run: DryRun, layout: ParallelLayout) -> RankMemory:
    every, trained = _Units.of(dry_run, dry_run.model.tensors), _Units.of(dry_run, dry_run.trainable.values())
    n, outside, head = layout.replicas, sum(every.outside), max(trained.outside)
    # A unit arrives in a buffer, which is kept until the next unit has arrived. The root unit stays gathered.
    in_layers = outside + 3 * every.layer
    gathered = ByStage(2 * outside + 2 * every.layer, in_layers, outside, in_layers)
    # The head's gradient stays whole until the root's reduction. That flattens the gradients, and still holds the last.
    reduction = 2 * sum(trained.outside) + trained.outside[-1]
    return RankMemory(
        weights=dry_run.weight_bytes // n,
        optimizer=dry_run.optimizer_bytes // n,
        gathered=max(astuple(gathered)),
        gathered_in_a_pass=gathered,
        gradient_share=1 / n,
        gradient_buffers=ByStage(loss=head - head // n, backward=head - head // n + trained.layer, end=reduction),
        after_another=ByStage(loss=head // n, backward=head // n, end=sum(trained.outside) // n),
    )


def _zero_1_or_2(dry_run: DryRun, layout: ParallelLayout) -> RankMemory:
    sizes, n = [weight.nbytes for weight in dry_run.trainable.values()], layout.replicas
    buffers = 2 * max(sizes, default=0) + 2 * min(ZERO_BUCKET_BYTES, sum(sizes))
    last = 0 if layout.offload else sum(sizes) // n
    return RankMemory(
        weights=dry_run.weight_bytes,
        # DeepSpeed keeps a second copy of its part of the trained weights, and of their gradients.
        optimizer=(dry_run.optimizer_bytes + 2 * sum(sizes)) // n,
        gradient_share=1 if layout.zero_stage == 1 else 0,
        gradient_buffers=ByStage(buffers, buffers, buffers, buffers, end=buffers + last),
    )


def _zero_3(dry_run: DryRun, layout: ParallelLayout) -> RankMemory:
    model, n = dry_run.model, layout.replicas
    every, trained = _Units.of(dry_run, model.tensors), _Units.of(dry_run, dry_run.trainable.values())
    bucket, head, trained_head = min(ZERO_BUCKET_BYTES, trained.total), max(every.outside), max(trained.outside)
    persistent = sum(weight.nbytes for weight in model.tensors if weight.numel() < _PERSISTENT_VALUES)
    objects = _ZERO_3_OBJECTS + _ZERO_3_OBJECTS_OF_A_MODULE * len(list(model.modules.modules()))
    # Weights are gathered a module at a time, with a bucket's worth fetched ahead. The head is held twice: by gloo,
    # or by its chunk's recomputation.
    in_layers = 2 * every.largest_in_a_layer + bucket
    # Gradients are reduced a bucket at a time. That of a tied head waits for the embedding's.
    is_tied = trained.outside.count(trained_head) == 1
    reducing = 2 * max(bucket, trained.largest_in_a_layer) + is_tied * trained_head
    # Float32 weights are their own master copy, unless the optimizer is offloaded. The gradients' sum is one more.
    copies = 3 if layout.offload else 1

    def checkpointed_loss(traced: Series) -> Series:
        """Three chunks take turns with the head's second copy: the log-probabilities, their gradient, the logits'."""
        chunks = max(3 * int(traced[0]) - head, int(traced[0]))
        return traced.clip(min=chunks) if trained_head == head else np.full_like(traced, chunks)

    return RankMemory(
        weights=dry_run.weight_bytes // n,
        optimizer=(dry_run.optimizer_bytes + copies * trained.total) // n + bucket + persistent + objects,
        gathered=sum(every.outside) + max(head, 2 * every.layer),
        gathered_in_a_pass=ByStage(2 * head, in_layers, 2 * head, in_layers, head),
        gradient_share=0,
        gradient_buffers=ByStage(loss=trained_head, backward=reducing, end=2 * trained_head + bucket),
        loss=checkpointed_loss,
    )
