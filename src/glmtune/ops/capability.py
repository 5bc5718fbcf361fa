"""A GPU's compute capability, on which the choice of kernels depends. `plan` may ask about one that is not here."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

Capability = tuple[int, int]
AMPERE: Capability = (8, 0)
"""The first with bfloat16 and FlashAttention."""

planned: ContextVar[Capability | None] = ContextVar("planned", default=None)


def capability(device: torch.device) -> Capability:
    """That of the GPU which is planned for, or else of `device`. An unknown GPU is taken to be a recent one."""
    return planned.get() or (torch.cuda.get_device_capability(device) if torch.cuda.is_available() else AMPERE)


@contextmanager
def planning_for(wanted: Capability | None) -> Iterator[None]:
    token = planned.set(wanted)
    try:
        yield
    finally:
        planned.reset(token)
