"""Refuse options that reach outside the working folder, or that would run an uploaded file."""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from glmtune.core.config.options import Options, canonical_name, flag
from glmtune.core.errors import InputError
from glmtune.core.reward_names import RewardSpec, parse_reward
from glmtune.data.dataset_info.entries import find_entry
from glmtune.data.hub_datasets import HUB_DATASET
from glmtune.web.forms import names_code, names_path
from glmtune.web.workspace import Workspace

MODEL_OPTIONS = ("model", "adapter", "tokenizer", "teacher", "reference")
"""These are only read, and may be anywhere."""
OUTPUT_OPTIONS = ("output", "predictions")
_SETTINGS_FILES = ("deepspeed", "accelerate_config")
_REPOSITORY = re.compile(r"\w[\w.-]*(/\w[\w.-]*)+")
_COMPANIONS = (".source", ".target", ".bin", ".idx")


def confine(kind: type[Options], values: Mapping[str, Any], workspace: Workspace) -> list[str]:
    """Check every path among `values`, and return the `FILE.py:NAME` references that they would run."""
    code = []
    for name, value in _texts(values):
        field, path = kind.model_fields.get(name), os.path.expanduser(value)  # noqa: PTH111
        if not field or name in MODEL_OPTIONS:
            continue
        if name == "reward" and (reward := _built_in_reward(value)):
            if reward.name == "json" and reward.argument:
                _check_tree(os.path.expanduser(reward.argument), flag(name), workspace)  # noqa: PTH111
        elif names_code(field):
            if ":" in value:  # Otherwise it is refused with the other mistakes.
                _check_code(path.rpartition(":")[0], flag(name), workspace)
                code.append(value)
        elif name in OUTPUT_OPTIONS:
            _check_output(path, flag(name), workspace)
        elif name == "runs" and not workspace.inside(path, flag(name)).is_dir():  # A YAML file may name any folder.
            raise InputError(f"There is no run in {value}.", "It may have been moved or deleted.")
        elif names_path(field) and not (name == "json_schema" and value.lstrip().startswith("{")):
            _check_input(path, flag(name), workspace)
            if name in _SETTINGS_FILES:  # They name other files in turn.
                _check_not_uploaded(path, flag(name), workspace)
    return code


def _texts(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        listed = value if isinstance(value, list) else [value]
        yield from ((canonical_name(name), each) for each in listed if isinstance(each, str))


def _built_in_reward(value: str) -> RewardSpec | None:
    with suppress(ValueError):
        return reward if (reward := parse_reward(value)).is_built_in else None
    return None


def _check_code(file: str, option: str, workspace: Workspace) -> None:
    _check_not_uploaded(file, option, workspace)
    if workspace.inside(file, option).suffix != ".py":  # Neither an upload nor a job's output can have this suffix.
        raise InputError(f"{option} {file} is not a Python file.", "Name a .py file in the working folder.")


def _check_not_uploaded(file: str, option: str, workspace: Workspace) -> None:
    if workspace.inside(file, option).is_relative_to(os.path.realpath(workspace.uploads)):
        raise InputError(
            f"{option} {file} is an upload, and uploads are only ever read as data.",
            "Put the file in the working folder yourself.",
        )


def _check_output(name: str, option: str, workspace: Workspace) -> None:
    remedy = "Choose a name inside it, or run the command in a terminal."
    parts = workspace.inside(name, option, remedy).relative_to(workspace.root).parts
    if not parts or any(part.startswith(".") for part in parts):
        raise InputError(f"{option} {name} is hidden, or is the working folder itself.", "Choose another name.")
    _check_tree(name, option, workspace)


def _check_input(name: str, option: str, workspace: Workspace) -> None:
    """Check each file that `--data` could take `name` to mean."""
    for listing in re.finditer(r"dataset_info\.json(?=:|$)", name):
        _check_tree(name[: listing.end()], option, workspace)
    listed = find_entry(name)
    if not listed and (on_hub := HUB_DATASET.fullmatch(name)):
        # The datasets library would take a local folder of that name, whose card may point anywhere.
        if not _REPOSITORY.fullmatch(on_hub[2]) or os.path.lexists(on_hub[2]):
            raise InputError(f"{option} {name} is not a data set on a hub.", "Write hf:OWNER/NAME.")
        return
    _check_tree(name, option, workspace)
    if listed:
        folder, entry = listed
        for on_modelscope in (False, True):
            if repository := entry.hub_name(on_modelscope):
                _check_input(repository, option, workspace)
        _check_tree(str(folder / (entry.file_name or name)), option, workspace)
    if glob.escape(name) != name and not os.path.isfile(name):  # noqa: PTH113
        if ".." in Path(name).parts:
            raise InputError(f"{option} {name} is a pattern with .. in it.", "Write it from the working folder.")
        for match in glob.iglob(name, recursive=True):  # noqa: PTH207
            _check_tree(match, option, workspace, is_searched=False)


def _check_tree(name: str, option: str, workspace: Workspace, is_searched: bool = True) -> None:
    """Check a path, the files that are read along with it, and every link below it."""
    path = workspace.inside(name, option)
    for stem in {name, os.path.splitext(name)[0]} if path != workspace.root else ():  # noqa: PTH122
        for suffix in _COMPANIONS:
            workspace.inside(stem + suffix, option)
    for folder, folders, files in os.walk(path) if is_searched else ():
        for each in (Path(folder, entry) for entry in folders + files):
            if os.name == "nt" or each.is_symlink():  # A junction does not count as a link.
                workspace.inside(workspace.name_of(each), option)
