"""Keep what a layer saves for its backward pass off the device: in host memory, or in a temporary file."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

import psutil
import torch
from torch import Tensor, UntypedStorage, nn

from glmtune.compat.torch import is_fake, version_of
from glmtune.core.errors import RunError
from glmtune.core.plan import Tier
from glmtune.core.system.sizes import MIB
from glmtune.data.store.cache import cache_folder

PIECE_BYTES = 16 * MIB
"""A tensor is copied in pieces of this size: a power of two, to which torch rounds pinned memory up."""
_FEWEST_BYTES = 1024
_IN_MEMORY = ("tmpfs", "ramfs")
_REMEDY = "Free some disk, or set GLMTUNE_CACHE to a folder on a larger one. The same command then resumes."

_Fill = Callable[[Tensor], object]
"""Copies an offloaded piece back into a tensor of bytes."""


def offload_folder() -> Path | None:
    """Where activations are written: the cache or a temporary folder, whichever first is writable and not in RAM."""
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    for folder in (cache_folder(), Path(tempfile.gettempdir()), Path("/var/tmp")):
        places = [folder.resolve(), *folder.resolve().parents]
        kind = next((kinds[place] for place in places if place in kinds), None)
        if kind not in _IN_MEMORY and os.access(next(filter(os.path.exists, places), folder), os.W_OK):
            return folder
    return None


class ActivationStore:
    """The saved tensors of one pass. Close it after the backward pass."""

    def __init__(
        self, tier: Tier, device: torch.device, weights: Iterable[Tensor], owner: object, compiled: bool = False
    ) -> None:
        """`weights` stay where they are, and so do views of them. The file serves `owner`'s next pass too."""
        self.bytes_sent, self._compiled, self._owner = 0, compiled, owner
        self._device, self._file = device, (_idle_files.pop(owner, None) or _File()) if tier == "disk" else None
        self._weights = {weight.untyped_storage() for weight in weights if _is_plain(weight)}
        self._copies: weakref.WeakKeyDictionary[UntypedStorage, _Copy] = weakref.WeakKeyDictionary()

    def saving(self) -> torch.autograd.graph.saved_tensors_hooks:
        """A context in which what autograd saves is offloaded."""
        # Inside a compiled layer, torch would compile the hook too. Preventing that imports the compiler.
        pack = torch.compiler.disable(self._pack) if self._compiled else self._pack
        return torch.autograd.graph.saved_tensors_hooks(pack, _unpack)

    def close(self) -> None:
        self._copies.clear()
        if self._file:
            self._file.rewind()
            _idle_files[self._owner], self._file = self._file, None

    def _pack(self, tensor: Tensor) -> "Tensor | _View":
        if _is_plain(tensor) and tensor.device.type == self._device.type:
            storage = tensor.untyped_storage()
            if storage.nbytes() >= _FEWEST_BYTES and storage not in self._weights:
                return _View(
                    self._copy_of(tensor), tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
                )
        return tensor if tensor.is_leaf else tensor.detach()  # An output would keep its own node alive.

    def _copy_of(self, tensor: Tensor) -> "_Copy":
        """One copy serves all the views of a storage, and all the operations that save them."""
        storage, version = tensor.untyped_storage(), version_of(tensor)
        if (copy := self._copies.get(storage)) is None or copy.version != version:
            pieces = () if is_fake(tensor) else _bytes_of(storage, tensor.device).split(PIECE_BYTES)
            fills = list(map(self._file.append if self._file else _to_host, pieces))
            copy = self._copies[storage] = _Copy(storage, tensor.device, version, fills)
            self.bytes_sent += storage.nbytes()
        return copy


class _Copy:
    """An offloaded storage. Once it is back, it stays until the last operation that saved it has run."""

    def __init__(self, storage: UntypedStorage, device: torch.device, version: int, fills: list[_Fill]) -> None:
        self._device, self.version = device, version
        self._original, self._size, self._fills = weakref.ref(storage), storage.nbytes(), fills
        self._restored: Tensor | None = None

    def bytes(self) -> Tensor:
        if (original := self._original()) is not None:  # All layers share it, like a rotary table or a prefix.
            return _bytes_of(original, self._device)
        if self._restored is None:
            restored = torch.empty(self._size, dtype=torch.uint8, device=self._device)
            for number, fill in enumerate(self._fills):
                fill(restored[number * PIECE_BYTES : (number + 1) * PIECE_BYTES])
            self._restored, self._fills = restored, []
        return self._restored


class _View(NamedTuple):
    copy: _Copy
    dtype: torch.dtype
    offset: int | torch.SymInt
    shape: torch.Size
    strides: tuple[int, ...]


def _unpack(saved: Tensor | _View) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    return saved.copy.bytes().view(saved.dtype).as_strided(saved.shape, saved.strides, saved.offset)


def _is_plain(tensor: Tensor) -> bool:
    """Whether a tensor has a storage of its own, unlike a sharded or lazy one."""
    return type(tensor) in (Tensor, nn.Parameter) or is_fake(tensor)


def _bytes_of(storage: UntypedStorage, device: torch.device) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def _to_host(piece: Tensor) -> _Fill:
    # Both copies are queued on the stream that computes, which orders them. The host never reads or waits for them.
    kept = torch.empty(len(piece), dtype=torch.uint8, pin_memory=piece.is_cuda).copy_(piece, non_blocking=True)
    return lambda target: target.copy_(kept, non_blocking=True)


class _File:
    """A file without a name, so that it goes with the process however that ends. It is made by the first write."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._folder: Path | None = None
        self._end = 0

    def append(self, piece: Tensor) -> _Fill:
        with self._reporting("written to"):
            file = self._file = self._file or self._open()
            start = file.seek(self._end)
            self._end += len(piece)
            file.write(piece.cpu().numpy().data)
            file.flush()

        def fill(target: Tensor) -> None:
            on_host = target if target.is_cpu else torch.empty_like(target, device="cpu")
            with self._reporting("read back from"):
                file.seek(start)
                if file.readinto(on_host.numpy().data) != len(target):  # type: ignore[attr-defined]
                    raise OSError("the file was cut short")
            if on_host is not target:
                target.copy_(on_host)

        return fill

    def rewind(self) -> None:
        """Let later pieces overwrite the earlier ones."""
        self._end = 0

    def _open(self) -> IO[bytes]:
        if (folder := offload_folder()) is None:
            raise RunError("Activations cannot be offloaded: no cache or temporary folder is on a disk.", _REMEDY)
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(prefix="activations-", dir=folder)  # noqa: SIM115
        weakref.finalize(self, _close, file)
        return file

    @contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = f"{self._folder}: activations could not be {action} a temporary file ({error.strerror or error})."
            raise RunError(cause, _REMEDY) from error


def _close(file: IO[bytes]) -> None:
    with suppress(OSError):  # A failed write is tried again here.
        file.close()


_idle_files: weakref.WeakKeyDictionary[object, _File] = weakref.WeakKeyDictionary()
"""Overwriting a file's cached pages is many times faster than having the system find new ones."""
