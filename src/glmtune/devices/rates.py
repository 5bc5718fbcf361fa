"""How fast a device is: measured on this CPU, published for a GPU, or assumed where a timing must have no say."""

import math
import mmap
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from time import perf_counter

import torch

from glmtune.core.system.sizes import MIB
from glmtune.devices.gpus import Gpu
from glmtune.ops import matmul

# Fitted to benchmarks/speed.py. The first two are shares of the rate of one large matmul.
_CPU_MATMULS, _CPU_ATTENTION = 0.85, 0.33
_CPU_LAYER_SECONDS = 1e-3
# Assumed shares of the published rates. They have never been checked.
_GPU_MATMULS, _GPU_ATTENTION, _GPU_MEMORY, _GPU_LINKS = 0.7, 0.4, 0.75, 0.6
_GPU_LAYER_SECONDS = 0.5e-3

_PROCESSES_BYTES_A_SECOND = 1e9
"""Between processes on one CPU."""
_UNNAMED_GPU = Gpu("", 0, (8, 0), 150, 35, 900, 32)
_WIDTH, _FEWEST_ROWS, _MOST_ROWS, _SECONDS_OF_A_MATMUL = 1024, 16, 4096, 0.003
_MEASURED_BYTES, _SECONDS_OF_A_RATE = 96 * MIB, 0.12


@dataclass(frozen=True)
class Rates:
    """What one process reaches. An infinite rate leaves that cost out."""

    flops: float
    attention_flops: float
    read_weights: float
    """Weights a second. However few its tokens, a matmul reads each one, and it may have to unpack it first."""
    unpacked_weights: float
    memory: float = math.inf
    """Bytes a second, in a pass that reads and writes them."""
    layer_seconds: float = 0.0
    """What Python takes to issue a layer's operations."""
    host: float = 12e9
    """Bytes a second between a GPU and host memory. By default, over PCIe 3.0 x16."""
    link: float = math.inf
    """Bytes a second to another process."""
    first_touch: float = math.inf
    """Bytes a second of memory that is new to the process."""
    basis: str = ""
    """Where these come from, in words."""

    def shared_by(self, ways: int) -> "Rates":
        """Those of one of `ways` processes or threads that divide a CPU's cores among them."""
        names = "flops", "attention_flops", "read_weights", "unpacked_weights", "memory"
        return replace(self, **{name: getattr(self, name) / ways for name in names})


def assumed_rates(device: torch.device, dtype: torch.dtype) -> Rates:
    """For ranking plans, so that the same job always gets the same one. `flops` allows for what they leave out."""
    if device.type == "cpu":
        flops = 80e9 * torch.get_num_threads()
        return Rates(flops, flops, 1 / 0.3e-9, 1 / 0.4e-9)
    flops = 25e12 if dtype == torch.float32 else 100e12
    return Rates(flops, flops, 1 / 2.5e-12, 1 / 5e-12)


def published_rates(gpu: Gpu | None, dtype: torch.dtype) -> Rates:
    card = gpu or _UNNAMED_GPU
    peak = 1e12 * (card.float32_tflops if dtype == torch.float32 else card.half_tflops)
    bandwidth = _GPU_MEMORY * card.memory_gb_a_second * 1e9
    figures = f"{peak / 1e12:g} TFLOP/s in {_named(dtype)} and {card.memory_gb_a_second} GB/s of memory"
    source = f"the {card.name}'s published {figures}" if gpu else f"a guess of {figures}, since the card is not known"
    return Rates(
        flops=_GPU_MATMULS * peak,
        attention_flops=_GPU_ATTENTION * peak,
        read_weights=bandwidth / dtype.itemsize,
        unpacked_weights=bandwidth / dtype.itemsize / 2,
        memory=bandwidth / 2,
        layer_seconds=_GPU_LAYER_SECONDS,
        host=_GPU_LINKS * card.pcie_gb_a_second * 1e9,
        link=_GPU_LINKS * (card.nvlink_gb_a_second or card.pcie_gb_a_second / 2) * 1e9,  # Or else through the host.
        basis=f"It rests on {source}. Matmuls are assumed to reach {_GPU_MATMULS:.0%} of that and attention "
        f"{_GPU_ATTENTION:.0%}, which has never been checked on a GPU.",
    )


def measured_rates(dtype: torch.dtype) -> Rates:
    """This CPU's, with all of torch's threads. It takes about half a second, once in a process."""
    threads = torch.get_num_threads()
    peak, (memory, first_touch) = _matmul_flops(dtype, threads), _memory_rates(threads)
    return Rates(
        flops=_CPU_MATMULS * peak,
        attention_flops=_CPU_ATTENTION * peak,
        read_weights=memory / dtype.itemsize,
        unpacked_weights=memory / dtype.itemsize,
        memory=memory,
        layer_seconds=_CPU_LAYER_SECONDS,
        link=_PROCESSES_BYTES_A_SECOND,
        first_touch=first_touch,
        basis=f"It rests on rates measured on this machine just now, with {threads} thread{'s' * (threads > 1)}: "
        f"matmuls at {peak / 1e9:,.0f} GFLOP/s in {_named(dtype)}, memory at {memory / 1e9:.1f} GB/s, and "
        f"{first_touch / 1e9:.1f} GB/s where it is touched for the first time.",
    )


@cache
def _matmul_flops(dtype: torch.dtype, threads: int) -> float:
    """The matmul grows until it can be timed: without the units for it, 16 bits can be a hundred times as slow."""
    weight, rows = torch.full((_WIDTH, _WIDTH), 0.01, dtype=dtype), _FEWEST_ROWS
    while True:
        multiply = partial(matmul.linear, torch.ones(rows, _WIDTH, dtype=dtype), weight, None)
        if rows >= _MOST_ROWS or min(_seconds(multiply), _seconds(multiply)) > _SECONDS_OF_A_MATMUL:
            return 2 * rows * _WIDTH**2 / _usual_seconds(multiply)
        rows *= 2


@cache
def _memory_rates(threads: int) -> tuple[float, float]:
    """A later pass over more than a cache holds, and the first. That is slow in a VM, whose host has to map it too."""
    pages = mmap.mmap(-1, _MEASURED_BYTES, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # Training asks for them too, on Linux.
        pages.madvise(mmap.MADV_HUGEPAGE)
    values = torch.frombuffer(pages, dtype=torch.float32)
    first = _seconds(partial(values.fill_, 1))
    return _MEASURED_BYTES / _usual_seconds(values.neg_), _MEASURED_BYTES / first


def _usual_seconds(work: Callable[[], object]) -> float:
    """The lower quartile: a run will not keep up the best time, and other programs spoil the worst."""
    times = [_seconds(work)]
    while sum(times) < _SECONDS_OF_A_RATE:
        times.append(_seconds(work))
    return sorted(times)[len(times) // 4]


def _seconds(work: Callable[[], object]) -> float:
    started = perf_counter()
    work()
    return max(perf_counter() - started, 1e-6)


def _named(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
