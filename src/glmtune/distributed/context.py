"""The processes of a job, and the small values that they exchange so that all take the same decisions."""

import atexit
import logging
import os
import signal
import tempfile
import threading
import zlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from glmtune.core.errors import InputError, RunError

log = logging.getLogger(__name__)

Value = TypeVar("Value")

Poll = Callable[[], None]
"""Called between micro-batches. If it raises, the weights are as they were before the call."""


class DistributedContext:
    """The processes of a job. This base class is a single process, which needs no communication."""

    rank, size = 0, 1

    def __init__(self) -> None:
        self.step, self.phase, self.ticks = 0, "starting", 0
        self.has_moved_on = threading.Event()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def begin(self, phase: str) -> None:
        self.phase = phase
        self.has_moved_on.set()
        self.tick()

    def tick(self) -> None:
        """Tell the watchdog that this rank is making progress."""
        self.ticks += 1

    def connect(self, device: torch.device) -> None:
        """Start the process group if there is none. An engine that offloads needs one even in a single process."""
        if not distributed.is_initialized():
            os.environ.update({"LOCAL_RANK": "0"} | deepspeed_device_env(device))
            start_process_group(_private_store(), self.rank, self.size, device)

    def numbers(self, what: str, own: float) -> list[float]:
        """All-gather one number, in rank order. `what` names the exchange, for error messages."""
        return [own]

    def gather(self, what: str, own: Value) -> list[Value]:
        return [own]

    def summed(self, what: str, own: torch.Tensor) -> torch.Tensor:
        """All-reduce a CPU tensor, in place."""
        return own

    def from_main(self, what: str, work: Callable[[], Value]) -> Value:
        """Run `work` on rank 0 and broadcast its result. If it raises an InputError, every rank does."""
        own: Any = None
        try:
            own = work() if self.is_main else None
        except InputError as error:
            self.gather(what, error)
            raise
        if isinstance(result := self.gather(what, own)[0], InputError):
            raise result
        return result

    def agree_to_go_on(self, poll: Poll) -> None:
        """Poll on every rank, so that a signal to any of them stops all at the same point."""
        try:
            poll()
        except Exception:
            self.numbers("whether to stop", 1)
            raise
        if any(self.numbers("whether to stop", 0)):
            signal.raise_signal(signal.SIGTERM)
            poll()


class ProcessGroupContext(DistributedContext):
    """Several processes, connected by torch.distributed."""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__()
        self.rank, self.size = rank, size

    def numbers(self, what: str, own: float) -> list[float]:
        """All-gather one number. A tag of step, phase and purpose shows if ranks pair up different collectives."""
        tag = zlib.crc32(f"{self.step} {self.phase} {what}".encode())
        rows = [torch.zeros(2, dtype=torch.float64) for _ in range(self.size)]
        distributed.all_gather(rows, torch.tensor([tag, own], dtype=torch.float64))
        self.tick()
        if others := [str(rank) for rank, row in enumerate(rows) if row[0] != tag]:
            raise RunError(
                f"The processes are out of step: rank {self.rank} asks {what}, and rank {', '.join(others)} does not.",
                "Start every process with the same options, and the same version of glmtune.",
            )
        return [float(row[1]) for row in rows]

    def gather(self, what: str, own: Value) -> list[Value]:
        self.numbers(what, 0)
        gathered: list[Any] = [None] * self.size
        distributed.all_gather_object(gathered, own)
        return gathered

    def summed(self, what: str, own: torch.Tensor) -> torch.Tensor:
        self.numbers(what, 0)
        distributed.all_reduce(own)
        return own


def start_process_group(store: distributed.Store, rank: int, size: int, device: torch.device) -> None:
    """Connect the ranks. CPU tensors go over gloo. The watchdog, not a timeout, decides what has stalled."""
    has_nccl = device.type == "cuda" and distributed.is_nccl_available()
    if device.type == "cuda" and not has_nccl and size > 1:
        log.warning(
            "This torch has no NCCL, so the GPUs talk through host memory, which is slow. Linux's builds have it."
        )
    backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(days=7))
    atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())


def deepspeed_device_env(device: torch.device) -> dict[str, str]:
    """Set LOCAL_RANK to the current CUDA device in the returned env, since DeepSpeed uses it as the GPU index."""
    if device.type != "cuda":
        return {}
    names = ["LOCAL_RANK", *(os.environ.keys() & {"OMPI_COMM_WORLD_LOCAL_RANK"})]  # It insists that they agree.
    return dict.fromkeys(names, str(torch.cuda.current_device()))


def _private_store() -> distributed.Store:
    """A store for a group of one process."""
    if hasattr(distributed, "HashStore"):
        return distributed.HashStore()
    descriptor, path = tempfile.mkstemp(prefix="glmtune-")  # On Windows. The store deletes it.
    os.close(descriptor)
    return distributed.FileStore(path, 1)
