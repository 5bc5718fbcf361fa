"""Translate the keys that choose the stage, its loss and its data sets."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from glmtune.cli.compat.llama_factory.job import FactoryJob
from glmtune.core.errors import InputError
from glmtune.data.dataset_info.entries import DatasetEntry, find_entry

_PAIR_LOSSES = {"sigmoid": "dpo", "orpo": "orpo", "simpo": "simpo"}
_OTHER_STAGES = {
    "rm": "Train on the same pairs with stage: dpo.",
    "ppo": "Use stage: dpo, or --task grpo with a reward function.",
}


def task_options(job: FactoryJob) -> dict[str, Any]:
    stage = job.take("stage")
    options: dict[str, Any] = {"max_samples": job.take("max_samples")}
    if job.native("task"):  # The stage's own options would not suit it.
        return options
    if stage in _OTHER_STAGES:
        job.refuse("stage", f"there is no stage {stage}", _OTHER_STAGES[stage])
        return options
    if stage == "pt":
        # Unpacked, each document is one example, as a plain text is in supervised training.
        packed = {"task": "pretrain", "cross_document_attention": True}
        return options | ({"text_column": "text"} if job.take("packing") is False else packed)
    options["train_on_turn_end"] = True
    if stage == "sft":
        if job.take("mask_history") & job.take("train_on_prompt"):
            job.refuse("train_on_prompt", "mask_history is set too", "Give one of them.")
        return options | {name: job.take(name) or None for name in ("mask_history", "train_on_prompt")}
    if stage == "kto":
        options |= {"task": "kto", "desirable_weight": job.take("kto_chosen_weight")}
        options |= {"undesirable_weight": job.take("kto_rejected_weight")}
    elif (loss := job.take("pref_loss")) in _PAIR_LOSSES:
        options |= {"task": _PAIR_LOSSES[loss], "simpo_gamma": job.take("simpo_gamma") if loss == "simpo" else None}
    else:
        job.refuse("pref_loss", f"there is no {loss} loss", "Use sigmoid, orpo or simpo.")
        return options
    return options | {"beta": job.take("pref_beta")}


def training_data(job: FactoryJob) -> dict[str, Any]:
    options = _held_out(job)
    if job.native("data"):
        return options
    if not (names := job.take("dataset")):
        job.mistakes.add("dataset is missing.", "Name an entry of dataset_info.json, or give --data.", about="data")
    options["data"] = data_sets(job, "dataset")
    strategy, shares = job.take("mix_strategy"), job.take("interleave_probs")
    if shares and (strategy == "concat" or len(shares) != len(names)):
        job.refuse("interleave_probs", "it needs an interleaving mix_strategy, and one share for each data set")
    elif len(names) > 1 and strategy in ("interleave_under", "interleave_over"):
        until = "any" if strategy == "interleave_under" else "all"
        options |= {"data_weights": shares or [1] * len(names), "mix_epoch": until}
    elif len(names) > 1 and shares:
        job.notes.append("interleave_once takes each record once, so interleave_probs has no effect on an epoch.")
    return options


def packing_options(job: FactoryJob, options: Mapping[str, Any]) -> dict[str, Any]:
    """`options` are those of the data. Packing changes what a step counts, so only training has it."""
    if job.peek("stage") != "sft" or job.native("task") not in (None, "sft"):
        return {}
    if not (given := list(filter(job.take, ("packing", "neat_packing")))):
        return {}
    if options.get("data_weights"):
        job.refuse(given[0], "interleaved data is not packed", "Set it to false, or use mix_strategy: concat.")
        return {}
    if "neat_packing" not in given:
        job.notes.append("Packed examples do not attend to each other, as with neat_packing.")
    return {"pack_examples": True}


def _held_out(job: FactoryJob) -> dict[str, Any]:
    size = job.take("val_size")
    if size > 1e-6 and job.peek("eval_dataset"):
        job.refuse("val_size", "eval_dataset is set too", "Give one of them.")
    elif size > 1e-6:
        return {"eval_size": int(size)} if size >= 1 else {"eval_fraction": size}
    return {} if job.native("eval_data") else {"eval_data": data_sets(job, "eval_dataset")}


def data_sets(job: FactoryJob, key: str) -> list[str] | None:
    """The `--data` values for the names in `dataset` or `eval_dataset`."""
    if not (names := job.take(key)):
        return None
    folder = job.take("dataset_dir")
    if folder == "ONLINE":
        _check_streaming(job, is_on_a_hub=True)
        return [f"hf:{name}" for name in names]
    listing = Path(folder, "dataset_info.json")
    references = [f"{listing}:{name}" for name in names]
    if folder.startswith("REMOTE:"):
        job.refuse("dataset_dir", "dataset_info.json is read from a folder", "Download it, and name its folder.")
    elif not listing.is_file():
        job.mistakes.add(f"{listing}: no such file.", "Give its folder as dataset_dir=FOLDER.")
    else:
        for name, reference in zip(names, references, strict=True):
            try:
                if found := find_entry(reference):
                    _check_entry(job, key, name, found[1])
            except InputError as error:
                job.mistakes.add(str(error))
    return references


def _check_entry(job: FactoryJob, key: str, name: str, entry: DatasetEntry) -> None:
    _check_streaming(job, is_on_a_hub=bool(entry.hub_name(False)))
    stage = job.peek("stage")
    suited = "dpo" if entry.ranking else "kto" if entry.columns.kto_tag else "sft"
    if not job.native("task") and stage not in (suited, *_OTHER_STAGES) and (stage != "pt" or entry.ranking):
        remedy = f"Use stage: {suited}, or check ranking and kto_tag in its entry."
        job.refuse(key, f"dataset_info.json does not describe {name} as data for the stage {stage}", remedy)
    if media := [part for part in ("images", "videos", "audios") if getattr(entry.columns, part)]:
        job.refuse(key, f"{name} has {media[0]}, and glmtune trains on text only", "Leave that data set out.")


def _check_streaming(job: FactoryJob, is_on_a_hub: bool) -> None:
    if is_on_a_hub and job.peek("streaming"):
        job.refuse("streaming", "a hub's data set is downloaded whole", "Set it to false, or save a part as a file.")
