"""Recognize a LLaMA-Factory job, and turn it into the glmtune commands that do the same."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from glmtune.cli.compat.flags import Translation
from glmtune.cli.compat.llama_factory import keys
from glmtune.cli.compat.llama_factory.data import data_sets, task_options
from glmtune.cli.compat.llama_factory.job import KEYS, FactoryJob
from glmtune.cli.compat.llama_factory.model import (
    decoding_options,
    inference_dtype,
    is_run,
    model_options,
    reference_options,
    result_of,
    their_result,
    training_dtype,
)
from glmtune.cli.compat.llama_factory.training import training_options
from glmtune.cli.compat.llama_factory.untranslated import REFUSED_ALWAYS, REFUSED_IN_EXPORT
from glmtune.core.chat.named_templates import NAMED_TEMPLATES, PREFIX
from glmtune.core.config.mistakes import Mistakes
from glmtune.core.config.options import ALTERNATIVES, COMMANDS, EvalOptions, TrainOptions, canonical_name
from glmtune.core.storage.run_results import option_that_loads

Options = dict[str, Any]

_TRAINING_COMMANDS = ("train", "plan", "inspect")
_SIGNS = ("model_name_or_path", "finetuning_type", "adapter_name_or_path")
_NATIVE_SIGNS = ("model", "data", "format_version")
# A file is read with glmtune's names in place of their aliases, and these aliases are LLaMA-Factory's keys.
_AS_WRITTEN = {canonical_name(key): key for key in KEYS if canonical_name(key) not in KEYS}


def is_factory_file(values: Mapping[str, Any]) -> bool:
    """Whether a YAML file is LLaMA-Factory's. A stray key in a native file must not switch it to other defaults."""
    return any(key in values for key in _SIGNS) and not any(key in values for key in _NATIVE_SIGNS)


def translate(
    command: str,
    values: Mapping[str, Any],
    places: Mapping[str, str],
    overrides: Mapping[str, Any],
    flags: Options,
    mistakes: Mistakes,
) -> Translation:
    """Translate a file's `values` with their `overrides`, and put the native `flags` on top."""
    values = {_AS_WRITTEN.get(name, name): value for name, value in values.items()} | dict(overrides)
    places = {key: place for name, place in places.items() if (key := _AS_WRITTEN.get(name, name)) not in overrides}
    if flags.get("template") in NAMED_TEMPLATES.keys() - {"glm4", "chatglm2", "chatglm3"}:
        flags = flags | {"template": PREFIX + flags["template"]}
    job, config = FactoryJob(values, places, flags, mistakes), None
    job.refuse_any(REFUSED_ALWAYS)
    only_scores = not job.peek("do_train") and (job.peek("do_eval") or job.peek("do_predict"))
    is_training_file = not only_scores and (job.take("do_train") or ("dataset" in job and "output_dir" in job))
    if command == "train" and only_scores:
        command = "eval"
    elif command == "train" and job.peek("do_train") is False:
        job.refuse("do_train", "there is nothing to do", "Set do_train, do_eval or do_predict.")
    if command in _TRAINING_COMMANDS:
        options = _with_flags(job, command, training_options(job))
        commands = [(command, options), *(_scoring_after(job, options) if command == "train" else [])]
    else:
        config, options = _find_run(job, command) if is_training_file else (None, {})
        options = _use_options(job, command, has_run=bool(config)) | options
        commands = [(command, _with_flags(job, command, options, is_training_file))]
    return Translation(commands, job.list_unneeded() + job.notes, job.warnings, config, mistakes)


def _find_run(job: FactoryJob, command: str) -> tuple[str | None, Options]:
    """For a training file, return its run's record and the options that choose among that run's weights."""
    output = job.own_keys.get("output") or job.take("output_dir")
    is_chosen = job.is_override("model_name_or_path") or job.is_override("adapter_name_or_path")
    is_chosen = is_chosen or bool(job.native("model") or job.native("adapter"))
    if not (isinstance(output, str) and is_run(output)):
        theirs = their_result(output) if isinstance(output, str) and not is_chosen else {}
        if not (theirs or is_chosen):
            job.warnings.append(f"There is no result in {output} yet, so this uses the untuned starting point.")
        return None, theirs
    recorded = {*keys.MODEL, *keys.DATA, *keys.METHOD, *keys.OPTIMISATION, "use_cpu", "no_cuda"}
    if command == "eval" and (job.peek("eval_dataset") or job.is_override("dataset")):
        recorded -= {"eval_dataset", "dataset_dir", "max_samples", "stage"}
    job.drop([name for name in recorded if not job.is_override(name)], "as the run recorded")
    result = result_of(Path(output))
    is_best = result.name == "best" and not is_chosen
    return str(Path(output, "run.yaml")), {option_that_loads(result) or "adapter": str(result)} if is_best else {}


def _use_options(job: FactoryJob, command: str, has_run: bool) -> Options:
    """The options of a command that uses a model. A run's record supplies those that are not overridden."""
    options = model_options(job, reads_records=command == "eval" and not has_run)
    if has_run:
        options["allow_special_tokens"] = (
            not job.peek("split_special_tokens") if "split_special_tokens" in job else None
        )
    options["dtype"] = inference_dtype(job) or (training_dtype(job) if command == "eval" else None)
    if command == "eval":
        options |= _scored_data(job, has_run)
        return options | reference_options(job, options) | _generation(job)
    if command == "export":
        job.refuse_any(REFUSED_IN_EXPORT)
        if not (options["dtype"] or job.native("dtype") or job.native("format")):
            job.notes.append(
                "A merged model is written in float32, which loses nothing. infer_dtype=bfloat16 halves it."
            )
        options |= {"output": job.take("export_dir"), "overwrite": True if "export_dir" in job else None}
        return options | {"device": "cpu" if job.take("export_device") == "cpu" else options["device"]}
    return options | (decoding_options(job) if "temperature" in COMMANDS[command].model_fields else {})


def _scored_data(job: FactoryJob, has_run: bool) -> Options:
    job.take("do_eval")
    options = {"max_samples": job.take("max_samples")} if has_run else task_options(job)
    key = "eval_dataset" if job.peek("eval_dataset") else "dataset"
    if job.native("data") or (has_run and key not in job):
        return options | {"max_samples": options["max_samples"] if job.is_override("max_samples") else None}
    if key not in job:
        job.mistakes.add("eval_dataset is missing.", "Name an entry of dataset_info.json, or give --data.", "data")
    elif key == "dataset" and job.take("val_size"):
        job.refuse("val_size", "no run says which records were held out", "Train first, or give eval_dataset.")
    elif key == "dataset" and not job.is_override(key):
        job.warnings.append("There is no eval_dataset, so dataset is scored.")
    return options | {"data": data_sets(job, key)}


def _generation(job: FactoryJob) -> Options:
    """The options of `eval` that generate replies, and save them where LLaMA-Factory does."""
    predicts, output = job.take("do_predict"), job.take("output_dir")
    if not (job.take("predict_with_generate") or predicts or job.native("generate") or job.native("predictions")):
        return {}
    predictions = str(Path(output, "generated_predictions.jsonl")) if predicts and output else None
    return decoding_options(job) | {"generate": True, "predictions": predictions}


def _scoring_after(job: FactoryJob, training: Options) -> list[tuple[str, Options]]:
    """The `eval` that follows training, if replies are to be generated. The loss is measured in training anyway."""
    job.take("do_eval")
    if not job.take("do_predict") | job.take("predict_with_generate"):
        return []
    if not training.get("eval_data"):
        remedy = "Leave it out, and run glmtune eval with this file and --generate afterwards."
        job.refuse(
            "do_predict" if job.peek("do_predict") else "predict_with_generate", "there is no eval_dataset", remedy
        )
        return []
    other_meaning = ("batch_size", "deepspeed", "engine", "nproc", "seed")
    options = {
        name: training[name] for name in EvalOptions.model_fields if name in training and name not in other_meaning
    }
    result = os.path.join(training.get("output") or "", "best" if training.get("keep_best") else "final")  # noqa: PTH118
    is_whole = training.get("method") in ("full", "freeze")
    options |= {"model": result, "revision": None, "adapter": None} if is_whole else {"adapter": result}
    return [("eval", _stated(options | {"data": training["eval_data"]} | _generation(job)))]


def _with_flags(job: FactoryJob, command: str, options: Options, is_training_file: bool = False) -> Options:
    fields = COMMANDS[command].model_fields.keys()
    for_training = TrainOptions.model_fields.keys() if is_training_file else set()
    in_file = {name: value for name, value in job.own_keys.items() if name in fields - for_training}
    if unused := job.own_keys.keys() - in_file.keys():
        job.notes.append(f"Keys for other commands, not used here: {', '.join(sorted(unused))}.")
    options = _stated(options)
    for given in (in_file, job.flags):
        replaced = {other for pair in ALTERNATIVES if given.keys() & set(pair) for other in pair}
        options = {name: value for name, value in options.items() if name in given or name not in replaced} | given
    return _stated(options)


def _stated(options: Options) -> Options:
    return {name: value for name, value in options.items() if value is not None}
