"""Read DeepSpeed and accelerate files as glmtune options. "auto" leaves a setting unset."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from glmtune.core.config.options import flag
from glmtune.core.config.resolve import read_config
from glmtune.core.errors import InputError
from glmtune.core.storage.files import read_json_object

_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_PRECISIONS = {"fp16": "float16", "bf16": "bfloat16"}
_ENGINES = {"NO": None, "MULTI_CPU": "ddp", "MULTI_GPU": "ddp", "FSDP": "fsdp", "DEEPSPEED": "deepspeed"}
# These change only speed and memory.
_TUNING = (
    *("overlap_comm", "contiguous_gradients", "reduce_scatter", "allgather_partitions", "round_robin_gradients"),
    *("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"),
)
_SECTIONS_READ = (
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"),
    *("optimizer", "scheduler", "fp16", "bf16", "bfloat16", "zero_optimization", "zero_allow_untested_optimizer"),
)
_OPTIMIZER_KEYS = {"learning_rate": "lr", "weight_decay": "weight_decay", "adam_epsilon": "eps"}
_SCHEDULE_KEYS = {
    **{"learning_rate": "warmup_max_lr", "warmup_steps": "warmup_num_steps", "max_steps": "total_num_steps"},
    **{"final_rate_ratio": "cos_min_ratio", "warmup_shape": "warmup_type"},
}
# DeepSpeed's defaults for missing keys. glmtune treats those as "auto", and warns.
_SCHEDULE_DEFAULTS: dict[str, dict[str, float]] = {
    "WarmupLR": {"warmup_num_steps": 1000},
    "WarmupDecayLR": {"warmup_num_steps": 1000, "warmup_max_lr": 0.001},
    "WarmupCosineLR": {"warmup_num_steps": 1000, "cos_min_ratio": 0.0001},
}
_ACCELERATE_KEYS_READ = (
    *("compute_environment", "distributed_type", "num_processes", "num_machines", "use_cpu", "mixed_precision"),
    *("gpu_ids", "deepspeed_config_file", "zero_stage", "gradient_clipping", "fsdp_offload_params"),
    *("offload_optimizer_device", "offload_param_device"),
)
# `accelerate config` writes these into every file.
_ACCELERATE_DEFAULTS = {
    **{"main_training_function": "main", "rdzv_backend": "static", "same_network": True, "downcast_bf16": "no"},
    **{"dynamo_backend": "NO", "gradient_accumulation_steps": 1},
}
_ACCELERATE_VARIABLES_UNUSED = (
    *("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "ACCELERATE_DYNAMO_BACKEND", "ACCELERATE_USE_MEGATRON_LM"),
    *("ACCELERATE_USE_PARALLELISM_CONFIG", "FSDP_ACTIVATION_CHECKPOINTING"),
)


@dataclass(frozen=True)
class DeepSpeedFile:
    options: dict[str, Any]
    """Every option but the batch size, which depends on the number of processes."""
    batches: dict[str, int] = field(default_factory=dict)
    half_is_off: tuple[str, ...] = ()
    tuning: dict[str, Any] = field(default_factory=dict)
    unused: tuple[str, ...] = ()
    is_full_precision: bool = False
    """Whether the file has an fp16 or bf16 section, and each one sets `enabled` to false rather than auto."""
    not_honoured: tuple[str, ...] = ()
    """One message for each optimizer or scheduler setting on which glmtune would differ from DeepSpeed."""

    def batch_size(self, replicas: int, per_device: int | None = None, accumulation: int = 1) -> int | None:
        each = self.batches.get("train_micro_batch_size_per_gpu", per_device)
        steps = self.batches.get("gradient_accumulation_steps", accumulation)
        return self.batches.get("train_batch_size", each and each * steps * replicas)


@dataclass(frozen=True)
class AccelerateSettings:
    options: dict[str, Any]
    gpu_ids: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()


def read_deepspeed_file(path: Path, named_by: str) -> DeepSpeedFile:
    if not _is_file(path):
        raise InputError(
            f"{named_by} {path}: no such file.", "Check the path, which is taken from the working directory."
        )
    with _parsing(path):
        written = read_json_object(path)
        config = _without_auto(written)
        if "bfloat16" in config:  # Its older name.
            config.setdefault("bf16", config["bfloat16"])
        zero = config.get("zero_optimization", {})
        switches = {dtype: config.get(name, {}).get("enabled") for name, dtype in _PRECISIONS.items()}
        offloads = [zero.get(part, {}).get("device") for part in ("offload_optimizer", "offload_param")]
        options = {
            **_optimizer(config.get("optimizer", {})),
            **_schedule(config.get("scheduler", {})),
            "max_grad_norm": config.get("gradient_clipping"),
            "dtype": next((dtype for dtype, is_on in switches.items() if is_on), None),
            "zero_stage": zero.get("stage", 0),
            "offload": _offloads(offloads) or bool(zero.get("cpu_offload")),
        }
        mentioned = [switches[dtype] for name, dtype in _PRECISIONS.items() if name in config]
        return DeepSpeedFile(
            _stated(options),
            {name: int(config[name]) for name in _SECTIONS_READ[:3] if name in config},
            tuple(dtype for dtype, is_on in switches.items() if is_on is False),
            {name: value for name, value in zero.items() if name in _TUNING},
            tuple(_unused_keys(config)),
            bool(mentioned) and all(is_on is False for is_on in mentioned),
            tuple(_not_honoured(written)),
        )


def read_accelerate_file(path: Path) -> AccelerateSettings:
    if not _is_file(path):
        raise InputError(f"--accelerate-config {path}: no such file.", "Check the path.")
    with _parsing(path):
        config = _without_auto(read_config(path)[0])
        kind = str(config.get("distributed_type") or "NO").upper()
        if kind not in _ENGINES:
            raise ValueError(f"its distributed_type is {kind}, and glmtune has {', '.join(_ENGINES)}")
        if int(config.get("num_machines", 1)) > 1 and "WORLD_SIZE" not in os.environ:
            raise ValueError("it is for several machines, where `accelerate launch` must start the processes")
        zero = _without_auto(config.get("deepspeed_config") or {}) if kind == "DEEPSPEED" else {}
        named = zero.get("deepspeed_config_file")
        if named and not _is_file(named):
            named = path.parent / named if _is_file(path.parent / named) else named
        if named and not _is_file(named):
            raise InputError(
                f"{path}: its deepspeed_config_file, {named}, does not exist.", "Fix that path, or remove the line."
            )
        offloads = [zero.get(f"offload_{part}_device") for part in ("optimizer", "param")]
        shards_offload = kind == "FSDP" and (config.get("fsdp_config") or {}).get("fsdp_offload_params")
        options = _stated(
            {
                "engine": _ENGINES[kind],
                "nproc": config.get("num_processes"),
                "device": "cpu" if config.get("use_cpu") or kind == "MULTI_CPU" else None,
                "dtype": _precision(config.get("mixed_precision"), bool(named)),
                "deepspeed": named and str(named),
                "zero_stage": zero.get("zero_stage"),
                "max_grad_norm": zero.get("gradient_clipping"),
                "offload": _offloads(offloads) or shards_offload or None,
            }
        )
        unused = [
            *_unused_accelerate_keys(config),
            *(["mixed_precision: fp8"] * (config.get("mixed_precision") == "fp8")),
        ]
        return AccelerateSettings(options, _gpu_ids(config.get("gpu_ids")), tuple(unused))


def accelerate_environment() -> AccelerateSettings:
    """Read the environment that `accelerate launch` sets. It applies `gpu_ids` itself."""

    def read(name: str) -> str | None:
        value = os.environ.get(name, "")
        return None if value.lower() in ("", "none", "false", "no", "auto") else value

    zero, shards = read("ACCELERATE_USE_DEEPSPEED"), read("ACCELERATE_USE_FSDP")
    offloads = [read(f"ACCELERATE_DEEPSPEED_OFFLOAD_{part}_DEVICE") for part in ("OPTIMIZER", "PARAM")]
    with _parsing("accelerate's configuration"):
        precision, clipping = (
            os.environ.get("ACCELERATE_MIXED_PRECISION"),
            zero and read("ACCELERATE_GRADIENT_CLIPPING"),
        )
        options = _stated(
            {
                "engine": "deepspeed" if zero else "fsdp" if shards else None,
                "device": read("ACCELERATE_USE_CPU") and "cpu",
                "dtype": _precision(precision, bool(zero and read("ACCELERATE_DEEPSPEED_CONFIG_FILE"))),
                "max_grad_norm": clipping and float(clipping),
                "deepspeed": zero and read("ACCELERATE_DEEPSPEED_CONFIG_FILE"),
                "zero_stage": zero and read("ACCELERATE_DEEPSPEED_ZERO_STAGE"),
                "offload": bool((zero and _offloads(offloads)) or (shards and read("FSDP_OFFLOAD_PARAMS"))) or None,
            }
        )
    unused = [name for name in _ACCELERATE_VARIABLES_UNUSED if read(name) and read(name) != "1"]
    return AccelerateSettings(options, (), (*unused, *(["ACCELERATE_MIXED_PRECISION=fp8"] * (precision == "fp8"))))


def _precision(mixed_precision: Any, has_deepspeed_file: bool) -> str | None:
    """The dtype for `mixed_precision`. With a DeepSpeed file, "no" defers to that file."""
    if mixed_precision in ("no", False):  # Unquoted in YAML, it is a boolean.
        return None if has_deepspeed_file else "float32"
    return _PRECISIONS.get(mixed_precision)


def _gpu_ids(value: Any) -> tuple[str, ...]:
    ids = re.findall(r"[\w/-]+", "" if value is None else str(value))  # 0, "0,1" and [0, 1] all occur.
    return () if [each.lower() for each in ids] == ["all"] else tuple(ids)


def _unused_accelerate_keys(section: dict[str, Any]) -> Iterator[str]:
    for name, value in section.items():
        if isinstance(value, dict):
            yield from _unused_accelerate_keys(value)
        elif value and name not in _ACCELERATE_KEYS_READ and value != _ACCELERATE_DEFAULTS.get(name):
            yield str(name)


def _unused_keys(config: dict[str, Any]) -> Iterator[str]:
    zero = config.get("zero_optimization", {})
    offloads = ("offload_optimizer", "offload_param")
    yield from (name for name in config if name not in _SECTIONS_READ)
    yield from (name for name in zero if name not in ("stage", "cpu_offload", *offloads, *_TUNING))
    yield from (f"{part}.{name}" for part in offloads for name in zero.get(part, {}) if name != "device")
    yield from (f"{part}.{name}" for part in _PRECISIONS for name in config.get(part, {}) if name != "enabled")


def _not_honoured(written: dict[str, Any]) -> Iterator[str]:
    optimizer, scheduler = (written.get(name) or {} for name in ("optimizer", "scheduler"))
    settings = optimizer.get("params", {})
    for name, same in {"adam_w_mode": True, "bias_correction": True, "amsgrad": False, "maximize": False}.items():
        if settings.get(name, same) not in (same, "auto"):
            yield f"{name} is {str(settings[name]).lower()}, and glmtune's optimizer is plain AdamW"
    for name, default in _SCHEDULE_DEFAULTS.get(scheduler.get("type", ""), {}).items():
        if name not in scheduler.get("params", {}):
            ours = next(option for option, theirs in _SCHEDULE_KEYS.items() if theirs == name)
            yield f"without {name} DeepSpeed would take {default}, and glmtune takes {flag(ours)}"


def _optimizer(section: dict[str, Any]) -> dict[str, Any]:
    if section.get("type", "adam").lower() not in ("adam", "adamw"):
        raise ValueError(f"its optimizer is {section['type']}, and glmtune's is AdamW")
    settings = section.get("params", {})
    beta1, beta2 = settings.get("betas", (None, None))
    rest = {ours: settings.get(theirs) for ours, theirs in _OPTIMIZER_KEYS.items()}
    return {"adam_beta1": beta1, "adam_beta2": beta2, **rest}


def _schedule(section: dict[str, Any]) -> dict[str, Any]:
    if not section:
        return {}
    settings = dict(section.get("params", {}))
    options = {ours: settings.pop(theirs, None) for ours, theirs in _SCHEDULE_KEYS.items()}
    if section.get("type") not in _SCHEDULES or any(value not in (0, -1) for value in settings.values()):
        raise ValueError("it sets a schedule of its own; glmtune's warms up from zero")
    return {"warmup_shape": "log"} | _stated(options) | {"schedule": _SCHEDULES[section["type"]]}


def _offloads(devices: list[Any]) -> bool:
    if "nvme" in devices:
        raise ValueError("it offloads to NVMe, and glmtune offloads only to host memory")
    return "cpu" in devices


def _stated(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _without_auto(section: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in section.items() if value != "auto"}
    return {key: _without_auto(value) if isinstance(value, dict) else value for key, value in kept.items()}


@contextmanager
def _parsing(place: object) -> Iterator[None]:
    try:
        yield
    except (AttributeError, TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{place} cannot be honoured: {error}.", "Remove that from the file.") from error


def _is_file(path: str | Path) -> bool:
    return os.path.isfile(os.fspath(path))  # noqa: PTH113  pathlib raises for a name that is too long.
