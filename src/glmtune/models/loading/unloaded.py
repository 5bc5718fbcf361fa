"""A model's weights as training sees them, read from the files a tile at a time and never kept."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from glmtune.core.plan import Plan
from glmtune.models.family import Family
from glmtune.models.loading.loader import fill, pack_frozen_weights, set_dtypes, stored_row_scaling
from glmtune.models.loading.placement import Placement
from glmtune.models.network import Slot
from glmtune.weights.files import read_tensors
from glmtune.weights.joined import JoinedTensor
from glmtune.weights.located import read_copy
from glmtune.weights.mapped import row_tiles
from glmtune.weights.quantization.codecs import Codec
from glmtune.weights.quantization.layers import PackedExperts, PackedMatrix
from glmtune.weights.quantization.small_floats import SmallFloats
from glmtune.weights.quantization.tensor import QuantizedTensor, packed_as
from glmtune.weights.writing import DeferredTensor, write_tensors

_PLAN = Plan(torch.device("cpu"), torch.float32, 1, 1)


class _OnDisk(Placement):
    """A placement that copies nothing: it notes the memory-mapped tensor that belongs to each weight."""

    def __init__(self, scratch: Path | None) -> None:
        """`scratch` is a folder for the tensors of files that cannot be memory-mapped."""
        self._scratch = scratch
        self.stored: dict[Tensor, Tensor] = {}
        self.joined: dict[Tensor, DeferredTensor] = {}

    def put(self, weight: Tensor, whole: Tensor, local: Tensor | None = None) -> None:
        self.stored[weight] = _moved_to_disk(DeferredTensor.of_mapped(whole), self._scratch) if self._scratch else whole

    def put_joined(self, weight: Tensor, whole: JoinedTensor) -> None:
        if self._scratch:
            self.stored[weight] = _moved_to_disk(whole.deferred(), self._scratch)
        else:
            self.joined[weight] = whole.deferred()


def unloaded_weights(family: Family, quantization: str | None, scratch: Path) -> dict[str, DeferredTensor]:
    """A checked checkpoint's tensors by the network's names, read on demand. Quantized ones are dequantized."""
    slots = _slots(family, stored_row_scaling(family))
    on_disk = _OnDisk(scratch if family.unstreamed_bytes(slots.keys()) else None)
    fill(family, slots, on_disk)
    stored, weights = on_disk.stored, {}
    for name, slot in _slots(family, quantization).items():
        place, owner = slots[name].tensor, slots[name].owner
        weight = on_disk.joined.get(place) or _read_plainly(stored[place])
        is_rounded = isinstance(slot.owner, PackedMatrix) and not isinstance(slot.owner.codec, SmallFloats)
        if isinstance(owner, PackedMatrix):
            weight = _unpacked(stored[place], stored[owner.scales], owner)
        elif is_rounded and isinstance(slot.owner, PackedExperts):
            weight = _rounded_experts(weight, slot.owner.codec, slot.owner.transposed)
        elif is_rounded and isinstance(slot.owner, PackedMatrix):
            weight = _rounded(weight, slot.owner.codec, slot.transposed)
        weights[name] = weight
    return weights


def _slots(family: Family, quantization: str | None) -> dict[str, Slot]:
    network = family.build(torch.float32)
    set_dtypes(network, set(), torch.float32)
    pack_frozen_weights(network, _PLAN, quantization)
    return network.slots


def _read_plainly(tensor: Tensor) -> DeferredTensor:
    """Not through its mapping, so that a file which changes meanwhile gives an error with its name."""
    if tensor.ndim not in (2, 3) or isinstance(tensor, QuantizedTensor):
        return DeferredTensor.of_mapped(tensor)
    if tensor.ndim == 3:
        return DeferredTensor.of_matrices(tensor.shape, tensor.dtype, lambda index: read_copy(tensor[index]))
    return DeferredTensor(tensor.shape, tensor.dtype, lambda: (read_copy(tensor[rows]) for rows in row_tiles(tensor)))


def _moved_to_disk(tensor: DeferredTensor, scratch: Path) -> Tensor:
    """Write a tensor out and map it. Joined shards and old pickles would otherwise add up to the whole model."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    write_tensors({"tensor": tensor}, folder, "tensor")
    [(_, mapped)] = read_tensors([folder / "tensor.safetensors"])
    return mapped


def _unpacked(values: Tensor, scales: Tensor, matrix: PackedMatrix) -> DeferredTensor:
    def pieces() -> Iterator[Tensor]:
        for rows in row_tiles(values):
            yield matrix.codec.unpack(values[rows], scales[rows], torch.empty(len(values[rows]), matrix.shape[1]))

    return DeferredTensor(matrix.shape, torch.float32, pieces)


def _rounded(weight: DeferredTensor, codec: Codec, transposed: bool) -> DeferredTensor:
    def pieces() -> Iterator[Tensor]:
        # A scale belongs to an output, which GPT-2 stores as a column.
        return (_round(each, codec, transposed) for each in ([weight.whole()] if transposed else weight.pieces()))

    return DeferredTensor(weight.shape, torch.float32, pieces)


def _rounded_experts(weight: DeferredTensor, codec: Codec, transposed: bool) -> DeferredTensor:
    read = weight.matrix
    assert read
    return DeferredTensor.of_matrices(weight.shape, torch.float32, lambda index: _round(read(index), codec, transposed))


def _round(matrix: Tensor, codec: Codec, transposed: bool) -> Tensor:
    """Quantize and dequantize a matrix, or some of its outputs."""
    if transposed:
        return _round(matrix.T, codec, False).T
    rounded = torch.empty(matrix.shape)
    for rows in row_tiles(matrix):
        rounded[rows] = codec.unpack(*packed_as(codec, matrix[rows], rounded.device), rounded[rows])
    return rounded
