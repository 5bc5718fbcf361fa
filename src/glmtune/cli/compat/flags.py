"""Consume another tool's flags one by one, until only glmtune's are left."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from glmtune.core.config.mistakes import Mistakes
from glmtune.core.config.options import ALTERNATIVES, COMMANDS, canonical_name, flag
from glmtune.core.errors import InputError

Value = TypeVar("Value")

_FLAG = re.compile(r"--([\w-]+)(?:=(.*))?", re.ASCII | re.DOTALL)
SWITCHES = (bool, bool | None)
TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass
class Translation:
    commands: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    """Each glmtune command with its options, in the order that they run."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    config: str | None = None
    """The native YAML file of the first command, if it has one."""
    mistakes: Mistakes | None = None
    """What has been refused so far, to be listed with the first command's own mistakes."""


class Flags:
    def __init__(self, arguments: Sequence[str]) -> None:
        self._values: dict[str, list[str]] = {}
        self._typed: dict[str, str] = {}
        self._unneeded: list[str] = []
        self.notes: list[str] = []
        self.positional: list[str] = []
        values = self.positional
        for argument in arguments:
            if match := _FLAG.fullmatch(argument):
                name = match[1].replace("-", "_")
                self._typed[name] = f"--{match[1]}"
                if name in self._values:
                    self.notes.append(f"--{match[1]} is given more than once, and the last is used.")
                values = self._values[name] = [] if match[2] is None else [match[2]]
            else:
                values.append(argument)

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def typed(self, name: str) -> str:
        return self._typed.get(name, flag(name))

    def rename(self, name: str, other: str) -> None:
        if other in self:
            raise self.refuse(name, f"{self.typed(other)} sets the same thing", "Give one of them.")
        self._values[other] = self._values.pop(name)

    def take(self, name: str, convert: Callable[[str], Value]) -> Value | None:
        if name not in self._values:
            return None
        values = self._values.pop(name)
        try:
            [value] = values
            return convert(value)
        except ValueError as error:
            kind = {int: "one whole number", float: "one number"}.get(convert, "one value")  # type: ignore[call-overload]
            raise InputError(f"{self.typed(name)} is {' '.join(values)!r}.", f"Give it {kind}.") from error

    def take_any(self, *names: str) -> str | None:
        """Take whichever of these synonyms is given. Two are refused."""
        given = [name for name in names if name in self]
        if len(given) > 1:
            raise self.refuse(given[1], f"{self.typed(given[0])} sets the same thing", "Give one of them.")
        return self.take(given[0], str) if given else None

    def take_or(self, name: str, default: Value) -> Value:
        value = self.take(name, type(default))
        return default if value is None else value

    def switch(self, name: str) -> bool:
        """Take a boolean flag: bare, or followed by True or False."""
        values = self._values.pop(name, ["false"]) or ["true"]
        if len(values) > 1 or values[0].lower() not in TRUTH:
            raise InputError(f"{self.typed(name)} is {' '.join(values)!r}.", "Give it alone, or with True or False.")
        return TRUTH[values[0].lower()]

    def unneeded(self, names: Collection[str], reason: str) -> None:
        if present := [self.typed(name) for name in names if self._values.pop(name, None) is not None]:
            self._unneeded.append(f"{', '.join(present)} ({reason})")

    def refuse(self, name: str, cause: str, remedy: str = "Leave it out.") -> InputError:
        return InputError(f"{self.typed(name)} cannot be honoured: {cause}.", remedy)

    def finish(self, commands: list[tuple[str, dict[str, Any]]]) -> Translation:
        """Apply the remaining flags, which must be glmtune's, to each command that takes them."""
        if self.positional:
            raise InputError(
                f"Unexpected argument {self.positional[0]}.", "A YAML file cannot be mixed with another tool's flags."
            )
        known = {name: about for kind in COMMANDS.values() for name, about in kind.model_fields.items()}
        mistakes = Mistakes()
        for name in list(self._values):
            negated = name not in known and name.startswith("no_")
            own = canonical_name(name[3:] if negated else name)
            if own not in known or (negated and known[own].annotation not in SWITCHES):
                cause = f"{self.typed(name)} cannot be honoured: glmtune has no such option."
                mistakes.add_unknown(cause, name, COMMANDS["train"], as_flag=True)
                continue
            targets = [options for command, options in commands if own in COMMANDS[command].model_fields]
            if not targets:
                self.unneeded([name], f"not used by {commands[0][0]}")
                continue
            value = self.switch(name) != negated if known[own].annotation in SWITCHES else self.take(name, str)
            for options in targets:
                for other in {
                    first if own == second else second for first, second in ALTERNATIVES if own in (first, second)
                }:
                    options.pop(other, None)
                options[own] = value
        if self._unneeded:
            self.notes.insert(0, f"No longer needed: {'; '.join(self._unneeded)}.")
        settled = [
            (name, {key: value for key, value in options.items() if value is not None}) for name, options in commands
        ]
        return Translation(settled, self.notes, mistakes=mistakes if mistakes.messages else None)
