"""Fetch one split of a data set from Hugging Face or ModelScope. Loading scripts are never fetched or run."""

import logging
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from glmtune.core.config.yaml_files import MAX_BYTES, LimitedLoader
from glmtune.core.errors import InputError, first_few, first_line
from glmtune.core.hub_names import HubName
from glmtune.core.storage.files import read_json_object
from glmtune.core.system.extras import import_extra
from glmtune.core.system.messages import escape_line
from glmtune.data.file_names import by_split, is_data_file, split_named
from glmtune.data.formats.records import DataFile
from glmtune.hubs.choice import chosen_hub
from glmtune.hubs.connection import huggingface_outage
from glmtune.hubs.modelscope import Repository

log = logging.getLogger(__name__)

HUB_DATASET = re.compile(r"(hf://datasets/|hf:|ms:)([^:@]+)(?::([^:@]+))?(?:@([\w.]+))?")
_SPELLING = "OWNER/NAME[/FOLDER][:SUBSET][@SPLIT]"
_NOT_DATA = ("configuration.json", "requirements.txt")
_MAX_DESCRIPTION_BYTES = 2**18

Splits = dict[str, list[str]]
"""The paths or glob patterns of each split's files."""


def fetch_dataset(name: str, splits: Sequence[str], hub: HubName | None) -> tuple[DataFile, ...]:
    """The files of the split that `name` gives, or else of the first of `splits` that exists."""
    match = HUB_DATASET.fullmatch(name)
    assert match
    scheme, repository, subset, split = match.groups()
    is_local = Path(repository).exists()
    parts = [repository] if is_local else repository.strip("/").split("/", 2)
    repository, folder = "/".join(parts[:2]), "".join(parts[2:])
    if scheme == "ms:" or (scheme == "hf:" and not is_local and chosen_hub(hub) == "modelscope"):
        return _from_modelscope(name, repository, folder, subset, split, splits)
    datasets = import_extra("datasets", "hub", f"--data {name}")
    outage = None if is_local else huggingface_outage()
    try:
        with _offline(datasets) if outage else nullcontext():
            loaded = datasets.load_dataset(repository, subset, data_dir=folder or None)
    except Exception as error:  # It raises its file system's and its HTTP library's errors as well as its own.
        if outage:
            raise outage.error(name) from error
        raise InputError(
            f"{name}: the hub did not give it: {first_line(error)}",
            f"Write hf:{_SPELLING}. Otherwise use ModelScope with --hub modelscope, set HF_ENDPOINT to a mirror, "
            "or give a local folder.",
        ) from error
    chosen = _choose_split(name, loaded, split, splits)
    paths = [Path(file["filename"]) for file in loaded[chosen].cache_files]
    shown = f"{name.partition('@')[0]}@{chosen}"
    return tuple(DataFile(f"{shown}[{part}]" if len(paths) > 1 else shown, path) for part, path in enumerate(paths))


@contextmanager
def _offline(datasets: Any) -> Iterator[None]:
    """Make `datasets` go straight to its cache. It has no argument for that."""
    from huggingface_hub import constants

    before = datasets.config.HF_HUB_OFFLINE, constants.HF_HUB_OFFLINE
    datasets.config.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        datasets.config.HF_HUB_OFFLINE, constants.HF_HUB_OFFLINE = before


def _choose_split(name: str, existing: Collection[str], split: str | None, splits: Sequence[str]) -> str:
    wanted = [split] if split else splits
    suitable = (each for one in wanted for each in existing if split_named(each) == one)
    chosen = split if split and split in existing else next(suitable, wanted[0])
    if chosen not in existing:
        raise InputError(
            f"{name} has no split {chosen!r}. It has {first_few(existing, 12)}.", "Choose one with @SPLIT."
        )
    return chosen


def _from_modelscope(
    name: str, repository_name: str, folder: str, subset: str | None, split: str | None, splits: Sequence[str]
) -> tuple[DataFile, ...]:
    repository = Repository(name, repository_name, "dataset")
    paths = [path for path in sorted(repository.sizes) if is_data_file(Path(path)) and "/." not in f"/{path}"]
    description = f"{repository_name.partition('/')[2]}.json"
    described = _subsets_in_description(repository, description)
    paths = [path for path in paths if described is None or path != description]
    paths = [path for path in paths if PurePosixPath(path).name not in _NOT_DATA]
    paths = [path for path in paths if not folder or path.startswith(f"{folder}/")]
    if not folder and (subsets := _subsets_in_card(repository) or described):
        if (subset := subset or (min(subsets) if len(subsets) == 1 else "default")) not in subsets:
            raise InputError(
                f"{name} has no subset {subset!r}. It has {first_few(subsets, 12)}.", f"Write ms:{_SPELLING}."
            )
        found = subsets[subset]
        patterns = found[_choose_split(name, found, split, splits)]
    else:
        found = _splits_by_name(name, paths, subset)
        # The names say val for all of validation, valid and dev.
        patterns = found[_choose_split(name, found, split and (split_named(split) or split), splits)]
    matches = {pattern: _matching(pattern, paths) for pattern in patterns}
    if absent := [pattern for pattern, files in matches.items() if not files]:
        raise _without_data(name, f"its records are in {first_few(absent)}, which is not a data file of its own")
    chosen = sorted({path for files in matches.values() for path in files})
    if others := sorted(set(paths) - set(chosen)):
        log.info("%s: reading %s, and not %s.", name, first_few(chosen), first_few(others))
    cached = repository.fetch(chosen, show_bars=True)
    return tuple(DataFile(escape_line(f"ms:{repository_name}/{path}"), cached / path) for path in chosen)


def _matching(pattern: str, paths: list[str]) -> list[str]:
    if pattern in paths:
        return [pattern]
    is_deep = "**" in pattern
    matching = [path for path in paths if any(fnmatchcase(path, pattern.replace("**/", each)) for each in ("", "*/"))]
    return [path for path in matching if is_deep or path.count("/") == pattern.count("/")]


def _splits_by_name(name: str, paths: list[str], subset: str | None) -> Splits:
    """The splits of a data set that describes none. A subset is then a folder's or a file's name."""
    if not paths:
        raise _without_data(name, "it has no data files")
    own = [path for path in paths if subset in (None, path, *PurePosixPath(path).parts[:-1], path.partition(".")[0])]
    if not own:
        raise InputError(f"{name} has no subset {subset!r}. Its files are {first_few(paths, 12)}.", "Name one of them.")
    named = {split_named(path) for path in own}
    return by_split(own) or (
        {"train": own} if None in named else {str(each): [p for p in own if split_named(p) == each] for each in named}
    )


def _subsets_in_card(repository: Repository) -> dict[str, Splits]:
    """The subsets under `configs` in README.md's front matter, as on Hugging Face."""
    if not 0 < repository.sizes.get("README.md", 0) <= MAX_BYTES:
        return {}
    text = (repository.fetch(["README.md"]) / "README.md").read_text(encoding="utf-8-sig", errors="replace")
    front = re.match(r"\s*---\n(.*?)\n---", text, re.DOTALL)
    subsets: dict[str, Splits] = {}
    with suppress(yaml.YAMLError, LookupError, TypeError, AttributeError):  # Most cards have none.
        for config in LimitedLoader(front[1] if front else "").get_single_data()["configs"]:
            splits: Splits = {}
            for entry in _listed(config["data_files"]):
                entry = {"split": "train", "path": entry} if isinstance(entry, str) else entry
                splits.setdefault(str(entry["split"]), []).extend(map(str, _listed(entry["path"])))
            subsets[str(config["config_name"])] = splits
            if config.get("default"):
                subsets["default"] = splits
        return subsets
    return {}


def _subsets_in_description(repository: Repository, path: str) -> dict[str, Splits] | None:
    """The subsets in an older data set's NAME.json, as `{subset: {split: {"meta": file}}}`. None if it holds data."""
    if not 0 < repository.sizes.get(path, 0) <= _MAX_DESCRIPTION_BYTES:
        return None
    file = repository.fetch([path]) / path
    with suppress(InputError, LookupError, TypeError, AttributeError):
        subsets = {
            subset: {split: [str(entry["meta"])] for split, entry in splits.items() if entry["meta"]}
            for subset, splits in read_json_object(file).items()
        }
        return {subset: splits for subset, splits in subsets.items() if splits}
    return None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _without_data(name: str, cause: str) -> InputError:
    return InputError(
        f"{name} cannot be read: {cause}. glmtune never runs a data set's loading script.",
        "Save its records to a file with its own tools, and give that as --data.",
    )
