"""Translate the Trainer flags of ChatGLM's P-tuning scripts and ChatGLM-Tuning."""

import os
import re
from pathlib import Path
from typing import Any

from glmtune.cli.compat.deepspeed_file import apply_deepspeed_file, count_replicas
from glmtune.cli.compat.flags import Flags, Translation
from glmtune.core.errors import InputError

MARKERS = (
    *("model_name_or_path", "train_file", "validation_file", "test_file", "do_train", "do_eval", "do_predict"),
    *("dataset_path", "chatglm_path"),
)
_SCHEDULES = {"linear": "linear", "cosine": "cosine", "constant_with_warmup": "constant", "constant": "constant"}


def translate(command: str, flags: Flags) -> Translation:
    trains, validates, predicts = _jobs(command, flags)
    flags.unneeded(["overwrite_cache", "cache_dir", "preprocessing_num_workers"], "the token cache is automatic")
    flags.unneeded(["logging_steps", "logging_dir", "report_to"], "every step is in metrics.jsonl")
    flags.unneeded(["remove_unused_columns", "local_rank", "ddp_find_unused_parameters"], "there is no Trainer")

    tuning_project = "dataset_path" in flags or "chatglm_path" in flags
    if "max_seq_length" in flags:
        flags.unneeded(["max_source_length"], "--max_seq_length is the limit")
    source, target = flags.take_or("max_source_length", 1024), flags.take_or("max_target_length", 128)
    common = _model(flags, tuning_project) | {"max_length": flags.take_or("max_seq_length", source + target)}
    generates = flags.switch("predict_with_generate")
    if not trains and not (predicts and generates):
        flags.unneeded(["output_dir", "output"], "nothing is written")
    output = flags.take_any("output_dir", "output")
    for name in ("data", "dataset_path"):
        if not trains and name in flags:
            flags.rename(name, "test_file" if predicts else "validation_file")
    validation = _file(flags, "validation_file", needed=validates, without="--do_eval")
    test = _file(flags, "test_file", needed=predicts, without="--do_predict")
    scoring: dict[str, Any] = {}
    if generates and (validates or predicts):
        scoring = {"generate": True, "max_new_tokens": flags.take_or("val_max_target_length", target)}
        scoring["batch_size"] = flags.take("per_device_eval_batch_size", int)
        flags.notes.append("Replies are decoded greedily, where the scripts sample.")
    elif generates:
        flags.notes.append("--predict_with_generate has no effect without --do_eval or --do_predict.")
    flags.unneeded(["per_device_eval_batch_size", "val_max_target_length"], "nothing is generated")

    commands: list[tuple[str, dict[str, Any]]] = []
    if trains:
        training = _training(flags, common, tuning_project) | {"eval_data": validation, "output": output}
        commands.append(("train", training))
        whole_model = training.get("method") in ("full", "freeze")
        common = common | {"model" if whole_model else "adapter": str(Path(output or "", "final"))}
    else:
        _no_training(flags, common)
    if validates and (generates or not trains):
        commands.append(("eval", common | scoring | {"data": validation}))
    if predicts:
        predictions = str(Path(output, "generated_predictions.txt")) if output and generates else None
        commands.append(("eval", common | scoring | {"data": test, "predictions": predictions}))
    return flags.finish(commands)


def _jobs(command: str, flags: Flags) -> tuple[bool, bool, bool]:
    """Whether to train, to validate and to predict."""
    names = "do_train", "do_eval", "do_predict"
    if not any(name in flags for name in names):
        return (
            command == "train",
            command == "eval" and "test_file" not in flags,
            command == "eval" and "test_file" in flags,
        )
    trains, validates, predicts = map(flags.switch, names)
    if not (trains or validates or predicts):
        raise InputError("There is nothing to do.", "Pass --do_train, --do_eval or --do_predict.")
    return trains, validates, predicts


def _model(flags: Flags, tuning_project: bool) -> dict[str, Any]:
    model = _saved_step(flags.take_any("model_name_or_path", "chatglm_path", "model"))
    bits = flags.take_or("quantization_bit", 0)
    if bits not in (0, 4, 8):
        raise flags.refuse("quantization_bit", f"{bits} bits are not supported", "Use 4 or 8.")
    halves = [dtype for name, dtype in (("fp16", "float16"), ("bf16", "bfloat16")) if flags.switch(name)]
    if len(halves) > 1:
        raise flags.refuse("bf16", "--fp16 is set too", "Give one of them.")
    return {
        "model": model or ("THUDM/chatglm-6b" if tuning_project else None),
        "adapter": _saved_step(flags.take_any("ptuning_checkpoint", "adapter")),
        "quantize": f"int{bits}" if bits else None,
        "dtype": halves[0] if halves else None,
        "prompt_prefix": flags.take("source_prefix", str),
        "overflow": "skip" if flags.switch("skip_overlength") else None,
    }


def _training(flags: Flags, common: dict[str, Any], tuning_project: bool) -> dict[str, Any]:
    """The options of `train`, with the Trainer's defaults."""
    per_device, accumulation = (
        flags.take_or("per_device_train_batch_size", 8),
        flags.take_or("gradient_accumulation_steps", 1),
    )
    steps, epochs = flags.take_or("max_steps", -1), flags.take("num_train_epochs", float)
    if steps > 0 and epochs:
        flags.notes.append("--max_steps overrides --num_train_epochs.")
    schedule = flags.take_or("lr_scheduler_type", "linear")
    if schedule not in _SCHEDULES:
        raise flags.refuse("lr_scheduler_type", f"there is no {schedule} schedule", "Use linear, cosine or constant.")
    options = common | {
        "data": _records_file(flags.take_any("train_file", "dataset_path", "data")),
        **_method(flags, tuning_project, bool(common["adapter"])),
        "learning_rate": flags.take_or("learning_rate", 5e-5),
        "max_steps": steps if steps > 0 else None,
        "epochs": None if steps > 0 else epochs,
        "schedule": _SCHEDULES[schedule],
        "warmup_steps": 0,
        "label_smoothing": flags.take("label_smoothing_factor", float),
        "recompute": flags.switch("gradient_checkpointing") or None,
        "save_steps": flags.take_or("save_steps", 500),
        "keep_checkpoints": flags.take_or("save_total_limit", 0),
        "overwrite": flags.switch("overwrite_output_dir") or None,
    }
    apply_deepspeed_file(flags, "deepspeed", options, per_device, accumulation, count_replicas(flags, options))
    return options


def _method(flags: Flags, tuning_project: bool, has_adapter: bool) -> dict[str, Any]:
    if "pre_seq_len" in flags and "lora_rank" in flags:
        raise flags.refuse("lora_rank", "--pre_seq_len asks for P-tuning", "Give one of them.")
    if "method" in flags:
        return {"method": flags.take("method", str), "prefix_length": flags.take("pre_seq_len", int)}
    if "pre_seq_len" in flags:
        return {"method": "ptuning", "prefix_length": flags.take("pre_seq_len", int), "prefix_dropout": 0.1}
    if has_adapter:  # It determines the method and its shape.
        return {"lora_dropout": 0.1} if tuning_project else {}
    if "lora_rank" in flags or tuning_project:
        # ChatGLM-Tuning fixes these in its code.
        return {"method": "lora", "lora_alpha": 32, "lora_dropout": 0.1, "lora_targets": "query_key_value"}
    return {"method": "full"}


def _no_training(flags: Flags, common: dict[str, Any]) -> None:
    for name in ("pre_seq_len", "lora_rank"):
        if name in flags and not common["adapter"]:
            raise flags.refuse(
                name, "nothing is trained, and no adapter is named", "Add --ptuning_checkpoint or --adapter."
            )
    flags.unneeded(["pre_seq_len", "prefix_projection", "lora_rank"], "read from the adapter")
    flags.unneeded(
        [
            *("train_file", "overwrite_output_dir", "per_device_train_batch_size", "num_train_epochs"),
            *("gradient_accumulation_steps", "save_total_limit", "deepspeed"),
        ],
        "nothing is trained",
    )


def _file(flags: Flags, name: str, needed: bool, without: str) -> str | None:
    if not needed:
        flags.unneeded([name], f"there is no {without}")
        return None
    if name not in flags:
        raise InputError(f"{without} needs --{name}.", "Name the file to score.")
    return flags.take(name, str)


def _saved_step(name: str | None) -> str | None:
    """Map a script's `OUTPUT/checkpoint-3000` to `OUTPUT/checkpoints/step-003000`."""
    path = Path(name or "")
    match = re.fullmatch(r"checkpoint-(\d+)", path.name)
    ours = path.parent / "checkpoints" / f"step-{int(match[1]):06}" if match else path
    if ours != path and ours.is_dir() and path.exists():
        raise InputError(
            f"Both {path} and glmtune's {ours} exist.", f"Name {ours} for the new run, or rename the old one."
        )
    return str(ours) if ours != path and ours.is_dir() else name


def _records_file(name: str | None) -> str | None:
    # Path.is_dir and glob raise for a name that is too long.
    if name and os.path.isdir(name) and any(Path(name).glob("*.arrow")):  # noqa: PTH112
        raise InputError(
            f"--dataset_path {name} holds tokens from tokenize_dataset_rows.py, which glmtune does not read.",
            "Name the JSONL file of context and target records that they were made from.",
        )
    return name
