"""Detect a GPU that this torch cannot use, so that a job never falls back to the CPU unnoticed."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import torch

from glmtune.core.errors import InputError, first_line

_DEVICE_FILES = Path("/dev")
_OLDEST_DRIVER = {"12": 525, "13": 580}
"""The oldest driver for each major version of CUDA."""
_OLDEST_GPU_FOR_CUDA_13 = (7, 5)
_SECONDS_FOR_THE_DRIVER = 20
_OR_THE_CPU = "To work on the CPU instead, give --device cpu."


def check_no_gpu_is_unusable() -> None:
    """Given that torch finds no GPU, refuse the job if one is installed and not hidden on purpose."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and not re.match(r"\s*(\d|GPU-|MIG-)", visible):  # Empty, -1, or Slurm's NoDevFiles.
        return
    if not (found := _installed_gpu()):
        return
    name, driver = found
    cuda = torch.version.cuda
    oldest = _OLDEST_DRIVER.get((cuda or "").partition(".")[0], 0)
    if not cuda:
        cause = f"torch {torch.__version__} is built without CUDA"
        remedy = "Install a CUDA build of torch, from pytorch.org/get-started."
    elif driver and driver < oldest:
        cause = f"torch {torch.__version__} is built for CUDA {cuda}, which needs driver {oldest}, and this is {driver}"
        remedy = f"Upgrade the driver, or install {_build_for('12.6')}." if driver >= 525 else "Upgrade the driver."
    else:
        cause = f"torch {torch.__version__} cannot start CUDA ({_why_cuda_fails()})"
        remedy = f"Check CUDA_VISIBLE_DEVICES, which is {visible}. " if visible else ""
        remedy += "Check that nvidia-smi works; after a change of driver, restart the machine."
    raise InputError(f"This machine has {name}, but {cause}.", f"{remedy} {_OR_THE_CPU}")


def check_gpu_has_kernels() -> None:
    """Refuse the current GPU if torch was not compiled for it. torch itself only warns, and fails at first use."""
    names = torch.cuda.get_arch_list() if torch.version.cuda else []  # ROCm names its GPUs otherwise.
    built = [match for name in names if (match := re.match(r"(sm|compute)_(\d+)(\d)", name))]
    if not built:
        return
    gpu = torch.cuda.get_device_capability()
    # Machine code runs on later GPUs of its own generation, and PTX on every later GPU.
    if any((int(arch[2]), int(arch[3])) <= gpu and (arch[1] == "compute" or int(arch[2]) == gpu[0]) for arch in built):
        return
    wanted = _build_for("12.6" if gpu < _OLDEST_GPU_FOR_CUDA_13 else "13.0")
    raise InputError(
        f"torch {torch.__version__}, built for CUDA {torch.version.cuda}, has no kernels for this "
        f"{torch.cuda.get_device_name()} (compute capability {gpu[0]}.{gpu[1]}).",
        f"Install {wanted}, or choose another GPU with CUDA_VISIBLE_DEVICES. {_OR_THE_CPU}",
    )


def special_build(gpu: tuple[int, int]) -> str | None:
    """The build of torch for a compute capability that current builds have dropped."""
    return _build_for("12.6") if gpu < _OLDEST_GPU_FOR_CUDA_13 else None


def _installed_gpu() -> tuple[str, int | None] | None:
    """A GPU's name and major driver version. The PCI bus would also list those outside a container."""
    with suppress(OSError, subprocess.TimeoutExpired):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        answer = subprocess.run(
            query, capture_output=True, text=True, errors="replace", timeout=_SECONDS_FOR_THE_DRIVER
        )
        if not answer.returncode and (gpu := re.search(r"^(.+), *(\d+)\.", answer.stdout, re.MULTILINE)):
            return f"a GPU ({gpu[1]})", int(gpu[2])
    # nvidia-smi may be missing, or fail because the driver was upgraded under the running kernel.
    if any(os.access(path, os.R_OK | os.W_OK) for path in _DEVICE_FILES.glob("nvidia[0-9]*")):
        return "an NVIDIA GPU", None
    return None


def _why_cuda_fails() -> str:
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return first_line(error)
    return "it finds no device"


def _build_for(cuda: str) -> str:
    return f"torch's build for CUDA {cuda} (cu{cuda.replace('.', '')}, from pytorch.org/get-started)"
