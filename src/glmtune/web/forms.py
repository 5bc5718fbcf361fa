"""Describe each command's options for the page's forms, from their definitions."""

from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from glmtune.core.config.options import Options
from glmtune.core.config.options.fields import Function, PathText


def describe_form(kind: type[Options]) -> list[dict[str, Any]]:
    """One entry for each option, in the order and with the groups of `--help`."""
    groups = [base for base in reversed(kind.__mro__) if Options in base.__bases__]
    return [
        {
            "name": name,
            "group": next((base.__doc__ for base in groups if name in getattr(base, "model_fields", ())), "output"),
            "help": field.description,
            "default": None if field.is_required() else field.default,
            "type": value_type(field),
            "choices": [each for part in _parts(field) if get_origin(part) is Literal for each in get_args(part)],
            "many": takes_many(field),
            "method": kind.spec(name).method,
            "tasks": kind.spec(name).tasks,
        }
        for name, field in kind.model_fields.items()
    ]


def value_type(field: FieldInfo) -> Literal["switch", "number", "text"]:
    parts = _parts(field)
    return "switch" if bool in parts else "number" if int in parts or float in parts else "text"


def takes_many(field: FieldInfo) -> bool:
    """Whether the flag is repeated for each value."""
    return get_origin(field.annotation) is list


def names_path(field: FieldInfo) -> bool:
    return get_args(PathText)[-1] in _parts(field)


def names_code(field: FieldInfo) -> bool:
    """Whether a value may be `FILE.py:NAME`."""
    return get_args(Function)[-1] in _parts(field) or "FILE.py" in str(field.description)


def _parts(field: FieldInfo) -> list[Any]:
    """Every type and validator within a field's annotation."""

    def walk(part: Any) -> Iterator[Any]:
        yield part
        for inner in get_args(part):
            yield from walk(inner)

    return [*walk(field.annotation), *field.metadata]
