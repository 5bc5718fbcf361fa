"""Keep glibc's allocator to what the plan predicts. Left alone, it holds half as much again in holes."""

import ctypes
import mmap
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from glmtune.core.sizes import MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_DEFAULT_MMAP_MAX = 65536
_STRICT, _LARGEST_THRESHOLD = 64 * 1024, 32 * MIB
_SECONDS_BETWEEN_LOOKS = 0.002
_GROWTH_WORTH_A_TRIM = 4 * MIB
_LARGER_THAN_ANY_HOLE = 256 * MIB

_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def give_back_free_memory() -> None:
    if _libc:
        _libc.malloc_trim(0)


@contextmanager
def strict() -> Iterator[None]:
    """A freed tensor goes straight back to the system, so every new one pays for its pages."""
    _set_thresholds(_STRICT, 128 * 1024)
    try:
        yield
    finally:
        _set_thresholds(_LARGEST_THRESHOLD, 64 * MIB)  # Where glibc's own adjustment ends up.


@contextmanager
def reusing(budget: int) -> Iterator[None]:
    """Inside `strict`. Freed memory is kept for reuse until the process passes `budget`, which it may do briefly."""
    done, process = threading.Event(), psutil.Process()

    def watch() -> None:
        ceiling = budget
        while _libc and not done.wait(_SECONDS_BETWEEN_LOOKS):
            if (resident := process.memory_info().rss) <= budget:
                ceiling = budget
            elif resident > ceiling:
                give_back_free_memory()
                ceiling = max(budget, process.memory_info().rss + _GROWTH_WORTH_A_TRIM)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        with _heap_of_huge_pages(2 * max(budget - process.memory_info().rss, 0)):
            yield
    finally:
        done.set()
        watcher.join()
        _set_thresholds(_STRICT, 128 * 1024)
        give_back_free_memory()


@contextmanager
def _heap_of_huge_pages(size: int) -> Iterator[None]:
    """Every tensor comes from the heap. In a virtual machine, small pages can take seconds a GiB to touch."""
    if not _libc:
        yield
        return
    _set_thresholds(_LARGEST_THRESHOLD, 2**30)
    _libc.mallopt(_M_MMAP_MAX, 0)
    _libc.malloc.restype = ctypes.c_void_p
    # Neither is touched. The second keeps the heap from shrinking, which would lose the advice.
    room, end = (_libc.malloc(ctypes.c_size_t(each)) for each in (size, _LARGER_THAN_ANY_HOLE))
    if room:
        _libc.madvise(ctypes.c_void_p(room - room % mmap.PAGESIZE), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    _libc.free(ctypes.c_void_p(room))
    try:
        yield
    finally:
        _libc.free(ctypes.c_void_p(end))
        _libc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)


def _set_thresholds(own_mapping: int, trim: int) -> None:
    if _libc:
        _libc.mallopt(_M_MMAP_THRESHOLD, own_mapping)
        _libc.mallopt(_M_TRIM_THRESHOLD, trim)
