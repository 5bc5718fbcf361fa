"""Collect everything that is wrong with a job's options, to refuse it all in one message."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from functools import cache
from typing import Any

from pydantic import BaseModel, ValidationError, create_model

from glmtune.core.config.options import Options, canonical_name, flag
from glmtune.core.config.suggestions import meant_option, suggestion
from glmtune.core.errors import InputError

_MAX_LISTED = 50


def refusal(messages: Sequence[str]) -> InputError:
    """One error for all the messages, with a line for each."""
    if len(messages) == 1:
        return InputError(messages[0])
    lines = [" ".join(message.splitlines()) for message in messages[:_MAX_LISTED]]
    if len(messages) > _MAX_LISTED:
        lines.append(f"And {len(messages) - _MAX_LISTED:,} more.")
    return InputError("\n  ".join([f"The options have {len(messages):,} mistakes:", *lines]))


class Mistakes:
    """The mistakes found so far in a YAML file, flags and arguments."""

    def __init__(self) -> None:
        self.messages: list[str] = []
        self.doubtful: set[str] = set()
        """Options whose value is unknown after a mistake. They are not reported again, as missing or contradictory."""

    def add(self, cause: str, remedy: str = "", about: str | None = None) -> None:
        self.messages.append(f"{cause}\n{remedy}" if remedy else cause)
        self.doubtful.update([about] if about else [])

    def add_missing(self, name: str) -> None:
        remedy = "Name them, as in `compare runs/a runs/b`" if name == "runs" else "Give it as a flag or in a YAML file"
        self.add(f"{flag(name)} is missing. {remedy}.", about=name)

    def add_unknown(self, cause: str, name: str, kind: type[Options], as_flag: bool = False) -> None:
        if len(self.messages) >= _MAX_LISTED:  # It is only counted, and a suggestion takes milliseconds.
            return self.add(cause)
        meant = meant_option(name, kind)
        return self.add(cause, suggestion(name, kind, as_flag), meant and canonical_name(meant))

    def add_invalid(self, kind: type[Options], values: Mapping[str, Any], places: Mapping[str, str]) -> None:
        """Add each bad or missing value and each contradiction. pydantic alone stops at the first kind it meets."""
        validators = kind.__pydantic_decorators__.model_validators.values()
        for validator in (each.func for each in validators if each.info.mode == "before"):
            try:
                values = validator(dict(values))
            except ValueError as error:
                self._add_contradiction(str(error), places)
        for name, field in kind.model_fields.items():
            if field.is_required() and name not in values and name not in self.doubtful:
                self.add_missing(name)
        good = self._good_values(kind, values, places)
        for validator in (each.func for each in validators if each.info.mode == "after"):
            self._add_contradictions(validator, kind, dict(good), places)

    def error(self) -> InputError:
        """The refusal of them all. Those of a file come first, in the order of its lines."""
        return refusal(sorted(dict.fromkeys(self.messages), key=_line_number))

    def _good_values(self, kind: type[Options], values: Mapping[str, Any], places: Mapping[str, str]) -> dict[str, Any]:
        """Add the bad values, and return the others, converted."""
        try:
            checked = _fields_alone(kind)(**values)
        except ValidationError as error:
            problems = [(str(problem["loc"][0]), problem) for problem in error.errors()]
            explained = {(name, repr(each["input"])): _explain(each, name, places) for name, each in problems[::-1]}
            for (name, _), message in reversed(explained.items()):  # A union fails once for each of its types.
                self.add(message, about=name)
            checked = _fields_alone(kind)(**{name: values[name] for name in values.keys() - self.doubtful})
        return {name: getattr(checked, name) for name in values if name not in self.doubtful}

    def _add_contradictions(
        self, validator: Any, kind: type[Options], good: dict[str, Any], places: Mapping[str, str]
    ) -> None:
        """Run a validator until it passes, each time without the option that it has complained of."""
        while True:
            options = kind.model_construct(**good)
            for name in self.doubtful:
                vars(options).pop(name, None)
            try:
                validator(options)
                return
            except (AttributeError, KeyError):  # The rule depends on a doubtful option.
                return
            except ValueError as error:
                named = [name for name in self._add_contradiction(str(error), places) if name in good]
                if not named or kind.model_fields[named[0]].is_required() or named[0] in ("task", "method"):
                    return
                del good[named[0]]

    def _add_contradiction(self, cause: str, places: Mapping[str, str]) -> list[str]:
        """Add a validator's message, behind the places of the options that it names. Returns those options."""
        named = list(dict.fromkeys(canonical_name(each) for each in re.findall(r"--([a-z][a-z0-9-]*)", cause)))
        cited = ", ".join(places[name] for name in named if name in places)
        self.add(f"{cited}: {cause}." if cited else f"{cause}.")
        return named


@contextmanager
def collecting(mistakes: Mistakes | None) -> Iterator[Mistakes]:
    """Add to the caller's mistakes. If it keeps none, refuse those of this block as it ends."""
    found = mistakes or Mistakes()
    yield found
    if found.messages and not mistakes:
        raise found.error()


@cache
def _fields_alone(kind: type[Options]) -> type[BaseModel]:
    """A model with the fields of `kind`, none of them required, and without the rules between them."""
    fields: dict[str, Any] = {name: (field.annotation, copy(field)) for name, field in kind.model_fields.items()}
    for name, field in kind.model_fields.items():
        if field.is_required():
            fields[name] = (field.rebuild_annotation(), None)
    return create_model(kind.__name__, __config__=kind.model_config, **fields)


def _explain(problem: Mapping[str, Any], name: str, places: Mapping[str, str]) -> str:
    cause = str(problem["msg"]).removeprefix("Value error, ").replace("Input should", "should")
    place = f"{places[name]}: {name}" if name in places else flag(name)
    value = repr(problem["input"])
    return f"{place} is {value[:200]}{'...' * (len(value) > 200)}: {cause}."


def _line_number(message: str) -> float:
    place = re.match(r"(?!--|Un).*?:(\d{1,9})[:,] ", message)
    return int(place[1]) if place else float("inf")
