"""Estimate and check a job's peak disk space."""

import shutil
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from glmtune.core.errors import InputError
from glmtune.core.system.sizes import show_size
from glmtune.engines.offload import offload_folder
from glmtune.planning.estimator.phases import MemoryEstimate
from glmtune.training.schedule import Schedule

_OTHER_CACHE = "set GLMTUNE_CACHE to a folder on another disk"


@dataclass(frozen=True)
class _Need:
    what: str
    folder: Path
    bytes: int
    remedy: str


def disk_parts(estimate: MemoryEstimate, schedule: Schedule) -> dict[str, int]:
    """All that a run writes, by its use. The model's own files are not among it."""
    return {
        "checkpoints": _checkpoint_bytes(estimate, schedule),
        "weight_cache": sum(each.cache_bytes for each in (estimate.streamed, estimate.teacher_streamed) if each),
        "activations": estimate.offloaded_bytes * (estimate.plan.offloaded_activations == "disk"),
    }


def check_disk(estimate: MemoryEstimate, schedule: Schedule | None = None, output: Path | None = None) -> None:
    """Refuse a job for which a disk is too full. Without `output`, only the cache and the activations count."""
    needs = _scratch(estimate)
    if schedule and output:
        size = _checkpoint_bytes(estimate, schedule) - _written_bytes(output)
        remedy = "choose another disk for --output, or lower --keep-checkpoints"
        needs.insert(0, _Need(f"the checkpoints and the result in {output}", output, size, remedy))
    by_disk: defaultdict[int, list[_Need]] = defaultdict(list)
    for need in needs:
        by_disk[_existing(need.folder).stat().st_dev] += [need] * (need.bytes > 0)
    for together in filter(None, by_disk.values()):
        if sum(need.bytes for need in together) > (free := free_bytes(together[0].folder)):
            listed = " and ".join(f"{show_size(need.bytes)} for {need.what}" for need in together)
            remedies = ", or ".join(dict.fromkeys(need.remedy for need in together))
            raise InputError(
                f"The job needs {listed}, and that disk has room for {show_size(free)}.",
                f"Free some space, or {remedies}.",
            )


def room_for_activations() -> int:
    folder = offload_folder()
    return free_bytes(folder) if folder else 0


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(_existing(folder)).free


def _scratch(estimate: MemoryEstimate) -> list[_Need]:
    needs = []
    if streamed := [each for each in (estimate.streamed, estimate.teacher_streamed) if each]:
        folder, size = streamed[0].cache_folder, sum(each.cache_bytes_to_write for each in streamed)
        needs.append(_Need(f"the streamed weights in {folder}", folder, size, _OTHER_CACHE))
    if estimate.plan.offloaded_activations == "disk":
        if not (place := offload_folder()):
            raise InputError(
                "The job fits only with its activations on a disk, and no cache or temporary folder is on one.",
                f"Lower --max-length, or {_OTHER_CACHE}.",
            )
        needs.append(_Need(f"offloaded activations in {place}", place, estimate.offloaded_bytes, _OTHER_CACHE))
    return needs


def _checkpoint_bytes(estimate: MemoryEstimate, schedule: Schedule) -> int:
    """Peak disk use, given that a new checkpoint is written before an old one goes."""
    options, result, checkpoint = schedule.options, estimate.result_bytes, estimate.checkpoint_bytes
    saves = -(-schedule.total // (options.save_steps or schedule.default_interval))
    kept = min(options.keep_checkpoints or saves, saves)
    return kept * checkpoint + (checkpoint if saves > kept else result) + options.keeps_best * result


def _written_bytes(output: Path) -> int:
    paths = (path for name in ("checkpoints", "final", "best") for path in (output / name).rglob("*"))
    return sum(path.stat().st_size for path in paths if path.is_file())


def _existing(folder: Path) -> Path:
    return next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
