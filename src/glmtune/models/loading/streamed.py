"""Leave a network's streamed matrices in the checkpoint's files, in the cache or in host memory, and count the cost."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from glmtune.core.errors import InputError
from glmtune.core.plan import Plan
from glmtune.core.system.sizes import show_size
from glmtune.models.family import Family
from glmtune.models.loading.loader import stored_row_scaling
from glmtune.models.network import Network, Slot
from glmtune.weights.joined import JoinedTensor, StoredTensor
from glmtune.weights.located import locate
from glmtune.weights.mapped import release_pages, row_tiles
from glmtune.weights.quantization.codecs import HalfPrecisionCodec, Packed
from glmtune.weights.quantization.layers import PackedExperts, PackedMatrix
from glmtune.weights.quantization.small_floats import MicroscaledFloat4, SmallFloats
from glmtune.weights.quantization.tensor import QuantizedTensor, packed_as, stored_codec
from glmtune.weights.streaming.cache import OTHER_FOLDER, WeightCache, cache_root
from glmtune.weights.streaming.fetcher import Stored, buffer_layout
from glmtune.weights.streaming.rows import STAGING_BYTES, StoredRows
from glmtune.weights.writing import DeferredTensor


@dataclass(frozen=True)
class StreamingNeeds:
    """What one process's streamed weights take, in bytes."""

    layer_bytes: tuple[int, ...]
    """Each streamed layer's matrices, as they are fetched."""
    embedding_bytes: int
    device_buffers: int
    """Held for as long as the model is. A dry run does not see them."""
    host_bytes: int
    """Pinned memory beside a GPU: the weights themselves, or the buffers that they pass through."""
    cache_bytes: int
    cache_bytes_to_write: int
    cache_folder: Path


def streamed_matrices(network: Network) -> dict[str, PackedMatrix]:
    owners = ((name, slot.owner) for name, slot in network.slots.items())
    return {name: owner for name, owner in owners if isinstance(owner, PackedMatrix) and owner.is_streamed}


def streaming_needs(network: Network, family: Family, plan: Plan) -> StreamingNeeds:
    """Count without loading, or from config.json alone. `plan` may stream less than the network was built to."""
    streaming, family = plan.streaming, family.original
    assert streaming
    matrices = {
        name: matrix
        for name, matrix in streamed_matrices(network).items()
        if (streaming.embeddings if matrix.layer is None else matrix.layer < streaming.layers)
    }
    sizes: Counter[int | None] = Counter()
    for matrix in matrices.values():
        sizes[matrix.layer] += matrix.values.nbytes + matrix.scales.nbytes
    cached = _cached_bytes(network, family, matrices) if streaming.source == "disk" else {}
    cache = _cache_of(family) if any(cached.values()) and family.folder.has_weights_here else None
    to_write = (size for name, size in cached.items() if not (cache and cache.has(_key(name, matrices[name], plan))))
    copiers = streaming.whole_layers + (streaming.embeddings or not streaming.whole_layers)
    staging = copiers * STAGING_BYTES if plan.device.type == "cuda" else 0
    return StreamingNeeds(
        layer_bytes=tuple(sizes[layer] for layer in range(streaming.layers)),
        embedding_bytes=sizes[None],
        device_buffers=sum(buffer_layout(matrices.values())[0]) if streaming.whole_layers else 0,
        host_bytes=sizes.total() if streaming.source == "host" else staging,
        cache_bytes=sum(cached.values()),
        cache_bytes_to_write=sum(to_write),
        cache_folder=cache_root(),
    )


def check_cache_room(needs: StreamingNeeds) -> None:
    folder, needed = needs.cache_folder.absolute(), needs.cache_bytes_to_write
    if needed and needed > (free := shutil.disk_usage(next(filter(Path.exists, (folder, *folder.parents)))).free):
        raise InputError(
            f"The streamed weights need {show_size(needed)} in {folder}, and its disk has room for {show_size(free)}.",
            OTHER_FOLDER,
        )


class StreamedRows:
    """Takes each streamed matrix as the checkpoint yields it, and notes where its rows can be fetched from."""

    def __init__(self, family: Family, plan: Plan) -> None:
        self._family, self._plan = family, plan
        self._in_memory = bool(plan.streaming and plan.streaming.source == "host")
        self._found: dict[tuple[PackedMatrix, str], StoredRows] = {}

    def of(self, matrix: PackedMatrix) -> Stored:
        return self._found[matrix, "values"], self._found.get((matrix, "scales"), StoredRows([]))

    def put(self, name: str, slot: Slot, tensor: StoredTensor) -> None:
        matrix = slot.owner
        assert isinstance(matrix, PackedMatrix)
        runs = partial(_runs_of_rows, slot, tensor)
        if stored_row_scaling(self._family) and not isinstance(matrix.codec, HalfPrecisionCodec):
            # The files have the packed values and scales, each under a name of its own.
            like, none = slot.tensor, slot.tensor[:, None][:, :0]
            key = _key(name, matrix, self._plan)
            self._found[matrix, slot.attribute] = (
                self._in_place(runs()) or self._copied(key, (like, none), lambda: _tiles(runs(), _as_it_is))[0]
            )
            return
        values, scales = (self._in_place(_stored_as(matrix, run)[index] for run in runs()) for index in (0, 1))
        if not values or (not scales and matrix.scales.numel()):
            like_both = matrix.values[:, :0] if values else matrix.values, matrix.scales
            pack = partial(_packed, matrix, self._plan.device)
            copied = self._copied(_key(name, matrix, self._plan), like_both, lambda: _tiles(runs(), pack))
            values, scales = values or copied[0], copied[1]
        self._found[matrix, "values"], self._found[matrix, "scales"] = values, scales or StoredRows([])

    def _in_place(self, runs: Iterable[Tensor | None]) -> StoredRows | None:
        parts = []
        for run in runs:
            if self._in_memory or run is None or (part := locate(run)) is None:
                return None
            parts.append(part)
        return StoredRows(parts)

    def _copied(self, key: str, like: Packed, tiles: Callable[[], Iterable[Packed]]) -> Stored:
        if not self._in_memory:
            return self._cache.rows(key, like, tiles)
        pinned, first = self._plan.device.type == "cuda", 0
        values, scales = (StoredRows.in_memory(each, pinned) if each.numel() else StoredRows([]) for each in like)
        for tile in tiles():
            for rows, tensor in zip((values, scales), tile, strict=True):
                if rows.parts:
                    rows.write(first, tensor)
            first += len(tile[0])
        return values, scales

    @cached_property
    def _cache(self) -> WeightCache:
        return _cache_of(self._family)


def deferred_weight(slot: Slot) -> DeferredTensor:
    """A streamed matrix as the weight that it replaced, to be read when it is saved."""
    matrix = slot.owner
    assert isinstance(matrix, PackedMatrix)
    if isinstance(matrix, PackedExperts):
        return DeferredTensor.of_matrices(matrix.stored_shape, matrix.dtype, lambda index: matrix[index].clone())
    if slot.transposed:
        return DeferredTensor(matrix.shape[::-1], matrix.dtype, lambda: iter([matrix.unpacked().T]))
    return DeferredTensor(matrix.shape, matrix.dtype, lambda: (tile.clone() for _, tile in matrix.tiles()))


def _runs_of_rows(slot: Slot, tensor: StoredTensor) -> Iterator[Tensor]:
    """The stored tensor as consecutive [outputs, inputs] runs of the packed matrix: views, wherever that can be."""
    transposed = slot.owner.transposed if isinstance(slot.owner, PackedExperts) else slot.transposed
    parts: Iterable[Tensor] = tensor.parts if isinstance(tensor, JoinedTensor) else [tensor.detach()]
    if isinstance(tensor, JoinedTensor) and transposed:
        if len(tensor.shape) == 2:
            parts = [tensor.deferred().whole()]
        elif tensor.is_stack and len(tensor.parts) > tensor.shape[0]:
            parts = map(tensor.matrix, range(tensor.shape[0]))
    for part in parts:
        for matrix in part.unbind() if part.ndim == 3 else [part]:
            yield matrix.T if transposed else matrix


def _stored_as(matrix: PackedMatrix, run: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """The values and the scales of a run, each only if the checkpoint has it in the matrix's format."""
    if isinstance(matrix.codec, HalfPrecisionCodec):
        return run, None
    if not isinstance(run, QuantizedTensor) or stored_codec(run) != matrix.codec:
        return None, None
    blocks = run.blocks
    scales = blocks.scales[blocks.first_row : blocks.first_row + len(run)]
    return blocks.values.view(matrix.values.dtype), scales if isinstance(matrix.codec, MicroscaledFloat4) else None


def _tiles(runs: Iterable[Tensor], pack: Callable[[Tensor], Packed]) -> Iterator[Packed]:
    for run in runs:
        for rows in row_tiles(run):
            yield pack(run[rows])
        release_pages(run)


def _as_it_is(rows: Tensor) -> Packed:
    return rows, rows.new_empty(len(rows), 0)


def _packed(matrix: PackedMatrix, device: torch.device, rows: Tensor) -> Packed:
    if isinstance(matrix.codec, HalfPrecisionCodec):
        return _as_it_is(rows.dequantized() if isinstance(rows, QuantizedTensor) else rows)
    values, scales = packed_as(
        matrix.codec, rows, torch.device("cpu") if stored_codec(rows) == matrix.codec else device
    )
    return values.view(matrix.values.dtype), scales


def _cached_bytes(network: Network, family: Family, matrices: dict[str, PackedMatrix]) -> dict[str, int]:
    """What `StreamedRows` will put in the cache for each matrix."""
    is_mapped, sizes = not family.unstreamed_bytes(network.slots.keys()), {}
    for name, matrix in matrices.items():
        codec, sizes[name] = matrix.codec, matrix.values.nbytes + matrix.scales.nbytes
        if is_mapped and (isinstance(codec, HalfPrecisionCodec | MicroscaledFloat4) or stored_row_scaling(family)):
            sizes[name] = 0
        elif is_mapped and isinstance(codec, SmallFloats):
            sizes[name] = matrix.scales.nbytes
    return sizes


def _cache_of(family: Family) -> WeightCache:
    return WeightCache(family.folder.weight_files, family.folder.config)


def _key(name: str, matrix: PackedMatrix, plan: Plan) -> str:
    """The device is part of it, since a quantizer's kernels need not round alike on each."""
    return f"{name} {type(matrix.codec).__name__} {matrix.values.dtype} {list(matrix.values.shape)} {plan.device.type}"
