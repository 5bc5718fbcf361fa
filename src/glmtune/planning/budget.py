"""The memory that a job may use, and the margin that a plan must leave in it."""

from dataclasses import dataclass

import torch

from glmtune.core.system.sizes import show_size
from glmtune.planning.estimator.phases import MemoryEstimate

# The share of the limit that a prediction may take. A GPU's allocator also loses some to fragmentation.
_USABLE = {"cpu": 0.97, "cuda": 0.92}


@dataclass(frozen=True)
class MemoryBudget:
    """A memory budget in bytes. None where it is unknown."""

    limit: int | None
    """The budget of each rank."""
    source: str
    host: int | None = None
    """Host memory for all local ranks, where `limit` is the GPU's."""
    disk: int | None = None
    """Room for all local ranks' offloaded activations."""

    def holds(self, estimate: MemoryEstimate) -> bool:
        return self.holds_on_host(estimate) and self.holds_on_device(estimate.peak_bytes, estimate.plan.device)

    def holds_on_host(self, estimate: MemoryEstimate) -> bool:
        return self.host is None or estimate.host_bytes <= self.host

    def holds_on_device(self, peak_bytes: int, device: torch.device) -> bool:
        return self.limit is None or int(peak_bytes / _USABLE[device.type]) <= self.limit


def limit_for(estimate: MemoryEstimate) -> int:
    """The lowest limit that holds the estimate with its margin."""
    return int(estimate.peak_bytes / _USABLE[estimate.plan.device.type])


def usable_bytes(limit: int, device: torch.device) -> int:
    """The highest predicted peak that `limit` allows. The rest is the margin."""
    return int(limit * _USABLE[device.type])


def explain_margin(limit: int, device: torch.device) -> str:
    usable, share = usable_bytes(limit, device), _USABLE[device.type]
    reason = "the allocator's fragmentation and " * (device.type == "cuda") + "error in the prediction"
    return (
        f"A plan may use {share:.0%} of the limit, {show_size(usable)}. "
        f"The other {show_size(limit - usable)} is a margin for {reason}."
    )
