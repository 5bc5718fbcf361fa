"""A disk cache keyed by settings, input content and glmtune's own code."""

import atexit
import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata, resources
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from platformdirs import user_cache_dir

from glmtune.core.config.in_memory import records_folder
from glmtune.core.errors import InputError
from glmtune.data.formats.text_files import open_bytes
from glmtune.data.store.mapped_file import MappedFile

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_PACKAGE = Path(str(resources.files("glmtune")))
_CONTENTS = "store.json"
_OURS = re.compile(r"([0-9a-f]{32})(\.\w+\.partial)?")
DAYS_KEPT_UNUSED = 30
_LIBRARIES = ("tokenizers", "transformers", "sentencepiece", "jinja2", "openpyxl")

Info = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    info: Info
    files: dict[str, MappedFile]


def cached(settings: Any, inputs: Sequence[Path], build: Callable[[Path], Info]) -> Entry:
    """Open the entry for `settings` and `inputs`. If none is intact, `build` fills a folder for it."""
    content = _digests(inputs)
    identity = json.dumps([FORMAT_VERSION, code_digests(), settings, content])
    key = hashlib.sha256(identity.encode()).hexdigest()[:32]
    private = records_folder()  # The tokens of records that were passed from Python go when those do.
    root = (private if private and any(path.parent == private for path in inputs) else cache_folder()) / "tokens"
    if entry := _open(root / key):
        return entry
    if not is_writable(root):
        log.warning("%s cannot be written, so tokens are not kept for the next start. Set GLMTUNE_CACHE.", root)
        root = _temporary_folder()
    folder = root / key
    try:
        with locked(root / f"{key}.lock", "tokenizing the same data"):
            if entry := _open(folder):  # Another process built it meanwhile.
                return entry
            if folder.exists():
                log.warning("The stored tokens in %s are damaged, so they are made again.", folder)
            _remove_stale(root, key)
            with tempfile.TemporaryDirectory(".partial", f"{key}.", root) as scratch:
                partial = Path(scratch, key)
                partial.mkdir()
                _write_checksums(partial, build(partial))
                if _digests(inputs) != content:
                    raise InputError(f"{inputs[0]} or a file with it changed while it was read.", "Start again.")
                entry = _open(partial)
                with suppress(OSError):  # Where locks do not work, another process may have put the same in place.
                    partial.rename(folder)
    except OSError as error:
        raise InputError(
            f"The tokens cannot be stored in {root}: {error.strerror or error}.",
            "Free some space there, or set GLMTUNE_CACHE to another folder.",
        ) from error
    assert entry is not None
    return entry


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME")  # platformdirs ignores it on Windows, or if it is relative.
    given = os.environ.get("GLMTUNE_CACHE") or (base and Path(base, "glmtune"))
    try:
        return Path(given or user_cache_dir("glmtune", appauthor=False)).expanduser()
    except RuntimeError:  # No home folder, as in some containers.
        return _temporary_folder()


def code_digests() -> list[str]:
    """Hashes of glmtune's source, and the versions of the libraries that read and tokenize."""
    return _code_digests(_PACKAGE)


def _digests(paths: Iterable[Path]) -> list[str]:
    digests = []
    for path in paths:
        with open_bytes(path) as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())  # type: ignore[call-overload]
    return digests


@cache
def _code_digests(package: Path) -> list[str]:
    """Hash every module, so that a change to a tokenizer is seen wherever that lives. It takes milliseconds."""
    return _digests(sorted(package.rglob("[!.]*.py"))) + [metadata.version(name) for name in _LIBRARIES]


def _write_checksums(folder: Path, info: Info) -> None:
    """Write checksums, which detect a power cut's damage without an fsync."""
    sums = {path.name: _checksum(MappedFile(path)) for path in sorted(folder.iterdir())}
    contents = {"format_version": FORMAT_VERSION, "info": info, "files": sums}
    (folder / _CONTENTS).write_text(json.dumps([contents, zlib.crc32(json.dumps(contents).encode())]))


def _open(folder: Path) -> Entry | None:
    try:
        contents, own_sum = json.loads((folder / _CONTENTS).read_bytes())
        if own_sum != zlib.crc32(json.dumps(contents).encode()):
            return None
        files = {name: MappedFile(folder / name) for name in contents["files"]}
    except (OSError, ValueError, TypeError):
        return None
    if {name: _checksum(file) for name, file in files.items()} != contents["files"]:
        return None
    with suppress(OSError):
        os.utime(folder)
    return Entry(contents["info"], files)


def _checksum(file: MappedFile) -> list[int]:
    total = 0
    for block in file.blocks():
        total = zlib.crc32(block, total)
    return [file.size, total]


def is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def _temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="glmtune-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@contextmanager
def locked(path: Path, doing: str) -> Iterator[None]:
    """Hold a lock file. A long wait is logged, with what the other process is `doing`."""
    lock = FileLock(path)
    try:
        lock.acquire(timeout=2)
    except Timeout:
        log.info("Waiting for another process, which is %s.", doing)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _remove_stale(root: Path, key: str) -> None:
    """Remove this key's leftovers, and entries long unused."""
    too_old = time.time() - DAYS_KEPT_UNUSED * 86400
    for path in root.iterdir():
        with suppress(OSError):
            if (match := _OURS.fullmatch(path.name)) and (match[1] == key or path.stat().st_mtime < too_old):
                shutil.rmtree(path)
