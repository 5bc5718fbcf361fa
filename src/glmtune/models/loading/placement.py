"""Where a network's weights live. Here they are whole, in one process; the engines have the other ways."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

from glmtune.models.network import Network
from glmtune.weights.mapped import copy_by_tiles
from glmtune.weights.writing import Pending, write_tensors

Result = TypeVar("Result")


class Placement:
    """With several processes, all must make the same calls in the same order."""

    gradient_factor = 1
    """What the loss is multiplied by, to make up for an engine that averages over the replicas."""

    def allocate(self, network: Network, device: torch.device) -> None:
        allocate(network.module, device)

    def adopt_prefix(self, encoder: nn.Module, device: torch.device) -> None:
        """It comes whole, on the CPU, with its starting weights."""
        allocate(encoder, device)

    def own_groups(self, keys_or_values: Tensor) -> Tensor:
        """Those that this process's heads attend to."""
        return keys_or_values

    def local(self, tensor: Tensor) -> Tensor:
        """This process's part of a weight or a gradient, in the same memory."""
        return tensor.detach()

    def whole_shape(self, weight: Tensor) -> Sequence[int]:
        return weight.shape

    def put(self, weight: Tensor, whole: Tensor, local: Tensor | None = None) -> None:
        """Copy this process's part of `whole` into the weight, or into `local`, which is divided as the weight is."""
        copy_by_tiles(weight.detach() if local is None else local, whole)

    def pending(self, weight: Tensor, local: Tensor | None = None) -> Pending:
        """The reverse of `put`."""
        return Pending.of(weight if local is None else local)

    def run(self, forward: Callable[[], Result]) -> Result:
        """Every pass through the layers goes through here. Until the backward pass or `release`, the head works."""
        return forward()

    def release(self) -> None:
        """After passes that have no backward pass."""

    def chunks(self, targets: int, most: int) -> list[int]:
        """How many targets go through the head each time."""
        return [min(most, targets - start) for start in range(0, targets, most)] or [0]

    def sum_gradients(self, weights: Iterable[Tensor]) -> None:
        """Over the processes, after a step's last micro-batch."""

    def counts_towards_the_norm(self, weight: Tensor) -> bool:
        """In one of the processes that hold the same values."""
        return True

    def write(self, tensors: Mapping[str, Pending], folder: Path, stem: str, read_back: bool = False) -> None:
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
