"""Where a network's weights live. Here they are whole, in one process; `distributed` has the sharded subclasses."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

from glmtune.models.network import Network
from glmtune.weights.joined import JoinedTensor
from glmtune.weights.mapped import copy_by_tiles
from glmtune.weights.writing import DeferredTensor, write_tensors

Result = TypeVar("Result")


class Placement:
    """Keeps whole weights on one device. With several ranks, all must make the same calls in the same order."""

    gradient_factor = 1
    """What the loss is multiplied by, to make up for an engine that averages over the replicas."""

    def allocate(self, network: Network, device: torch.device) -> None:
        allocate(network.module, device)

    def adopt_prefix(self, encoder: nn.Module, device: torch.device) -> None:
        """Move an initialized, unsharded P-tuning encoder from the CPU to `device`."""
        allocate(encoder, device)

    def own_groups(self, keys_or_values: Tensor) -> Tensor:
        """The KV heads that this rank's query heads attend to."""
        return keys_or_values

    def local(self, tensor: Tensor) -> Tensor:
        """This rank's shard of a weight or a gradient, in the same memory."""
        return tensor.detach()

    def whole_shape(self, weight: Tensor) -> Sequence[int]:
        return weight.shape

    def put(self, weight: Tensor, whole: Tensor, local: Tensor | None = None) -> None:
        """Copy this rank's shard of `whole` into the weight, or into `local`, which is sharded as the weight is."""
        copy_by_tiles(weight.detach() if local is None else local, whole)

    def put_joined(self, weight: Tensor, whole: JoinedTensor) -> None:
        """Like `put`, a part at a time. The parts that this rank has nothing of are not read."""
        first = self.shard_start(weight)
        if first is None:
            self.put(weight, whole.deferred().whole())
            return
        local = self.local(weight).view(-1)
        for start, part in whole.runs():
            begin, end = max(start, first), min(start + part.numel(), first + len(local))
            if begin < end:
                copy_by_tiles(local[begin - first : end - first], part.reshape(-1)[begin - start : end - start])
        local[max(whole.shape.numel() - first, 0) :] = 0  # A shard may be padded.

    def shard_start(self, weight: Tensor) -> int | None:
        """Where this rank's shard begins in the flattened weight, or None if it is not one run of that."""
        return 0

    def deferred(self, weight: Tensor, local: Tensor | None = None) -> DeferredTensor:
        """The whole of a sharded weight, or of `local`, to be gathered when it is read."""
        return DeferredTensor.of(weight if local is None else local)

    def run(self, forward: Callable[[], Result]) -> Result:
        """Run a pass through the layers. The head can then be used until the backward pass or `release`."""
        return forward()

    def release(self) -> None:
        """Free the weights that were gathered for passes without a backward pass."""

    def drop_gathered(self, weights: Iterable[Tensor]) -> None:
        """Free any whole copies of these weights, so that the next pass sees a change to their shards."""
        self.release()

    def chunks(self, targets: int, most: int) -> list[int]:
        """The sizes of the chunks in which targets go through the head."""
        return [min(most, targets - start) for start in range(0, targets, most)] or [0]

    def sum_gradients(self, weights: Iterable[Tensor]) -> None:
        """All-reduce the gradients, after a step's last micro-batch."""

    def counts_towards_the_norm(self, weight: Tensor) -> bool:
        """Whether this rank counts its shard in the gradient norm. Of ranks with equal copies, only one does."""
        return True

    def write(self, tensors: Mapping[str, DeferredTensor], folder: Path, stem: str, read_back: bool = False) -> None:
        write_tensors(tensors, folder, stem, read_back)


def allocate(module: nn.Module, device: torch.device, skipped: Collection[nn.Module] = ()) -> None:
    """Like `to_empty`, but tied weights stay tied, and buffers that were computed keep their values."""
    placed: dict[Tensor, Tensor] = {}
    inside = {inner for each in skipped for inner in each.modules()}
    for owner in (each for each in module.modules() if each not in inside):
        for name, tensor in (*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False)):
            if tensor not in placed and tensor.is_meta:
                room = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
                placed[tensor] = nn.Parameter(room, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else room
            elif tensor not in placed:
                if tensor.device.type != device.type:
                    tensor.data = tensor.data.to(device)
                placed[tensor] = tensor
            setattr(owner, name, placed[tensor])
