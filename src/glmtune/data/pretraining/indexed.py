"""Megatron's indexed dataset: token ids end to end in PREFIX.bin, and their sequences and documents in PREFIX.idx."""

import logging
import struct
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from glmtune.core.errors import InputError
from glmtune.data.store.mapped_file import MappedFile

log = logging.getLogger(__name__)

_MAGIC, _VERSION = b"MMIDIDX\0\0", 1
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES: dict[int, np.dtype[Any]] = dict(
    enumerate(map(np.dtype, ("u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2")), start=1)
)
_IDS_FOR_16_BITS = 65500


class IndexedDataset:
    def __init__(self, name: str, index: MappedFile, tokens: MappedFile) -> None:
        self.name, self.tokens = name, tokens
        header = index.read(0, _HEADER.size)
        if not _MAGIC.startswith(header[: len(_MAGIC)]):
            self._refuse(".idx", "is not a Megatron index")
        if len(header) < _HEADER.size:
            self._refuse(".idx", "is cut off")
        _, version, code, sequences, boundaries = _HEADER.unpack(header)
        if version != _VERSION or code not in _DTYPES:
            self._refuse(".idx", f"has version {version} and token type {code}, which glmtune does not know")
        size = _HEADER.size + 12 * sequences + 8 * boundaries
        if index.size == size + sequences and index.view("i1", size).any():
            self._refuse(".idx", "holds other media than text")
        if index.size not in (size, size + sequences):
            self._refuse(".idx", f"is cut off or damaged: it has {index.size:,} bytes, and its header says {size:,}")
        self.dtype = _DTYPES[code]
        self.lengths: NDArray[np.int32] = index.view("<i4", _HEADER.size, sequences)
        self.pointers: NDArray[np.int64] = index.view("<i8", _HEADER.size + 4 * sequences, sequences)
        self.boundaries: NDArray[np.int64] = index.view("<i8", _HEADER.size + 12 * sequences, boundaries)
        self._check()

    @classmethod
    def open(cls, prefix: str) -> "IndexedDataset":
        try:
            return cls(prefix, MappedFile(Path(f"{prefix}.idx")), MappedFile(Path(f"{prefix}.bin")))
        except OSError as error:
            raise InputError(
                f"{error.filename or prefix}: {error.strerror}.", "Megatron's data is a .bin and an .idx file together."
            ) from error

    def read(self, sequence: int, start: int = 0, stop: int | None = None) -> NDArray[np.int32]:
        count, width = (int(self.lengths[sequence]) if stop is None else stop) - start, self.dtype.itemsize
        data = self.tokens.read(int(self.pointers[sequence]) + start * width, count * width)
        return np.frombuffer(data, self.dtype).astype(np.int32)

    def _check(self) -> None:
        bounds, width = self.boundaries, self.dtype.itemsize
        if not len(bounds) or bounds[0] != 0 or bounds[-1] != len(self.lengths) or (bounds[1:] < bounds[:-1]).any():
            self._refuse(".idx", "is damaged: its documents do not cover its sequences")
        if (self.lengths < 0).any() or (self.pointers < 0).any() or (self.pointers % width).any():
            self._refuse(".idx", "is damaged: a length or an offset is impossible")
        needed = int((self.pointers.astype(np.uint64) + self.lengths.astype(np.uint64) * width).max(initial=0))
        if needed > self.tokens.size:
            self._refuse(".bin", f"is cut off: it has {self.tokens.size:,} bytes, and its index needs {needed:,}")
        if spare := self.tokens.size - needed:
            log.warning("%s.bin has %d bytes after its last sequence. Is the index its own?", self.name, spare)

    def _refuse(self, suffix: str, cause: str) -> NoReturn:
        raise InputError(f"{self.name}{suffix} {cause}.", "Copy both files again, or make them with glmtune prepare.")


class Writer:
    """Writes the same bytes as Megatron's builder."""

    def __init__(self, tokens: IO[bytes], vocab_size: int) -> None:
        self._tokens, self._code = tokens, 8 if vocab_size < _IDS_FOR_16_BITS else 4
        self._lengths, self._boundaries = array("i"), array("q", [0])
        self.token_count = 0

    @property
    def documents(self) -> int:
        return len(self._boundaries) - 1

    def add(self, ids: NDArray[np.integer], lengths: Sequence[int], one_document: bool = False) -> None:
        """Append concatenated sequences, as one document each or as one in all."""
        self._tokens.write(ids.astype(_DTYPES[self._code]).tobytes())
        before = len(self._lengths)
        self._lengths.extend(lengths)
        self._boundaries.extend([len(self._lengths)] if one_document else range(before + 1, len(self._lengths) + 1))
        self.token_count += len(ids)

    def write_index(self, path: Path) -> None:
        lengths = np.array(self._lengths, dtype="<i4")
        pointers = (np.cumsum(lengths, dtype=np.int64) - lengths) * _DTYPES[self._code].itemsize
        with path.open("wb") as file:
            file.write(_HEADER.pack(_MAGIC, _VERSION, self._code, len(lengths), len(self._boundaries)))
            for part in (lengths, pointers.astype("<i8"), np.array(self._boundaries, dtype="<i8")):
                file.write(part.data)
