"""A memory-mapped file whose pages do not pile up in the process."""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

BLOCK = 2**22
_KEPT_WHOLE = 2**24
_READS_BETWEEN_RELEASES = 128


class MappedFile:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self.size = file.seek(0, 2)
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if self.size else b""
        self._reads = 0

    def read(self, start: int, size: int) -> bytes:
        data = self._map[start : start + size]
        self._reads += 1 + _READS_BETWEEN_RELEASES * size // BLOCK
        if self._reads >= _READS_BETWEEN_RELEASES:
            self._release()
        return data

    def blocks(self) -> Iterator[bytes]:
        return (self.read(start, BLOCK) for start in range(0, self.size, BLOCK))

    def view(self, dtype: DTypeLike, start: int = 0, count: int = -1) -> NDArray[Any]:
        return np.frombuffer(self._map, dtype, count, start)

    def _release(self) -> None:
        """Drop mapped pages, which count as process memory. The page cache keeps them."""
        self._reads = 0
        if self.size > _KEPT_WHOLE and isinstance(self._map, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)
