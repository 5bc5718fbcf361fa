"""Apply a script's process count and its DeepSpeed file, which overrides its flags."""

from pathlib import Path
from typing import Any

from glmtune.cli.compat.flags import Flags
from glmtune.core.config.engine_files import read_deepspeed_file
from glmtune.core.config.options import flag
from glmtune.core.system.launcher_environment import rank_info


def count_replicas(flags: Flags, options: dict[str, Any], model_parallel: int = 1) -> int:
    """Set the process layout in `options`, and return the data-parallel size."""
    place = rank_info()
    processes = flags.take_or("nproc", place.size if place else 1)
    ways = flags.take_or("tensor_parallel", model_parallel if processes % max(model_parallel, 1) == 0 else 1)
    if ways != model_parallel > 1:
        flags.notes.append(
            f"The model-parallel size is not {model_parallel} but {ways}: shards of any size are merged."
        )
    options |= {"nproc": None if place else processes, "tensor_parallel": None if ways == 1 else ways}
    return max(processes // max(ways, 1), 1)


def apply_deepspeed_file(
    flags: Flags, name: str, options: dict[str, Any], per_device: int, accumulation: int, replicas: int
) -> None:
    """Take the flag `name`, and let its file's settings replace those in `options`."""
    options["batch_size"] = per_device * accumulation * replicas
    if path := flags.take(name, Path):
        flags.notes += apply_deepspeed_path(path, flags.typed(name), options, per_device, accumulation, replicas)


def apply_deepspeed_path(
    path: Path, named_by: str, options: dict[str, Any], per_device: int, accumulation: int, replicas: int
) -> list[str]:
    """Let a DeepSpeed file's settings replace those in `options`, and return the note that says so."""
    file = read_deepspeed_file(path, named_by)
    stated = {key: value for key, value in file.options.items() if key not in ("zero_stage", "offload")}
    stated["batch_size"] = file.batch_size(replicas, per_device, accumulation)
    if options.get("dtype") in file.half_is_off:
        stated.setdefault("dtype", "float32")
    changed = {key: value for key, value in stated.items() if options.get(key) != value}
    replaced = {
        other: None for key, other in (("max_steps", "epochs"), ("warmup_steps", "warmup_ratio")) if key in changed
    }
    options |= changed | replaced | {"deepspeed": str(path)}
    settings = ", ".join(f"{flag(key)} {value}" for key, value in changed.items())
    return [f"{path} overrides the flags, and sets {settings}."] if changed else []
