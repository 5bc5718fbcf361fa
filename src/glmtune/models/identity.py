"""Describe, as JSON, all that decides how a network computes. The probe and the dry run are cached by it."""

import hashlib
import os
import platform
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn

from glmtune.models.family import Family

_SWITCHES = (
    *("ATEN_", "BNB_", "CUBLAS", "DNNL_", "FLA_", "GLMTUNE_NO_TRITON", "MKL_", "NVIDIA_TF32", "ONEDNN_", "TORCH_"),
    "TRITON_",
)
"""How the environment variables begin that choose kernels or their precision."""


def machine_identity(device: torch.device) -> list[object]:
    has_gpu = device.type == "cuda" and torch.cuda.is_available()
    return [
        [platform.node(), sys.version, torch.__version__, _installed_packages()],
        [torch.backends.cpu.get_cpu_capability(), torch.get_num_threads(), torch.backends.mkldnn.enabled],
        torch.cuda.get_device_name(device) if has_gpu else None,
        {name: value for name, value in os.environ.items() if name.startswith(_SWITCHES)},
    ]


def family_identity(family: Family) -> list[object]:
    return [type(family).__name__, family.folder.config, repr(family.architecture)]


def module_identity(module: nn.Module) -> str:
    """A hash of the submodules, and of the tensors' shapes and dtypes but not their values."""
    tensors = dict([*module.named_parameters(), *module.named_buffers()])
    kinds = [f"{name} {type(each).__name__} {each.extra_repr()}" for name, each in module.named_modules()]
    return _digest([*kinds, shapes_of(tensors)])


def shapes_of(tensors: Mapping[str, Tensor]) -> str:
    """A hash of the tensors' names, shapes and dtypes."""
    return _digest(f"{name} {each.dtype} {each.shape} {each.requires_grad}" for name, each in tensors.items())


def weights_identity(family: Family) -> list[object]:
    """The weight files, by what the file system changes with any write, since hashing them would be slow."""
    paths = dict.fromkeys([*family.folder.weight_files, *family.original.folder.weight_files])
    stats = {str(path.resolve()): path.stat() for path in paths}
    return [[name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino] for name, stat in stats.items()]


def _digest(lines: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode(errors="backslashreplace")).hexdigest()


@cache
def _installed_packages() -> list[str]:
    """Every package's name and version: transformers uses some packages of kernels just because they are there."""
    return sorted({found.name for folder in sys.path for found in Path(folder).glob("*.dist-info")})
