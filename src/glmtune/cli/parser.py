"""The command line, built from the option definitions."""

import argparse
import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from glmtune.cli.compat.flags import SWITCHES, TRUTH
from glmtune.core.config.mistakes import Mistakes, collecting
from glmtune.core.config.options import COMMANDS, Options, flag
from glmtune.core.config.resolve import read_config
from glmtune.core.config.suggestions import DISPLAY_KEYS, typo_of
from glmtune.core.errors import InputError
from glmtune.core.version import VERSION

_FLAG = re.compile(r"--[\w-]+(?==|$)", re.ASCII)
_YAML_SUFFIXES = (".yaml", ".yml")
_OTHER_COMMAND_NAMES = {
    **dict.fromkeys(["sft", "finetune", "fine-tune", "tune", "pt", "rlhf"], "train"),
    **{"evaluate": "eval", "infer": "predict", "api": "serve", "deploy": "serve", "merge": "export", "diff": "compare"},
}


@dataclass(frozen=True)
class Invocation:
    command: str
    config: str | None
    given: dict[str, Any]
    """Only the options that were typed, so that the YAML file supplies the rest."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{self.prog}: {message}.", f"{self.prog} --help shows the usage.")


def parse(arguments: Sequence[str], mistakes: Mistakes | None = None) -> Invocation:
    """Read a command line. What is wrong in it is left out and added to `mistakes`, or else refused."""
    arguments = [_with_hyphens(argument) for argument in arguments]
    if arguments and not arguments[0].startswith("-") and arguments[0] not in COMMANDS:
        match = _OTHER_COMMAND_NAMES.get(arguments[0]) or typo_of(arguments[0], COMMANDS)
        remedy = f"Did you mean {match}?" if match else f"The commands are {', '.join(COMMANDS)}."
        raise InputError(f"Unknown command {arguments[0]}.", remedy)
    with collecting(mistakes) as found:
        positional: list[str] = []
        if arguments and (command := arguments[0]) in COMMANDS:
            flags, positional = _sort_out(command, _fold_switch_values(arguments[1:], COMMANDS[command]), found)
            arguments = [command, *flags]
        given = vars(_build().parse_args(arguments or ["--help"]))
        command, _ = given.pop("command"), given.pop("config")
        if command == "compare":
            config = positional.pop(0) if positional and _is_for_compare(positional[0]) else None
            if positional:
                given["runs"] = positional + given.get("runs", [])
            return Invocation(command, config, given)
        # The file is the first word that is named like one, since a stray word may come before it.
        named = [word for word in positional if word.lower().endswith(_YAML_SUFFIXES)]
        config = next(iter(named + positional), None)
        if config is not None:
            positional.remove(config)
        for word in positional:
            found.add(f"Unexpected argument {word}.", "Repeat an option for each value; quote text with spaces.")
    return Invocation(command, config, given)


def _is_for_compare(name: str) -> bool:
    """Whether `name` is a YAML file of `compare`'s own options, rather than a run or a training file."""
    if not name.lower().endswith(_YAML_SUFFIXES):
        return False
    keys = read_config(Path(name), Mistakes())[0].keys()
    return "runs" in keys or keys <= {*COMMANDS["compare"].model_fields, *DISPLAY_KEYS}


def _sort_out(command: str, arguments: list[str], mistakes: Mistakes) -> tuple[list[str], list[str]]:
    """Separate sound flags from positional words. argparse would stop at a mistake, or take its value for a file."""
    kind = COMMANDS[command]
    names = {each: name for name in kind.model_fields for each in flags_of(kind, name)}
    switches = {each for each, name in names.items() if kind.model_fields[name].annotation in SWITCHES}
    switches |= {f"--no-{each[2:]}" for each in switches} | {"-h", "--help", *map(flag, DISPLAY_KEYS)}
    flags, positional, rest = [], [], deque(arguments)
    while rest and (argument := rest.popleft()) != "--":
        typed, has_value, value = argument.partition("=")
        value_follows = not has_value and bool(rest) and not (_FLAG.match(rest[0]) or rest[0] in ("-h", "--"))
        if not argument.startswith("-") or argument == "-":
            positional.append(argument)
        elif typed in switches and has_value:
            mistakes.add(f"{typed} is {value[:200]!r}: should be true or false.", about=names.get(typed))
        elif typed in switches or (typed in names and has_value):
            flags.append(argument)
        elif typed in names and value_follows:
            flags.append(f"{typed}={rest.popleft()}")
        elif typed in names:
            mistakes.add(f"{typed}: expected one argument.", "Give its value after it.", names[typed])
        else:
            name = typed.lstrip("-").replace("-", "_")
            mistakes.add_unknown(f"Unknown option {typed[:200]} for {command}.", name, kind, as_flag=True)
            if value_follows and (positional or not rest[0].lower().endswith(_YAML_SUFFIXES)):
                rest.popleft()
    return flags, [*positional, *rest]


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
            usage=f"%(prog)s [CONFIG.yaml] {'RUN... ' * (name == 'compare')}[options]",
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
