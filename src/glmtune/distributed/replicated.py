"""DDP: each replica holds all the weights, or with tensor parallelism a group of ranks holds them together."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh

from glmtune.compat.torch import foreach_div_
from glmtune.core.plan import Plan
from glmtune.distributed.context import DistributedContext
from glmtune.distributed.tensor_parallel import ShardSpec, key_value_parts, split_layers
from glmtune.models.loading.placement import Placement, Result
from glmtune.models.network import Network, Slot
from glmtune.weights.mapped import copy_by_tiles
from glmtune.weights.writing import DeferredTensor

BUCKET_BYTES = 16 * 2**20


class DdpPlacement(Placement):
    """The placement for DDP. Gradients are all-reduced once a step, so replicas need not keep pace before that."""

    def __init__(self, world: DistributedContext, plan: Plan) -> None:
        self._world, self._plan, layout = world, plan, plan.layout
        self._ways = layout.tensor_parallel
        self._replica, self._way = divmod(world.rank, self._ways)
        self._mesh = init_device_mesh(
            plan.device.type, (layout.replicas, self._ways), mesh_dim_names=("data", "tensor")
        )
        self._slot_specs: dict[Slot, ShardSpec] = {}
        self._prefix_weights: set[Tensor] = set()
        self._key_value_parts = 1
        # By how many neighbours hold the same part.
        self._copies = {self._ways: self._mesh.get_group("tensor")}

    def allocate(self, network: Network, device: torch.device) -> None:
        if self._ways > 1:
            self._slot_specs = split_layers(network, self._ways, self._mesh["tensor"])
            self._key_value_parts = key_value_parts(network, self._ways)
            if 1 < (copies := self._ways // self._key_value_parts) < self._ways:
                self._copies[copies] = distributed.new_subgroups(copies)[0]
        self._allocate(network, device)

    def adopt_prefix(self, encoder: nn.Module, device: torch.device) -> None:
        self._adopt(encoder, device)
        self._prefix_weights = set(encoder.parameters())

    def own_groups(self, keys_or_values: Tensor) -> Tensor:
        parts = self._key_value_parts
        return keys_or_values.chunk(parts)[self._way * parts // self._ways] if parts > 1 else keys_or_values

    def whole_shape(self, weight: Tensor) -> Sequence[int]:
        spec, shape = self._spec(weight), list(weight.shape)
        if spec.parts > 1:
            shape[spec.dim] *= spec.parts
        return shape

    def put(self, weight: Tensor, whole: Tensor, local: Tensor | None = None) -> None:
        self._world.tick()
        local, spec = self.local(weight) if local is None else local, self._spec(weight)
        if whole.ndim == 0:
            local.copy_(whole)
            return
        sections = spec.part_of(whole, self._way * spec.parts // self._ways) if spec.parts > 1 else [whole]
        row = -self._first_row(weight)
        for section in sections:  # Only rows are ever in sections.
            first, last = max(row, 0), min(row + len(section), len(local))
            if first < last:
                copy_by_tiles(local[first:last], section[first - row : last - row])
            row += len(section)

    def shard_start(self, weight: Tensor) -> int | None:
        self._world.tick()
        return None if self._spec(weight).parts > 1 else self._first_row(weight) * weight.shape[1:].numel()

    def deferred(self, weight: Tensor, local: Tensor | None = None) -> DeferredTensor:
        own, spec = self.local(weight) if local is None else local, self._spec(weight)

        def pieces() -> Iterator[Tensor]:
            self._world.tick()
            if spec.parts == 1:
                yield from self._rows(weight, own)
                return
            part = torch.cat([rows.cpu() for rows in self._rows(weight, own)])
            parts = [torch.empty_like(part) for _ in range(self._ways)]
            distributed.all_gather(parts, part, self._copies[self._ways])
            yield spec.joined(parts[:: self._ways // spec.parts])

        return DeferredTensor(self.whole_shape(weight), own.dtype, pieces)

    def run(self, forward: Callable[[], Result]) -> Result:
        self._world.tick()
        return self._run(forward)

    def write(self, tensors: Mapping[str, DeferredTensor], folder: Path, stem: str, read_back: bool = False) -> None:
        self._world.begin("saving")
        self._world.numbers(f"to save {stem}", 0)
        if self._world.is_main:
            super().write(tensors, folder, stem, read_back)
        else:
            for tensor in tensors.values():
                for _ in tensor.pieces():
                    pass

    def sum_gradients(self, weights: Iterable[Tensor]) -> None:
        gradients = {weight: self.local(weight.grad) for weight in weights if weight.grad is not None}
        if self._plan.layout.replicas > 1 and not self._plan.layout.shards_weights:
            _sum(list(gradients.values()), self._mesh.get_group("data"))
        for copies, group in self._copies.items() if self._ways > 1 else ():
            held = {w: gradient for w, gradient in gradients.items() if self._ways == copies * self._spec(w).parts}
            _sum(list(held.values()), group)
            # Averaging what is equal already keeps a GPU's rounding from driving the copies apart.
            if equal := [gradient for w, gradient in held.items() if not self._spec(w).has_partial_gradient]:
                foreach_div_(equal, copies)

    def counts_towards_the_norm(self, weight: Tensor) -> bool:
        is_first_copy = self._way % (self._ways // self._spec(weight).parts) == 0
        return is_first_copy and (self._replica == 0 or self._plan.layout.shards_weights)

    def _allocate(self, network: Network, device: torch.device) -> None:
        super().allocate(network, device)

    def _adopt(self, encoder: nn.Module, device: torch.device) -> None:
        super().adopt_prefix(encoder, device)

    def _run(self, forward: Callable[[], Result]) -> Result:
        return forward()

    def _first_row(self, weight: Tensor) -> int:
        return 0

    def _rows(self, weight: Tensor, own: Tensor) -> Iterator[Tensor]:
        """Yield the rows of this tensor-parallel part of a weight, gathered from the replicas that hold them."""
        yield own

    def _spec(self, weight: Tensor) -> ShardSpec:
        return (
            ShardSpec(has_partial_gradient=True)
            if weight in self._prefix_weights
            else self._specs.get(weight, ShardSpec())
        )

    @cached_property
    def _specs(self) -> dict[Tensor, ShardSpec]:
        """How each weight is split. It must not be read before allocation, which replaces the weights."""
        return {slot.tensor: spec for slot, spec in self._slot_specs.items()}


def _sum(tensors: list[Tensor], group: distributed.ProcessGroup) -> None:
    """All-reduce tensors in place, the small ones in buckets."""
    buckets: list[list[Tensor]] = []
    size = BUCKET_BYTES
    for tensor in tensors:
        size += tensor.nbytes
        if size > BUCKET_BYTES or not buckets:
            buckets.append([])
            size = tensor.nbytes
        buckets[-1].append(tensor)
    for bucket in buckets:
        flat = torch.cat([tensor.flatten() for tensor in bucket]) if len(bucket) > 1 else bucket[0]
        distributed.all_reduce(flat, group=group)
        for tensor, summed in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True) if bucket[1:] else ():
            tensor.copy_(summed.view_as(tensor))
