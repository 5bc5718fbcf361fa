"""Recognize another tool's command line, and translate it into glmtune commands."""

import logging
import shlex
from collections.abc import Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import Any

from glmtune.builders.preflight import preflight
from glmtune.cli.compat import chatglm_scripts, glm_scripts
from glmtune.cli.compat.flags import Flags, Translation
from glmtune.cli.compat.llama_factory.arguments import from_command_line
from glmtune.core.config.command_options import command_options
from glmtune.core.config.options import COMMANDS, EvalOptions, Options, flag
from glmtune.core.config.resolve import resolve

log = logging.getLogger(__name__)


def translate(arguments: Sequence[str]) -> Translation | None:
    """Return None for a native command. Only a flag for the model, the data or the job marks another tool's,
    so that a stray `--fp16` cannot switch a native command to another tool's defaults."""
    if not arguments or {"-h", "--help"} & set(arguments):
        return None
    if (translation := from_command_line(arguments)) or arguments[0] not in ("train", "eval"):
        return translation
    flags = Flags([argument for argument in arguments[1:] if argument not in ("--json", "--debug")])
    for markers, translator in (
        (chatglm_scripts.MARKERS, chatglm_scripts.translate),
        (glm_scripts.MARKERS, glm_scripts.translate),
    ):
        if any(marker in flags for marker in markers):
            return translator(arguments[0], flags)
    return None


def checked_jobs(translation: Translation, kinds: Mapping[str, type[Options]] = COMMANDS) -> list[tuple[str, Options]]:
    """Validate every job up front, so that a mistake in the last does not wait for training, and show the commands."""
    (command, given), *later = translation.commands
    first = partial(command_options, kinds[command], translation.config, given, translation.mistakes)
    if translation.mistakes and translation.mistakes.messages:
        first()  # It raises them, with any of its own.
    for note in translation.notes:
        log.info("%s", note)
    for warning in translation.warnings:
        log.warning("%s", warning)
    lines = [command_line(command, given, translation.config), *(command_line(*each) for each in later)]
    log.info("%s", "\n  ".join(["This amounts to:", *lines]))
    jobs = [(command, first()), *((name, resolve(kinds[name], None, options)) for name, options in later)]
    if scored := [name for _, options in jobs[1:] if isinstance(options, EvalOptions) for name in options.data]:
        preflight(jobs[0][1])
        import_module("glmtune.builders.data.datasets").check_scoring_data(scored, jobs[0][1])
    return jobs


def command_line(command: str, options: dict[str, Any], config: str | None = None) -> str:
    words = ["glmtune", command, *filter(None, [config])]
    for name, given in options.items():
        for value in given if isinstance(given, list) else [given]:
            if isinstance(value, bool):
                words.append(flag(name if value else f"no_{name}"))
            else:
                words += [f"{flag(name)}={value}"] if str(value).startswith("-") else [flag(name), str(value)]
    return shlex.join(words)
