"""Keep glibc's allocator to the predicted memory. By default, fragmentation adds half as much again."""

import ctypes
import mmap
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from glmtune.core.system.sizes import MIB

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -2, -3, -4
_DEFAULT_TOP_PAD, _DEFAULT_MMAP_MAX = 128 * 1024, 65536
_THREAD_HEAP = 64 * MIB
"""The size of the heaps of any thread but the main one."""
_HEAPS_OF_HUGE_PAGES = 48
_STRICT, _SMALL_BLOCK, _LARGEST_THRESHOLD = 64 * 1024, MIB, 32 * MIB
_POLL_THREAD_SECONDS = 0.02
_GROWTH_WORTH_A_TRIM = 4 * MIB

_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def give_back_free_memory() -> None:
    if _libc:
        _libc.malloc_trim(0)


@contextmanager
def strict() -> Iterator[None]:
    """Return each freed tensor to the system at once, at the cost of page faults."""
    _set_thresholds(_STRICT, 128 * 1024)
    try:
        yield
    finally:
        _set_thresholds(_LARGEST_THRESHOLD, 64 * MIB)  # Where glibc's own adjustment ends up.


@contextmanager
def reusing_small_blocks() -> Iterator[None]:
    """Within `strict`, reuse small blocks, of which loading a model makes thousands."""
    _set_thresholds(_SMALL_BLOCK, 4 * _SMALL_BLOCK)
    try:
        yield
    finally:
        _set_thresholds(_STRICT, 128 * 1024)
        give_back_free_memory()


@contextmanager
def reusing(budget: int) -> Iterator[None]:
    """Within `strict`, reuse freed memory, and trim it when the process passes `budget`."""
    done, process = threading.Event(), psutil.Process()
    pause = _POLL_THREAD_SECONDS / torch.get_num_threads()

    def watch() -> None:
        ceiling = budget
        while _libc and not done.wait(pause):
            if (resident := process.memory_info().rss) <= budget:
                ceiling = budget
            elif resident > ceiling:
                give_back_free_memory()
                ceiling = max(budget, process.memory_info().rss + _GROWTH_WORTH_A_TRIM)

    thread = threading.Thread(target=watch, daemon=True)
    _set_thresholds(_LARGEST_THRESHOLD, 2**31 - 1, top_pad=_THREAD_HEAP, mappings=0)  # The pad keeps empty heaps.
    last = ask_for_huge_pages()
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        if _libc:
            _libc.free(last)
        _set_thresholds(_STRICT, 128 * 1024)
        give_back_free_memory()


def ask_for_huge_pages() -> ctypes.c_void_p | None:
    """Back this thread's next allocations with huge pages. In a VM, a GiB of small pages takes seconds to touch.

    The heap is grown without being touched. Returns its last block, which keeps it from shrinking again.
    """
    if not _libc:
        return None
    _libc.malloc.restype, size = ctypes.c_void_p, ctypes.c_size_t(_THREAD_HEAP - MIB)
    *blocks, last = (ctypes.c_void_p(_libc.malloc(size)) for _ in range(_HEAPS_OF_HUGE_PAGES))
    for block in blocks:
        if block.value:
            _libc.madvise(ctypes.c_void_p(block.value & -mmap.PAGESIZE), size, mmap.MADV_HUGEPAGE)
        _libc.free(block)
    return last


def _set_thresholds(
    own_mapping: int, trim: int, top_pad: int = _DEFAULT_TOP_PAD, mappings: int = _DEFAULT_MMAP_MAX
) -> None:
    if _libc:
        _libc.mallopt(_M_MMAP_THRESHOLD, own_mapping)
        _libc.mallopt(_M_TRIM_THRESHOLD, trim)
        _libc.mallopt(_M_TOP_PAD, top_pad)
        _libc.mallopt(_M_MMAP_MAX, mappings)
