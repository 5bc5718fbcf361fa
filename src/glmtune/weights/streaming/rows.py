"""A matrix's rows outside the device, in files or in host memory, and copying them to the device."""

import threading
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, cycle, groupby
from typing import Self

import torch
from torch import Tensor

from glmtune.weights.located import FileMatrix, WatchedFile

_STAGES, _STAGE_BYTES = 4, 2**24
STAGING_BYTES = _STAGES * _STAGE_BYTES
"""The pinned memory of one `Copier` beside a GPU."""
_SMALLEST_PINNED = 2**18

Part = FileMatrix | Tensor


class StoredRows:
    """Consecutive runs of a matrix's rows, each in a file or in host memory."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        self._starts = [0, *accumulate(map(len, parts))]

    @classmethod
    def in_memory(cls, like: Tensor, pinned: bool) -> Self:
        """Room for a tensor. torch rounds pinned memory up to a power of two, so the parts have nearly such sizes."""
        parts, left, row_bytes = [], len(like), like.nbytes // len(like)
        while left:
            size = left * row_bytes
            rows = left if size <= _SMALLEST_PINNED else max((1 << size.bit_length() - 1) // row_bytes, 1)
            parts.append(torch.empty(rows, row_bytes // like.itemsize, dtype=like.dtype, pin_memory=pinned))
            left -= rows
        return cls(parts)

    @property
    def files(self) -> set[WatchedFile]:
        return {part.file for part in self.parts if isinstance(part, FileMatrix)}

    def spans(self, first: int, rows: Tensor) -> Iterator[tuple[Part, int, Tensor]]:
        """Cut `rows`, which stand for those from `first` on, by parts: (part, its first row there, the piece)."""
        index, rows = bisect_right(self._starts, first) - 1, rows.view(len(rows), -1)
        while len(rows):
            count = self._starts[index + 1] - first
            yield self.parts[index], first - self._starts[index], rows[:count]
            index, first, rows = index + 1, first + count, rows[count:]

    def write(self, first: int, rows: Tensor) -> None:
        for part, start, piece in self.spans(first, rows.contiguous()):
            assert isinstance(part, Tensor)
            part[start : start + len(piece)] = piece

    def gather(self, ids: Sequence[int], out: Tensor) -> None:
        """Fill a CPU tensor with the rows that have these ascending numbers."""
        out = out.view(len(out), -1)
        for index, group in groupby(enumerate(ids), lambda pair: bisect_right(self._starts, pair[1]) - 1):
            part, places = self.parts[index], [(row - self._starts[index], place) for place, row in group]
            if isinstance(part, FileMatrix):
                part.read((row, out[place : place + 1]) for row, place in places)
            else:
                out[places[0][1] : places[-1][1] + 1] = part[[row for row, _ in places]]


class Copier:
    """Copies stored rows to a device. For a GPU the copy is queued on the current stream, by way of pinned memory."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stages: Iterator[tuple[Tensor, torch.cuda.Event]] | None = None

    def copy(self, stored: StoredRows, first: int, out: Tensor) -> None:
        for part, start, piece in stored.spans(first, out) if out.numel() else ():
            if isinstance(part, Tensor):
                piece.copy_(part[start : start + len(piece)], non_blocking=True)
            elif piece.is_cpu:
                part.read([(start, piece)])
            else:
                with self._lock:
                    self._copy_staged(part, start, piece)

    def _copy_staged(self, part: FileMatrix, start: int, out: Tensor) -> None:
        if self._stages is None:
            with torch.inference_mode(False):
                stages = [torch.empty(_STAGE_BYTES, dtype=torch.uint8, pin_memory=True) for _ in range(_STAGES)]
            self._stages = cycle([(stage, torch.cuda.Event()) for stage in stages])
        for piece in out.split(_STAGE_BYTES // out[0].nbytes):
            stage, sent = next(self._stages)
            sent.synchronize()  # Its last contents must have left.
            staged = stage[: piece.nbytes].view(piece.dtype).view(piece.shape)
            part.read([(start, staged)])
            piece.copy_(staged, non_blocking=True)
            sent.record(torch.cuda.current_stream(out.device))
            start += len(piece)
