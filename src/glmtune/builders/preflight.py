"""Refuse the mistakes that show without a model, before the seconds that importing torch takes.

These checks change nothing and download nothing. Nothing that they import may import torch.
"""

import os
from contextlib import suppress
from pathlib import Path

from glmtune.core.config.engine_files import accelerate_environment, read_accelerate_file, read_deepspeed_file
from glmtune.core.config.options import (
    EngineOptions,
    ExportOptions,
    InspectOptions,
    ModelOptions,
    Options,
    PlanCommandOptions,
    PredictOptions,
    PrepareOptions,
    RunEvalOptions,
    TrainOptions,
)
from glmtune.core.config.options.data import FileOptions
from glmtune.core.config.user_code import split_reference
from glmtune.core.errors import InputError
from glmtune.core.storage.files import read_text
from glmtune.core.storage.table_files import check_table_name
from glmtune.core.system.launcher_environment import rank_info, under_a_launcher
from glmtune.data.dataset_info.entries import find_entry
from glmtune.data.formats.paired_files import SCORING_SPLITS, TRAINING_SPLITS, VALIDATION_SPLITS
from glmtune.data.sources import find_source_quietly
from glmtune.devices.gpus import Gpu, find_gpu
from glmtune.exporting.destination import Destination
from glmtune.models.loading.folder_kinds import check_adapter_folder, check_model_folder, no_model
from glmtune.models.loading.hub import check_hub_name, is_hub_adapter
from glmtune.planning.layouts import check_engine_options, check_tensor_parallel_divides
from glmtune.training.checkpoint.run_folder import RunFolder

_USER_CODE = ("converter", "metric", "reward")


def preflight(options: Options) -> None:
    if rank_info() or under_a_launcher():  # A rank that left before the rendezvous would keep the other nodes waiting.
        return
    _check_output(options)
    if isinstance(options, PlanCommandOptions):
        named_gpu(options)
    if isinstance(options, EngineOptions):
        _check_engine(options)
    if isinstance(options, ModelOptions):
        _check_model(options)
    if isinstance(options, FileOptions):
        _check_data(options)
    _check_user_code(options)


def _check_output(options: Options) -> None:
    if isinstance(options, ExportOptions):
        Destination(
            options.output, options.overwrite, [Path(each) for each in (options.model, options.adapter) if each]
        )
    elif isinstance(options, PredictOptions) and options.output:
        check_table_name(Path(options.output), "--output")
    elif isinstance(options, PrepareOptions):
        corpus_files(options)
    elif isinstance(options, TrainOptions) and not isinstance(options, PlanCommandOptions | InspectOptions):
        check_run_folder(options)


def named_gpu(options: PlanCommandOptions) -> tuple[Gpu | None, str | None]:
    """The card of --gpu, and a note if the name may mean others."""
    if options.gpu is None:
        return None, None
    if options.device == "cpu":
        raise InputError(
            "--gpu plans for a card, and --device cpu for the CPU.", "Leave one out, or give --device cuda."
        )
    return find_gpu(options.gpu)


def predictions_file(options: PredictOptions) -> Path:
    """The file that `predict` is to write. Only in Python can it do without."""
    if options.output is None:
        raise InputError("--output is missing.", "Name the file to write, such as predictions.csv.")
    return Path(options.output)


def corpus_files(options: PrepareOptions) -> list[Path]:
    """The `.bin` and `.idx` files that `prepare` is to write."""
    output, suffixes = Path(options.output), (".bin", ".idx")
    if output.is_dir():
        raise InputError(f"--output {output} is a folder.", f"Name the files too, as in {output / 'corpus'}.")
    prefix = output.with_suffix("") if output.suffix in suffixes else output
    targets = [Path(f"{prefix}{suffix}") for suffix in suffixes]
    if not options.overwrite and (taken := next(filter(Path.exists, targets), None)):
        raise InputError(f"{taken} exists.", "Choose another --output, or pass --overwrite.")
    return targets


def check_run_folder(options: TrainOptions) -> None:
    if options.output is None:
        raise InputError("--output is missing.", "Name a folder for the run, as a flag or in a YAML file.")
    folder = RunFolder(Path(options.output))
    replaced = [each.resolve() for each in (folder.final, folder.best, folder.checkpoints)]
    for option in ("model", "adapter", "teacher", "reference"):
        if (name := getattr(options, option)) and any(map(Path(name).resolve().is_relative_to, replaced)):
            raise InputError(
                f"--{option} {name} is inside the run folder, which would replace it.", "Choose another --output."
            )


def _check_engine(options: EngineOptions) -> None:
    if accelerate_environment().options:
        return
    if options.accelerate_config:
        read_accelerate_file(Path(options.accelerate_config))
    elif options.deepspeed:
        read_deepspeed_file(Path(options.deepspeed), "--deepspeed")
    elif options.nproc:  # Otherwise the machine's GPUs decide.
        check_tensor_parallel_divides(options)
        check_engine_options(options, getattr(options, "quantize", None))


def _check_model(options: ModelOptions) -> None:
    if not (options.model or options.adapter):
        raise no_model()
    for adapter in options.adapter if isinstance(options.adapter, list) else filter(None, [options.adapter]):
        if "=" not in adapter and not is_hub_adapter(adapter):  # `serve` takes NAME=FOLDER.
            check_adapter_folder(adapter)
    if options.model and Path(options.model).exists():
        check_model_folder(options.model, Path(options.model))
    teacher = getattr(options, "teacher", None)
    for option, name in (("--model", options.model), ("--tokenizer", options.tokenizer), ("--teacher", teacher)):
        if name and not Path(name).exists():
            check_hub_name(option, name)


def _check_data(options: FileOptions) -> None:
    held_out: list[str] = getattr(options, "eval_data", [])
    wanted: list[tuple[list[str], tuple[str, ...]]]
    if isinstance(options, RunEvalOptions) and options.finds_held_out:
        wanted = [(held_out, VALIDATION_SPLITS) if held_out else (options.data, (*TRAINING_SPLITS, *SCORING_SPLITS))]
    elif isinstance(options, TrainOptions | PrepareOptions):
        wanted = [(options.data, TRAINING_SPLITS), (held_out, VALIDATION_SPLITS)]
    else:
        wanted = [(options.data, SCORING_SPLITS)]
    for names, splits in wanted:
        for name in filter(_needs_no_download, names):
            find_source_quietly(name, splits, getattr(options, "hub", None))


def _needs_no_download(name: str) -> bool:
    if listed := find_entry(name):
        return not listed[1].hub_name(prefers_modelscope=False)
    return ":" not in os.path.splitdrive(name)[1]


def _check_user_code(options: Options) -> None:
    for given in (getattr(options, name, None) for name in _USER_CODE):
        for reference in given if isinstance(given, list) else filter(None, [given]):
            with suppress(ValueError):  # It names something built in.
                if (path := split_reference(reference)[0]).suffix == ".py":
                    read_text(path)
