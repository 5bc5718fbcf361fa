"""Merge a YAML file with flags or arguments into validated options."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from glmtune.core.config.options import ALTERNATIVES, COMMANDS, Options, canonical_name, flag
from glmtune.core.config.yaml_files import MAX_BYTES, LimitedLoader, OverLimit
from glmtune.core.errors import InputError, first_line, nearest
from glmtune.core.storage.encodings import guess_encoding
from glmtune.core.storage.files import decoded, read_bytes
from glmtune.core.storage.migration import RUN_FORMAT

log = logging.getLogger(__name__)

OptionsT = TypeVar("OptionsT", bound=Options)

# A run folder's run.yaml has these beside its options, and can be used as a config.
_RECORD_KEYS = ("format_version", "versions", "fingerprints", "started", "total_steps", "plan")
# Only the command line reads these.
DISPLAY_KEYS = ("json", "debug")
_OTHER_TOOLS_NAMES = {
    "lr": "learning_rate",
    "fp16": "dtype",
    "bf16": "dtype",
    "num_train_epochs": "epochs",
    "pre_seq_len": "prefix_length",
    "quantization_bit": "quantize",
    "gradient_accumulation_steps": "batch_size",
}
_EVERY_OPTION = {name for kind in COMMANDS.values() for name in kind.model_fields}


def resolve(kind: type[OptionsT], config: str | os.PathLike[str] | None, given: Mapping[str, Any]) -> OptionsT:
    """Validate the YAML file's values, overridden by `given`."""
    given = check_names(kind, given)
    return merge(kind, *(read_config(Path(config)) if config is not None else ({}, {})), given)


def check_names(kind: type[Options], given: Mapping[str, Any]) -> dict[str, Any]:
    """The same options under their canonical names. Unknown and repeated ones are refused."""
    checked = {}
    for typed, value in given.items():
        if (name := canonical_name(typed)) not in kind.model_fields:
            raise InputError(f"Unknown option {typed}.", suggestion(name, kind))
        if name in checked:
            raise InputError(f"{name} is given twice, under two names.", "Keep one of the two.")
        checked[name] = value
    return checked


def merge(kind: type[OptionsT], values: dict[str, Any], places: dict[str, str], given: dict[str, Any]) -> OptionsT:
    """Validate a file's `values`, overridden by `given`. Errors cite `places`."""
    values = _keys_for(kind, values, places)
    for pair in ALTERNATIVES:
        if any(given.get(name) is not None for name in pair):
            values = {name: value for name, value in values.items() if name not in pair}
    try:
        return kind(**{name: value for name, value in (values | given).items() if value is not None})
    except ValidationError as error:
        from_file = {name: place for name, place in places.items() if name not in given}
        raise InputError("\n".join(_explain(problem, from_file) for problem in error.errors()[:20])) from error


def suggestion(name: str, kind: type[Options], as_flag: bool = False) -> str:
    aliases = filter(None, (kind.spec(each).alias for each in kind.model_fields))
    match = _OTHER_TOOLS_NAMES.get(name) or nearest(name, [*kind.model_fields, *aliases, *DISPLAY_KEYS])
    if match is None:
        return "--help lists the options."
    return f"Did you mean {flag(match) if as_flag else match}?"


def read_config(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """A YAML file's values, and the line of each. A run.yaml is migrated to the current format."""
    raw = read_bytes(path, MAX_BYTES)
    encoding = guess_encoding([raw])
    if not encoding.startswith("utf"):
        log.info("%s is read as %s. If that is wrong, save it as UTF-8.", path, encoding.upper())
    values: dict[str, Any] = {}
    places: dict[str, str] = {}
    try:
        loader = LimitedLoader(decoded(raw, encoding, path))
        root = loader.get_single_node()
        if root is None:
            return values, places
        if not isinstance(root, yaml.MappingNode):
            raise InputError(f"{path} is not a YAML file of options.", "Write one `option: value` on each line.")
        for key, value in root.value:
            place = f"{path}:{key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{place}: a key is a list or a mapping.", "Write one `option: value` on each line.")
            name = canonical_name(key.value)
            if name in values:
                raise InputError(f"{place}: {name} is already set at {places[name]}.", "Keep one of the two.")
            values[name], places[name] = loader.construct_object(value, deep=True), place
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}:{mark.line + 1}" if mark else str(path)
        cause = getattr(error, "problem", None) or first_line(error)
        if isinstance(error, OverLimit):
            raise InputError(f"{place}: {cause}.", "Keep only options in this file.") from error
        raise InputError(f"{place}: not valid YAML ({cause}).", "Check the indentation and quoting there.") from error
    return RUN_FORMAT.migrate(values, path) if "format_version" in values else values, places


def _keys_for(kind: type[Options], values: dict[str, Any], places: dict[str, str]) -> dict[str, Any]:
    """Keep this command's keys. Other commands' are only logged, since one file may serve them all."""
    others = [name for name in values if name not in (*kind.model_fields, *_RECORD_KEYS, *DISPLAY_KEYS)]
    for name in others:
        if name not in _EVERY_OPTION:
            raise InputError(f"{places[name]}: unknown key {name}.", suggestion(name, kind))
    if others:
        log.info("Keys for other commands, not used here: %s.", ", ".join(others))
    return {name: value for name, value in values.items() if name in kind.model_fields}


def _explain(problem: Mapping[str, Any], places: dict[str, str]) -> str:
    cause = str(problem["msg"]).removeprefix("Value error, ").replace("Input should", "should")
    if not problem["loc"]:
        return f"{cause}."
    name = str(problem["loc"][0])
    if problem["type"] == "missing":
        return f"{flag(name)} is missing. Give it as a flag or in a YAML file."
    place = f"{places[name]}: {name}" if name in places else flag(name)
    value = repr(problem["input"])
    return f"{place} is {value[:200]}{'...' * (len(value) > 200)}: {cause}."
