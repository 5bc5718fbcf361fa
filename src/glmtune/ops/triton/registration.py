"""Describe a Triton kernel to the registry, without importing Triton until the kernel is called."""

import os
from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from glmtune.ops.kernels import Kernel, Sizes

SWITCH = "GLMTUNE_NO_TRITON"
HALF_PRECISION = {torch.bfloat16: 2e-2, torch.float16: 3e-3}
ANY_PRECISION = HALF_PRECISION | {torch.float32: 1e-5}
_OLDEST_GPU = (8, 0)


def triton_kernel(
    name: str,
    function: str,
    tolerances: Mapping[torch.dtype, float] = ANY_PRECISION,
    suits: Callable[[Sizes], bool] = lambda sizes: True,
    package: str = "triton",
) -> Kernel[Any]:
    """`function` is MODULE.NAME in this folder, and `package` is what it imports."""
    module, attribute = function.split(".")

    @cache
    def imported() -> Callable[..., Any]:
        return getattr(import_module(f"{__package__}.{module}"), attribute)

    def run(first: Tensor, *others: Any) -> Any:
        with torch.cuda.device_of(first):  # Triton launches on the current device.
            return imported()(first, *others)

    def is_suited(device: torch.device, sizes: Sizes) -> bool:
        return suits(sizes) and not why_unavailable(device, package)

    return Kernel(name, run, "cuda", tolerances, is_suited)


def why_unavailable(device: torch.device, package: str = "triton") -> str | None:
    if os.environ.get(SWITCH, "0") not in ("", "0"):
        return f"{SWITCH} is set"
    if missing := next((each for each in ("triton", package) if not find_spec(each)), None):
        return f"{missing} is not installed. In glmtune's folder: pip install '.[kernels]'"
    if torch.cuda.get_device_capability(device) < _OLDEST_GPU:
        return "Triton needs an Ampere card or later"
    return None
