"""Translate the keys that choose the model, its template, its precision and its decoding."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from glmtune.cli.compat.llama_factory.job import FactoryJob
from glmtune.core.chat.named_templates import NAMED_TEMPLATES, PREFIX
from glmtune.core.config.resolve import read_config
from glmtune.core.config.suggestions import typo_of
from glmtune.core.storage.run_results import last_checkpoint

_QUANTIZATIONS = {("bnb", 4): "nf4", ("bnb", 8): "int8", ("hqq", 4): "int4", ("hqq", 8): "int8", ("eetq", 8): "int8"}
_THEIR_FILES = {"adapter_config.json": "adapter", "config.json": "model"}


def model_options(job: FactoryJob, reads_records: bool) -> dict[str, Any]:
    """With `reads_records`, thinking has LLaMA-Factory's default. Otherwise a result thinks as it was trained."""
    revision = job.take("model_revision")
    options = {
        "model": _saved(job, "model_name_or_path", job.take("model_name_or_path")),
        "revision": None if revision == "main" or "model" in job.flags else revision,
        "adapter": _adapter(job),
        "quantize": _quantization(job),
        "allow_special_tokens": not job.take("split_special_tokens") or None,
        "max_length": job.take("cutoff_len") if reads_records or "cutoff_len" in job else None,
        "device": "cpu" if job.take("use_cpu") | job.take("no_cuda") else None,
    }
    name = job.peek("template")
    if job.peek("stage") == "pt" and reads_records:  # Documents have no turns.
        return options | {"template": job.take("template") if name in ("chatglm2", "chatglm3") else None}
    if (name := job.take("template")) and name not in NAMED_TEMPLATES and not job.native("template"):
        likely = typo_of(name, NAMED_TEMPLATES)
        remedy = f"Did you mean {likely}?" if likely else "Leave it out, for the model's own."
        job.refuse("template", f"LLaMA-Factory 0.9.5 has no template {name[:60]}", remedy)
    named = NAMED_TEMPLATES.get(name)
    if (not named or named.reasons) and ("enable_thinking" in job or (named and reads_records)):
        options["thinking"] = {True: "on", False: "off", None: "auto"}[job.take("enable_thinking")]
    return options | {"template": named and PREFIX + name, "system": job.take("default_system")}


def reference_options(job: FactoryJob, options: Mapping[str, Any]) -> dict[str, Any]:
    """The reference of DPO and KTO, which is by default the model without its adapter. `options` have those two."""
    if options.get("task") not in ("dpo", "kto") or job.native("reference"):
        return {}
    if not (name := job.take("ref_model")):
        model, adapter = (job.native(each) or options[each] for each in ("model", "adapter"))
        return {"reference": model if adapter else None}
    if job.take("ref_model_quantization_bit") != job.peek("quantization_bit"):
        remedy = "Give ref_model_quantization_bit the value of quantization_bit."
        job.refuse("ref_model", "the reference is quantized as the trained model is", remedy)
    if not (adapters := job.take("ref_model_adapters")):
        return {"reference": _saved(job, "ref_model", name)}
    if len(adapters) > 1 or name != job.peek("model_name_or_path"):
        remedy = "Merge them with glmtune export, and name that as ref_model."
        job.refuse("ref_model_adapters", "the reference may have one adapter, on the trained model", remedy)
    return {"reference": _saved(job, "ref_model_adapters", os.path.expanduser(adapters[0]))}  # noqa: PTH111


def count_gpus(job: FactoryJob) -> int:
    """The GPUs that the job would use. A job that asks for CUDA has one at least."""
    device = job.native("device") or ("cpu" if job.peek("use_cpu") or job.peek("no_cuda") else "auto")
    if device == "cpu" or job.mistakes.messages:  # A refusal does not wait for torch.
        return 0
    import torch

    return max(torch.cuda.device_count(), int(device == "cuda"))


def training_dtype(job: FactoryJob) -> str | None:
    is_bfloat16, is_float16 = job.take("bf16") | job.take("pure_bf16"), job.take("fp16")
    if is_bfloat16 and is_float16:
        job.refuse("fp16", "bf16 is set too", "Give one of them.")
    half = "bfloat16" if is_bfloat16 else "float16" if is_float16 else None
    if half and not job.native("dtype") and not count_gpus(job):
        job.notes.append(f"On a CPU float32 is used in place of {half}, unless --dtype asks for it.")
        return None
    return half


def inference_dtype(job: FactoryJob) -> str | None:
    return None if (dtype := job.take("infer_dtype")) == "auto" else dtype


def decoding_options(job: FactoryJob) -> dict[str, Any]:
    beams = job.take("eval_num_beams") or job.take("generation_num_beams") or job.take("num_beams")
    options = {name: job.take(name) for name in ("max_new_tokens", "repetition_penalty", "length_penalty", "seed")}
    samples = job.take("do_sample")
    if beams > 1 or str(job.native("num_beams") or 1) != "1":
        job.notes += ["Beam search does not sample, where LLaMA-Factory's would."] * samples
        return options | {"num_beams": beams}
    return options | {name: job.take(name) for name in ("temperature", "top_p", "top_k") if samples}


def result_of(run: Path) -> Path:
    """The weights that LLaMA-Factory would have left in this output_dir."""
    keeps_best = read_config(run / "run.yaml")[0].get("keep_best") and (run / "best").is_dir()
    return run / ("best" if keeps_best else "final")


def their_result(output: str) -> dict[str, Any]:
    """The options that load what LLaMA-Factory itself left in this output_dir, if it finished there."""
    found = [option for file, option in _THEIR_FILES.items() if os.path.isfile(Path(output, file))]  # noqa: PTH113
    if "adapter" in found:
        return {"adapter": output}
    return {"model": output, "revision": None, "adapter": None} if found else {}


def is_run(folder: str | os.PathLike[str]) -> bool:
    return os.path.isfile(Path(folder, "run.yaml"))  # noqa: PTH113  Path.is_file raises for a name that is too long.


def our_checkpoint(name: str) -> Path | None:
    """Map `OUTPUT/checkpoint-500` to `OUTPUT/checkpoints/step-000500`."""
    match = re.fullmatch(r"checkpoint-(\d{1,9})", Path(name).name)
    return Path(name).parent / "checkpoints" / f"step-{int(match[1]):06}" if match else None


def _saved(job: FactoryJob, key: str, name: str | None) -> str | None:
    """Map an output_dir, or a checkpoint of it, to the folder in which a glmtune run keeps those weights."""
    if not name:
        return None
    ours = result_of(Path(name)) if is_run(name) else our_checkpoint(name)
    theirs = next(filter(os.path.isfile, (Path(name, each) for each in _THEIR_FILES)), None)
    if not (ours and os.path.isdir(ours)):  # noqa: PTH112
        if is_run(name) and not theirs and not job.native("adapter" if "adapter" in key else "model"):
            last = last_checkpoint(Path(name))
            job.refuse(key, f"the run in {name} has not finished", f"Finish it{f', or name {last}' if last else ''}.")
        return name
    if theirs:
        newer = name if theirs.stat().st_mtime > ours.stat().st_mtime else str(ours)
        job.warnings.append(f"{name} holds weights of LLaMA-Factory's and of glmtune's. Using the newer: {newer}.")
        return newer
    return str(ours)


def _adapter(job: FactoryJob) -> str | None:
    if not (names := job.take("adapter_name_or_path")):
        return None
    if len(names) > 1 and not job.native("adapter"):
        remedy = "Merge the earlier ones with glmtune export, and name that as the model."
        job.refuse("adapter_name_or_path", "glmtune loads one adapter", remedy)
    name, inner = os.path.expanduser(names[-1]), job.take("adapter_folder")  # noqa: PTH111
    return _saved(job, "adapter_name_or_path", str(Path(name, inner)) if inner else name)


def _quantization(job: FactoryJob) -> str | None:
    if not (bits := job.take("quantization_bit")):
        return None
    method = job.take("quantization_method").replace("bitsandbytes", "bnb")
    if not (ours := _QUANTIZATIONS.get((method, bits))):
        job.refuse("quantization_bit", f"there is no {method} in {bits} bits", "Use 4 or 8, with bnb.")
    elif ours == "nf4" and job.take("quantization_type") == "fp4":
        job.refuse("quantization_type", "there is no fp4", "Use nf4.")
    elif ours != "nf4":
        job.notes.append(f"glmtune's own {ours} takes the place of {method}'s {bits} bits.")
    return ours
