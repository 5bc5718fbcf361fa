"""Read GLM's `SPLIT.source` and `SPLIT.target` files, one example per line."""

from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from glmtune.core.errors import InputError
from glmtune.data.formats.records import TOO_LARGE, ReadContext, Record
from glmtune.data.formats.text_files import lines_of, open_text

TRAINING_SPLITS = ("train",)
VALIDATION_SPLITS = ("val",)
SCORING_SPLITS = ("test", "val", "train")
PAIRED_SUFFIXES = (".source", ".target")


def has_split(folder: Path, split: str) -> bool:
    return any((folder / f"{split}{suffix}").is_file() for suffix in PAIRED_SUFFIXES)


def read_pairs(reading: ReadContext) -> Iterator[Record]:
    """Read a pair, given either of its files."""
    paths = [reading.path.with_suffix(suffix) for suffix in PAIRED_SUFFIXES]
    if reading.reads_prompts and not paths[1].exists():
        yield from _read_sources(reading, paths[0])
        return
    counts, has_surplus = [0, 0], False
    with open_text(reading, paths[0]) as sources, open_text(reading, paths[1]) as targets:
        for line, (source, target) in enumerate(zip_longest(lines_of(sources), lines_of(targets), fillvalue=""), 1):
            counts = [counts[0] + (source != ""), counts[1] + (target != "")]
            if source is None or target is None:
                yield Record(f"{reading.name}:{line}", {}, TOO_LARGE)
            elif source and target:
                yield Record(f"{reading.name}:{line}", {"source": source.strip(), "target": target.strip()})
            elif (source + target).strip():  # Blank lines at the end of one are no example.
                has_surplus = True
    if has_surplus:
        raise InputError(
            f"{paths[0]} has {counts[0]} lines, and {paths[1]} has {counts[1]}.",
            "Line n of one belongs to line n of the other. Look for a missing line, or a line feed within a text.",
        )


def _read_sources(reading: ReadContext, path: Path) -> Iterator[Record]:
    with open_text(reading, path) as sources:
        for line, source in enumerate(lines_of(sources), 1):
            origin = f"{reading.name}:{line}"
            yield Record(origin, {}, TOO_LARGE) if source is None else Record(origin, {"source": source.strip()})
