"""Which options must match on resuming and across ranks, derived from their roles, and the recipe's checksum."""

import re
from collections.abc import Mapping
from typing import Any

from glmtune.core.config.options import RECIPE, TrainOptions
from glmtune.core.storage.checksums import json_checksum

_SPECS = {name: TrainOptions.spec(name) for name in TrainOptions.model_fields}
_CHECKSUM_COMMENT = re.compile(r"^# Checksum of the recipe: (\w+)$", re.MULTILINE)


def recipe_names(method: Any) -> list[str]:
    """The options that a run of `method` must keep when it resumes."""
    used = {name: spec for name, spec in _SPECS.items() if spec.method in (None, method)}
    return [name for name, spec in used.items() if spec.role == RECIPE and not spec.indirect]


def all_rank_names(method: Any) -> list[str]:
    """The options that must be equal on every rank."""
    return recipe_names(method) + [name for name, spec in _SPECS.items() if spec.all_ranks]


def checksum_comment(record: Mapping[str, Any]) -> str:
    """The last line of run.yaml. It covers only the recipe, since the other options may be edited."""
    return f"# Checksum of the recipe: {_checksum(record)}\n"


def recipe_has_changed(text: str, record: Mapping[str, Any]) -> bool:
    """Whether the recipe in run.yaml's `text`, parsed as `record`, fails its checksum."""
    saved = _CHECKSUM_COMMENT.search(text.replace("\r\n", "\n"))
    version = re.search(r"^format_version: (\d+)", text, re.MULTILINE)
    if version and int(version[1]) != record["format_version"]:
        return False  # The checksum is of the values before migration.
    return bool(saved and saved[1] != _checksum(record))


def _checksum(record: Mapping[str, Any]) -> str:
    return json_checksum({name: str(record[name]) for name in recipe_names(record.get("method")) if name in record})
