"""Count the bytes that tensors hold, operation by operation."""

import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from glmtune.compat.torch import ITEM_OP, TorchDispatchMode
from glmtune.planning.estimator import fake_outputs

PARTS = ("gradients", "activations", "loss")


class MemoryTracker(TorchDispatchMode):
    """Records the storages made and freed while it is active. Those as wide as the vocabulary count as the loss."""

    def __init__(self, vocab_size: int, existing: Iterable[Tensor], teacher_vocab_size: int | None = None) -> None:
        super().__init__()
        self.live = 0
        self._vocab_sizes = vocab_size, vocab_size if teacher_vocab_size is None else teacher_vocab_size
        self._events: list[tuple[int, int]] = []  # (storage's number, change in bytes)
        self._parts: list[str] = []
        self._existing = {id(storage): storage for storage in (tensor.untyped_storage() for tensor in existing)}
        self._numbers: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:
            return args[0].fake_device
        if func is ITEM_OP:
            return 1  # There are no values. Models branch on them only to choose a table of positions.
        result = fake_outputs.call(func, args, kwargs or {})
        for tensor in result if isinstance(result, tuple | list) else (result,):
            if isinstance(tensor, Tensor):
                self._note(tensor)
        return result

    def mark_gradient(self, gradient: Tensor) -> None:
        self._parts[self._numbers[id(gradient.untyped_storage())]] = "gradients"

    def timeline(self) -> NDArray[np.int64]:
        """The live bytes of each of `PARTS` after each allocation or release, [moments, parts]."""
        changes = np.zeros((len(self._events) + 1, len(PARTS)), dtype=np.int64)
        for moment, (number, change) in enumerate(self._events, start=1):
            changes[moment, PARTS.index(self._parts[number])] = change
        return changes.cumsum(axis=0)

    def _note(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        key = id(storage)
        if key not in self._numbers and key not in self._existing:
            self._numbers[key] = len(self._parts)
            self._parts.append("loss" if any(size in tensor.shape for size in self._vocab_sizes) else "activations")
            self._change(self._numbers[key], storage.nbytes())
            weakref.finalize(storage, self._free, key, storage.nbytes()).atexit = False

    def _free(self, key: int, size: int) -> None:
        self._change(self._numbers.pop(key), -size)

    def _change(self, number: int, size: int) -> None:
        self.live += size
        self._events.append((number, size))
