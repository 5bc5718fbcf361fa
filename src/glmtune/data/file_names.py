"""What a file's name says: whether it holds data, and for which split."""

import re
from collections.abc import Iterable
from pathlib import Path

from glmtune.data.formats.readers import data_suffixes, suffix_of

_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|notice)\b|(dataset_infos?|dataset_dict|state)\.json$", re.IGNORECASE)
_SPLIT_IN_NAME = re.compile(r"(?<![a-z])(train(?:ing)?|val(?:id(?:ation)?)?|dev|eval|test)(?![a-z])")


def is_data_file(path: Path) -> bool:
    return suffix_of(path) in (*data_suffixes(), ".idx") and not _ABOUT_THE_DATA.match(path.name)


def split_named(name: str) -> str | None:
    """The split that a name mentions last: train, val or test."""
    words = _SPLIT_IN_NAME.findall(name.lower())
    return {"tr": "train", "te": "test"}.get(words[-1][:2], "val") if words else None


def by_split(names: Iterable[str]) -> dict[str, list[str]]:
    """Group files by the split in their names. Empty if none is named for training."""
    named = {name: split_named(name) for name in names}
    found: dict[str, list[str]] = {}
    for name, split in named.items() if "train" in named.values() else ():
        found.setdefault(split or "train", []).append(name)
    return found
