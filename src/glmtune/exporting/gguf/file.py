"""Write a GGUF file's tensors a few rows at a time, and read them back in the same way.

The `gguf` package writes the header and rounds the values. Its own writer of tensors wants each one whole, and a stack
of experts can be larger than the memory.
"""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from glmtune.core.errors import RunError
from glmtune.core.system.extras import import_extra
from glmtune.exporting.gguf.conversion import Setting
from glmtune.exporting.gguf.tensors import Target
from glmtune.weights.writing import DeferredTensor

_TILE_VALUES = 2**20
_BLOCK = 32
"""How many values of a row share a scale in q8_0 and q4_0."""
# Rounding a router changes its choices, and llama.cpp's convolution takes only float32.
_ALWAYS_FLOAT32 = ("ffn_gate_inp.weight", "indexer.proj.weight", "ssm_conv1d.weight")
_EMBEDDINGS = ("token_embd.weight", "output.weight", "per_layer_token_embd.weight")


def gguf_package() -> Any:
    return import_extra("gguf", "gguf", "--format gguf")


@dataclass
class _Stored:
    """A tensor's place in the file."""

    target: Target
    shape: tuple[int, ...]
    type: str
    start: int = 0
    """In bytes, from the end of the header."""
    written: int = 0
    checksum: int = 0

    def __post_init__(self) -> None:
        self.ggml_type = gguf_package().GGMLQuantizationType[self.type.upper()]
        values, size = gguf_package().GGML_QUANT_SIZES[self.ggml_type]
        self.rows, self.row_bytes = math.prod(self.shape[:-1]), self.shape[-1] // values * size
        self.nbytes = self.rows * self.row_bytes
        self.tile_rows = max(_TILE_VALUES // self.shape[-1], 1)


class GgufFile:
    """The tensors of one file, with their types and places."""

    def __init__(self, weights: Mapping[str, DeferredTensor], targets: Mapping[str, list[Target]], type: str) -> None:
        """`targets` says where each of `weights` goes, and `type` is that of the matrices."""
        self._weights, self._type = weights, type
        self._stored = {name: [self._place(weights[name], target) for target in targets[name]] for name in weights}
        self._all = [stored for each in self._stored.values() for stored in each]
        self.nbytes = 0
        for stored in self._all:
            stored.start, self.nbytes = self.nbytes, _aligned(self.nbytes + stored.nbytes)
        self._path, self._header_bytes = Path(), 0

    @property
    def not_in_blocks(self) -> list[str]:
        """The tensors that are in f16 because a quantized type's blocks do not divide their rows."""
        return [stored.target.name for stored in self._all if stored.type == "f16" != self._type]

    def write(self, path: Path, architecture: str, settings: Mapping[str, Setting]) -> None:
        """Write the file, and check that its bytes read back."""
        self._write_header(path, architecture, settings)
        self._path, self._header_bytes = path, _aligned(path.stat().st_size)
        with path.open("r+b") as file:
            for name, weight in self._weights.items():
                for part in _parts(weight, self._stored[name]):
                    for stored in self._stored[name]:
                        self._append(file, stored, stored.target.arranged(part.to("cpu", torch.float32)))
            file.truncate(self._header_bytes + self.nbytes)
        for stored in self._all:
            checksum = 0
            for first in range(0, stored.rows, stored.tile_rows):
                checksum = zlib.crc32(self._bytes(stored, first, stored.tile_rows).data, checksum)
            if (stored.written, stored.checksum) != (stored.nbytes, checksum):
                raise OSError(f"{stored.target.name} does not read back from {path.name} as it was written")

    def read_back(self) -> dict[str, DeferredTensor]:
        """Return the written values in float32, under the network's names and in its order."""
        return {name: self._restored(weight, self._stored[name]) for name, weight in self._weights.items()}

    def _place(self, weight: DeferredTensor, target: Target) -> _Stored:
        stack = weight.shape[: _is_stack(weight)]
        shape = (*stack, *target.arranged(torch.empty(tuple(weight.shape[len(stack) :]), device="meta")).shape)
        if len(shape) == 1 or target.name.endswith(_ALWAYS_FLOAT32):
            return _Stored(target, shape, "f32")
        if not self._type.startswith("q"):
            return _Stored(target, shape, self._type)
        # As llama-quantize does, keep more bits where four would hurt most.
        return _Stored(
            target, shape, "f16" if shape[-1] % _BLOCK else "q8_0" if target.name in _EMBEDDINGS else self._type
        )

    def _write_header(self, path: Path, architecture: str, settings: Mapping[str, Setting]) -> None:
        gguf = gguf_package()
        writer, types = gguf.GGUFWriter(path, architecture), gguf.GGUFValueType
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if self._type == "f32" else f"MOSTLY_{self._type.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in settings.items():
            kind = types.UINT32 if type(value) is int else types.get_type(value)
            writer.add_key_value(key, value, kind, types.get_type(value[0]) if isinstance(value, list) else None)
        for stored in self._all:
            writer.add_tensor_info(stored.target.name, stored.shape, np.float32, stored.nbytes, stored.ggml_type)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()

    def _append(self, file: BinaryIO, stored: _Stored, values: Tensor) -> None:
        file.seek(self._header_bytes + stored.start + stored.written)
        for tile in values.reshape(-1, values.shape[-1]).split(stored.tile_rows):
            if stored.type == "f16" and (largest := float(tile.abs().max())) > torch.finfo(torch.float16).max:
                cause = f"{stored.target.name} has the value {largest:.3g}, which is too large for f16."
                raise RunError(f"{cause} Nothing was kept.", "Use --gguf-type bf16 or f32.")
            encoded = gguf_package().quantize(tile.contiguous().numpy(), stored.ggml_type)
            stored.written += file.write(encoded.data)
            stored.checksum = zlib.crc32(encoded.data, stored.checksum)

    def _bytes(self, stored: _Stored, first: int, rows: int) -> np.ndarray:
        start, rows = self._header_bytes + stored.start + first * stored.row_bytes, min(rows, stored.rows - first)
        return np.fromfile(self._path, np.uint8, rows * stored.row_bytes, offset=start).reshape(-1, stored.row_bytes)

    def _values(self, stored: _Stored, first: int, rows: int) -> Tensor:
        return torch.from_numpy(gguf_package().dequantize(self._bytes(stored, first, rows), stored.ggml_type))

    def _restored(self, weight: DeferredTensor, places: Sequence[_Stored]) -> DeferredTensor:
        count = weight.shape[0] if _is_stack(weight) else 1

        def matrix(index: int) -> Tensor:
            found = torch.full(tuple(weight.shape[_is_stack(weight) :]), torch.nan)
            for stored in places:
                rows = stored.rows // count
                stored.target.restore(self._values(stored, index * rows, rows), found)
            return found

        def tiles() -> Iterator[Tensor]:
            stored = places[0]
            for first in range(0, stored.rows, stored.tile_rows):
                yield stored.target.change.undo(self._values(stored, first, stored.tile_rows))

        if _is_stack(weight):
            return DeferredTensor.of_matrices(weight.shape, torch.float32, matrix)
        pieces = tiles if _keeps_rows(weight, places) else lambda: iter([matrix(0)])
        return DeferredTensor(weight.shape, torch.float32, pieces)


def _parts(weight: DeferredTensor, places: Sequence[_Stored]) -> Iterator[Tensor]:
    """Yield a weight in the smallest parts that its targets can arrange: experts, tiles of rows, or all of it."""
    if _is_stack(weight):
        return (matrix for piece in weight.pieces() for matrix in piece)
    return weight.pieces() if _keeps_rows(weight, places) else iter([weight.whole()])


def _is_stack(weight: DeferredTensor) -> bool:
    return len(weight.shape) == 3 and weight.shape[1] > 1  # A convolution's kernel is [channels, 1, width].


def _keeps_rows(weight: DeferredTensor, places: Sequence[_Stored]) -> bool:
    return len(weight.shape) == 2 and not any(stored.target.views or stored.target.shape for stored in places)


def _aligned(offset: int) -> int:
    return offset + -offset % gguf_package().GGUF_DEFAULT_ALIGNMENT
