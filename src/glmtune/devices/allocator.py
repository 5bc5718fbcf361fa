"""Keep glibc's allocator to the predicted memory. By default, fragmentation adds half as much again."""

import ctypes
import mmap
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import torch

from glmtune.core.system.sizes import MIB

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -2, -3, -4
_DEFAULT_TOP_PAD, _DEFAULT_MMAP_MAX = 128 * 1024, 65536
_THREAD_HEAP = 64 * MIB
"""The size of the heaps of any thread but the main one."""
_HEAPS_OF_HUGE_PAGES = 48
_STRICT, _SMALL_BLOCK, _LARGE_BLOCK, _LARGEST_THRESHOLD = 64 * 1024, MIB, 4 * MIB, 32 * MIB
# For one thread. More threads touch new pages faster, so the pause is divided by their number.
_ROOMY_POLL_SECONDS, _TIGHT_POLL_SECONDS, _SHORTEST_POLL_SECONDS = 0.02, 0.004, 0.0005
_TOUCHED_BEFORE_A_TRIM = 48 * MIB
"""What a pass may add between two polls, if the scheduler also keeps the polling thread waiting."""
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
    """Within `strict`, reuse freed memory in huge pages, and trim it soon after the process passes `budget`."""
    with _trimming_past(budget, _ROOMY_POLL_SECONDS, top_pad=_THREAD_HEAP):  # The pad keeps empty heaps.
        last = ask_for_huge_pages()
        try:
            yield
        finally:
            if _libc:
                _libc.free(last)


def reusing_near_the_limit(peak: int, limit: int | None, large_blocks: bool = True) -> AbstractContextManager[None]:
    """Within `strict`, reuse freed memory while the process is below its predicted `peak`, and trim it at once there.

    It has a fraction of `strict`'s page faults, but the process may grow to `peak` even if it needs less.
    Without `large_blocks`, those are still returned at once. That is for when other threads allocate them, as gloo's
    do: trimming cannot shorten another thread's heap.
    """
    # Huge pages would fill the trimmed holes again, and be touched faster than the process can be watched.
    budget = min(peak, limit - _TOUCHED_BEFORE_A_TRIM) if limit else peak
    return _trimming_past(budget, _TIGHT_POLL_SECONDS, large_blocks=large_blocks)


@contextmanager
def _trimming_past(
    budget: int, poll_seconds: float, top_pad: int = _DEFAULT_TOP_PAD, large_blocks: bool = True
) -> Iterator[None]:
    if not _libc:
        yield
        return
    done = threading.Event()
    pause = max(poll_seconds / torch.get_num_threads(), _SHORTEST_POLL_SECONDS)

    def watch(statm: int) -> None:
        def resident() -> int:  # One system call. psutil makes several, and after each it waits for the GIL.
            return int(os.pread(statm, 64, 0).split()[1]) * mmap.PAGESIZE

        ceiling = budget
        while not done.wait(pause):
            if (now := resident()) <= budget:
                ceiling = budget
            elif now > ceiling:
                give_back_free_memory()
                ceiling = max(budget, resident() + _GROWTH_WORTH_A_TRIM)

    with Path("/proc/self/statm").open("rb") as file:
        thread = threading.Thread(target=watch, args=[file.fileno()], daemon=True)
        _set_thresholds(_LARGE_BLOCK, 2**31 - 1, top_pad, mappings=0 if large_blocks else _DEFAULT_MMAP_MAX)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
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
