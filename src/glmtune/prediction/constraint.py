"""Bind `predict`'s answers to a set of labels or to a JSON schema."""

import logging
from pathlib import Path
from typing import Any

from glmtune.core.chat.template import Template
from glmtune.core.config.options.prediction import ConstraintOptions
from glmtune.core.errors import InputError, first_few
from glmtune.core.storage.files import read_json_object
from glmtune.generation.constraints.constraint import Constraint

log = logging.getLogger(__name__)

AllowedAnswers = list[str] | dict[str, Any] | None
"""Labels, a JSON schema, or None for any text."""


def allowed_answers(options: ConstraintOptions, trained_labels: list[str]) -> AllowedAnswers:
    if options.json_schema is not None:
        return read_schema(options.json_schema)
    if options.trained_labels and not trained_labels:
        raise InputError(
            "--trained-labels: these weights record no labels. Training records them when its replies are a small "
            "set of short texts, and earlier releases did not.",
            "Name each with --label.",
        )
    if options.trained_labels:
        log.info("Each answer is one of %s.", first_few(trained_labels, 12))
        return trained_labels
    return list(dict.fromkeys(label.strip() for label in options.label)) or None


def constraint_for(allowed: AllowedAnswers, template: Template) -> Constraint | None:
    if allowed is None:
        return None
    return Constraint.choice(template, allowed) if isinstance(allowed, list) else Constraint.json(template, allowed)


def read_schema(given: str | dict[str, Any]) -> dict[str, Any]:
    schema = read_json_object(Path(given)) if isinstance(given, str) else given
    # OpenAI's `response_format` wraps a schema. As a schema, the wrapper would allow any JSON.
    for wrapper in ("json_schema", "schema"):
        if isinstance(schema.get(wrapper), dict) and schema.get("type", "json_schema") == "json_schema":
            schema = schema[wrapper]
    return schema
