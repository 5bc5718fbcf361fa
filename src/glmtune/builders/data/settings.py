"""Turn options into the settings that `glmtune.data` takes."""

from dataclasses import fields
from typing import Any

from glmtune.core.chat.columns import TrainedColumns
from glmtune.core.config.options import EvalOptions, PredictOptions, TrainOptions
from glmtune.core.config.options.data import FileOptions
from glmtune.core.tasks import PAIR_TASKS, PROMPT_TASKS
from glmtune.data.settings import OrderSettings, ReadSettings


def read_settings(options: FileOptions, trained: TrainedColumns | None = None) -> ReadSettings:
    """`trained` is what the result in use remembers."""
    # Data that is only scored, or is one of several sources, may lack the reasoning column.
    is_alone = len(options.data) + len(getattr(options, "eval_data", ())) == 1
    task = getattr(options, "task", None)
    named = _same_names(ReadSettings, options)
    named["prompt_column"] = tuple(named.get("prompt_column", ()))  # Layouts are cached by these settings.
    return ReadSettings(
        is_sft=isinstance(options, PredictOptions) or task in PROMPT_TASKS,
        judged="pairs" if task in PAIR_TASKS else "labels" if task == "kto" else None,
        requires_reasoning_column=is_alone and not isinstance(options, EvalOptions),
        trained=trained,
        **named,
    )


def order_settings(options: TrainOptions) -> OrderSettings:
    limit = options.memory_limit if options.device == "cpu" else None
    return OrderSettings(host_memory_limit=limit, **_same_names(OrderSettings, options))


def _same_names(settings: type, options: FileOptions) -> dict[str, Any]:
    return options.model_dump(include={field.name for field in fields(settings)})
