"""The output folder. It gets a complete, checked export or nothing, and keeps the user's own files."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from glmtune.core.errors import InputError, RunError, first_few
from glmtune.core.storage.manifest import MANIFEST, Manifest, read_manifest
from glmtune.core.system.sizes import show_size
from glmtune.training.checkpoint.saved_folders import publish, remove

RESULT_FILE = "export.json"
"""The export's report. It tells an export from a run's result, which must never be replaced."""


class Destination:
    def __init__(self, name: str, overwrite: bool, sources: list[Path]) -> None:
        self._name, self.path = name, Path(name).resolve()
        self.scratch = self.path / ".glmtune-export"  # Inside, because the folder may be a mount point.
        if self.path in {source.resolve() for source in sources}:
            raise InputError(f"--output {name} is the folder that is being exported.", "Choose a new one.")
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--output {name} is a file.", "Name a new or empty folder.")
        manifest = read_manifest(self.path)
        self._replaced = {MANIFEST, *manifest.files} if manifest and RESULT_FILE in manifest.files else set()
        present = sorted(path.name for path in self.path.glob("*") if path != self.scratch)
        if present and not self._replaced:
            raise InputError(
                f"--output {name} holds {first_few(present)}, and no export.", "Name a new or empty folder."
            )
        if present and not overwrite:
            raise InputError(f"--output {name} already holds an export.", "Add --overwrite, or name another folder.")

    @contextmanager
    def working(self) -> Iterator[Path]:
        """Lock the destination, and yield an empty folder for temporary files."""
        is_new, work = not self.path.exists(), self.scratch / "work"
        lock = FileLock(self.scratch / "lock", timeout=0)
        try:
            self.scratch.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout as error:
            raise InputError(f"Another export is writing to {self._name}.", "Wait for it to end.") from error
        except OSError as error:
            raise InputError(
                f"--output {self._name} cannot be written: {error.strerror}.", "Choose another."
            ) from error
        try:
            shutil.rmtree(work, ignore_errors=True)
            work.mkdir()
            yield work
        except OSError as error:
            remedy = "Free some space, or choose another --output."
            raise RunError(f"Writing to {self._name} failed: {error.strerror or error}.", remedy) from error
        finally:
            shutil.rmtree(work, ignore_errors=True)
            lock.release()
            shutil.rmtree(self.scratch, ignore_errors=True)
            if is_new:
                with suppress(OSError):  # Unless it now holds the export.
                    self.path.rmdir()

    def check_has_room(self, needed: int, smaller: str) -> None:
        """Refuse an export that the disk cannot hold. `smaller` is an option that would shrink it."""
        if needed > (free := shutil.disk_usage(self.path).free):
            raise InputError(
                f"--output {self._name}: the export needs {show_size(needed)}, and its disk has {show_size(free)}.",
                f"Free some space or choose another disk. With {smaller}, a model takes less.",
            )

    def publish(self, manifest: Manifest, write: Callable[[Path], None]) -> None:
        """Run `write` in a temporary folder, and only then replace any earlier export."""
        finished = self.scratch / "work" / "finished"
        publish(finished, manifest, write)
        # The manifest goes last: it marks the export as complete.
        files = sorted((path for path in finished.rglob("*") if path.is_file()), key=lambda path: path.name == MANIFEST)
        names = [path.relative_to(finished).as_posix() for path in files]
        if theirs := [name for name in names if name not in self._replaced and (self.path / name).exists()]:
            raise InputError(
                f"--output {self._name}: glmtune did not write its {first_few(theirs)}.", "Move that away."
            )
        remove(self.path)
        for name in names:
            (self.path / name).parent.mkdir(exist_ok=True)
            (finished / name).replace(self.path / name)
