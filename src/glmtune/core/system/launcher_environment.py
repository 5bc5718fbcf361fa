"""Read the rank and world size that a launcher such as torchrun sets."""

import os
from dataclasses import dataclass

from glmtune.core.errors import InputError

OWN_LAUNCHER = "GLMTUNE_LAUNCHER"


@dataclass(frozen=True)
class RankInfo:
    rank: int
    size: int
    local_rank: int
    local_size: int


def rank_info() -> RankInfo | None:
    """This process's place in a distributed job, or None if it is alone."""
    if os.environ.get("WORLD_SIZE", "1") == "1":
        return None
    try:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        local_size = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or size
        return RankInfo(rank, size, int(os.environ.get("LOCAL_RANK", rank)), int(local_size))
    except (KeyError, ValueError) as error:
        raise InputError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, and a launcher's other setting is missing or wrong: {error}.",
            "Start glmtune with torchrun, or unset WORLD_SIZE and use --nproc.",
        ) from error


def under_a_launcher() -> bool:
    """Whether a launcher started this process, even as the only one."""
    return "WORLD_SIZE" in os.environ and "LOCAL_RANK" in os.environ
