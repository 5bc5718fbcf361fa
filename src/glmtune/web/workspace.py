"""The working folder: the only place where the page reads and writes, and what can be found in it."""

import os
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from glmtune.core.errors import InputError
from glmtune.core.storage.manifest import MANIFEST
from glmtune.data.formats.readers import data_suffixes, suffix_of

JOBS_FOLDER = ".jobs"
"""In a run's folder: one subfolder for each job that the page has started for that run."""
_MAX_ENTRIES_SEARCHED = 100_000
_SECONDS_REMEMBERED = 3.0
_REST_PER_SEARCH = 10
"""In a large folder, wait this many times as long as a search took before the next."""
_COPY_IT_IN = "Upload or copy it into the working folder, or run the command in a terminal."


@dataclass
class Contents:
    """What a search of the working folder has found, the shallowest first."""

    runs: list[Path] = field(default_factory=list)
    models: list[Path] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    is_complete: bool = True


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.uploads = self.root / "uploads"
        self.scratch = self.inside(".glmtune-ui")
        """Holds only what can be made again: the token cache, and the results of `inspect` and `plan`."""
        self._found: tuple[float, Contents] | None = None

    def holds(self, path: str | Path) -> bool:
        """Whether `path` is in the working folder once its links are followed. It need not exist."""
        try:
            return Path(os.path.realpath(self.root / path)).is_relative_to(self.root)
        except ValueError:  # It has a null character.
            return False

    def inside(self, path: str | Path, option: str = "", remedy: str = _COPY_IT_IN) -> Path:
        """Resolve `path`, or refuse it. `option` is the flag that named it."""
        if not self.holds(path):
            raise InputError(
                f"{option} {path} is outside the working folder, or links to a place outside it.".lstrip(), remedy
            )
        return Path(os.path.realpath(self.root / path))

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def contents(self) -> Contents:
        found = self._found
        if not found or time.monotonic() > found[0]:
            began, contents, ended = time.monotonic(), self._search(), time.monotonic()
            self._found = found = ended + max(_SECONDS_REMEMBERED, _REST_PER_SEARCH * (ended - began)), contents
        return found[1]

    def forget_contents(self) -> None:
        """Have the next call of `contents` search again."""
        self._found = None

    def _search(self) -> Contents:
        """Search breadth first, so that a huge subfolder cannot hide what is near the top."""
        found, folders, seen = Contents(), deque([self.root]), 0
        while folders and seen < _MAX_ENTRIES_SEARCHED:
            folder, entries = folders.popleft(), {}
            with suppress(OSError), os.scandir(folder) as listing:
                entries = {entry.name: entry for entry in listing}
            seen += len(entries)
            is_run = JOBS_FOLDER in entries or {"run.yaml", "metrics.jsonl"} <= entries.keys()
            is_model = "config.json" in entries and any(name.endswith((".safetensors", ".bin")) for name in entries)
            if is_run:
                found.runs.append(folder)
            elif is_model and MANIFEST not in entries:  # An export is not suggested as the base of the next run.
                found.models.append(folder)
            if folder != self.root and (is_run or is_model or "pyvenv.cfg" in entries):
                continue
            for name, entry in sorted(entries.items()):
                if name.startswith((".", "~$")) or name in ("node_modules", "__pycache__"):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    folders.append(folder / name)
                elif suffix_of(Path(name)) in data_suffixes() and self.holds(entry.path) and os.path.isfile(entry):  # noqa: PTH113
                    found.files.append(folder / name)
        found.is_complete = not folders
        return found
