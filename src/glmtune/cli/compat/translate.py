"""Recognize another tool's command line, and translate it into glmtune commands."""

import shlex
from collections.abc import Sequence
from typing import Any

from glmtune.cli.compat import chatglm_scripts, glm_scripts
from glmtune.cli.compat.flags import Flags, Translation
from glmtune.core.config.options import flag


def translate(arguments: Sequence[str]) -> Translation | None:
    """Return None for a native command. Only a flag for the model, the data or the job marks another tool's,
    so that a stray `--fp16` cannot switch a native command to another tool's defaults."""
    if not arguments or arguments[0] not in ("train", "eval") or {"-h", "--help"} & set(arguments):
        return None
    flags = Flags([argument for argument in arguments[1:] if argument not in ("--json", "--debug")])
    for markers, translator in (
        (chatglm_scripts.MARKERS, chatglm_scripts.translate),
        (glm_scripts.MARKERS, glm_scripts.translate),
    ):
        if any(marker in flags for marker in markers):
            return translator(arguments[0], flags)
    return None


def command_line(command: str, options: dict[str, Any]) -> str:
    words = ["glmtune", command]
    for name, value in options.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        else:
            words += [f"{flag(name)}={value}"] if str(value).startswith("-") else [flag(name), str(value)]
    return shlex.join(words)
