"""Read tensors that are mapped from files, without their pages piling up in resident memory."""

import ctypes
import mmap
import sys
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

_TILE_ELEMENTS = 2**21
_WORTH_RELEASING = 2**18


def row_tiles(tensor: Tensor) -> Iterator[slice]:
    """Yield slices of rows, releasing the file's pages after each. So `tensor` must not have been written to."""
    step = max(_TILE_ELEMENTS * len(tensor) // max(tensor.numel(), 1), 1)
    mapping = _mapping(tensor) if tensor.nbytes >= _WORTH_RELEASING else None
    for start in range(0, len(tensor), step):
        yield slice(start, start + step)
        _release(mapping)


def copy_by_tiles(target: Tensor, source: Tensor) -> None:
    for rows in row_tiles(source) if source.ndim else [...]:
        target[rows] = source[rows]


def release_pages(tensor: Tensor) -> None:
    """Drop the resident pages of the file that a tensor is mapped from. They are read again if they are needed."""
    _release(_mapping(tensor))


def _mapping(tensor: Tensor) -> range | None:
    if sys.platform != "linux":
        return None
    address = tensor.data_ptr()
    with Path("/proc/self/maps").open("rb") as listing:  # Slow to read whole, and new mappings come early.
        for line in listing:
            start, _, rest = line.partition(b"-")
            if address < int(rest[: rest.index(b" ")], 16):
                end, permissions, _, _, inode = rest.split()[:5]
                is_file = inode != b"0" and permissions.endswith(b"p") and int(start, 16) <= address
                return range(int(start, 16), int(end, 16)) if is_file else None
    return None


def _release(mapping: range | None) -> None:
    if mapping:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(mapping.start), ctypes.c_size_t(len(mapping)), mmap.MADV_DONTNEED)
