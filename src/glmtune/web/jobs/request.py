"""A job as the page asks for it: checked, and written as arguments, as a command line and as a YAML file."""

import os
import re
import shlex
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, Field, StrictBool

from glmtune.core.config.command_options import command_options
from glmtune.core.config.options import COMMANDS, Options, flag
from glmtune.core.config.resolve import check_names
from glmtune.core.errors import InputError
from glmtune.core.system.messages import escape_controls
from glmtune.web.forms import takes_many, value_type
from glmtune.web.jobs.confinement import confine
from glmtune.web.workspace import Workspace

Command = Literal["inspect", "plan", "compare", "train", "eval", "predict", "export", "serve"]
Values = dict[str, StrictBool | str | Annotated[list[str], Field(max_length=1000)]]

_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_PLAIN_IN_POWERSHELL = re.compile(r"--[a-z0-9-]+|[A-Za-z][\w./\\:-]*|[0-9]+", re.ASCII)


class JobRequest(BaseModel):
    command: Command
    options: Values = {}
    """What the form's fields hold: text as it was typed, a switch, or a list for a repeated flag."""
    run: str | None = None
    """The run whose `run.yaml` the options override."""
    allows_code: bool = False
    """Whether the user has agreed to run the functions that the run's `run.yaml` names."""

    @property
    def config(self) -> str | None:
        return None if self.run is None else f"{'./' * self.run.startswith('-')}{self.run}/run.yaml"

    def checked(self, workspace: Workspace) -> Options:
        """Return the options as the command will see them, or refuse them."""
        kind = COMMANDS[self.command]
        if check_names(kind, self.options).keys() != self.options.keys():
            raise InputError("An option is given under an alias.", "Give its main name.")
        for name, value in self.options.items():
            self._check_text(kind, name, value)
        if self.config:
            workspace.inside(self.config)
            if not workspace.inside(f"{self.run}/metrics.jsonl").is_file():
                raise InputError(f"Nothing has been trained in {self.run} yet.", "Train it first.")
        typed = confine(kind, self.options, workspace)  # First, so that no refusal tells of a file outside.
        options = command_options(kind, self.config, self.options)
        code = confine(type(options), options.model_dump(), workspace)
        if (inherited := [each for each in code if each not in typed]) and self.config and not self.allows_code:
            raise NeedsConsent(self.config, inherited)
        return options

    def arguments(self) -> list[str]:
        words = [self.command, *filter(None, [self.config])]
        for name, value in self.options.items():
            if isinstance(value, bool):
                words.append(flag(name if value else f"no_{name}"))
                continue
            for each in value if isinstance(value, list) else [value]:
                words += [f"{flag(name)}={each}"] if each.startswith("-") or not each else [flag(name), each]
        return words

    def command_line(self) -> str:
        """The command to paste into this system's shell, which on Windows is PowerShell."""
        words = ["glmtune", *self.arguments()]
        return escape_controls(powershell_line(words) if os.name == "nt" else shlex.join(words))

    def yaml_text(self) -> str:
        fields = COMMANDS[self.command].model_fields
        numeric = {name for name, field in fields.items() if value_type(field) == "number"}
        values = {name: _as_number(value) if name in numeric else value for name, value in self.options.items()}
        return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=120)

    @staticmethod
    def _check_text(kind: type[Options], name: str, value: Any) -> None:
        """Refuse what a command line would not carry to the job unchanged."""
        field, texts = kind.model_fields[name], value if isinstance(value, list) else [value]
        if value == [] or (isinstance(value, list) and not takes_many(field)):
            raise InputError(f"{flag(name)} is given no value, or more than it takes.", "Give it one.")
        if isinstance(value, bool) != (value_type(field) == "switch"):
            raise InputError(f"{flag(name)} is given the wrong kind of value.", "Only a switch is true or false.")
        if any(isinstance(each, str) and escape_controls(each) != each for each in texts):
            raise InputError(f"{flag(name)} has a control character.", "Type it again, without pasting.")


class NeedsConsent(InputError):
    """A run's folder names a function, and the user has not been asked yet. The run may be someone else's."""

    def __init__(self, place: str, code: Sequence[str]) -> None:
        super().__init__(f"{place} names code to run: {', '.join(code)}.")


def powershell_line(words: Sequence[str]) -> str:
    def quoted(word: str) -> str:  # PowerShell ends a string at a curly quote too.
        return word if _PLAIN_IN_POWERSHELL.fullmatch(word) else "'" + re.sub("(['‘’‚‛])", r"\1\1", word) + "'"

    return " ".join(map(quoted, words))


def _as_number(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_number, value))
    if not isinstance(value, str) or len(value) > 30 or not _NUMBER.fullmatch(value):
        return value
    return int(value) if value.lstrip("-").isdigit() else float(value)
