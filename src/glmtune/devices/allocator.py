"""Keep glibc's allocator to what the plan predicts. Left alone, it holds half as much again in holes."""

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
"""Any thread but the first has its memory in heaps of this size."""
_HEAPS_OF_HUGE_PAGES = 48
_STRICT, _SMALL_BLOCK, _LARGEST_THRESHOLD = 64 * 1024, MIB, 32 * MIB
_THREAD_SECONDS_BETWEEN_LOOKS = 0.02
_GROWTH_WORTH_A_TRIM = 4 * MIB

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
def reusing_small_blocks() -> Iterator[None]:
    """Inside `strict`, for loading. Its check of the model makes thousands of short-lived ones."""
    _set_thresholds(_SMALL_BLOCK, 4 * _SMALL_BLOCK)
    try:
        yield
    finally:
        _set_thresholds(_STRICT, 128 * 1024)
        give_back_free_memory()


@contextmanager
def reusing(budget: int) -> Iterator[None]:
    """Inside `strict`. Freed memory is kept for reuse until the process passes `budget`, which it may do briefly."""
    done, process = threading.Event(), psutil.Process()
    pause = _THREAD_SECONDS_BETWEEN_LOOKS / torch.get_num_threads()

    def watch() -> None:
        ceiling = budget
        while _libc and not done.wait(pause):
            if (resident := process.memory_info().rss) <= budget:
                ceiling = budget
            elif resident > ceiling:
                give_back_free_memory()
                ceiling = max(budget, process.memory_info().rss + _GROWTH_WORTH_A_TRIM)

    callback = threading.Thread(target=watch, daemon=True)
    _set_thresholds(_LARGEST_THRESHOLD, 2**31 - 1, top_pad=_THREAD_HEAP, mappings=0)  # The pad keeps empty heaps.
    last = ask_for_huge_pages()
    callback.start()
    try:
        yield
    finally:
        done.set()
        callback.join()
        if _libc:
            _libc.free(last)
        _set_thresholds(_STRICT, 128 * 1024)
        give_back_free_memory()


def ask_for_huge_pages() -> ctypes.c_void_p | None:
    """For what this thread allocates next. In a virtual machine, a GiB of small pages can take seconds to touch.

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
