"""Write options.md from the option definitions: `python docs/make_options.py`."""

import inspect
import re
from pathlib import Path
from typing import Literal, get_args, get_origin

from glmtune.cli.compat.flags import SWITCHES
from glmtune.cli.parser import flags_of
from glmtune.core.config.options import COMMANDS, Options

INTRODUCTION = """\
# Options

<!-- Generated from src/glmtune/core/config/options by `python docs/make_options.py`. Do not edit. -->

Every option is a flag (`--max-steps 100`), a key in a YAML file (`max_steps: 100`) and a Python argument
(`max_steps=100`). Flags and arguments override the file. Hyphens and underscores are interchangeable. A second name
in a row is an alias, which works wherever the first does. A switch is turned on by `--dora` or `--dora true`, and off
by `--no-dora` or `--dora false`.

Every command also takes `--json`, which prints one JSON object and nothing else on standard output, and `--debug`,
which shows the traceback of an error. A default of "planned" is chosen so that the job fits in memory.

## Roles

| Role | Decides | On resuming | Across ranks |
|---|---|---|---|
| recipe | the result | must match | must match |
| recipe, indirect | the weights, the tokens or the number of steps | the weights and tokens must match, so files may \
move; a run may be made longer | the weights, tokens and number of steps must match |
| plan | how the result is computed | may change | not compared, unless marked "all ranks" |
| output | what is saved and reported | may change | not compared, unless marked "all ranks" |

These checks apply to `train`. An option marked with a method counts only under that `--method`.
"""


def page() -> str:
    sections: dict[type[Options], list[str]] = {}  # The commands that take each class's options.
    lines = [INTRODUCTION, "## Commands", "", "| Command | Does | Options |", "|---|---|---|"]
    for command, kind in COMMANDS.items():
        own = [base for base in reversed(kind.__mro__) if issubclass(base, Options) and _declared(base)]
        links = ", ".join(f"[{_title(base)}](#{_title(base).lower().replace(' ', '-')})" for base in own)
        lines.append(f"| `{command}` | {kind.__doc__} | {links} |")
        for base in own:
            sections.setdefault(base, []).append(f"`{command}`")
    for base, commands in sections.items():
        lines += ["", f"## {_title(base)}", "", f"For {', '.join(commands)}."]
        if replaced := [name for name in _declared(base) if any(name in _declared(each) for each in base.__mro__[1:])]:
            lines[-1] += f" Its `{flags_of(base, replaced[0])[0]}` replaces the general one."
        lines += ["", "| Option | Default | Meaning | Role |", "|---|---|---|---|"]
        lines += [_row(base, name) for name in _declared(base)]
    return "\n".join(lines) + "\n"


def _declared(kind: type) -> list[str]:
    return [name for name in inspect.get_annotations(kind) if issubclass(kind, Options) and name in kind.model_fields]


def _title(kind: type[Options]) -> str:
    command = next((name for name, each in COMMANDS.items() if each is kind), None)
    return f"Options of {command}" if command else str(kind.__doc__).capitalize()


def _row(kind: type[Options], name: str) -> str:
    field, spec = kind.model_fields[name], kind.spec(name)
    meaning, _, default = str(field.description).partition(" (default: ")
    if default:
        default = default.removesuffix(")")
    elif field.is_required():
        default = "required"
    elif field.annotation in SWITCHES and field.default is not None:
        default = "on" if field.default else "off"
    elif field.default not in (None, []):
        default = f"`{field.default}`"
    if choices := _choices(field.annotation):
        meaning += f" ({', '.join(f'`{choice}`' for choice in choices)})"
    marks = [spec.role, spec.indirect and "indirect", spec.all_ranks and "all ranks", spec.method]
    flags = ", ".join(f"`{each}`" for each in flags_of(kind, name))
    cells = [flags, _as_code(default) or "none", _as_code(meaning), ", ".join(map(str, filter(None, marks)))]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _choices(annotation: object) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in _choices(inner)]


def _as_code(text: str) -> str:
    return re.sub(r"--order \w+|--[a-z-]+|<\|\w+\|>|\$\w+", r"`\g<0>`", text)


if __name__ == "__main__":
    Path(__file__).with_name("options.md").write_text(page(), encoding="utf-8")
