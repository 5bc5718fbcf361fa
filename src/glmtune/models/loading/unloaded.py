"""A model's weights as training sees them, read from the files a tile at a time and never kept."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from glmtune.core.plan import Plan
from glmtune.models.family import Family
from glmtune.models.loading.loader import fill, pack_frozen_weights, set_dtypes
from glmtune.models.loading.placement import Placement
from glmtune.models.network import Slot
from glmtune.weights.files import read_tensors
from glmtune.weights.mapped import row_tiles
from glmtune.weights.quantization.codecs import Codec
from glmtune.weights.quantization.layers import PackedMatrix
from glmtune.weights.writing import DeferredTensor, write_tensors

_PLAN = Plan(torch.device("cpu"), torch.float32, 1, 1)


class _OnDisk(Placement):
    """A placement that copies nothing: it notes the memory-mapped tensor that belongs to each weight."""

    def __init__(self, scratch: Path | None) -> None:
        """`scratch` is a folder for the tensors of files that cannot be memory-mapped."""
        self._scratch = scratch
        self.stored: dict[Tensor, Tensor] = {}

    def put(self, weight: Tensor, whole: Tensor, local: Tensor | None = None) -> None:
        self.stored[weight] = _moved_to_disk(whole, self._scratch) if self._scratch else whole


def unloaded_weights(family: Family, quantization: str | None, scratch: Path) -> dict[str, DeferredTensor]:
    """A checked checkpoint's tensors by the network's names, read on demand. Quantized ones are dequantized."""
    slots = _slots(family, family.architecture.stored_quantization)
    on_disk = _OnDisk(scratch if family.unstreamed_bytes(slots.keys()) else None)
    fill(family, slots, on_disk)
    stored, weights = on_disk.stored, {}
    for name, slot in _slots(family, quantization).items():
        tensor, owner = stored[slots[name].tensor], slots[name].owner
        if isinstance(owner, PackedMatrix):
            weights[name] = _unpacked(tensor, stored[owner.scales], owner)
        elif isinstance(slot.owner, PackedMatrix):
            weights[name] = _rounded(tensor, slot.owner.codec, slot.transposed)
        else:
            weights[name] = _as_stored(tensor)
    return weights


def _slots(family: Family, quantization: str | None) -> dict[str, Slot]:
    network = family.build(torch.float32)
    set_dtypes(network, set(), torch.float32)
    pack_frozen_weights(network, _PLAN, quantization)
    return network.slots


def _moved_to_disk(tensor: Tensor, scratch: Path) -> Tensor:
    """Write a tensor out and map it. Joined shards and old pickles would otherwise add up to the whole model."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    write_tensors({"tensor": _as_stored(tensor)}, folder, "tensor")
    [(_, mapped)] = read_tensors([folder / "tensor.safetensors"])
    return mapped


def _as_stored(tensor: Tensor) -> DeferredTensor:
    if not tensor.ndim:
        return DeferredTensor.of(tensor)
    return DeferredTensor(tensor.shape, tensor.dtype, lambda: (tensor[rows] for rows in row_tiles(tensor)))


def _unpacked(values: Tensor, scales: Tensor, matrix: PackedMatrix) -> DeferredTensor:
    def pieces() -> Iterator[Tensor]:
        for rows in row_tiles(values):
            yield matrix.codec.unpack(values[rows], scales[rows], torch.empty(len(values[rows]), matrix.shape[1]))

    return DeferredTensor(matrix.shape, torch.float32, pieces)


def _rounded(weight: Tensor, codec: Codec, transposed: bool) -> DeferredTensor:
    def tiles(matrix: Tensor) -> Iterator[Tensor]:
        for rows in row_tiles(matrix):
            yield codec.unpack(*codec.pack(matrix[rows]), torch.empty(matrix[rows].shape))

    def pieces() -> Iterator[Tensor]:
        # A scale belongs to an output, which GPT-2 stores as a column.
        return iter([torch.cat(list(tiles(weight.T))).T]) if transposed else tiles(weight)

    return DeferredTensor(weight.shape, torch.float32, pieces)
