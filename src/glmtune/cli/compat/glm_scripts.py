"""Translate the flags of GLM's sequence-to-sequence fine-tuning script."""

from pathlib import Path
from typing import Any

from glmtune.cli.compat.deepspeed_file import apply_deepspeed_file, count_replicas
from glmtune.cli.compat.flags import Flags, Translation
from glmtune.core.errors import InputError

MARKERS = ("load_pretrained", "data_dir")
_POSITIONS = 1025
_UNSUPPORTED = {
    "no_block_position": "glmtune always counts positions within the span",
    "old_checkpoint": "glmtune does not read that earlier naming of the weights",
}
_UNNEEDED = {
    "read from the checkpoint": (
        *("block_lm", "num_layers", "hidden_size", "max_position_embeddings", "max_sequence_length"),
        *("tokenizer_model_type", "fix_command_token"),
    ),
    "set by the launcher": ("local_rank",),
    "nothing is padded": ("mask_pad_token",),
    "every step is in metrics.jsonl": ("log_interval",),
    "the whole validation set is scored, by its loss": ("eval_iters", "eval_epoch"),
    "see --save-steps": ("save_epoch", "save_interval"),
    "no effect here": ("finetune", "cloze_eval", "no_load_lr_scheduler", "no_load_optim", "num_workers"),
}


def translate(command: str, flags: Flags) -> Translation:
    for name, cause in _UNSUPPORTED.items():
        if flags.switch(name):
            raise flags.refuse(name, cause)
    for name, only in (("task", "customization"), ("tokenizer_type", "ChineseSPTokenizer")):
        if flags.take_or(name, only) != only:
            raise flags.refuse(name, f"glmtune has only {only}", f"Use {flags.typed(name)} {only}.")
    for reason, names in _UNNEEDED.items():
        flags.unneeded(names, reason)
    data = flags.take_any("data_dir", "data")
    if data is None:
        raise InputError("--data-dir is missing.", "Name the folder of .source and .target files.")
    source, target = flags.take("src_seq_length", int), flags.take("tgt_seq_length", int)
    if (source is None) != (target is None):
        raise InputError("--src-seq-length and --tgt-seq-length go together.", "Give both, or --max-length.")
    if source and target and source + target > _POSITIONS:
        flags.notes.append(f"The source and the target share one limit, here the model's {_POSITIONS} positions.")
    save, experiment = flags.take_any("save", "output"), flags.take_or("experiment_name", "")
    output = str(Path(save, experiment)) if save else None
    common = {
        "model": flags.take_any("load_pretrained", "model"),
        "adapter": flags.take("adapter", str),
        "num_attention_heads": flags.take("num_attention_heads", int),
        "tokenizer": flags.take("tokenizer", str),
        "mask_token": "[sMASK]" if flags.switch("task_mask") else "[MASK]",
        "dtype": "float16" if flags.switch("fp16") else None,
        "max_length": min(source + target, _POSITIONS) if source and target else None,
    }

    commands: list[tuple[str, dict[str, Any]]] = []
    epochs = flags.take("epochs", float)
    training = _training(flags, common) | {"data": data, "epochs": epochs, "output": output}
    trains = command == "train" and epochs != 0  # In that script, 0 epochs means evaluation only.
    if trains:
        commands.append(("train", training))
        final = str(Path(output or "", "final"))
        whole_model = training["method"] in ("full", "freeze")
        common |= (
            {"model": final, "num_attention_heads": None, "tokenizer": None} if whole_model else {"adapter": final}
        )
    else:
        flags.notes.append("Nothing is trained, so flags for training have no effect.")
    if not trains or Path(data, "test.source").is_file():
        predictions = str(Path(output, "test-predictions.jsonl")) if output else None
        commands.append(("eval", common | _decoding(flags, target) | {"data": data, "predictions": predictions}))
        flags.notes.append("ROUGE is counted on jieba's words, so it differs from the script's.")
    else:
        decoding = (
            "min_tgt_length",
            "length_penalty",
            "no_repeat_ngram_size",
            "num_beams",
            "select_topk",
            "top_k",
            "top_p",
        )
        flags.unneeded([*decoding, "eval_batch_size"], "there is no test.source to decode")
    return flags.finish(commands)


def _training(flags: Flags, common: dict[str, Any]) -> dict[str, Any]:
    """The options of `train`, with the script's defaults."""
    per_device, accumulation = flags.take_or("batch_size", 4), flags.take_or("gradient_accumulation_steps", 1)
    schedule = flags.take_or("lr_decay_style", "linear")
    if schedule not in ("linear", "cosine", "constant"):
        raise flags.refuse("lr_decay_style", f"there is no {schedule} schedule", "Use linear, cosine or constant.")
    options = common | {
        "method": flags.take("method", str) or (None if common["adapter"] else "full"),
        "learning_rate": flags.take_or("lr", 1e-4),
        "schedule": schedule,
        "final_rate_ratio": flags.take_or("lr_decay_ratio", 0.1),
        "warmup_ratio": flags.take_or("warmup", 0.01),
        "weight_decay": flags.take_or("weight_decay", 0.01),
        "adam_epsilon": flags.take("adam_eps", float),
        "max_grad_norm": flags.take("clip_grad", float),
        "model_dropout": True,
        "seed": flags.take_or("seed", 1234),
        "recompute": flags.switch("checkpoint_activations") | flags.switch("deepspeed_activation_checkpointing")
        or None,
        "eval_steps": flags.take("eval_interval", int) or None,
        "eval_fraction": 0 if flags.switch("no_validation") else None,
    }
    flags.unneeded(["deepspeed"], "--deepspeed_config says so")
    replicas = count_replicas(flags, options, flags.take_or("model_parallel_size", 1))
    apply_deepspeed_file(flags, "deepspeed_config", options, per_device, accumulation, replicas)
    return options


def _decoding(flags: Flags, target_length: int | None) -> dict[str, Any]:
    beams, searches = flags.take_or("num_beams", 1), flags.switch("select_topk")
    if beams > 1 and not searches:
        raise flags.refuse("num_beams", "without --select-topk the beams would be sampled", "Add --select-topk.")
    if searches:
        flags.unneeded(["top_k", "top_p"], "--select-topk does not sample")
    top_k, top_p = flags.take_or("top_k", 0), flags.take_or("top_p", 0.0)
    return {
        "generate": True,
        "max_new_tokens": target_length,
        "min_new_tokens": flags.take("min_tgt_length", int),
        "num_beams": beams,
        "length_penalty": flags.take_or("length_penalty", 0.0),
        "temperature": None if searches else 1.0,
        "top_k": top_k or None,
        "top_p": top_p or None,
        "batch_size": flags.take("eval_batch_size", int),
    }
