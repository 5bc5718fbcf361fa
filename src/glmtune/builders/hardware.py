"""Choose a job's device and dtype, and find its memory budget."""

import gc
import logging
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from glmtune.compat.torch import empty_pinned_cache
from glmtune.core.config.options import PlanOptions
from glmtune.core.errors import InputError, RunError, first_line
from glmtune.core.system.cores import usable_cores
from glmtune.core.system.sizes import show_size
from glmtune.devices import allocator, cuda_checks, memory
from glmtune.devices.gpus import Gpu, installed_gpu
from glmtune.devices.out_of_memory import is_out_of_memory
from glmtune.methods.tuned import loaded_modules
from glmtune.ops.capability import AMPERE
from glmtune.ops.matmul import has_units_for
from glmtune.ops.precision import tf32_under_torchs_control
from glmtune.planning.budget import MemoryBudget
from glmtune.planning.disk import room_for_activations

log = logging.getLogger(__name__)


def choose_device(options: PlanOptions, may_be_absent: bool = False) -> torch.device:
    """Resolve --device. With `may_be_absent`, for planning, cuda needs no GPU here."""
    if options.device == "cpu":
        return torch.device("cpu")
    is_only_planned = may_be_absent and options.device == "cuda"
    if torch.cuda.is_available():
        _use_expandable_segments()
        if not is_only_planned:
            cuda_checks.check_gpu_has_kernels()
    elif not is_only_planned:
        cuda_checks.check_no_gpu_is_unusable()
        if options.device == "auto":
            return torch.device("cpu")
        raise InputError(
            f"--device cuda: torch {torch.__version__} finds no CUDA device.",
            "Check the driver and that torch is a CUDA build, or use --device cpu.",
        )
    return torch.device("cuda")


def present_gpu(device: torch.device) -> Gpu | None:
    """The card that is here, if there is one and it is known."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return None
    return installed_gpu(torch.cuda.get_device_name(device), torch.cuda.get_device_properties(device).total_memory)


def _use_expandable_segments() -> None:
    """Micro-batches differ in size, which fragments fixed segments. WSL2's driver can fail to map expandable ones."""
    is_native_linux = sys.platform == "linux" and not re.search("microsoft|wsl", platform.release(), re.IGNORECASE)
    if is_native_linux and "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def choose_dtype(wanted: str, device: torch.device, stored: torch.dtype | None, gpu: Gpu | None = None) -> torch.dtype:
    """Resolve --dtype. `gpu` is a card that is planned for, in place of any that is here."""
    if device.type == "cpu":
        return _cpu_dtype(torch.float32 if wanted == "auto" else getattr(torch, wanted))
    if gpu:
        has_bfloat16 = gpu.capability >= AMPERE
    else:
        has_bfloat16 = not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False)
    if wanted == "bfloat16" and not has_bfloat16:
        card = f"the {gpu.name}" if gpu else "this GPU"
        raise InputError(f"--dtype bfloat16: {card} has no bfloat16 units.", "Use --dtype float16 or float32.")
    if wanted != "auto":
        return getattr(torch, wanted)
    # bfloat16 would round away three bits of weights that were published in float16.
    return torch.bfloat16 if has_bfloat16 and stored != torch.float16 else torch.float16


def _cpu_dtype(dtype: torch.dtype) -> torch.dtype:
    """Set oneDNN up for the dtype, and warn of one that is slow here."""
    has_units, name = has_units_for(dtype), str(dtype).removeprefix("torch.")
    if dtype != torch.float32 and has_units is False:
        log.warning("This CPU has no %s units, so float32 is faster. --dtype %s only saves memory here.", name, name)
    # oneDNN compiles a kernel for each shape, and would keep 1024 of them, at up to 1 MiB each. In 16 bits it also
    # gets LoRA's matmuls, and a layer's shapes in two concurrent micro-batches are more than 32.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "64" if has_units else "32")
    return dtype


def release_earlier_models() -> None:
    """Free the models of a program's earlier jobs. Their layers have reference cycles, so they outlive the job."""
    if loaded_modules:
        loaded_modules.clear()
        gc.collect()
        allocator.give_back_free_memory()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
            empty_pinned_cache()


def memory_budget(
    options: PlanOptions, device: torch.device, processes: int = 1, runs_here: bool = True
) -> MemoryBudget:
    """The memory budget of one of `processes`. Unless the job `runs_here`, --memory-limit holds as given."""
    release_earlier_models()
    stated = MemoryBudget(options.memory_limit, "--memory-limit")
    if (options.memory_limit and not runs_here) or (device.type == "cuda" and not torch.cuda.is_available()):
        return stated
    host = memory.resident_bytes() * (processes if runs_here else 1) + memory.host_room()
    if device.type == "cuda":
        free = MemoryBudget(memory.gpu_room(device), "the GPU's free memory", host)
    else:
        free = MemoryBudget(host // processes, "this machine's free memory" + ", for each process" * (processes > 1))
    free = replace(free, disk=room_for_activations())
    assert free.limit is not None
    if options.memory_limit and options.memory_limit <= free.limit:
        return replace(free, limit=options.memory_limit, source=stated.source)
    if options.memory_limit:
        log.info("Only %s is free, so the plan is for that, not for --memory-limit.", show_size(free.limit))
    return free


@contextmanager
def managing_memory(options: PlanOptions, remedy: str) -> Iterator[None]:
    """Set up allocators and threads as the plan assumes, and add `remedy` if memory runs out."""
    device, limit = choose_device(options), options.memory_limit
    try:
        with (
            allocator.strict(),
            threads_within_the_quota(),
            tf32_under_torchs_control(),
            memory.gpu_limit(device, limit),
            memory.warning_past(limit if device.type == "cpu" else None),
        ):
            yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(f"Out of memory: {first_line(error)}", remedy) from error


@contextmanager
def threads_within_the_quota() -> Iterator[None]:
    """Cap torch's threads: it counts the host's cores, and a container throttles the excess."""
    threads = torch.get_num_threads()
    if os.environ.keys() & {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} or threads <= usable_cores():
        yield
        return
    torch.set_num_threads(usable_cores())
    try:
        yield
    finally:
        torch.set_num_threads(threads)
