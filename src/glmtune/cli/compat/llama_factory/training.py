"""Translate the keys of a training run: the method, the optimizer, the schedule and the run folder."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from glmtune.cli.compat.deepspeed_file import apply_deepspeed_path
from glmtune.cli.compat.llama_factory.data import packing_options, task_options, training_data
from glmtune.cli.compat.llama_factory.job import FactoryJob
from glmtune.cli.compat.llama_factory.model import (
    count_gpus,
    is_run,
    model_options,
    our_checkpoint,
    reference_options,
    training_dtype,
)
from glmtune.cli.compat.llama_factory.untranslated import REFUSED_IN_TRAINING
from glmtune.core.config.engine_files import read_accelerate_file
from glmtune.core.errors import InputError
from glmtune.core.storage.files import read_json_object
from glmtune.core.storage.run_results import last_checkpoint
from glmtune.core.system.launcher_environment import rank_info

_SCHEDULES = {
    **dict.fromkeys(["linear", "polynomial"], "linear"),
    **dict.fromkeys(["cosine", "cosine_with_restarts", "cosine_with_min_lr"], "cosine"),
    **dict.fromkeys(["constant", "constant_with_warmup"], "constant"),
}
_OPTIMIZERS = {
    **dict.fromkeys(["adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit"], None),
    **dict.fromkeys(["adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_8bit"], "adamw-8bit"),
}
_OF_A_NEW_ADAPTER = (
    "lora_rank",
    "lora_alpha",
    "lora_dropout",
    "lora_target",
    "additional_target",
    "use_dora",
    "use_rslora",
)
_SAME_NAMES = ("weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm", "seed")


def training_options(job: FactoryJob) -> dict[str, Any]:
    job.refuse_any(REFUSED_IN_TRAINING)
    options = model_options(job, reads_records=True)
    options |= task_options(job) | training_data(job)
    options |= packing_options(job, options) | reference_options(job, options)
    options |= _method(job, job.native("adapter") or options["adapter"]) | _optimizer(job) | _schedule(job)
    if job.take("disable_shuffling") | (job.take("train_sampling_strategy") == "sequential"):
        options["shuffle"] = False
    later = _run_folder(job) | _intervals(job) | _trackers(job)
    options["dtype"] = training_dtype(job)  # Last, because counting the GPUs imports torch.
    _batch_and_engine(job, options)
    return options | later


def _method(job: FactoryJob, adapter: str | None) -> dict[str, Any]:
    method = job.native("method") or job.take("finetuning_type")
    options = {"method": method, "router_loss": job.take("moe_aux_loss_coef")}
    if method == "oft":
        job.refuse("finetuning_type", "there is no OFT", "Use lora.")
        return {}
    if method == "freeze":
        if job.take("freeze_trainable_modules") != ["all"]:
            job.refuse("freeze_trainable_modules", "a layer is trained whole", "Use all, or LoRA with lora_target.")
        if (layers := job.take("freeze_trainable_layers")) <= 0:
            job.refuse("freeze_trainable_layers", "only the upper layers can be chosen", "Give a number above 0.")
        return options | {"trainable_layers": max(layers, 1)}
    if method != "lora":
        return options
    options |= {"trainable_tokens": "none", "lora_plus_ratio": job.take("loraplus_lr_ratio")}
    has_dropout = job.peek("stage") not in ("dpo", "kto")
    if not has_dropout:
        job.drop(["lora_dropout"], "LLaMA-Factory turns dropout off in dpo and kto")
    if adapter:
        if job.take("create_new_adapter"):
            remedy = "Set it to false to go on training the adapter, or merge that with glmtune export first."
            job.refuse("create_new_adapter", "glmtune loads one adapter", remedy)
        job.drop(_OF_A_NEW_ADAPTER, "as the adapter")
        with suppress(InputError):  # The adapter is checked when it is loaded.
            stored = read_json_object(Path(adapter, "adapter_config.json"))
            options["lora_dropout"] = (has_dropout and stored.get("lora_dropout")) or None
            options["trainable_tokens"] = None if stored.get("trainable_token_indices") else "none"
        return options
    whole = job.take("additional_target") or (["embed_tokens", "lm_head"] if job.take("resize_vocab") else [])
    rank, targets = _whole_number(job.native("lora_rank"), job.take("lora_rank")), job.take("lora_target")
    return options | {
        "lora_rank": rank,
        "lora_alpha": job.take("lora_alpha") or 2 * rank,
        "lora_dropout": job.take("lora_dropout") or None,
        "lora_targets": None if targets == ["all"] else ",".join(targets),
        "modules_to_save": ",".join(whole) or None,
        "dora": job.take("use_dora") or None,
        "rslora": job.take("use_rslora") or None,
    }


def _optimizer(job: FactoryJob) -> dict[str, Any]:
    if (name := job.take("optim")) not in _OPTIMIZERS:
        job.refuse("optim", f"there is no {name[:60]}", "Use adamw_torch or adamw_8bit.")
    options = {"optimizer": _OPTIMIZERS.get(name), "label_smoothing": job.take("label_smoothing_factor")}
    return options | {name: job.take(name) for name in _SAME_NAMES}


def _schedule(job: FactoryJob) -> dict[str, Any]:
    name, rate, steps = job.take("lr_scheduler_type"), job.take("learning_rate"), job.take("max_steps")
    if name not in _SCHEDULES:
        job.refuse("lr_scheduler_type", f"there is no {name[:60]} schedule", "Use cosine, linear or constant.")
    options = {"learning_rate": rate, "schedule": _SCHEDULES.get(name), "final_rate_ratio": _final_ratio(job, rate)}
    options |= {"max_steps": steps} if steps > 0 else {"epochs": job.take("num_train_epochs")}
    # transformers' constant schedule has no warm-up, and a warmup_steps below 1 is a ratio.
    warmup = 0 if name == "constant" else job.take("warmup_steps") or job.take("warmup_ratio")
    options |= {"warmup_ratio": warmup} if 0 < warmup < 1 else {"warmup_steps": int(warmup)}
    return options | {"warmup_shape": "from-zero" if warmup else None}


def _final_ratio(job: FactoryJob, rate: float) -> float | None:
    name, settings = job.take("lr_scheduler_type"), dict(job.take("lr_scheduler_kwargs"))
    ratio = 0.0
    with suppress(TypeError, ValueError, ZeroDivisionError):  # What is left in `settings` is refused.
        if name == "cosine_with_min_lr":
            ratio = float(settings.get("min_lr_rate", 0)) or float(settings.get("min_lr", 0)) / rate
            settings = {key: value for key, value in settings.items() if key not in ("min_lr", "min_lr_rate")}
        elif name == "polynomial":
            ratio = float(settings.get("lr_end", 1e-7)) / rate
            settings = {
                key: value for key, value in settings.items() if key != "lr_end" and (key, value) != ("power", 1)
            }
    if settings:
        remedy = "Leave it out. cosine_with_min_lr takes min_lr or min_lr_rate."
        job.refuse("lr_scheduler_kwargs", f"the schedule takes no {json.dumps(settings, default=str)[:100]}", remedy)
    return ratio or None


def _batch_and_engine(job: FactoryJob, options: dict[str, Any]) -> None:
    """Count the processes that LLaMA-Factory would start, and with them the examples of a step."""
    ways = max(_whole_number(job.native("tensor_parallel"), 1), 1)
    if place := rank_info():
        processes = place.size
    else:
        if os.environ.get("NNODES", "1") != "1":
            job.mistakes.add("NNODES is set, and glmtune starts no other node.", "Start it with torchrun on each.")
        stated = job.native("nproc") or os.environ.get("NPROC_PER_NODE")
        if not stated and (path := job.native("accelerate_config")):
            stated = read_accelerate_file(Path(path)).options.get("nproc")
        processes = _whole_number(stated, 0) or max(count_gpus(job), ways)
        options["nproc"] = processes if stated or processes > 1 else None
    options |= {"engine": "fsdp" if job.take("fsdp") else None, "compile": job.take("torch_compile") or None}
    sizes = job.take("per_device_train_batch_size"), job.take("gradient_accumulation_steps"), max(processes // ways, 1)
    options["batch_size"] = sizes[0] * sizes[1] * sizes[2]
    if path := job.native("deepspeed") or job.take("deepspeed"):
        try:
            job.notes += apply_deepspeed_path(Path(path), "deepspeed", options, *sizes)
        except InputError as error:
            job.mistakes.add(str(error))


def _run_folder(job: FactoryJob) -> dict[str, Any]:
    output = job.native("output") or job.take("output_dir")
    overwrites, resumed = job.take("overwrite_output_dir"), job.take("resume_from_checkpoint")
    if not isinstance(output, str | os.PathLike):
        return {}
    last = last_checkpoint(Path(output)) if is_run(output) else None
    theirs = not is_run(output) and any(Path(output).glob("checkpoint-*/trainer_state.json"))
    restart = "To go on from its weights, name it as adapter_name_or_path or the model, with another output_dir."
    if isinstance(resumed, str):
        if not last or last.resolve() not in (Path(resumed).resolve(), (our_checkpoint(resumed) or Path()).resolve()):
            job.refuse("resume_from_checkpoint", "glmtune resumes only from its own last one in output_dir", restart)
    elif theirs and (resumed or not (overwrites or job.native("overwrite"))):
        job.refuse("output_dir", "it holds a checkpoint of LLaMA-Factory's, which glmtune cannot resume", restart)
    if overwrites and last and not resumed and job.native("overwrite") is None:
        job.notes.append(f"The run in {output} starts again. With overwrite_output_dir=false it would be resumed.")
    return {"output": output, "overwrite": (overwrites and not resumed) or None}


def _intervals(job: FactoryJob) -> dict[str, Any]:
    saving = job.take("save_strategy")
    options = {"keep_checkpoints": 1 if saving == "no" else job.take("save_total_limit")}
    options["save_steps"] = _interval(job, "save", saving, job.take("save_steps") if saving == "steps" else None)
    if job.peek("eval_dataset") or job.peek("val_size") or job.native("eval_data"):
        scoring = job.take("eval_strategy")
        steps = (job.take("eval_steps") or job.take("logging_steps")) if scoring == "steps" else None
        options["eval_steps"] = _interval(job, "eval", scoring, steps)
        options |= {"keep_best": job.take("load_best_model_at_end") or None}
        options |= {"patience": job.take("early_stopping_steps")}
        names = job.peek("eval_dataset")
        losses = ["loss", *([f"{names[0]}_loss"] if len(names) == 1 else [])]
        if job.take("metric_for_best_model").removeprefix("eval_") not in losses:
            job.refuse("metric_for_best_model", "the best has the lowest loss on all the evaluation data")
    if "eval_steps" not in options or "eval_steps" in job:
        job.drop(["logging_steps"], "every step is in metrics.jsonl and report.html")
    return options


def _interval(job: FactoryJob, what: str, strategy: str, steps: float | None) -> int | None:
    if steps and steps >= 1:
        return int(steps)
    if strategy != "no" and not job.native(f"{what}_steps"):
        job.notes.append(f"{what}_steps is a tenth of the run, from 10 to 500, since only steps are counted.")
    return None


def _trackers(job: FactoryJob) -> dict[str, Any]:
    wanted = set(job.take("report_to")) - {"none", "all"}
    if others := wanted - {"tensorboard", "wandb", "swanlab"}:
        job.refuse("report_to", f"there is no {min(others)[:60]}", "Use tensorboard, wandb or swanlab.")
    options: dict[str, Any] = {"tensorboard": "tensorboard" in wanted or None}
    options["wandb"] = os.environ.get("WANDB_PROJECT", "llamafactory") if "wandb" in wanted else None
    if job.take("use_swanlab") or "swanlab" in wanted:
        project = "/".join(filter(None, [job.take("swanlab_workspace"), job.take("swanlab_project")]))
        options |= {"swanlab": project, "swanlab_mode": job.take("swanlab_mode")}
    return options


def _whole_number(value: Any, default: int) -> int:
    """A native option's value. A bad one is refused when the options are checked."""
    return int(value) if str(value).isdecimal() else default
