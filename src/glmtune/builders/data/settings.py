"""Turn options into the settings that `glmtune.data` takes."""

from dataclasses import fields
from typing import Any

from glmtune.core.chat.columns import TrainedColumns
from glmtune.core.config.options import EvalOptions, PredictOptions, TrainOptions
from glmtune.core.config.options.data import FileOptions
from glmtune.data.settings import OrderSettings, ReadSettings


def read_settings(options: FileOptions, trained: TrainedColumns | None = None) -> ReadSettings:
    """`trained` is what the result in use remembers."""
    # Data that is only scored, or is one of several sources, may lack the reasoning column.
    is_alone = len(options.data) + len(getattr(options, "eval_data", ())) == 1
    return ReadSettings(
        is_sft=isinstance(options, PredictOptions) or getattr(options, "task", None) == "sft",
        requires_reasoning_column=is_alone and not isinstance(options, EvalOptions),
        trained=trained,
        **_same_names(ReadSettings, options),
    )


def order_settings(options: TrainOptions) -> OrderSettings:
    limit = options.memory_limit if options.device == "cpu" else None
    return OrderSettings(host_memory_limit=limit, **_same_names(OrderSettings, options))


def _same_names(settings: type, options: FileOptions) -> dict[str, Any]:
    return options.model_dump(include={field.name for field in fields(settings)})
