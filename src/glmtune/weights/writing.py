"""Write safetensors a tensor at a time. The library's writer wants a whole file's tensors in memory at once."""

import json
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from glmtune.core.storage.files import json_text
from glmtune.weights.files import read_tensors
from glmtune.weights.mapped import release_pages, row_tiles

_SHARD_BYTES = 2 * 2**30
_PIECE_BYTES = 16 * 2**20
_DTYPES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.bool: "BOOL"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8"},
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2"},
}


@dataclass(frozen=True)
class DeferredTensor:
    """A tensor that is computed or gathered only when its turn comes."""

    shape: Sequence[int]
    dtype: torch.dtype
    pieces: Callable[[], Iterator[Tensor]]
    """Yields the tensor's values in consecutive pieces, on any device."""
    matrix: Callable[[int], Tensor] | None = None
    """Reads one expert's matrix of a stack, without the others."""

    @classmethod
    def of(cls, tensor: Tensor) -> "DeferredTensor":
        return cls(tensor.shape, tensor.dtype, lambda: iter([tensor.detach()]))

    @classmethod
    def of_mapped(cls, tensor: Tensor) -> "DeferredTensor":
        """A memory-mapped tensor, read by tiles."""
        if not tensor.ndim:
            return cls.of(tensor)

        def matrix(index: int) -> Tensor:
            values = tensor[index].clone()
            release_pages(tensor)
            return values

        def pieces() -> Iterator[Tensor]:
            return (tensor[rows] for rows in row_tiles(tensor))

        return cls(tensor.shape, tensor.dtype, pieces, matrix if tensor.ndim == 3 else None)

    @classmethod
    def of_matrices(cls, shape: Sequence[int], dtype: torch.dtype, matrix: Callable[[int], Tensor]) -> "DeferredTensor":
        """A stack of matrices that are made one at a time."""
        return cls(shape, dtype, lambda: (matrix(index)[None] for index in range(shape[0])), matrix)

    @classmethod
    def stacked(cls, parts: Sequence["DeferredTensor"]) -> "DeferredTensor":
        """Concatenate tensors along their first dimension."""
        shape = sum(part.shape[0] for part in parts), *parts[0].shape[1:]
        return cls(shape, parts[0].dtype, lambda: (piece for part in parts for piece in part.pieces()))

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    def whole(self) -> Tensor:
        return torch.cat([piece.reshape(-1) for piece in self.pieces()]).view(tuple(self.shape))


def write_tensors(tensors: Mapping[str, DeferredTensor], folder: Path, stem: str, read_back: bool = False) -> None:
    """Write safetensors in the mapping's order. Past 2 GiB they go into shards, with an index."""
    shards: list[dict[str, DeferredTensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        # peft reads an adapter from one file only.
        if shards[-1] and size + tensor.nbytes > _SHARD_BYTES and stem != "adapter_model":
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        file = f"{stem}.safetensors" if len(shards) == 1 else f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
        checksums = _write_file(shard, folder / file, read_back)
        if read_back:
            _check_file(shard, checksums, folder / file)
        weight_map |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(t.nbytes for t in tensors.values())}, "weight_map": weight_map}
        (folder / f"{stem}.safetensors.index.json").write_text(json_text(index), encoding="utf-8")


def _write_file(tensors: Mapping[str, DeferredTensor], path: Path, with_checksums: bool) -> dict[str, int]:
    checksums = dict.fromkeys(tensors, 0)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    # Widest first in the file, so that every tensor is aligned for whoever maps it.
    for name, tensor in sorted(tensors.items(), key=lambda entry: -entry[1].dtype.itemsize):
        starts[name], end = end, end + tensor.nbytes
        header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": [*tensor.shape], "data_offsets": [starts[name], end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, tensor in tensors.items():
            start = file.seek(8 + len(text) + starts[name])
            for piece in tensor.pieces():
                for part in _bytes_of(piece, tensor.dtype):
                    file.write(part)
                    checksums[name] = zlib.crc32(part, checksums[name]) if with_checksums else 0
            if file.tell() - start != tensor.nbytes:
                raise ValueError(f"{name} gave {file.tell() - start} bytes, and its shape needs {tensor.nbytes}")
    return checksums


def _check_file(tensors: Mapping[str, DeferredTensor], checksums: Mapping[str, int], path: Path) -> None:
    """Read a written file back through the safetensors library, as other tools will, and compare checksums."""
    found = {}
    for name, tensor in read_tensors([path]):
        checksum = 0
        for rows in row_tiles(tensor) if tensor.ndim else [...]:
            for part in _bytes_of(tensor[rows], tensor.dtype):
                checksum = zlib.crc32(part, checksum)
        found[name] = tensor.shape, checksum
    for name, deferred in tensors.items():
        if found.get(name) != (tuple(deferred.shape), checksums[name]):
            raise OSError(f"{name} does not read back from {path.name} as it was written")


def _bytes_of(tensor: Tensor, dtype: torch.dtype) -> Iterator[memoryview]:
    for part in tensor.reshape(-1).split(_PIECE_BYTES // dtype.itemsize) if tensor.numel() else ():
        yield part.to("cpu", dtype).contiguous().view(torch.uint8).numpy().data
