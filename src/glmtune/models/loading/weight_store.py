"""Where a model's base weights come from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from glmtune.core.plan import Plan
from glmtune.models.family import Family
from glmtune.models.loading.loader import fill
from glmtune.models.loading.placement import Placement
from glmtune.models.loading.streamed import (
    StreamedRows,
    check_cache_room,
    deferred_weight,
    streamed_matrices,
    streaming_needs,
)
from glmtune.models.network import LayerWeights, Network
from glmtune.weights.lazy import LazyTensor
from glmtune.weights.quantization.layers import PackedMatrix
from glmtune.weights.streaming.fetcher import FakeRows, Fetcher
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


@dataclass(frozen=True)
class StreamedWeights(WeightStore):
    """The network's streamed matrices stay in files or in host memory, and are fetched for each pass."""

    family: Family
    plan: Plan
    needs_probe = True

    def load_into(self, network: Network, placement: Placement, device: torch.device) -> None:
        family, original, plan = self.family, self.family.original, self.plan
        assert original.folder.weight_files  # Downloads them, so that the count is exact.
        check_cache_room(streaming_needs(network, family, plan))
        placement.allocate(network, device)
        network.device = device
        matrices, rows = streamed_matrices(network), StreamedRows(original, plan)
        if original is family:
            fill(family, network.slots, placement, rows.put)
        else:
            fill(family, network.slots, placement, lambda *_: None)
            for _, tensors in original.stored_tensors(network.slots.keys()):
                for name, tensor in tensors:
                    if name in matrices:
                        rows.put(name, network.slots[name], tensor)
        stored = {matrix: rows.of(matrix) for matrix in matrices.values()}
        fetcher = Fetcher(stored, device, one_thread=plan.concurrency == 1)
        network.layer_weights = _FetchedLayers(fetcher)


@dataclass(frozen=True)
class _FetchedLayers(LayerWeights):
    fetcher: Fetcher

    def holding(self, layer: int, following: int | None) -> AbstractContextManager[None]:
        return self.fetcher.holding(layer, following)


class FakeWeights(WeightStore):
    """Shapes without values, for a dry run under FakeTensorMode. They are on the CPU, whatever the plan's device."""

    has_values = False

    def load_into(self, network: Network, placement: Placement, device: torch.device) -> None:
        placement.allocate(network, network.device)
        for matrix in streamed_matrices(network).values():
            matrix.source = FakeRows(matrix)


class _BorrowedWeights(WeightStore):
    @abstractmethod
    def tensor(self, name: str, attribute: str, device: torch.device) -> Tensor:
        """The tensor for the slot `name`. A packed matrix has two, told apart by `attribute`."""

    def load_into(self, network: Network, placement: Placement, device: torch.device) -> None:
        found: dict[Tensor, Tensor] = {}
        streamed = streamed_matrices(network)
        for name, slot in network.slots.items():
            if name in streamed:
                continue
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
        slot = self.base.slots[name]
        if isinstance(slot.owner, PackedMatrix) and slot.owner.is_streamed:  # This adapter needs it resident.
            return deferred_weight(slot).whole()
        return getattr(slot.owner, attribute)

    def load_into(self, network: Network, placement: Placement, device: torch.device) -> None:
        super().load_into(network, placement, device)
        shared, network.layer_weights = streamed_matrices(self.base), self.base.layer_weights
        for name, matrix in streamed_matrices(network).items():
            matrix.source = shared[name].source


@dataclass(frozen=True)
class LazyWeights(_BorrowedWeights):
    """Read from the checkpoint each time that an operation needs them."""

    weights: Mapping[str, DeferredTensor]

    def tensor(self, name: str, attribute: str, device: torch.device) -> Tensor:
        return LazyTensor(self.weights[name], device)
