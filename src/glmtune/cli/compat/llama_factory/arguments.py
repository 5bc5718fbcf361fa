"""Find a LLaMA-Factory job in a command line or in a Python call, with the overrides of its keys."""

import os
import re
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from glmtune.cli.compat.flags import SWITCHES, TRUTH, Translation
from glmtune.cli.compat.llama_factory.job import KEYS, NATIVE_FIELDS
from glmtune.cli.compat.llama_factory.keys import TRANSLATED
from glmtune.cli.compat.llama_factory.translate import is_factory_file, translate
from glmtune.cli.parser import parse
from glmtune.core.config.mistakes import Mistakes
from glmtune.core.config.options import COMMANDS, canonical_name
from glmtune.core.config.options.fields import PathText, Text
from glmtune.core.config.resolve import read_config
from glmtune.core.config.suggestions import DISPLAY_KEYS
from glmtune.core.config.yaml_files import LimitedLoader
from glmtune.core.errors import InputError

_FLAG = re.compile(r"--([\w-]+)(?:=(.*))?", re.ASCII | re.DOTALL)
_OVERRIDE = re.compile(r"([a-z][a-z0-9_]*)=(.*)", re.DOTALL)
_SIGNS = ("stage", "finetuning_type")
_OTHER_NAMES = {"api": "serve"}


def from_command_line(arguments: Sequence[str]) -> Translation | None:
    """Translate `COMMAND FILE key=value ...`, or the same keys as flags. None for any other tool's command."""
    command = _OTHER_NAMES.get(arguments[0], arguments[0])
    if command not in COMMANDS or "model" not in COMMANDS[command].model_fields:
        return None
    flags, words = _split([each for each in arguments[1:] if each[2:] not in DISPLAY_KEYS or each[:2] != "--"])
    overrides = {match[1]: _value(match[1], match[2]) for match in map(_OVERRIDE.fullmatch, words) if match}
    words = [word for word in words if not _OVERRIDE.fullmatch(word)]
    file = _read(words[0]) if words else None
    names = [name for name, _, _ in flags]
    if not file and (words or "model_name_or_path" not in names or not set(_SIGNS) & set(names)):
        return None
    own = []
    for name, value, typed in flags:
        if name in KEYS and not (file and _is_native(name)):
            overrides[name] = True if value is None else _value(name, value)
        else:
            own += typed
    values, places, mistakes = file or ({}, {}, Mistakes())
    return translate(command, values, places, overrides, parse([command, *words, *own], mistakes).given, mistakes)


def from_python(command: str, config: str | os.PathLike[str] | None, given: Mapping[str, Any]) -> Translation | None:
    """Translate a call whose `config` is LLaMA-Factory's. Its keys are arguments too, unless glmtune has the name."""
    if config is None or not (file := _read(config)):
        return None
    flags = {canonical_name(name): value for name, value in given.items() if _is_native(name)}
    overrides = {name: value for name, value in given.items() if not _is_native(name)}
    return translate(command, *file[:2], overrides, flags, file[2])


def _read(config: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, str], Mistakes] | None:
    mistakes = Mistakes()
    with suppress(InputError):  # The native command says what is wrong with the file.
        values, places = read_config(Path(config), mistakes)
        if is_factory_file(values):
            return values, places, mistakes
    return None


def _is_native(name: str) -> bool:
    return canonical_name(name) in NATIVE_FIELDS


def _split(arguments: Sequence[str]) -> tuple[list[tuple[str, str | None, list[str]]], list[str]]:
    """Return each flag's name, value and words, and the words that belong to no flag."""
    flags, words, rest = [], [], deque(arguments)
    while rest:
        if not (match := _FLAG.fullmatch(rest[0])):
            words.append(rest.popleft())
            continue
        name, value, typed = match[1].replace("-", "_"), match[2], [rest.popleft()]
        follows = value is None and rest and not _FLAG.fullmatch(rest[0])
        if follows and (rest[0].lower() in TRUTH or not _is_switch(name)):
            typed.append(value := rest.popleft())
        flags.append((name, value, typed))
    return flags, words


def _is_switch(name: str) -> bool:
    if field := NATIVE_FIELDS.get(canonical_name(name.removeprefix("no_"))):
        return field.annotation in SWITCHES
    return name in TRANSLATED and TRANSLATED[name][0] is bool


def _value(name: str, text: str) -> Any:
    """Read an override as YAML, as LLaMA-Factory does. Text and paths stay as they were typed."""
    try:
        value = LimitedLoader(text).get_single_data()
    except (yaml.YAMLError, ValueError):
        return text
    is_text = name in TRANSLATED and TRANSLATED[name][0] in (Text, PathText)
    return text if is_text and text not in ("null", "~") else value
