"""Keep a call's records in a private folder, where every rank can read them, and remove it when the call ends."""

import pickle
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from filelock import FileLock

from glmtune.core.config.in_memory import RECORDS_FOLDER, records_path
from glmtune.core.errors import InputError
from glmtune.data.formats.records import Record
from glmtune.data.store.cache import cache_folder, is_writable

_PREFIX = "glmtune-records-"


@contextmanager
def holding(sources: Mapping[str, Iterable[Record]]) -> Iterator[None]:
    """Let each name in `sources` be read like a file."""
    with ExitStack() as stack:
        folder = stack.enter_context(_private_folder()) if sources else None
        stack.callback(RECORDS_FOLDER.reset, RECORDS_FOLDER.set(folder))  # Also None: a callback may make this call.
        for name, records in sources.items():
            _write(name, records)
        yield


def _write(name: str, records: Iterable[Record]) -> None:
    path = records_path(name)
    assert path
    with path.open("wb", buffering=0) as file:
        for record in records:
            try:
                pickle.dump(record, file)
            except OSError as error:
                raise InputError(
                    f"{name} cannot be stored in {path.parent.parent}: {error.strerror or error}.",
                    "Free some space there, or set GLMTUNE_CACHE to another folder.",
                ) from error
        if not file.tell():
            raise InputError(f"{name} has no records.", "Check any filter that made it.")


@contextmanager
def _private_folder() -> Iterator[Path]:
    root = cache_folder() / "records"  # Not the temporary folder, which may be in memory.
    root = root if is_writable(root) else Path(tempfile.gettempdir())
    for left in root.glob(f"{_PREFIX}*.lock"):  # A killed process leaves its folder, and the system frees its lock.
        with suppress(OSError), _removing(left.with_suffix("")):
            pass
    folder = root / f"{_PREFIX}{uuid4().hex}"
    with _removing(folder, wait=5):
        folder.mkdir(mode=0o700)
        yield folder


@contextmanager
def _removing(folder: Path, wait: float = 0) -> Iterator[None]:
    """Lock a folder, and remove it afterwards. Raises an `OSError` if it is in use."""
    lock = folder.with_suffix(".lock")
    try:
        with FileLock(lock, timeout=wait):
            try:
                yield
            finally:
                shutil.rmtree(folder, ignore_errors=True)
    finally:
        if not folder.exists():  # Windows keeps a file that is still mapped; the next call removes it.
            with suppress(OSError):
                lock.unlink()
