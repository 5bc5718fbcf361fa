"""Find the option that a wrong name means: one that it misspells, or another tool's name for the same thing."""

import re
from collections.abc import Iterable

from glmtune.core.config.options import COMMANDS, Options, canonical_name, flag

DISPLAY_KEYS = ("json", "debug")
"""Keys that only the command line reads."""

# The usual names in transformers, peft, TRL, LLaMA-Factory, ms-swift, axolotl, Megatron and vLLM.
_OTHER_NAMES = {
    "model": "model_name_or_path model_name model_path model_id model_id_or_path model_dir base_model",
    "adapter": "adapter_name_or_path adapter_path lora_path lora_model_dir",
    "revision": "model_revision",
    "hub": "use_hf use_modelscope",
    "tokenizer": "tokenizer_name tokenizer_path tokenizer_name_or_path",
    "data": "dataset datasets dataset_name dataset_path data_path data_file data_files train_file train_data",
    "eval_data": "eval_dataset val_dataset validation_file eval_file val_data valid_data",
    "eval_fraction": "val_size val_set_size test_size split_dataset_ratio",
    "eval_steps": "eval_interval eval_every",
    "output": "output_dir out_dir out output_path output_file export_dir save_dir",
    "overwrite": "overwrite_output_dir force",
    "task": "stage rlhf_type",
    "method": "finetuning_type train_type tuner_type sft_type",
    "max_length": "cutoff_len max_seq_length max_seq_len max_len seq_length seq_len sequence_len model_max_length",
    "system": "system_prompt default_system",
    "prompt_prefix": "source_prefix",
    "thinking": "enable_thinking",
    "text_column": "dataset_text_field",
    "data_workers": "preprocessing_num_workers dataset_num_proc",
    "data_weights": "interleave_probs",
    "dtype": "fp16 bf16 torch_dtype precision mixed_precision",
    "quantize": "quantization quantization_bit quant_bits load_in_4bit load_in_8bit qlora",
    "learning_rate": "lr",
    "epochs": "num_train_epochs num_epochs n_epochs max_epochs",
    "max_steps": "steps train_steps max_train_steps num_steps train_iters iters",
    "batch_size": "batch bs global_batch_size train_batch_size per_device_train_batch_size per_device_eval_batch_size "
    "gradient_accumulation_steps",
    "schedule": "scheduler lr_scheduler lr_schedule lr_decay_style",
    "warmup_steps": "num_warmup_steps lr_warmup_iters",
    "weight_decay": "wd",
    "optimizer": "optim",
    "adam_beta1": "beta1",
    "adam_beta2": "beta2",
    "adam_epsilon": "adam_eps",
    "max_grad_norm": "clip_grad grad_clip gradient_clipping",
    "label_smoothing": "label_smoothing_factor",
    "router_loss": "router_aux_loss_coef moe_aux_loss_coef",
    "lora_rank": "lora_r r rank",
    "lora_alpha": "alpha",
    "lora_targets": "lora_target_modules",
    "dora": "use_dora",
    "rslora": "use_rslora",
    "lora_plus_ratio": "loraplus_lr_ratio lorap_lr_ratio",
    "modules_to_save": "additional_target lora_modules_to_save",
    "pack_examples": "packing neat_packing sample_packing",
    "reference": "ref_model",
    "prefix_length": "pre_seq_len",
    "beta": "pref_beta dpo_beta",
    "group_size": "num_generations",
    "reward": "reward_funcs",
    "teacher": "teacher_model teacher_model_name_or_path",
    "compile": "torch_compile",
    "nproc": "nproc_per_node num_processes num_gpus",
    "tensor_parallel": "tensor_parallel_size tensor_model_parallel_size tp",
    "save_steps": "save_interval save_every",
    "keep_best": "load_best_model_at_end",
    "patience": "early_stopping_patience early_stopping_steps",
    "wandb": "wandb_project",
    "swanlab": "swanlab_project use_swanlab",
    "max_new_tokens": "max_tokens max_completion_length",
    "temperature": "temp",
    "generate": "predict_with_generate",
    "merge": "merge_lora",
}
_MEANT = {other: name for name, others in _OTHER_NAMES.items() for other in others.split()}
_CAVEATS = {"batch_size": "It counts a whole step: every device and all accumulation."}
# Each is one letter from a word of an option, and means something else.
_OTHER_WORDS = "test next mode modal date meta speed feed stop stops post sort cost mix row tokenize"
_WORDS = {word for kind in COMMANDS.values() for name in kind.model_fields for word in name.split("_")}
_WORDS |= set(_OTHER_WORDS.split())


def typo_of(typed: str, known: Iterable[str]) -> str | None:
    """The known name that `typed` misspells, if there is exactly one."""
    words = _words(typed[:100])
    same = [name for name in known if _is_misspelt(words, _words(name))]
    return same[0] if len(set(map(canonical_name, same))) == 1 else None


def meant_option(typed: str, kind: type[Options]) -> str | None:
    """The option of `kind` that the unknown name `typed` stands for."""
    aliases = filter(None, (kind.spec(name).alias for name in kind.model_fields))
    known = [*kind.model_fields, *aliases, *DISPLAY_KEYS]
    if _commands_with(typed):
        return None
    match = _MEANT.get(typed) or typo_of(typed, known) or _MEANT.get(typo_of(typed, _MEANT) or "")
    return match if match in known else None


def suggestion(name: str, kind: type[Options], as_flag: bool = False) -> str:
    """The remedy for an unknown option."""
    if match := meant_option(name, kind):
        caveat = _CAVEATS.get(match, "") if "per_device_train" in name or "accumulation" in name else ""
        return f"Did you mean {flag(match) if as_flag else match}? {caveat}".rstrip()
    if name in DISPLAY_KEYS:
        return "It is only for the command line."
    if commands := _commands_with(name):
        return f"It is an option of {', '.join(commands)}."
    return "--help lists the options."


def _commands_with(name: str) -> list[str]:
    return [command for command, kind in COMMANDS.items() if canonical_name(name) in kind.model_fields]


def _words(name: str) -> list[str]:
    return re.split(r"[-_. ]+", name.lower())


def _is_misspelt(typed: list[str], known: list[str]) -> bool:
    """Compare word by word, since `min_length` is no slip for `max_length`, although few letters differ."""
    if "".join(typed) == "".join(known) or sorted(typed) == sorted(known):
        return True
    if len(typed) != len(known):
        return len("".join(known)) > 7 and _edits("".join(typed), "".join(known)) == 1 and len(typed) < len(known)
    return all(map(_is_same_word, typed, known))


def _is_same_word(typed: str, known: str) -> bool:
    if known in (typed, f"{typed}s") or (typed == f"{known}s" and len(known) > 2):
        return True
    if typed in _WORDS or min(len(typed), len(known)) < 2 or re.sub(r"\D", "", typed) != re.sub(r"\D", "", known):
        return False
    # Two slips are allowed only inside a long word: another start or ending makes another word.
    is_long = len(known) > 7 and (typed[:2], typed[-1]) == (known[:2], known[-1])
    return len(known) > 2 and _edits(typed, known) <= 1 + is_long


def _edits(first: str, second: str) -> int:
    """The edit distance, in which swapping two neighbours counts once."""
    rows = [list(range(len(second) + 1))]
    for i, letter in enumerate(first):
        row = [i + 1]
        for j, other in enumerate(second):
            row.append(min(row[j] + 1, rows[i][j + 1] + 1, rows[i][j] + (letter != other)))
            if i and j and letter == second[j - 1] and other == first[i - 1]:
                row[-1] = min(row[-1], rows[i - 1][j - 1] + 1)
        rows.append(row)
    return rows[-1][-1]
