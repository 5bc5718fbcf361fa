"""The kernel registry: an operation has a plain form and faster kernels, which must pass one shared self-check."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from glmtune.compat.torch import is_dispatch_mode_active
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

    def may_have_kernel(self, first: Tensor, *others: Any) -> bool:
        """Whether these are ordinary tensors on a kernel's device: not fake, sharded, compiled or under a mode."""
        return (
            not torch.compiler.is_compiling()
            and any(each.device_type == first.device.type for each in self.kernels)
            and all(type(each) in (Tensor, nn.Parameter) for each in (first, *others) if isinstance(each, Tensor))
            and not is_dispatch_mode_active()
        )

    def run(self, first: Tensor, *others: Any, sizes: Sizes = ()) -> Any:
        """Call the fastest form for the device and dtype of `first`. For operations that record no gradients."""
        result = self.run_kernel(first, *others, sizes=sizes)
        plain: Any = self.plain
        return plain(first, *others) if result is None else result

    def run_kernel(self, first: Tensor, *others: Any, sizes: Sizes = ()) -> Any:
        """A kernel's result, or None. One that is compiled for each new shape can fail long after its check."""
        if not self.may_have_kernel(first, *others):
            return None
        form: Any = self.choose(first.device, first.dtype, sizes)
        if form is self.plain:
            return None
        try:
            return form(first, *others)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            _warn(next(each.name for each in self.kernels if each.run is form), first_line(error))
            self._chosen[first.device, first.dtype, sizes, True] = self.plain
            return None

    def passes_check(self, kernel: Kernel[Run], device: torch.device, dtype: torch.dtype, sizes: Sizes) -> bool:
        """Whether the kernel runs and agrees with the plain form. Warns if it does not."""
        try:
            if (difference := self.difference(kernel, device, dtype, sizes)) <= kernel.tolerances[dtype]:
                return True
            fault = f"it differs from the plain form by {difference:.1%}"
        except torch.OutOfMemoryError:  # No fault of the kernel's.
            raise
        except Exception as error:  # A compiler's errors, and those of a broken installation, have no common type.
            fault = first_line(error)
        _warn(kernel.name, fault)
        return False

    @torch.inference_mode(False)
    @torch.enable_grad()
    @without_tf32()
    def difference(self, kernel: Kernel[Run], device: torch.device, dtype: torch.dtype, sizes: Sizes) -> float:
        """The kernel's largest relative error in the trial, against the plain form in float32."""

        def results(run: Run, computed_in: torch.dtype) -> Sequence[Tensor]:
            randn = partial(torch.randn, generator=torch.Generator().manual_seed(0), device="cpu")
            return self.trial(run, lambda *shape: randn(shape).to(device, dtype).to(computed_in), sizes)

        # A first use may be inside a checkpointed layer, which must not take the trial's tensors for its own.
        with saved_tensors_hooks(Tensor.detach, Tensor.detach), torch.autocast(device.type, enabled=False):
            pairs = zip(results(kernel.run, dtype), results(self.plain, torch.float32), strict=True)
            return float(torch.stack([(ours - plain).norm() / plain.norm() for ours, plain in pairs]).max())


def _warn(name: str, fault: str) -> None:
    log.warning("%s is off (%s). The plain form gives the same result, more slowly.", name, fault)
