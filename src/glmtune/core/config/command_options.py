"""Build a command's options from its YAML file and flags or arguments."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from glmtune.core.config.options import (
    ChatOptions,
    EvalOptions,
    ExportOptions,
    PredictOptions,
    RunEvalOptions,
    ServeOptions,
    TrainOptions,
)
from glmtune.core.config.options.prediction import LoadOptions
from glmtune.core.config.resolve import OptionsT, check_names, merge, read_config
from glmtune.core.config.training_file import TrainingFile
from glmtune.core.storage.run_results import warn_if_best_beats

log = logging.getLogger(__name__)

_USE_A_RESULT = (EvalOptions, PredictOptions, LoadOptions, ChatOptions, ExportOptions, ServeOptions)
_CHOICES = ("model", "adapter", "data", "split")
_FILE_SUFFIXES = (".gguf", ".safetensors", ".bin", ".pt", ".pth", ".onnx", ".zip", ".tar", ".gz")


def command_options(kind: type[OptionsT], config: str | os.PathLike[str] | None, given: Mapping[str, Any]) -> OptionsT:
    """Override the YAML with `given`. For a command that uses a result, a training YAML selects its run's."""
    given = check_names(kind, given)
    values, places = read_config(Path(config)) if config is not None else ({}, {})
    if config is not None and kind in _USE_A_RESULT and (file := TrainingFile.of(Path(config), values, kind)):
        given = {name: value for name, value in given.items() if value is not None or name not in _CHOICES}
        values |= file.values_for(kind, given)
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
    options = merge(kind, values, places, given)
    if isinstance(options, _USE_A_RESULT):
        adapters = options.adapter if isinstance(options.adapter, list) else [options.adapter]
        for name in filter(None, [options.model, *adapters]):
            warn_if_best_beats(Path(name if os.path.exists(name) else name.partition("=")[2]))  # noqa: PTH110
    output = getattr(options, "output", None) if kind in (TrainOptions, ExportOptions) else None
    if output and (suffix := Path(output).suffix.lower()) in _FILE_SUFFIXES:
        log.warning("--output %s will be a folder, not a %s file.", output, suffix)
    return options
