"""Complete a job's options from its launcher and its DeepSpeed or accelerate file."""

import logging
import os
from pathlib import Path
from typing import Any, TypeVar

import torch

from glmtune.core.config.engine_files import (
    AccelerateSettings,
    accelerate_environment,
    read_accelerate_file,
    read_deepspeed_file,
)
from glmtune.core.config.options import ALTERNATIVES, EngineOptions, TrainOptions, flag
from glmtune.core.config.resolve import resolve
from glmtune.core.errors import InputError
from glmtune.core.system.launcher_environment import OWN_LAUNCHER, rank_info, under_a_launcher
from glmtune.planning.layouts import check_tensor_parallel_divides

log = logging.getLogger(__name__)

OptionsT = TypeVar("OptionsT", bound=EngineOptions)


def resolve_engine(options: OptionsT) -> OptionsT:
    """Return the completed options, in which `nproc` is the world size."""
    if OWN_LAUNCHER in os.environ:
        return options
    if options.accelerate_config:
        options = _with_accelerate(
            options, read_accelerate_file(Path(options.accelerate_config)), options.accelerate_config
        )
    options = _with_accelerate(options, accelerate_environment(), "accelerate's configuration")
    options = options.model_copy(update={"nproc": _processes(options)})
    check_tensor_parallel_divides(options)
    return _with_deepspeed_file(options, options.deepspeed) if options.deepspeed else options


def zero_tuning(options: EngineOptions) -> dict[str, Any]:
    return read_deepspeed_file(Path(options.deepspeed), "--deepspeed").tuning if options.deepspeed else {}


def _processes(options: EngineOptions) -> int:
    place = rank_info()
    if place or under_a_launcher():
        started = place.size if place else 1
        if options.nproc not in (None, started):
            log.warning("The launcher started %d processes, which overrides --nproc %d.", started, options.nproc)
        return started
    is_here = _on_gpu(options) and not getattr(options, "gpu", None)
    gpus = torch.cuda.device_count() if is_here and isinstance(options, TrainOptions) else 0
    return options.nproc or max(gpus, options.tensor_parallel)


def _on_gpu(options: EngineOptions) -> bool:
    device = getattr(options, "device", "auto")
    return device == "cuda" or (device == "auto" and torch.cuda.is_available())


def _with_accelerate(options: OptionsT, settings: AccelerateSettings, source: str) -> OptionsT:
    stated = settings.options
    if settings.gpu_ids and "cpu" not in (getattr(options, "device", None), stated.get("device")):
        _show_only_gpus(settings.gpu_ids, source)
    if settings.unused:
        log.info("These settings of %s are not used: %s.", source, ", ".join(settings.unused))
    if "accumulation" in " ".join(settings.unused).lower():
        log.warning("The gradient accumulation in %s is not applied: --batch-size counts a whole step.", source)
    if options.deepspeed and stated.get("dtype") == "float32":
        stated = stated | {"dtype": None}  # The DeepSpeed file says it.
    return _filled(options, stated, source)


def _show_only_gpus(ids: tuple[str, ...], source: str) -> None:
    """Set CUDA_VISIBLE_DEVICES, as accelerate does. This must precede any CUDA call."""
    wanted, visible = ",".join(ids), os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible == wanted:
        return
    if visible is not None and not set(ids) <= set(visible.split(",")):  # A scheduler has chosen other GPUs.
        log.warning("CUDA_VISIBLE_DEVICES=%s overrides %s, which has gpu_ids %s.", visible, source, wanted)
    elif torch.cuda.is_initialized():
        raise InputError(
            f"{source} has gpu_ids {wanted}, and this process has already begun to use CUDA.",
            f"Set CUDA_VISIBLE_DEVICES={wanted} before Python starts.",
        )
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = wanted
        log.info("%s has gpu_ids %s, so only those GPUs are used.", source, wanted)


def _with_deepspeed_file(options: OptionsT, path: str) -> OptionsT:
    assert options.nproc
    named_by = "--deepspeed"
    if path == os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE"):
        named_by = "accelerate's deepspeed_config_file"
    file = read_deepspeed_file(Path(path), named_by)
    stated = file.options | {"batch_size": file.batch_size(options.nproc // options.tensor_parallel)}
    stated |= {"dtype": "float32"} if file.is_full_precision else {}
    differences = list(file.not_honoured)
    if (
        not stated["batch_size"]
        and file.batches.get("gradient_accumulation_steps", 1) > 1
        and "batch_size" not in options.model_fields_set
    ):
        differences.append(
            "gradient_accumulation_steps has no micro-batch size beside it, so --batch-size is the whole step"
        )
    for difference in differences if isinstance(options, TrainOptions) else ():
        log.warning("%s: %s.", path, difference)
    if file.unused:
        log.info("glmtune sets these keys of %s itself: %s.", path, ", ".join(file.unused))
    if options.tensor_parallel > 1 or options.engine in ("ddp", "fsdp"):
        log.info("The engine is not DeepSpeed, so the ZeRO stage and offload in %s are not used.", path)
    elif options.engine == "auto" and options.nproc == 1 and not (stated["offload"] and _on_gpu(options)):
        log.info("In one process DeepSpeed has nothing to shard, so the ZeRO stage in %s is not used.", path)
    else:
        return _filled(options, stated | {"engine": "deepspeed"}, path)
    return _filled(options, stated | {"zero_stage": None, "offload": None}, path)


def _filled(options: OptionsT, stated: dict[str, Any], source: str) -> OptionsT:
    given = {
        name: value for name, value in options.model_dump(exclude_unset=True).items() if value not in (None, "auto")
    }
    taken = {}
    for name, value in stated.items():
        alternatives = [each for pair in ALTERNATIVES if name in pair for each in pair] or [name]
        other = next((each for each in alternatives if each in given), None)
        if value is None or name not in type(options).model_fields or str(given.get(name)) == str(value):
            continue
        if other and given[other] != value:
            log.info("%s %s overrides %s, which has %s %s.", flag(other), given[other], source, flag(name), value)
        elif not other:
            taken[name] = value
    if taken.get("dtype", "float32") != "float32" and (taken.get("device") == "cpu" or not _on_gpu(options)):
        log.info("On a CPU float32 overrides the %s in %s, unless --dtype asks for it.", taken.pop("dtype"), source)
    if not taken:
        return options
    words = [
        flag(name if v else f"no_{name}") if isinstance(v, bool) else f"{flag(name)} {v}" for name, v in taken.items()
    ]
    log.info("%s sets %s.", source, ", ".join(words))
    try:
        return resolve(type(options), None, given | taken)
    except InputError as error:
        raise InputError(f"{source}: {error}", "Fix that in the file.") from error
