"""Merge a YAML file with flags or arguments into validated options."""

import json
import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from glmtune.core.config.mistakes import Mistakes, collecting
from glmtune.core.config.options import ALTERNATIVES, COMMANDS, Options, canonical_name
from glmtune.core.config.options.objective import SAMPLING_DEFAULTS
from glmtune.core.config.suggestions import DISPLAY_KEYS as DISPLAY_KEYS
from glmtune.core.config.yaml_files import MAX_BYTES, LimitedLoader, OverLimit
from glmtune.core.errors import InputError, first_line
from glmtune.core.storage.encodings import guess_encoding
from glmtune.core.storage.files import decoded, read_bytes
from glmtune.core.storage.migration import RUN_FORMAT

log = logging.getLogger(__name__)

OptionsT = TypeVar("OptionsT", bound=Options)

# A run folder's run.yaml has these beside its options, and can be used as a config.
_RECORD_KEYS = ("format_version", "versions", "fingerprints", "started", "total_steps", "plan")
_EVERY_OPTION = {name for kind in COMMANDS.values() for name in kind.model_fields}
_ESCAPES = re.compile(r"\\\\|(\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2}))")


def resolve(kind: type[OptionsT], config: str | os.PathLike[str] | None, given: Mapping[str, Any]) -> OptionsT:
    """Validate the YAML file's values, overridden by `given`. All mistakes are refused together."""
    mistakes = Mistakes()
    given = check_names(kind, given, mistakes)
    values, places = read_config(Path(config), mistakes) if config is not None else ({}, {})
    return merge(kind, values, places, given, mistakes)


def check_names(kind: type[Options], given: Mapping[str, Any], mistakes: Mistakes | None = None) -> dict[str, Any]:
    """The same options under their canonical names. Unknown and repeated ones go to `mistakes`, or are refused."""
    checked = {}
    with collecting(mistakes) as found:
        for typed, value in given.items():
            if (name := canonical_name(typed)) not in kind.model_fields:
                found.add_unknown(f"Unknown option {typed}.", name, kind)
            elif name in checked:
                found.add(f"{name} is given twice, under two names.", "Keep one of the two.")
            else:
                checked[name] = value
    return checked


def merge(
    kind: type[OptionsT],
    values: dict[str, Any],
    places: dict[str, str],
    given: dict[str, Any],
    mistakes: Mistakes | None = None,
    absent: Sequence[str] = (),
) -> OptionsT:
    """Validate a file's `values`, overridden by `given`, and refuse what is wrong along with the earlier `mistakes`.

    Errors cite `places`. `absent` names options that the command would go on to refuse as missing, one at a time.
    """
    mistakes = mistakes or Mistakes()
    # Outside GRPO, a training file's `temperature` and the like are for the commands that use its result.
    is_for_others = "group_size" in kind.model_fields and (values | given).get("task") != "grpo"
    values = _keys_for(kind, values, places, mistakes, SAMPLING_DEFAULTS if is_for_others else ())
    for pair in ALTERNATIVES:
        if any(given.get(name) is not None for name in pair):
            values = {name: value for name, value in values.items() if name not in pair}
    from_file = {name: place for name, place in places.items() if name in values and name not in given}
    values = {name: value for name, value in (values | given).items() if value is not None}
    try:
        options = kind(**values)
        if not mistakes.messages and len(absent) < 2:
            return options
    except ValidationError as error:
        mistakes.add_invalid(kind, values, from_file)
        if not mistakes.messages:
            mistakes.add(f"{error.errors()[0]['msg']}.")
    for name in absent:
        if name not in mistakes.doubtful and not (name == "model" and "adapter" in mistakes.doubtful):
            mistakes.add_missing(name)
    raise mistakes.error()


def read_config(path: Path, mistakes: Mistakes | None = None) -> tuple[dict[str, Any], dict[str, str]]:
    """A YAML file's values, and the line of each. A run.yaml is migrated to the current format.

    Repeated keys go to `mistakes`, or are refused.
    """
    with collecting(mistakes) as found:
        return _read_config(path, found)


def _read_config(path: Path, mistakes: Mistakes) -> tuple[dict[str, Any], dict[str, str]]:
    raw = read_bytes(path, MAX_BYTES)
    encoding = guess_encoding([raw])
    if not encoding.startswith("utf"):
        log.info("%s is read as %s. If that is wrong, save it as UTF-8.", path, encoding.upper())
    values: dict[str, Any] = {}
    places: dict[str, str] = {}
    try:
        text = decoded(raw, encoding, path)
        loader = LimitedLoader(_as_yaml(text) if path.suffix.lower() == ".json" else text)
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
                mistakes.add(f"{place}: {name} is already set at {places[name]}.", "Keep one of the two.")
            values[name], places[name] = loader.construct_object(value, deep=True), place
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}:{mark.line + 1}" if mark else str(path)
        cause = getattr(error, "problem", None) or first_line(error)
        if isinstance(error, OverLimit):
            raise InputError(f"{place}: {cause}.", "Keep only options in this file.") from error
        raise InputError(f"{place}: not valid YAML ({cause}).", "Check the indentation and quoting there.") from error
    return RUN_FORMAT.migrate(values, path) if "format_version" in values else values, places


def _as_yaml(text: str) -> str:
    """Rewrite the JSON that PyYAML cannot read: tabs, and the pair of escapes that stands for an emoji."""
    return _ESCAPES.sub(lambda match: json.loads(f'"{match[1]}"') if match[1] else match[0], text.replace("\t", " "))


def _keys_for(
    kind: type[Options], values: dict[str, Any], places: dict[str, str], mistakes: Mistakes, unused: Iterable[str]
) -> dict[str, Any]:
    """Keep this command's keys. Other commands' are only logged, since one file may serve them all."""
    values = {name: value for name, value in values.items() if value is not None or name not in unused}
    own = kind.model_fields.keys() - unused
    others = [name for name in values if name not in (*own, *_RECORD_KEYS, *DISPLAY_KEYS)]
    for name in others:
        if name not in _EVERY_OPTION:
            mistakes.add_unknown(f"{places[name]}: unknown key {name[:200]}.", name, kind)
    if others and not mistakes.messages:
        log.info("Keys for other commands, not used here: %s.", ", ".join(others))
    return {name: value for name, value in values.items() if name in own}
