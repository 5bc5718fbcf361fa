"""Measure the memory that this process uses, and what it may use."""

import logging
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from glmtune.core.system.launcher_environment import rank_info
from glmtune.core.system.sizes import MIB, show_size

log = logging.getLogger(__name__)

CUDA_CONTEXT = 768 * MIB
"""What the driver and the libraries take on a GPU, outside torch's allocator. An estimate."""

_SIGN_OF_EARLIER_WORK = 16 * MIB
_POLL_SECONDS = 2.0
# The mount point, the limit's file, the usage's file, and the counters of reclaimable cache.
_CGROUP_2 = "", "memory.max", "memory.current", ("active_file", "inactive_file")
_CGROUP_1 = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")


def peak_bytes(device: torch.device) -> int:
    """The peak of reserved GPU memory, or on a CPU of resident memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Not getrusage: on Linux it includes the peak of whichever process started this one.
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(peak[1]) * 1024 if peak else resident_bytes()


def forget_earlier_peaks() -> None:
    """Reset the peak, so that each job in a program reports its own."""
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    if sys.platform == "linux" and peak_bytes(torch.device("cpu")) > resident_bytes() + _SIGN_OF_EARLIER_WORK:
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def host_room() -> int:
    """Free host memory, within any container's or scheduler's limit."""
    return min([psutil.virtual_memory().available, *cgroup_rooms()])


def gpu_room(device: torch.device) -> int:
    """Free GPU memory, plus what this process already holds."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) + CUDA_CONTEXT


def cgroup_rooms(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> Iterator[int]:
    """Free memory under each limit of this process's cgroups and their ancestors."""
    for line in membership.read_text().splitlines() if membership.is_file() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, use_file, caches = _CGROUP_1 if controllers else _CGROUP_2
        inner = Path(group.lstrip("/"))
        for folder in (root / mount / part for part in (inner, *inner.parents)):
            with suppress(OSError, ValueError):  # A group without a limit says "max".
                limit, used = (int((folder / name).read_text()) for name in (limit_file, use_file))
                counts = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                yield limit - used + sum(int(counts.get(name, 0)) for name in caches)


@contextmanager
def gpu_limit(device: torch.device, limit: int | None) -> Iterator[None]:
    """Make GPU allocations past `limit` fail."""
    if device.type != "cuda" or limit is None:
        yield
        return
    index = torch.cuda.current_device()
    before = torch.cuda.get_per_process_memory_fraction(index)
    total = torch.cuda.get_device_properties(index).total_memory
    torch.cuda.set_per_process_memory_fraction(min(max(limit - CUDA_CONTEXT, 0) / total, before), index)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, index)


@contextmanager
def warning_past(limit: int | None) -> Iterator[None]:
    """Warn, once and soon, if resident memory passes `limit`. Unlike a GPU's allocator, nothing can refuse it."""
    if limit is None:
        yield
        return
    cpu, done, place = torch.device("cpu"), threading.Event(), rank_info()
    earlier = peak_bytes(cpu)  # A peak of the program that calls us is not this job's.

    def watch() -> None:
        is_last = False
        while not is_last:
            is_last = done.wait(_POLL_SECONDS)
            peak = peak_bytes(cpu)
            if (used := peak if peak > earlier else resident_bytes()) > limit:
                log.log(
                    logging.ERROR if place and place.rank else logging.WARNING,  # Other ranks show only errors.
                    "%s has used %s, which is past the --memory-limit of %s. A lower limit gives a smaller plan.",
                    f"Rank {place.rank}" if place else "The job",
                    show_size(used),
                    show_size(limit),
                )
                return

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
