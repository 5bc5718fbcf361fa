"""Resolve a `--data` value to files: a path, folder, glob, Megatron prefix or hub dataset."""

import glob
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from glmtune.core.config.in_memory import is_in_memory, records_path
from glmtune.core.errors import InputError, first_few, first_line
from glmtune.core.storage.files import did_you_mean_path
from glmtune.core.system.extras import import_extra
from glmtune.core.system.messages import escape_line
from glmtune.data.dataset_info.entries import DatasetEntry, find_entry
from glmtune.data.formats.paired_files import PAIRED_SUFFIXES, SCORING_SPLITS, VALIDATION_SPLITS, has_split
from glmtune.data.formats.readers import data_suffixes, suffix_of
from glmtune.data.formats.records import DataFile

log = logging.getLogger(__name__)

_HUB = re.compile(r"hf:(?://datasets/)?([^:@]+)(?::([^:@]+))?(?:@([\w.]+))?")
_INDEXED_SUFFIXES = (".idx", ".bin")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|notice)\b|(dataset_infos?|dataset_dict|state)\.json$", re.IGNORECASE)
_SPLIT_IN_NAME = re.compile(r"(?<![a-z])(train(?:ing)?|val(?:id(?:ation)?)?|dev|eval|test)(?![a-z])")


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


def find_source(name: str, splits: Sequence[str]) -> Source:
    """Resolve `name`. If it has splits, take the first of `splits` that exists."""
    try:
        return _find_source(name, splits)
    except OSError as error:
        raise InputError(f"{name[:300]}: cannot be read ({error.strerror or error}).", "Check the path.") from error


def find_source_quietly(name: str, splits: Sequence[str]) -> Source:
    """`find_source`, without its notes on which files are read."""
    was_disabled, log.disabled = log.disabled, True
    try:
        return find_source(name, splits)
    finally:
        log.disabled = was_disabled


def _find_source(name: str, splits: Sequence[str]) -> Source:
    if is_in_memory(name):
        return _in_memory(name)
    if listed := find_entry(name):
        return _of_entry(name, *listed)
    path = Path(name)
    if hub := _HUB.fullmatch(name):
        return Source(name, _download(name, hub[1], hub[2], hub[3], splits))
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
        on_hub = f" A dataset on the hub is written hf:{name}." if re.fullmatch(r"[\w-]+/[\w-]+", name) else ""
        raise InputError(f"{name}: no such file.", did_you_mean_path(path) + on_hub)
    prefixes = dict.fromkeys(str(each.with_suffix("")) for each in paths if each.suffix in _INDEXED_SUFFIXES)
    files = [
        DataFile(escape_line(name if each == path else str(each)), each)
        for each in paths
        if each.suffix not in _INDEXED_SUFFIXES
        and not (each.suffix == ".target" and each.with_suffix(".source") in paths)
    ]
    return Source(name, tuple(files), tuple(prefixes))


def _of_entry(name: str, folder: Path, entry: DatasetEntry) -> Source:
    """The files of an entry in `dataset_info.json`. It takes all of a folder, whatever split their names suggest."""
    if on_hub := entry.hub_name(prefers_modelscope=False):
        files = _find_source(on_hub, [entry.split]).files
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
    return name if _HUB.fullmatch(name) or is_in_memory(name) else str(Path(name).absolute())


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
    suffixes = (*data_suffixes(), ".idx")
    return [path for path in _files(folder) if suffix_of(path) in suffixes and not _ABOUT_THE_DATA.match(path.name)]


def _by_split(folder: Path) -> dict[str, list[Path]]:
    """Group files by the split in their names. Empty if none is named for training."""
    named = {path: _split_named(str(path.relative_to(folder))) for path in _data_files(folder)}
    found: dict[str, list[Path]] = {}
    for path, split in named.items() if "train" in named.values() else ():
        found.setdefault(split or "train", []).append(path)
    return found


def _split_named(name: str) -> str | None:
    words = _SPLIT_IN_NAME.findall(name.lower())
    return {"tr": "train", "te": "test"}.get(words[-1][:2], "val") if words else None


def _download(
    name: str, repository: str, config: str | None, split: str | None, splits: Sequence[str]
) -> tuple[DataFile, ...]:
    datasets = import_extra("datasets", "hub", f"--data {name}")
    try:
        loaded = datasets.load_dataset(repository, config)
    except Exception as error:  # It raises its file system's and its HTTP library's errors as well as its own.
        raise InputError(
            f"{name}: the hub did not give it: {first_line(error)}",
            "Write hf:OWNER/NAME[:CONFIG][@SPLIT]. Behind a firewall, set HF_ENDPOINT to a mirror.",
        ) from error
    suitable = (each for wanted in splits for each in loaded if _split_named(each) == wanted)
    chosen = split or next(suitable, splits[0])
    if chosen not in loaded:
        raise InputError(f"{name} has no split {chosen!r}. It has {first_few(loaded, 12)}.", "Choose one with @SPLIT.")
    paths = [Path(file["filename"]) for file in loaded[chosen].cache_files]
    shown = f"{name.partition('@')[0]}@{chosen}"
    return tuple(DataFile(f"{shown}[{part}]" if len(paths) > 1 else shown, path) for part, path in enumerate(paths))
