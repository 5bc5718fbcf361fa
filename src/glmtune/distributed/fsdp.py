"""FSDP2: each replica holds a run of every weight's rows, and a layer is gathered only while it is computed."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from glmtune.compat.torch import local_shard
from glmtune.distributed.replicated import BUCKET_BYTES, DdpPlacement
from glmtune.models.loading.placement import Result, allocate
from glmtune.models.network import Network


class Root(nn.Module):
    """The root FSDP unit, for the weights outside the layers. They stay gathered, so the loss can use the head."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, work: Callable[[], Result]) -> Result:
        return work()


class FsdpPlacement(DdpPlacement):
    def local(self, tensor: Tensor) -> Tensor:
        return (local_shard(tensor) if isinstance(tensor, DTensor) else tensor).detach()

    def _run(self, forward: Callable[[], Result]) -> Result:
        return self._roots[0](forward)

    def release(self) -> None:
        for root in self._roots:
            root.reshard()

    def _allocate(self, network: Network, device: torch.device) -> None:
        # It warns against changing the hidden states or the prefix in place, which nothing does.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        self.gradient_factor = self._plan.layout.replicas
        allocate(network.module, device, skipped=network.layers)
        for layer in network.layers:  # One at a time, so that the model is never whole.
            allocate(layer, device)
            self._shard(layer)
        self._roots = [self._shard(Root(network.module))]

    def _adopt(self, encoder: nn.Module, device: torch.device) -> None:
        allocate(encoder, device)
        self._roots.append(self._shard(encoder))

    def _shard(self, module: nn.Module) -> Any:
        on_gpu = self._plan.device.type == "cuda"
        policy = CPUOffloadPolicy(pin_memory=on_gpu) if self._plan.layout.offload else OffloadPolicy()
        return fully_shard(module, mesh=self._mesh["data"], offload_policy=policy)

    def _first_row(self, weight: Tensor) -> int:
        return self._replica * self._rows_each(weight) if isinstance(weight, DTensor) else 0

    def _rows_each(self, weight: Tensor) -> int:
        return -(-len(weight) // self._plan.layout.replicas)

    def _rows(self, weight: Tensor, own: Tensor) -> Iterator[Tensor]:
        if not isinstance(weight, DTensor):  # A buffer.
            yield own
            return
        each, row = self._rows_each(weight), weight.shape[1:]
        tile = max(BUCKET_BYTES // (row.numel() * own.itemsize), 1)
        for replica, first in enumerate(range(0, len(weight), each)):
            held = min(each, len(weight) - first)
            for start in range(0, held, tile):
                is_mine = replica == self._replica
                rows = own[start : start + tile] if is_mine else own.new_empty(min(tile, held - start), *row)
                distributed.broadcast(rows, group=self._mesh.get_group("data"), group_src=replica)
                yield rows
