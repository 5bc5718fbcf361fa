"""Matrices that cannot be read from a checkpoint as they are needed, such as quantized ones, written to disk once.

Each is a file of its packed rows and a checksum, so plans that stream more layers or fewer share their entries.
"""

import hashlib
import json
import logging
import shutil
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from glmtune.core.errors import InputError, RunError
from glmtune.data.store.cache import cache_folder, locked
from glmtune.weights.located import SCRATCH_BYTES, FileMatrix, WatchedFile
from glmtune.weights.quantization.codecs import Packed
from glmtune.weights.streaming.rows import StoredRows

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
OTHER_FOLDER = "Free some space there, or set GLMTUNE_CACHE to another folder."
_MADE_AGAIN = "Run the same command: it makes the file again. A training run resumes from its last checkpoint."
_CHECKSUM_BYTES = 4


def cache_root() -> Path:
    return cache_folder() / "weights"


class WeightCache:
    """The entries that were made from one state of a checkpoint's files. Those of an earlier state are removed."""

    def __init__(self, sources: Sequence[Path], settings: object) -> None:
        """`settings` is whatever else decides how the files are read, as JSON."""
        self._sources = [WatchedFile(path) for path in sources]
        states = [(each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in map(Path.stat, sources)]
        model = cache_root() / _digest([[str(path.resolve()) for path in sources], settings])
        self.folder = model / f"v{FORMAT_VERSION}-{_digest(states)}"
        self._has_written = False

    def has(self, key: str) -> bool:
        return self._path(key).is_file()

    def rows(self, key: str, like: Packed, tiles: Callable[[], Iterable[Packed]]) -> tuple[StoredRows, StoredRows]:
        """Open the entry with tensors of these shapes. If it is missing or damaged, write it from `tiles` first."""
        path, size = self._path(key), like[0].nbytes + like[1].nbytes
        try:
            if not (file := _opened(path, size)):
                with locked(self.folder.with_name("lock"), "caching the same weights"):
                    file = _opened(path, size) or self._write(path, like, tiles())  # Another rank may have made it.
        except OSError as error:
            raise InputError(
                f"The weights cannot be cached in {cache_root()}: {error.strerror or error}.", OTHER_FOLDER
            ) from error
        return _rows_at(file, 0, like[0]), _rows_at(file, like[0].nbytes, like[1])

    def _path(self, key: str) -> Path:
        return self.folder / f"{_digest(key)}.rows"

    def _write(self, path: Path, like: Packed, tiles: Iterable[Packed]) -> WatchedFile:
        if path.exists():
            log.warning("The cached weights in %s are damaged, so they are made again.", path)
        if not self._has_written:
            log.info("Caching the streamed weights that cannot be read in place, in %s.", self.folder)
            for stale in set(self.folder.parent.glob("v*")) - {self.folder}:
                shutil.rmtree(stale, ignore_errors=True)
            self.folder.mkdir(parents=True, exist_ok=True)
            self._has_written = True
        partial, ends = path.with_suffix(".partial"), [0, like[0].nbytes]
        try:
            with partial.open("wb") as file:
                for tile in tiles:
                    for index in (index for index in (0, 1) if like[index].numel()):
                        file.seek(ends[index])
                        tensor = tile[index].to("cpu", like[index].dtype).contiguous()
                        ends[index] += file.write(tensor.view(-1).view(torch.uint8).numpy().data)
            assert ends == [like[0].nbytes, like[0].nbytes + like[1].nbytes]
            checksum = _checksum(WatchedFile(partial), ends[1])
            with partial.open("ab") as file:  # It shows a power cut's damage too, so no fsync is needed.
                file.write(checksum)
            for source in self._sources:
                source.check()
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        return WatchedFile(path, _MADE_AGAIN)


def _opened(path: Path, size: int) -> WatchedFile | None:
    """The entry, if it is whole."""
    try:
        file, stored = WatchedFile(path, _MADE_AGAIN), torch.empty(_CHECKSUM_BYTES, dtype=torch.uint8)
        with file.reading() as read:
            read(size, stored)
        return file if bytes(stored.tolist()) == _checksum(file, size) else None
    except (OSError, RunError):
        return None


def _checksum(file: WatchedFile, size: int) -> bytes:
    checksum, scratch = 0, torch.empty(min(size, SCRATCH_BYTES), dtype=torch.uint8)
    with file.reading() as read:
        for start in range(0, size, SCRATCH_BYTES):
            read(start, piece := scratch[: size - start])
            checksum = zlib.crc32(piece.numpy().data, checksum)
    return checksum.to_bytes(_CHECKSUM_BYTES, "little")


def _rows_at(file: WatchedFile, offset: int, like: Tensor) -> StoredRows:
    columns = like.shape[1:].numel()
    return StoredRows([FileMatrix(file, offset, (len(like), columns), (columns, 1), like.dtype)] if columns else [])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]
