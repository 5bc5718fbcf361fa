"""Build a command's options from its YAML file and flags or arguments."""

import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from glmtune.core.config.mistakes import Mistakes
from glmtune.core.config.options import (
    ChatOptions,
    EvalOptions,
    ExportOptions,
    ModelOptions,
    Options,
    PredictOptions,
    RunEvalOptions,
    ServeOptions,
    TrainOptions,
)
from glmtune.core.config.options.prediction import LoadOptions
from glmtune.core.config.resolve import OptionsT, check_names, merge, read_config
from glmtune.core.config.training_file import TrainingFile
from glmtune.core.errors import InputError
from glmtune.core.hub_names import HubName
from glmtune.core.storage.manifest import read_manifest
from glmtune.core.storage.run_results import warn_if_best_beats

log = logging.getLogger(__name__)

_USE_A_RESULT = (EvalOptions, PredictOptions, LoadOptions, ChatOptions, ExportOptions, ServeOptions)
_CHOICES = ("model", "adapter", "data", "split")
_FILE_SUFFIXES = (".gguf", ".safetensors", ".bin", ".pt", ".pth", ".onnx", ".zip", ".tar", ".gz")


def command_options(
    kind: type[OptionsT],
    config: str | os.PathLike[str] | None,
    given: Mapping[str, Any],
    mistakes: Mistakes | None = None,
    needs_output: bool = False,
) -> OptionsT:
    """Override the YAML with `given`. For a command that uses a result, a training YAML selects its run's.

    Everything wrong is refused in one error, along with the `mistakes` that the caller has found. A caller that
    passes them is about to run the command, so a missing model or output counts too.
    """
    is_a_job, mistakes = mistakes is not None, mistakes or Mistakes()
    given = check_names(kind, given, mistakes)
    values: dict[str, Any] = {}
    places: dict[str, str] = {}
    try:
        values, places = read_config(Path(config), mistakes) if config is not None else ({}, {})
    except InputError as error:
        mistakes.add(str(error))
        mistakes.doubtful |= kind.model_fields.keys() - given.keys()  # The file may set any of them.
    if config is not None and kind in _USE_A_RESULT and (file := TrainingFile.of(Path(config), values, kind)):
        given = {name: value for name, value in given.items() if value is not None or name not in _CHOICES}
        try:
            values |= file.values_for(kind, given)
        except InputError as error:
            mistakes.add(str(error))
            mistakes.doubtful |= {"model", "data", "output"}
        # Every run's file has training's keys, so listing them as unused would be noise.
        kind = cast("type[OptionsT]", RunEvalOptions) if kind is EvalOptions else kind
        unused = TrainOptions.model_fields.keys() - kind.model_fields.keys()
        values = {name: value for name, value in values.items() if name not in unused}
    model = given.get("model")
    if model is not None and values.get("model") not in (
        None,
        os.fspath(model) if isinstance(model, os.PathLike) else model,
    ):
        values.pop("revision", None)  # It belongs to the file's model.
    if given.get("hub") not in (None, values.get("hub") or "huggingface") and _is_of_one_hub(values.get("revision")):
        values.pop("revision")  # It belongs to the file's hub.
    options = merge(
        kind, values, places, given, mistakes, _absent(kind, values, given, needs_output) if is_a_job else ()
    )
    if isinstance(options, _USE_A_RESULT):
        adapters = options.adapter if isinstance(options.adapter, list) else [options.adapter]
        for name in filter(None, [options.model, *adapters]):
            warn_if_best_beats(Path(name if os.path.exists(name) else name.partition("=")[2]))  # noqa: PTH110
    output = getattr(options, "output", None) if kind in (TrainOptions, ExportOptions) else None
    if output and (suffix := Path(output).suffix.lower()) in _FILE_SUFFIXES:
        lacks_format = suffix == ".gguf" and isinstance(options, ExportOptions) and options.format != "gguf"
        hint = " For GGUF, add --format gguf." * lacks_format
        log.warning("--output %s will be a folder, not a %s file.%s", output, suffix, hint)
    hub = _hub_of_base(options) if isinstance(options, _USE_A_RESULT) else None
    return options.model_copy(update={"hub": hub}) if hub else options


def _hub_of_base(options: ModelOptions) -> HubName | None:
    """The hub that an adapter's base model is to come from. The data's names are looked up there too."""
    if options.hub or options.model or not isinstance(options.adapter, str):
        return None
    manifest = read_manifest(Path(options.adapter)) if os.path.isdir(options.adapter) else None  # noqa: PTH112
    return manifest.base_hub if manifest else None


def _is_of_one_hub(revision: Any) -> bool:
    """Whether only one hub has this revision: a commit, or ModelScope's default branch."""
    return bool(re.fullmatch(r"[0-9a-f]{40}|master", str(revision)))


def _absent(kind: type[Options], values: Mapping[str, Any], given: Mapping[str, Any], needs_output: bool) -> list[str]:
    """The options that the command needs and lacks, although `kind` lets them be left out."""
    stated = {name for name, value in {**values, **given}.items() if value is not None}
    lacks = {
        "model": "model" in kind.model_fields and not stated & {"model", "adapter"},
        "output": (needs_output or kind is TrainOptions) and "output" not in stated,
    }
    return [name for name, is_absent in lacks.items() if is_absent]
