"""Resolve a `--data` value to files: a path, folder, glob, Megatron prefix or hub dataset."""

import glob
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from glmtune.core.config.in_memory import is_in_memory, records_path
from glmtune.core.errors import InputError, first_few
from glmtune.core.hub_names import HubName
from glmtune.core.storage.files import did_you_mean_path
from glmtune.core.system.messages import escape_line
from glmtune.data.dataset_info.entries import DatasetEntry, find_entry
from glmtune.data.file_names import by_split, is_data_file
from glmtune.data.formats.paired_files import PAIRED_SUFFIXES, SCORING_SPLITS, VALIDATION_SPLITS, has_split
from glmtune.data.formats.readers import data_suffixes
from glmtune.data.formats.records import DataFile
from glmtune.data.hub_datasets import HUB_DATASET, fetch_dataset
from glmtune.hubs.choice import chosen_hub

log = logging.getLogger(__name__)

_INDEXED_SUFFIXES = (".idx", ".bin")


@dataclass(frozen=True)
class Source:
    """The files of one `--data`."""

    name: str
    files: tuple[DataFile, ...] = ()
    prefixes: tuple[str, ...] = ()
    """Paths of Megatron's `.bin` and `.idx` pairs, without suffix."""

    @property
    def paths(self) -> list[Path]:
        """Every file that is read for `files`."""
        paired = [file.path for file in self.files if file.path.suffix in PAIRED_SUFFIXES]
        pairs = [path.with_suffix(suffix) for path in paired for suffix in PAIRED_SUFFIXES]
        return list(dict.fromkeys([*(file.path for file in self.files), *pairs]))


def find_source(name: str, splits: Sequence[str], hub: HubName | None = None) -> Source:
    """Resolve `name`. If it has splits, take the first of `splits` that exists. `hub` is `--hub`."""
    try:
        return _find_source(name, splits, chosen_hub(hub))
    except OSError as error:
        raise InputError(f"{name[:300]}: cannot be read ({error.strerror or error}).", "Check the path.") from error


def find_source_quietly(name: str, splits: Sequence[str], hub: HubName | None = None) -> Source:
    """`find_source`, without its notes on which files are read."""
    was_disabled, log.disabled = log.disabled, True
    try:
        return find_source(name, splits, hub)
    finally:
        log.disabled = was_disabled


def _find_source(name: str, splits: Sequence[str], hub: HubName) -> Source:
    if is_in_memory(name):
        return _in_memory(name)
    if listed := find_entry(name):
        return _of_entry(name, *listed, hub)
    path = Path(name)
    if HUB_DATASET.fullmatch(name):
        return Source(name, fetch_dataset(name, splits, hub))
    if not path.is_file() and any(Path(name + suffix).is_file() for suffix in _INDEXED_SUFFIXES):
        return Source(name, prefixes=(name,))
    if path.is_dir():
        paths = _in_folder(path, splits)
    elif path.is_file():
        paths = [path]
    elif path.exists():
        raise InputError(f"{name} is a pipe or a device, and data is read more than once.", "Save it to a file.")
    else:
        paths = [match for match in map(Path, sorted(glob.glob(name, recursive=True))) if match.is_file()]  # noqa: PTH207
    if not paths:
        spelt = f"{'ms' if hub == 'modelscope' else 'hf'}:{name}"
        on_hub = f" A dataset on the hub is written {spelt}." if re.fullmatch(r"[\w-]+/[\w-]+", name) else ""
        raise InputError(f"{name}: no such file.", did_you_mean_path(path) + on_hub)
    prefixes = dict.fromkeys(str(each.with_suffix("")) for each in paths if each.suffix in _INDEXED_SUFFIXES)
    files = [
        DataFile(escape_line(name if each == path else str(each)), each)
        for each in paths
        if each.suffix not in _INDEXED_SUFFIXES
        and not (each.suffix == ".target" and each.with_suffix(".source") in paths)
    ]
    return Source(name, tuple(files), tuple(prefixes))


def _of_entry(name: str, folder: Path, entry: DatasetEntry, hub: HubName) -> Source:
    """The files of an entry in `dataset_info.json`. It takes all of a folder, whatever split their names suggest."""
    if on_hub := entry.hub_name(prefers_modelscope=hub == "modelscope"):
        files = _find_source(on_hub, [entry.split], hub).files
    else:
        path = folder / str(entry.file_name)
        if not (paths := _data_files(path) if path.is_dir() else [path] * path.is_file()):
            raise InputError(f"{name}: there is no data at its file_name, {path}.", did_you_mean_path(path))
        files = tuple(DataFile(escape_line(str(each)), each) for each in paths)
    return Source(name, tuple(file._replace(entry=entry) for file in files))


def _in_memory(name: str) -> Source:
    path = records_path(name)
    if not path or not path.is_file():
        raise InputError(
            f"{name} stands for records that were passed from Python, and a run keeps no copy of them.",
            "Pass them again, or name a file. To score a run, give its held-out records as the data.",
        )
    return Source(name, (DataFile(name, path),))


def has_validation(name: str) -> bool:
    folder = Path(name)
    return folder.is_dir() and (has_split(folder, VALIDATION_SPLITS[0]) or "val" in _by_split(folder))


def absolute_name(name: str) -> str:
    return name if HUB_DATASET.fullmatch(name) or is_in_memory(name) else str(Path(name).absolute())


def _in_folder(folder: Path, splits: Sequence[str]) -> list[Path]:
    if any(has_split(folder, split) for split in SCORING_SPLITS):
        found = {split: [folder / f"{split}.source"] for split in splits if has_split(folder, split)}
    else:
        found = _by_split(folder) or {splits[0]: _data_files(folder)}
    chosen = next((found[split] for split in splits if found.get(split)), [])
    if not chosen:
        raise InputError(
            f"{folder} is a folder with no data files for {splits[0]!r}.",
            f"Name a file, or add {splits[0]}.source and {splits[0]}.target, or one of {', '.join(data_suffixes())}.",
        )
    read = {*chosen, *(path.with_suffix(other) for path in chosen for other in (".bin", ".target"))}
    if others := [path.relative_to(folder) for path in _files(folder) if path not in read]:
        log.info(
            "%s: reading %s, and not %s.",
            folder,
            first_few(path.relative_to(folder) for path in chosen),
            first_few(others),
        )
    return chosen


def _files(folder: Path) -> list[Path]:
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    # Excel keeps a ~$ file beside a workbook that is open.
    return [folder / path for path in sorted(paths) if not any(part.startswith((".", "~$")) for part in path.parts)]


def _data_files(folder: Path) -> list[Path]:
    return list(filter(is_data_file, _files(folder)))


def _by_split(folder: Path) -> dict[str, list[Path]]:
    found = by_split(str(path.relative_to(folder)) for path in _data_files(folder))
    return {split: [folder / name for name in names] for split, names in found.items()}
