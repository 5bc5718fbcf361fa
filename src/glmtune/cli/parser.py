"""The command line, built from the option definitions."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from glmtune.cli.compat.flags import SWITCHES, TRUTH
from glmtune.core.config.options import COMMANDS, Options, flag
from glmtune.core.config.resolve import suggestion
from glmtune.core.errors import InputError, nearest
from glmtune.core.version import VERSION

_FLAG = re.compile(r"--[\w-]+(?==|$)", re.ASCII)


@dataclass(frozen=True)
class Invocation:
    command: str
    config: str | None
    given: dict[str, Any]
    """Only the options that were typed, so that the YAML file supplies the rest."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{self.prog}: {message}.", f"{self.prog} --help shows the usage.")


def parse(arguments: Sequence[str]) -> Invocation:
    arguments = [_with_hyphens(argument) for argument in arguments]
    if arguments and not arguments[0].startswith("-") and arguments[0] not in COMMANDS:
        match = nearest(arguments[0], COMMANDS)
        remedy = f"Did you mean {match}?" if match else f"The commands are {', '.join(COMMANDS)}."
        raise InputError(f"Unknown command {arguments[0]}.", remedy)
    if arguments and arguments[0] in COMMANDS:
        arguments = _fold_switch_values(arguments, COMMANDS[arguments[0]])
    namespace, extra = _build().parse_known_args(arguments or ["--help"])
    given = vars(namespace)
    command, config = given.pop("command"), given.pop("config")
    if extra:
        unknown = next((argument for argument in extra if argument.startswith("-")), None)
        if unknown is None:
            raise InputError(
                f"Unexpected argument {extra[0]}.", "Repeat an option for each value; quote text with spaces."
            )
        unknown = unknown.partition("=")[0]
        name = unknown.lstrip("-").replace("-", "_")
        raise InputError(f"Unknown option {unknown} for {command}.", suggestion(name, COMMANDS[command], as_flag=True))
    return Invocation(command, config, given)


def _with_hyphens(argument: str) -> str:
    match = _FLAG.match(argument)
    return match[0].replace("_", "-") + argument[match.end() :] if match else argument


def _fold_switch_values(arguments: list[str], kind: type[Options]) -> list[str]:
    """Turn `--x false` and `--x=false` into `--no-x`. An optional value in argparse would swallow CONFIG.yaml."""
    names = [name for name, field in kind.model_fields.items() if field.annotation in SWITCHES]
    switches = {each for name in names for each in flags_of(kind, name)}
    folded: list[str] = []
    for argument in arguments:
        switch, _, value = argument.partition("=")
        if switch in switches and value.lower() in TRUTH:
            folded.append(switch if TRUTH[value.lower()] else f"--no-{switch[2:]}")
        elif not (folded and folded[-1] in switches and argument.lower() in TRUTH):
            folded.append(argument)
        elif not TRUTH[argument.lower()]:
            folded[-1] = f"--no-{folded[-1][2:]}"
    return folded


def flags_of(kind: type[Options], name: str) -> list[str]:
    return [flag(each) for each in (name, kind.spec(name).alias) if each]


def _build() -> argparse.ArgumentParser:
    description = "Fine-tune language models so that the run fits, is right, and finishes."
    parser = _Parser(prog="glmtune", description=description, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"glmtune {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, kind in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=kind.__doc__,
            description=kind.__doc__,
            usage="%(prog)s [CONFIG.yaml] [options]",
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        command.add_argument("config", nargs="?", default=None, metavar="CONFIG.yaml", help="flags override it")
        command.add_argument("--json", action="store_true", help="print one JSON object, and nothing else, on stdout")
        command.add_argument("--debug", action="store_true", help="show the traceback of an error")
        _add_options(command, kind)
    return parser


def _add_options(parser: argparse.ArgumentParser, kind: type[Options]) -> None:
    groups = {
        base: parser.add_argument_group(base.__doc__) for base in reversed(kind.__mro__) if Options in base.__bases__
    }
    for name, field in kind.model_fields.items():
        group = next((group for base, group in groups.items() if name in getattr(base, "model_fields", ())), parser)
        group.add_argument(*flags_of(kind, name), help=_help(field), **_settings(field))


def _settings(field: FieldInfo) -> dict[str, Any]:
    """The argparse settings of a field. Values stay text, for pydantic to convert."""
    if field.annotation in SWITCHES:
        return {"action": argparse.BooleanOptionalAction}
    for kind in (field.annotation, *get_args(field.annotation)):
        if get_origin(kind) is Literal:
            return {"metavar": "|".join(get_args(kind))}
    metavar = "N" if re.search(r"\b(int|float)\b", str(field.annotation)) else "TEXT"
    return {"metavar": metavar, "action": "append" if get_origin(field.annotation) is list else "store"}


def _help(field: FieldInfo) -> str:
    shown = not field.is_required() and field.default not in (None, []) and not isinstance(field.default, bool)
    return f"{field.description} (default: {field.default})" if shown else str(field.description)
