"""Checks of what is installed: the libraries, NVIDIA's driver, and the device."""

import os
import platform
import shutil
import subprocess
from contextlib import suppress
from importlib import import_module, metadata

from glmtune.commands.check.bench import Bench
from glmtune.commands.check.catalogue import Outcome, verdict
from glmtune.core.errors import first_line
from glmtune.core.system.cores import usable_cores
from glmtune.core.system.sizes import show_size
from glmtune.core.version import VERSION

_NEEDED = ("torch", "transformers", "peft")
_OTHERS = ("numpy", "tokenizers", "safetensors", "triton", "liger-kernel", "fla-core", "bitsandbytes", "deepspeed")
_SETTINGS = (
    *("CUDA_VISIBLE_DEVICES", "GLMTUNE_NO_TRITON", "NCCL_P2P_DISABLE", "NCCL_IB_DISABLE", "NVIDIA_TF32_OVERRIDE"),
    *("OMP_NUM_THREADS", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"),
)


def versions(bench: Bench) -> Outcome:
    found = {"glmtune": VERSION, "python": platform.python_version()}
    for name in (*_NEEDED, *_OTHERS):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    parts = [f"{platform.system()} {platform.machine()}", *(f"{name} {each}" for name, each in found.items())]
    parts += [f"{name}={os.environ[name]}" for name in _SETTINGS if name in os.environ]
    for name in _NEEDED:
        try:
            import_module(name)
        except Exception as error:
            return verdict(False, f"{name} cannot be imported ({first_line(error)}). {', '.join(parts)}", **found)
    return verdict(True, ", ".join(parts), **found)


def driver(bench: Bench) -> Outcome:
    if bench.wanted_device == "cpu":
        return Outcome("skipped", "--device is cpu")
    if not (program := shutil.which("nvidia-smi")):
        return Outcome("skipped", "nvidia-smi is not installed")
    query = [program, "--query-gpu=driver_version,name,memory.total,memory.used", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, errors="replace")
    lines = (answer.stdout or answer.stderr).strip().splitlines()
    if answer.returncode:
        return verdict(False, f"nvidia-smi ended with status {answer.returncode}: {' '.join(lines)[:300]}")
    return verdict(True, f"driver, card, memory, in use: {'; '.join(lines)}")


def device(bench: Bench) -> Outcome:
    """Describe the device that a job would get, and multiply two matrices on it: on each visible card, if a GPU."""
    import torch

    from glmtune.devices.memory import host_room

    host = f"{usable_cores()} cores ({torch.backends.cpu.get_cpu_capability()}), {show_size(host_room())} free"
    devices, parts = [bench.device], [f"CPU, {host}"]
    if bench.device.type == "cuda":
        devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        parts.append(f"CUDA {torch.version.cuda}" if torch.version.cuda else f"ROCm {torch.version.hip}")
        for card in map(torch.cuda.get_device_properties, devices):
            parts.append(f"{card.name} (capability {card.major}.{card.minor}, {show_size(card.total_memory)})")
    whole = torch.arange(64 * 64).view(64, 64) % 3 - 1  # Every dtype holds these sums exactly.
    for each in devices:
        matrix = whole.to(each, bench.dtype)
        if not torch.equal((matrix @ matrix).long().cpu(), whole @ whole):
            return verdict(False, f"A matmul on {each} is wrong. {'; '.join(parts)}")
    detail = f"{bench.device.type} in {bench.dtype_name}: {'; '.join(parts)}"
    return verdict(True, detail, device=bench.device.type, dtype=bench.dtype_name, devices=len(devices))
