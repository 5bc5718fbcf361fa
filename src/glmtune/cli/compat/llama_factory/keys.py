"""The keys of LLaMA-Factory 0.9.5 and of transformers' Trainer that are translated, each with its type and default."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, Json

from glmtune.core.config.options.fields import (
    Count,
    Fraction,
    Index,
    NonNegative,
    PathText,
    Positive,
    Seed,
    Text,
    split_commas,
)

Key = tuple[Any, Any]

_Listed = BeforeValidator(lambda value: split_commas([value] if isinstance(value, int | float) else value))
_Names = Annotated[list[str], _Listed]
_Strategy = Annotated[
    Literal["no", "steps", "epoch", "best"], BeforeValidator(lambda value: "no" if value is False else value)
]

MODEL: dict[str, Key] = {
    "model_name_or_path": (PathText, None),
    "model_revision": (Text, "main"),
    "adapter_name_or_path": (_Names, []),
    "adapter_folder": (PathText, None),
    "quantization_bit": (int, None),
    "quantization_method": (Text, "bnb"),
    "quantization_type": (Literal["nf4", "fp4"], "nf4"),
    "split_special_tokens": (bool, False),
    "template": (Text, None),
    "default_system": (Text, None),
    "enable_thinking": (bool | None, True),
    "cutoff_len": (Count, 2048),
    "bf16": (bool, False),
    "fp16": (bool, False),
    "pure_bf16": (bool, False),
}
DATA: dict[str, Key] = {
    "stage": (Literal["pt", "sft", "rm", "ppo", "dpo", "kto"], "sft"),
    "dataset": (_Names, []),
    "eval_dataset": (_Names, []),
    "dataset_dir": (PathText, "data"),
    "max_samples": (Count, None),
    "val_size": (NonNegative, 0),
    "streaming": (bool, False),
    "mix_strategy": (Literal["concat", "interleave_under", "interleave_over", "interleave_once"], "concat"),
    "interleave_probs": (Annotated[list[Positive], _Listed], []),
    "packing": (bool, None),
    "neat_packing": (bool, False),
    "train_on_prompt": (bool, False),
    "mask_history": (bool, False),
    "pref_beta": (NonNegative, 0.1),
    "pref_loss": (Literal["sigmoid", "hinge", "ipo", "kto_pair", "orpo", "simpo"], "sigmoid"),
    "simpo_gamma": (NonNegative, 0.5),
    "kto_chosen_weight": (Positive, 1.0),
    "kto_rejected_weight": (Positive, 1.0),
    "ref_model": (PathText, None),
    "ref_model_adapters": (_Names, []),
    "ref_model_quantization_bit": (int, None),
}
METHOD: dict[str, Key] = {
    "finetuning_type": (Literal["lora", "oft", "freeze", "full"], "lora"),
    "lora_rank": (Count, 8),
    "lora_alpha": (NonNegative, None),
    "lora_dropout": (Fraction, 0.0),
    "lora_target": (_Names, ["all"]),
    "additional_target": (_Names, []),
    "use_rslora": (bool, False),
    "use_dora": (bool, False),
    "loraplus_lr_ratio": (Positive, None),
    "resize_vocab": (bool, False),
    "create_new_adapter": (bool, False),
    "freeze_trainable_layers": (int, 2),
    "freeze_trainable_modules": (_Names, ["all"]),
    "moe_aux_loss_coef": (NonNegative, None),
}
OPTIMISATION: dict[str, Key] = {
    "per_device_train_batch_size": (Count, 8),
    "gradient_accumulation_steps": (Count, 1),
    "learning_rate": (NonNegative, 5e-5),
    "num_train_epochs": (Positive, 3.0),
    "max_steps": (int, -1),
    "lr_scheduler_type": (Text, "linear"),
    "lr_scheduler_kwargs": (dict[str, Any] | Json[dict[str, Any]], {}),
    "warmup_ratio": (Fraction, 0.0),
    "warmup_steps": (NonNegative, 0),
    "optim": (Text, "adamw_torch"),
    "weight_decay": (NonNegative, None),
    "adam_beta1": (Fraction, None),
    "adam_beta2": (Fraction, None),
    "adam_epsilon": (Positive, None),
    "max_grad_norm": (NonNegative, None),
    "label_smoothing_factor": (Fraction, None),
    "seed": (Seed, None),
    "disable_shuffling": (bool, False),
    "train_sampling_strategy": (Literal["random", "sequential", "group_by_length"], "random"),
    "deepspeed": (PathText, None),
    "fsdp": (Any, None),
    "torch_compile": (bool, False),
}
RUN: dict[str, Key] = {
    "do_train": (bool, None),
    "do_eval": (bool, False),
    "do_predict": (bool, False),
    "predict_with_generate": (bool, False),
    "output_dir": (PathText, None),
    "overwrite_output_dir": (bool, False),
    "resume_from_checkpoint": (bool | PathText, False),
    "save_strategy": (_Strategy, "steps"),
    "save_steps": (NonNegative, 500),
    "save_total_limit": (Index, 0),
    "eval_strategy": (_Strategy, "no"),
    "eval_steps": (NonNegative, None),
    "logging_steps": (NonNegative, 500),
    "load_best_model_at_end": (bool, False),
    "metric_for_best_model": (Text, "loss"),
    "early_stopping_steps": (Count, None),
    "report_to": (_Names, []),
    "use_swanlab": (bool, False),
    "swanlab_project": (Text, "llamafactory"),
    "swanlab_workspace": (Text, None),
    "swanlab_mode": (Literal["cloud", "local", "offline", "disabled"], None),
}
USE: dict[str, Key] = {
    "use_cpu": (bool, False),
    "no_cuda": (bool, False),
    "infer_dtype": (Literal["auto", "float16", "bfloat16", "float32"], "auto"),
    "do_sample": (bool, True),
    "temperature": (NonNegative, 0.95),
    "top_p": (Annotated[NonNegative, Field(le=1)], 0.7),
    "top_k": (Index, 50),
    "num_beams": (Count, 1),
    "eval_num_beams": (Count, None),
    "generation_num_beams": (Count, None),
    "max_new_tokens": (Count, 1024),
    "repetition_penalty": (Positive, None),
    "length_penalty": (float, None),
    "export_dir": (PathText, None),
    "export_device": (Literal["cpu", "auto"], "cpu"),
}
TRANSLATED = MODEL | DATA | METHOD | OPTIMISATION | RUN | USE
RENAMED = {
    "evaluation_strategy": "eval_strategy",
    "dpo_beta": "pref_beta",
    "kto_beta": "pref_beta",
    "orpo_beta": "pref_beta",
    "dpo_loss": "pref_loss",
    "dpo_ftx": "pref_ftx",
    "kto_ftx": "pref_ftx",
    "num_layer_trainable": "freeze_trainable_layers",
    "name_module_trainable": "freeze_trainable_modules",
    "train_last_turn_only": "mask_history",
}
"""Earlier releases' names, and today's."""
