"""Run a command, and turn its outcome into output and an exit status."""

import io
import json
import logging
import os
import re
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from glmtune.builders.preflight import predictions_file, preflight
from glmtune.cli import output
from glmtune.cli.compat.translate import checked_jobs, translate
from glmtune.cli.parser import parse
from glmtune.cli.terminal_chat import converse
from glmtune.core.config.command_options import command_options
from glmtune.core.config.mistakes import Mistakes
from glmtune.core.config.options import COMMANDS, ChatOptions, Options, PredictOptions, UiOptions
from glmtune.core.config.resolve import DISPLAY_KEYS, read_config
from glmtune.core.errors import GlmtuneError, InputError, Stopped, first_line
from glmtune.core.system.extras import hide_triton_from_a_cpu_build
from glmtune.core.system.garbage_collection import collect_less_often
from glmtune.core.system.launcher_environment import rank_info
from glmtune.core.system.messages import messages_on_stderr, say

_MODULES = {name: f"commands.{name}" for name in COMMANDS} | {"eval": "commands.evaluate", "ui": "web.server"}


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:
        collect_less_often()
        hide_triton_from_a_cpu_build()
        arguments = sys.argv[1:]
    # DeepSpeed's launcher adds this, even in front of the command. The environment says the same.
    arguments = [argument for argument in arguments if not re.fullmatch(r"--local[-_]rank=\d+", argument)]
    display = {name: f"--{name}" in arguments for name in DISPLAY_KEYS}  # Needed even if parsing fails.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A GBK console has no emoji.
    try:
        with messages_on_stderr():
            status = _run(arguments, display)
            sys.stdout.flush()
    except BrokenPipeError:  # As under `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Exception, KeyboardInterrupt) as error:
        if display["debug"]:
            say(traceback.format_exc().rstrip())
        status, message = _outcome(error)
        say(message if status > 2 else f"Error: {message}")
        if display["json"]:
            print(json.dumps({"error": message}))
    return status


def _run(arguments: Sequence[str], display: dict[str, bool]) -> int:
    is_main = not (place := rank_info()) or place.rank == 0
    logging.getLogger("glmtune").setLevel(logging.INFO if is_main else logging.ERROR)
    translation = translate(arguments)
    jobs = checked_jobs(translation) if translation else [_native_job(arguments, display)]
    results = []
    for command, options in jobs:
        if isinstance(options, PredictOptions):
            predictions_file(options)
        preflight(options)
        if isinstance(options, ChatOptions) and not display["json"]:
            converse(options)
            return 0
        if isinstance(options, UiOptions) and not display["json"]:
            import_module("glmtune.web.server").run(options, lambda address: print(address, flush=True))
            return 0
        with output.prints_on_stderr():
            results.append(import_module(f"glmtune.{_MODULES[command]}").run(options))
        if is_main and not display["json"]:
            output.show(command, results[-1])
    if is_main and display["json"]:
        result = results[0] | ({"evaluations": results[1:]} if results[1:] else {})
        output.show_json(result)
    return int(command == "check" and not results[0]["passed"])


def _native_job(arguments: Sequence[str], display: dict[str, bool]) -> tuple[str, Options]:
    mistakes, in_file = Mistakes(), {}
    call = parse(arguments, mistakes)
    if call.config:
        with suppress(InputError):  # It is refused below, with the other mistakes.
            in_file = read_config(Path(call.config), Mistakes())[0]
    for name in DISPLAY_KEYS:
        display[name] = bool(call.given.pop(name, in_file.get(name)))
    needs_output = call.command == "predict"  # In Python it can return the answers instead.
    return call.command, command_options(COMMANDS[call.command], call.config, call.given, mistakes, needs_output)


def _outcome(error: BaseException) -> tuple[int, str]:
    if isinstance(error, Stopped):
        return 128 + error.signal_number, str(error)
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT, "Interrupted."
    if isinstance(error, GlmtuneError):
        return 2 if isinstance(error, InputError) else 1, str(error)
    return 1, f"{type(error).__name__}: {first_line(error)}\nRun it again with --debug for the traceback."
