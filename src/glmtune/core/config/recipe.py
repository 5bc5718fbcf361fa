"""Which options decide what is learnt. A resumed run, and every process of a job, must agree on these."""

import re
from collections.abc import Mapping
from typing import Any

from glmtune.core.config.options import (
    METHOD_OPTIONS,
    EngineOptions,
    HeldOutOptions,
    PlanOptions,
    RunOptions,
    TrainOptions,
)
from glmtune.core.storage.checksums import json_checksum

# These are compared by the weights or the tokens that they lead to, so that files may move.
_BY_CONTENT = {
    *("model", "revision", "adapter", "tokenizer"),
    *("data", "encoding", "sheet", "converter", "skip_bad_records"),
}
_MAY_CHANGE = {
    *(name for group in (PlanOptions, EngineOptions, RunOptions) for name in group.model_fields),
    *HeldOutOptions.model_fields.keys() - {"eval_fraction"},
    *("dtype", "data_workers", "epochs", "max_steps"),
}
_OF_A_METHOD = {name for names in METHOD_OPTIONS.values() for name in names}
# A new option is part of the recipe unless it is in one of the sets above.
_RECIPE = [name for name in TrainOptions.model_fields if name not in _BY_CONTENT | _MAY_CHANGE | _OF_A_METHOD]
_CHECKSUM_COMMENT = re.compile(r"^# Checksum of the recipe: (\w+)$", re.MULTILINE)


def recipe_names(method: Any) -> list[str]:
    return [*_RECIPE, *(name for each, names in METHOD_OPTIONS.items() if each == method for name in names)]


def checksum_comment(record: Mapping[str, Any]) -> str:
    """The last line of run.yaml. Its other options may be edited, so it covers only the recipe."""
    return f"# Checksum of the recipe: {_checksum(record)}\n"


def recipe_has_changed(text: str, record: Mapping[str, Any]) -> bool:
    """Whether the `text` of a run.yaml, which reads as `record`, was written with another recipe."""
    saved = _CHECKSUM_COMMENT.search(text.replace("\r\n", "\n"))
    return bool(saved and saved[1] != _checksum(record))


def _checksum(record: Mapping[str, Any]) -> str:
    return json_checksum({name: str(record[name]) for name in recipe_names(record.get("method")) if name in record})
