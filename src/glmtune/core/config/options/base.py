"""How an option is declared: `option` gives it a role, and `Options` is the base of every group."""

from itertools import combinations
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

RECIPE, PLAN, OUTPUT = "recipe", "plan", "output"
"""The roles. An option decides the result, how it is computed, or what is saved and reported."""
ALTERNATIVES = [
    ("epochs", "max_steps"),
    *combinations(("eval_data", "eval_fraction", "eval_size"), 2),
    ("warmup_ratio", "warmup_steps"),
    ("freeze_layers", "trainable_layers"),
]
"""Mutually exclusive pairs of options."""


class OptionSpec(NamedTuple):
    """An option's metadata. Options with the role RECIPE affect the result, so must match on resume and on ranks."""

    role: str
    indirect: bool = False
    """Compared not by value but by the weights, tokens or step count it leads to, so that files may move."""
    all_ranks: bool = False
    """Must match across ranks although it is not recipe."""
    method: str | None = None
    """The only method that uses it."""
    alias: str | None = None
    tasks: tuple[str, ...] = ()
    """The only tasks that use it. Any other refuses it."""


def option(role: str, default: Any, description: str, **more: Any) -> Any:
    """Declare an option. A default of `...` makes it required. `more` goes to `OptionSpec`, or else to `Field`."""
    spec = {name: more.pop(name) for name in OptionSpec._fields if name in more}
    return Field(default, description=description, json_schema_extra={"role": role, **spec}, **more)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class Options(BaseModel):
    """Validated options. A direct subclass is a group in `--help`, titled by its docstring."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        for name in cls.model_fields:
            if cls.spec(name).role not in (RECIPE, PLAN, OUTPUT):
                raise TypeError(f"{cls.__name__}.{name} has no role: declare it with option().")

    @classmethod
    def spec(cls, name: str) -> OptionSpec:
        extra: Any = cls.model_fields[name].json_schema_extra
        return OptionSpec(**extra or {"role": ""})

    @model_validator(mode="after")
    def _one_of_each_pair(self) -> Self:
        for first, second in ALTERNATIVES:
            if all(getattr(self, name, None) not in (None, []) for name in (first, second)):
                raise ValueError(f"{flag(first)} and {flag(second)} set the same thing: give one of them")
        return self
