"""The checks, in the order that they run, and their results. Nothing here imports torch."""

from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class Outcome:
    status: Status
    detail: str
    """What was found, or why the check failed or was skipped."""
    figures: dict[str, Any] = field(default_factory=dict)


def verdict(holds: bool, detail: str, **figures: Any) -> Outcome:
    return Outcome("passed" if holds else "failed", detail, figures)


@dataclass(frozen=True)
class Check:
    function: str
    """MODULE.NAME in this folder. It takes a `Bench` and the `arguments`, and returns an `Outcome`."""
    remedy: str
    arguments: tuple[str, ...] = ()


_REPORT = "Report it, with this output."
_KERNEL = "Jobs fall back to the plain form by themselves. Triton needs a C compiler and Python's headers."
_CRASH = f"If GLMTUNE_NO_TRITON=1 or --dtype float32 passes, use that for jobs. {_REPORT}"
_NETWORK = (
    "Between GPUs, try NCCL_P2P_DISABLE=1, then NCCL_SOCKET_IFNAME=lo; NCCL_DEBUG=INFO says more. In a container, give "
    "/dev/shm 1 GiB or more. A firewall must let this machine connect to itself. Until then, train with --nproc 1."
)
_KERNELS = (
    *("attention", "decoding", "matmul", "norm", "rotary", "gate", "cross-entropy"),
    *("dequantize", "dequantizing-matmul", "grouped-matmul", "delta-rule"),
)
_FAST_PATHS = ("packing", "shared-prefixes", "chunked-loss", "fused-lora", "checkpointing", "experts")

ALWAYS = ("versions", "driver", "device")
CHECKS = {
    "versions": Check("machine.versions", "Install glmtune again, in a new environment."),
    "driver": Check("machine.driver", "Reinstall NVIDIA's driver, and restart the machine."),
    "device": Check("machine.device", "The other checks ran on the CPU."),
    "collective": Check("processes.collective", _NETWORK),
    **{f"kernel-{name}": Check("kernels.self_check", _KERNEL, (name,)) for name in _KERNELS},
    **{name: Check("fast_paths.training", _CRASH, (name,)) for name in _FAST_PATHS},
    **{name: Check("fast_paths.training", _CRASH, (name,)) for name in ("int8", "int4", "nf4", "streaming")},
    "generation": Check("fast_paths.generation", _CRASH),
    "memory": Check("processes.memory", f"Give jobs a --memory-limit below what is free. {_REPORT}"),
    "two-processes": Check("processes.two_processes", f"Mend `collective` first, if that failed. {_REPORT}"),
}
