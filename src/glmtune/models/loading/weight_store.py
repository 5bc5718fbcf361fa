"""Where a model's base weights come from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from glmtune.models.family import Family
from glmtune.models.loading.loader import fill
from glmtune.models.loading.placement import Placement
from glmtune.models.network import Network
from glmtune.weights.lazy import LazyTensor
from glmtune.weights.quantization.layers import PackedMatrix
from glmtune.weights.writing import DeferredTensor


class WeightStore(ABC):
    """Gives a network on the meta device a tensor for each of its slots, and memory for its other weights."""

    has_values = True
    needs_probe = False
    """Whether the family must still check that our forward pass reproduces the model's own on these weights."""

    @abstractmethod
    def load_into(self, network: Network, placement: Placement, device: torch.device) -> None: ...


@dataclass(frozen=True)
class ResidentWeights(WeightStore):
    """Copied from the checkpoint into the model's own memory, and quantized on the way where the network asks."""

    family: Family
    needs_probe = True

    def load_into(self, network: Network, placement: Placement, device: torch.device) -> None:
        placement.allocate(network, device)
        network.device = device
        fill(self.family, network.slots, placement)


class FakeWeights(WeightStore):
    """Shapes without values, for a dry run under FakeTensorMode. They are on the CPU, whatever the plan's device."""

    has_values = False

    def load_into(self, network: Network, placement: Placement, device: torch.device) -> None:
        placement.allocate(network, network.device)


class _BorrowedWeights(WeightStore):
    @abstractmethod
    def tensor(self, name: str, attribute: str, device: torch.device) -> Tensor:
        """The tensor for the slot `name`. A packed matrix has two, told apart by `attribute`."""

    def load_into(self, network: Network, placement: Placement, device: torch.device) -> None:
        found: dict[Tensor, Tensor] = {}
        for name, slot in network.slots.items():
            for attribute in ("values", "scales") if isinstance(slot.owner, PackedMatrix) else (slot.attribute,):
                place, tensor = getattr(slot.owner, attribute), self.tensor(name, attribute, device).detach()
                if tensor.ndim < 2 and attribute != "scales":
                    tensor = tensor.to(place.dtype, copy=True)  # An adapter may bring biases of its own.
                found[place] = nn.Parameter(tensor, False) if isinstance(place, nn.Parameter) else tensor
        for owner in network.module.modules():  # Not only the slots' owners: a head may be tied to the embedding.
            for attribute, place in (*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False)):
                if place in found:
                    setattr(owner, attribute, found[place])
        placement.allocate(network, device)
        network.device = device


@dataclass(frozen=True)
class SharedWeights(_BorrowedWeights):
    """The very tensors of a loaded base model, so that many adapters cost one copy of it."""

    base: Network

    def tensor(self, name: str, attribute: str, device: torch.device) -> Tensor:
        return getattr(self.base.slots[name].owner, attribute)


@dataclass(frozen=True)
class LazyWeights(_BorrowedWeights):
    """Read from the checkpoint each time that an operation needs them."""

    weights: Mapping[str, DeferredTensor]

    def tensor(self, name: str, attribute: str, device: torch.device) -> Tensor:
        return LazyTensor(self.weights[name], device)
