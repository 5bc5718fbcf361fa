"""The kernel registry: an operation has a plain form and faster kernels, which must pass one shared self-check."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar

import torch
from torch import Tensor

from glmtune.core.errors import first_line
from glmtune.ops.capability import planned
from glmtune.ops.precision import without_tf32

log = logging.getLogger(__name__)

Run = TypeVar("Run")
Sizes = tuple[tuple[int, ...], ...]
"""The shapes that a model will call an operation with, where a kernel depends on them."""
Draw = Callable[..., Tensor]
"""Gives a seeded random tensor of a shape."""


@dataclass(frozen=True)
class Kernel(Generic[Run]):
    name: str
    run: Run
    device_type: str
    tolerances: Mapping[torch.dtype, float]
    """The dtypes that it serves, each with the relative error that it may have against the plain form in float32."""
    suits: Callable[[torch.device, Sizes], bool] = lambda device, sizes: True


@dataclass
class Operation(Generic[Run]):
    plain: Run
    trial: Callable[[Run, Draw, Sizes], Sequence[Tensor]]
    """Runs a form of the operation on drawn inputs, and returns the outputs and gradients to compare."""
    kernels: Sequence[Kernel[Run]]
    """The fastest first."""
    _chosen: dict[object, Run] = field(default_factory=dict)

    def choose(self, device: torch.device, dtype: torch.dtype, sizes: Sizes = (), check: bool = True) -> Run:
        """The fastest form that works here. Without `check` nothing is run, so the device need not exist."""
        if (key := (device, dtype, sizes, check or planned.get())) not in self._chosen:
            serving = (each for each in self.kernels if each.device_type == device.type and dtype in each.tolerances)
            suited = (each for each in serving if each.suits(device, sizes))
            working = (each.run for each in suited if not check or self.passes_check(each, device, dtype, sizes))
            self._chosen[key] = next(working, self.plain)
        return self._chosen[key]

    @torch.enable_grad()
    @without_tf32()
    def passes_check(self, kernel: Kernel[Run], device: torch.device, dtype: torch.dtype, sizes: Sizes) -> bool:
        """Whether the kernel runs and agrees with the plain form. Warns if it does not."""

        def results(run: Run, computed_in: torch.dtype) -> Sequence[Tensor]:
            randn = partial(torch.randn, generator=torch.Generator().manual_seed(0))
            return self.trial(run, lambda *shape: randn(shape).to(device, dtype).to(computed_in), sizes)

        try:
            pairs = zip(results(kernel.run, dtype), results(self.plain, torch.float32), strict=True)
            difference = float(torch.stack([(ours - plain).norm() / plain.norm() for ours, plain in pairs]).max())
            if difference <= kernel.tolerances[dtype]:
                return True
            fault = f"it differs from the plain form by {difference:.1%}"
        except (RuntimeError, NotImplementedError, AttributeError) as error:
            fault = first_line(error)
        log.warning("%s is off (%s). The plain form gives the same result, more slowly.", kernel.name, fault)
        return False
