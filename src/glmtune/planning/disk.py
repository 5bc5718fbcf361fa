"""Estimate and check a run's peak disk space."""

import shutil
from pathlib import Path

from glmtune.core.errors import InputError
from glmtune.core.system.sizes import show_size
from glmtune.planning.estimator.estimate import MemoryEstimate
from glmtune.training.schedule import Schedule


def check_disk(estimate: MemoryEstimate, schedule: Schedule, output: Path) -> None:
    needed, free = disk_bytes(estimate, schedule), free_disk_bytes(output)
    if needed > free:
        raise InputError(
            f"--output {output}: the checkpoints and the result need {show_size(needed)}, "
            f"and its disk has room for {show_size(free)}.",
            "Free some space, choose another disk, or lower --keep-checkpoints.",
        )


def disk_bytes(estimate: MemoryEstimate, schedule: Schedule) -> int:
    """Peak disk use, given that a new checkpoint is written before an old one goes."""
    options, result, checkpoint = schedule.options, estimate.result_bytes, estimate.checkpoint_bytes
    saves = -(-schedule.total // (options.save_steps or schedule.default_interval))
    kept = min(options.keep_checkpoints or saves, saves)
    return kept * checkpoint + (checkpoint if saves > kept else result) + options.keeps_best * result


def free_disk_bytes(output: Path) -> int:
    """Free space, plus what this run has already written."""
    written = (
        path for name in ("checkpoints", "final", "best") for path in (output / name).rglob("*") if path.is_file()
    )
    existing = next(path for path in (output.absolute(), *output.absolute().parents) if path.exists())
    return shutil.disk_usage(existing).free + sum(path.stat().st_size for path in written)
