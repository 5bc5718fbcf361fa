"""Run a job in this process, on new ranks, or as one rank of a launcher's."""

from collections.abc import Callable
from typing import Any

import torch

from glmtune.builders.engine_settings import OptionsT, resolve_engine
from glmtune.builders.hardware import choose_device
from glmtune.core.errors import InputError
from glmtune.core.system.launcher_environment import rank_info
from glmtune.distributed.context import DistributedContext
from glmtune.planning.layouts import check_engine_options
from glmtune.training.user_callbacks import Listener


def launch_job(
    command: str,
    options: OptionsT,
    work: Callable[[OptionsT, DistributedContext], dict[str, Any]],
    listener: Listener | None = None,
) -> dict[str, Any]:
    """`listener` stays in this process, and hears from any ranks that are started."""
    settled: Any = resolve_engine(options)
    check_engine_options(settled, settled.quantize)
    device = choose_device(settled)
    if place := rank_info():
        from glmtune.launch.rendezvous import join_job

        with join_job(place, device, settled.stall_timeout, getattr(settled, "output", None)) as world:
            return work(settled, world)
    if settled.nproc == 1:
        return work(settled, DistributedContext())
    if device.type == "cuda" and settled.nproc > torch.cuda.device_count():
        raise InputError(
            f"--nproc {settled.nproc}: only {torch.cuda.device_count()} GPUs are visible.",
            "Lower it, or check CUDA_VISIBLE_DEVICES.",
        )
    from glmtune.launch.launcher import launch

    return launch(command, settled.model_dump(exclude_unset=True), settled.nproc, settled.stall_timeout, listener)
