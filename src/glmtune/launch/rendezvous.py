"""Join the other ranks that a launcher started."""

import itertools
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import cache

import torch
from torch import distributed

from glmtune.compat.torch import default_store
from glmtune.core.errors import FailedOnOtherRank, InputError, RunError, first_line
from glmtune.core.system.environment import environment
from glmtune.core.system.launcher_environment import OWN_LAUNCHER, RankInfo
from glmtune.core.system.progress import Progress
from glmtune.distributed.context import (
    DistributedContext,
    ProcessGroupContext,
    deepspeed_device_env,
    start_process_group,
)
from glmtune.launch.heartbeat_store import HeartbeatStore
from glmtune.launch.network_interface import gloo_settings
from glmtune.launch.watchdog import Watchdog

_SECONDS_TO_JOIN = 600
_jobs = itertools.count()


@contextmanager
def join_job(
    info: RankInfo, device: torch.device, stall_timeout: float, output: str | None
) -> Iterator[DistributedContext]:
    """Run as one rank, under a watchdog. One rank raises a failure; the others raise `FailedOnOtherRank`."""
    world = ProcessGroupContext(info.rank, info.size)
    is_ours = OWN_LAUNCHER in os.environ
    store = rendezvous_store(info)
    name = f"glmtune/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    own: distributed.Store = store.clone()  # type: ignore[attr-defined]  # A connection serves one call at a time.
    heartbeats = HeartbeatStore(own if is_ours else distributed.PrefixStore(f"{name}/{next(_jobs)}", own), world.size)
    watchdog = Watchdog(heartbeats, world, device.type == "cuda", stall_timeout, output, prints=not is_ours)
    try:
        with _quiet(not world.is_main), ExitStack() as stack:
            _take_device(info, device)
            stack.enter_context(environment(deepspeed_device_env(device)))
            if not distributed.is_initialized():
                store = distributed.PrefixStore(name, store)
                os.environ.update(gloo_settings(store, world.rank, world.size))  # For later groups too.
                start_process_group(store, world.rank, world.size, device)
            yield world
            world.begin("finishing")
            world.numbers("to finish", 0)
    except (Exception, KeyboardInterrupt) as error:
        raise watchdog.conclude(error) or FailedOnOtherRank(watchdog.failure.status) from error
    watchdog.stop()


@cache
def rendezvous_store(info: RankInfo) -> distributed.Store:
    if distributed.is_initialized():  # By the program that calls us.
        return default_store()
    if sys.platform == "win32":  # torch's builds for it lack libuv, the store's default.
        os.environ.setdefault("USE_LIBUV", "0")
    try:
        wait = timedelta(seconds=_SECONDS_TO_JOIN)
        return next(distributed.rendezvous("env://", info.rank, info.size, timeout=wait))[0]
    except ValueError as error:
        raise InputError(f"WORLD_SIZE is {info.size}: {first_line(error)}", "Use torchrun, or --nproc.") from error
    except RuntimeError as error:
        raise RunError(
            f"Rank {info.rank} could not join the other ranks: {first_line(error)}",
            "Check that all of them started, and can reach MASTER_ADDR on MASTER_PORT.",
        ) from error


def _take_device(info: RankInfo, device: torch.device) -> None:
    if device.type != "cuda":
        return
    # A scheduler may show each process only its own GPU.
    count = torch.cuda.device_count()
    if 1 < count <= info.local_rank:
        raise InputError(f"There are more processes here than the {count} visible GPUs.", "Start one for each.")
    torch.cuda.set_device(info.local_rank % count)


@contextmanager
def _quiet(quiet: bool) -> Iterator[None]:
    """Silence this rank's log and progress, since rank 0 prints the same."""
    logger = logging.getLogger("glmtune")
    level = logger.level
    logger.setLevel(logging.ERROR if quiet else level)
    Progress.hidden = quiet
    try:
        yield
    finally:
        logger.setLevel(level)
        Progress.hidden = False
