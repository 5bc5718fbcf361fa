"""A tensor that is stored in several parts, such as a layer's experts, and is never put together whole."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from glmtune.weights.located import read_copy
from glmtune.weights.mapped import release_pages
from glmtune.weights.writing import DeferredTensor

_BYTES_BETWEEN_RELEASES = 2**22


@dataclass(frozen=True)
class JoinedTensor:
    """Memory-mapped parts whose values, one after another, are those of a tensor of `shape`."""

    shape: torch.Size
    parts: Sequence[Tensor]
    is_stack: bool
    """Whether it is [experts, rows, columns], and each expert has equally many parts, which are runs of its rows."""

    @property
    def dtype(self) -> torch.dtype:
        return reduce(torch.promote_types, {part.dtype for part in self.parts})

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def runs(self) -> Iterator[tuple[int, Tensor]]:
        """Yield each part with the number of values before it. The files' pages are released on the way."""
        start = held = 0
        for part in self.parts:
            yield start, part
            start, held = start + part.numel(), held + part.nbytes
            if held >= _BYTES_BETWEEN_RELEASES or start == self.shape.numel():
                release_pages(part)
                held = 0

    def matrix(self, expert: int) -> Tensor:
        each = len(self.parts) // self.shape[0]
        return torch.cat([read_copy(part) for part in self.parts[expert * each : (expert + 1) * each]])

    def deferred(self) -> DeferredTensor:
        if self.is_stack:
            return DeferredTensor.of_matrices(self.shape, self.dtype, self.matrix)
        return DeferredTensor(self.shape, self.dtype, lambda: (part for _, part in self.runs()))


StoredTensor = Tensor | JoinedTensor


def split_into(tensor: DeferredTensor, shapes: Sequence[Sequence[int]]) -> list[DeferredTensor]:
    """Cut a tensor's values into consecutive tensors. Reading these in order reads, or gathers, it only once."""
    cursor, start, parts = _Cursor(tensor), 0, []
    for shape in shapes:
        stop = start + torch.Size(shape).numel()
        parts.append(DeferredTensor(shape, tensor.dtype, lambda a=start, b=stop: cursor.read(a, b)))  # type: ignore[misc]
        start = stop
    return parts


def transposed(tensor: DeferredTensor) -> DeferredTensor:
    """Swap the last two dimensions, a matrix at a time."""
    *outer, rows, columns = tensor.shape
    matrices = split_into(tensor, [(rows, columns)] * torch.Size(outer).numel())
    return DeferredTensor((*outer, columns, rows), tensor.dtype, lambda: (each.whole().T for each in matrices))


class _Cursor:
    """A position in a deferred tensor's flattened values."""

    def __init__(self, tensor: DeferredTensor) -> None:
        self._tensor = tensor
        self._pieces: Iterator[Tensor] | None = None
        self._rest, self._position = torch.empty(0), 0

    def read(self, start: int, stop: int) -> Iterator[Tensor]:
        if self._pieces is None or start < self._position:
            self._pieces, self._rest, self._position = self._tensor.pieces(), torch.empty(0), 0
        while self._position < stop:
            if not len(self._rest):
                self._rest = next(self._pieces).reshape(-1)
            skipped, count = max(start - self._position, 0), min(stop - self._position, len(self._rest))
            values, self._rest = self._rest[skipped:count], self._rest[count:]
            self._position += count
            if len(values):
                yield values
        if stop == torch.Size(self._tensor.shape).numel():
            for _ in self._pieces:  # Let it finish, and keep no piece.
                pass
            self._pieces, self._rest = None, torch.empty(0)
