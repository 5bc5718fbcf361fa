"""Find where a memory-mapped tensor's bytes are in its file, and read them with plain reads instead.

Such reads add nothing to resident memory, and a file that is cut short gives an error where a mapping gives SIGBUS.
"""

import io
import json
import os
import struct
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from glmtune.core.errors import RunError
from glmtune.weights.mapped import release_pages

SCRATCH_BYTES = 2**22
"""The most that a read holds beside its result, where the file has another dtype or order."""
_RESTORE = "Restore the file, then run the same command. A training run resumes from its last checkpoint."

Read = Callable[[int, Tensor], None]
"""Fills a contiguous CPU tensor with the bytes at an offset."""


class WatchedFile:
    """A file that must stay as it was when this object was made. It is open only while it is read."""

    def __init__(self, path: Path, remedy: str = _RESTORE) -> None:
        self.path, self._remedy = path.absolute(), remedy
        with path.open("rb") as file:
            self._status = os.fstat(file.fileno())

    @contextmanager
    def reading(self) -> Iterator[Read]:
        """Raises on leaving if the file has changed, so use nothing that was read before then."""
        try:
            with self.path.open("rb", buffering=0) as file:
                yield partial(self._read, file)
                self._compare(os.fstat(file.fileno()))
        except FileNotFoundError as error:
            raise self._error("has vanished") from error
        except OSError as error:
            raise self._error(f"cannot be read ({error.strerror or error})") from error

    def check(self) -> None:
        with self.reading():
            pass

    def _read(self, file: io.FileIO, offset: int, out: Tensor) -> None:
        rest = out.view(-1).view(torch.uint8).numpy().data
        file.seek(offset)
        while len(rest):
            if not (count := file.readinto(rest)):
                raise self._error("has been cut short")
            rest = rest[count:]

    def _compare(self, now: os.stat_result) -> None:
        def differs(*fields: str) -> bool:
            return any(getattr(now, field) != getattr(self._status, field) for field in fields)

        # Only ctime shows a write that restored mtime, but a new hard link, mode or owner moves it too.
        is_disguised = differs("st_ctime_ns") and not differs("st_nlink", "st_mode", "st_uid", "st_gid")
        # FAT and many network mounts renumber a file that nobody has open. Windows's ctime does not show a new file.
        is_another = differs("st_ino") and (differs("st_ctime_ns") or sys.platform == "win32")
        if differs("st_size", "st_mtime_ns") or is_disguised or is_another:
            raise self._error("has changed")
        self._status = now

    def _error(self, fault: str) -> RunError:
        return RunError(f"{self.path} {fault}, and the model's weights are being read from it.", self._remedy)


@dataclass(frozen=True)
class FileMatrix:
    """A [rows, columns] view of a file's bytes."""

    file: WatchedFile
    offset: int
    shape: tuple[int, int]
    strides: tuple[int, int]
    dtype: torch.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def read(self, runs: Iterable[tuple[int, Tensor]]) -> None:
        """Fill each CPU tensor with the rows from its number on, converted to its dtype."""
        with self.file.reading() as read:
            for first, out in runs:
                start = self.offset + first * self.strides[0] * self.dtype.itemsize
                if out.dtype == self.dtype and self.strides == (self.shape[1], 1):
                    read(start, out)
                else:
                    self._read_converted(read, start, out)

    def _read_converted(self, read: Read, start: int, out: Tensor) -> None:
        outer, inner = self.strides
        if outer < inner:  # It is stored transposed.
            out, outer, inner = out.T, inner, outer
        size, width = self.dtype.itemsize, (out.shape[1] - 1) * inner + 1
        step = min(max(SCRATCH_BYTES // max(outer * size, 1), 1), len(out))
        scratch = torch.empty((step - 1) * outer + width, dtype=self.dtype)
        for first in range(0, len(out), step):
            part = out[first : first + step]
            read(start + first * outer * size, scratch[: (len(part) - 1) * outer + width])
            part.copy_(scratch.as_strided(part.shape, (outer, inner)))


_origins: WeakKeyDictionary[torch.UntypedStorage, tuple[WatchedFile, int]] = WeakKeyDictionary()
"""Where each mapped storage begins in its file. Views share their storage, so renaming and slicing keep this."""


def locate(matrix: Tensor) -> FileMatrix | None:
    """The place of a matrix, or of a vector as one column, if it is a view of a tensor from `read_tensors`."""
    if type(matrix) not in (Tensor, torch.nn.Parameter) or not (origin := _origins.get(matrix.untyped_storage())):
        return None
    matrix = matrix if matrix.ndim == 2 else matrix[:, None]
    offset = origin[1] + int(matrix.storage_offset()) * matrix.itemsize
    return FileMatrix(
        origin[0], offset, (len(matrix), matrix.shape[1]), (matrix.stride(0), matrix.stride(1)), matrix.dtype
    )


def read_copy(tensor: Tensor) -> Tensor:
    """A mapped matrix in memory of its own. It is read plainly if its place is known."""
    if tensor.ndim != 2 or not tensor.numel() or (place := locate(tensor)) is None:
        copy = tensor.clone()
        release_pages(tensor)
        return copy
    place.read([(0, copy := torch.empty(tensor.shape, dtype=tensor.dtype))])
    return copy


def safetensors_offsets(path: Path) -> dict[str, int]:
    """Where each tensor begins, in a file that the safetensors library has accepted."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    return {name: 8 + length + entry["data_offsets"][0] for name, entry in header.items() if name != "__metadata__"}


def note_origin(tensor: Tensor, file: WatchedFile, offset: int) -> None:
    if sys.byteorder == "little":
        _origins[tensor.untyped_storage()] = file, offset - int(tensor.storage_offset()) * tensor.itemsize


def note_pickled_origins(tensors: Iterable[Tensor], file: WatchedFile) -> None:
    """Match all the mapped tensors of a zip pickle with its records, which lie in memory as they do in the file."""
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]
    found = {storage.data_ptr(): storage.nbytes() for storage in storages if storage.nbytes()}
    records = _stored_records(file.path)
    if not found or not records:
        return
    base = min(found) - min(records)
    if {address - base: size for address, size in found.items()} == records:
        _origins.update({storage: (file, storage.data_ptr() - base) for storage in storages if storage.nbytes()})


def _stored_records(path: Path) -> dict[int, int]:
    """The size of each tensor's record by its offset. Empty if they cannot be used as they are."""
    if not zipfile.is_zipfile(path):
        return {}
    records = {}
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        for entry in archive.infolist():
            name = entry.filename.partition("/")[2]
            if name == "byteorder" and archive.read(entry) != sys.byteorder.encode():
                return {}
            if name.startswith("data/") and entry.file_size and entry.compress_type == zipfile.ZIP_STORED:
                file.seek(entry.header_offset + 26)  # The local header ends with the lengths of two more fields.
                records[entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))] = entry.file_size
    return records
