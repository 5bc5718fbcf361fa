"""Bring streamed matrices to the device: a layer ahead of its turn, experts when they have tokens, the rest by tiles.

Even layers share one buffer and odd layers another, so one is filled while the other computes. Experts are not known
before their router has run, so all layers share a third.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from glmtune.weights.quantization.codecs import Packed
from glmtune.weights.quantization.layers import PackedExperts, PackedMatrix, RowSource
from glmtune.weights.streaming.rows import Copier, StoredRows

_ALIGNMENT = 256
_EXPERTS = 2

Stored = tuple[StoredRows, StoredRows]
"""A matrix's values and scales."""
Job = Future[torch.cuda.Event | None]


def buffer_layout(matrices: Iterable[PackedMatrix]) -> tuple[list[int], dict[PackedMatrix, tuple[int, list[int]]]]:
    """The three buffers' sizes, and each layer's matrix's buffer with the offsets of its values and scales."""
    sizes, places = [0, 0, 0], {}
    used: Counter[tuple[int, int]] = Counter()
    for matrix in matrices:
        if matrix.layer is not None:
            buffer, offsets = _EXPERTS if isinstance(matrix, PackedExperts) else matrix.layer % 2, []
            for tensor in (matrix.values, matrix.scales):
                offsets.append(used[matrix.layer, buffer])
                used[matrix.layer, buffer] += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
            sizes[buffer], places[matrix] = max(sizes[buffer], used[matrix.layer, buffer]), (buffer, offsets)
    return sizes, places


@dataclass(eq=False)
class _Buffer:
    memory: Tensor
    layer: int | None = None
    jobs: dict[tuple["_Stream", int], Job] = field(default_factory=dict)
    """The fetches of that layer that have begun, by matrix and expert."""

    def give_to(self, layer: int | None) -> None:
        dropped, self.jobs, self.layer = self.jobs, {}, layer
        for job in dropped.values():
            job.cancel()  # One that has started ends before the next starts, since there is one reader.


class Fetcher:
    """Serves a network's streamed matrices. Every pass is right without `holding`, which only saves reads and waits."""

    def __init__(self, stored: Mapping[PackedMatrix, Stored], device: torch.device, one_thread: bool) -> None:
        """With `one_thread`, a layer that is used outside `holding` is held until another one is used."""
        self.device = device = torch.empty(0, device=device).device  # With its index, for the reader's thread.
        self.copier, self._readers_copier = Copier(), Copier()
        self._one_thread, self._lock = one_thread, threading.Lock()
        self._reader = ThreadPoolExecutor(1, "weights")
        self._side_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._holds: Counter[int] = Counter()
        self._latest, self._starts_over = -1, False
        self._dense: defaultdict[int, list[_Stream]] = defaultdict(list)
        sizes, places = buffer_layout(matrix for matrix in stored if matrix.is_held)
        self._buffers = buffers = [_Buffer(torch.empty(size, dtype=torch.uint8, device=device)) for size in sizes]
        for buffer in buffers:
            if self._side_stream is not None and len(buffer.memory):
                buffer.memory.record_stream(self._side_stream)  # It may be freed with a prefetch under way.
        for matrix, rows in stored.items():
            matrix.source = stream = _Stream(self, matrix, rows)
            if matrix in places:
                stream.place_in(buffers[places[matrix][0]], places[matrix][1])
                self._dense[stream.layer] += [stream] * (places[matrix][0] != _EXPERTS)
        self._top = max(self._dense, default=-1)

    @contextmanager
    def holding(self, layer: int, following: int | None) -> Iterator[None]:
        """Keep `layer`'s weights on the device, and begin to fetch those of `following`."""
        with self._lock:
            self._holds[layer] += 1
        try:
            with self._dropping_fetches_on_failure():
                with self._lock:
                    self._turn_to(layer, following)
                yield
        finally:
            with self._lock:
                self._holds -= Counter([layer])

    def begin(self, stream: "_Stream", units: Iterable[int]) -> list[Job] | None:
        """Have a matrix, or some experts, fetched into its buffer. None means that it must be read by tiles."""
        if stream.buffer is None:
            return None
        with self._lock:
            if stream.layer not in self._holds:
                if self._holds or not self._one_thread:
                    return None
                if stream.layer != self._latest:
                    self._turn_to(stream.layer, self._guess_following(stream.layer))
            return self._begin(stream, units)

    def wait(self, jobs: Iterable[Job]) -> None:
        """Return when the jobs' rows can be used, or raise what the reader's thread met."""
        with self._dropping_fetches_on_failure():
            for job in jobs:
                if (arrived := job.result()) is not None:
                    torch.cuda.current_stream(self.device).wait_event(arrived)

    @contextmanager
    def _dropping_fetches_on_failure(self) -> Iterator[None]:
        """So the next pass repeats a failed read, and a process that is stopped does not wait for whole layers."""
        try:
            yield
        except BaseException:
            with self._lock:
                self._latest = -1
                for buffer in self._buffers:
                    buffer.give_to(None)
            raise

    def _guess_following(self, layer: int) -> int:
        """After the top layer, a backward pass goes down, and decoding starts over. Expect what came last time."""
        if self._latest == self._top:
            self._starts_over = layer == 0
        if layer == self._top:
            return 0 if self._starts_over else layer - 1
        return layer + 1 if layer > self._latest or layer == 0 else layer - 1

    def _turn_to(self, layer: int, following: int | None) -> None:
        streams = self._dense.get(layer, [])
        for file in {file for stream in streams for file in stream.files}:
            file.check()  # A small model may stay in the buffers, and never be read again.
        self._latest = layer
        if following is not None and (following % 2 != layer % 2 or not streams):
            streams = streams + self._dense.get(following, [])
        for stream in streams:
            self._begin(stream, [0])

    def _begin(self, stream: "_Stream", units: Iterable[int]) -> list[Job] | None:
        buffer = stream.buffer
        assert buffer
        if buffer.layer != stream.layer:
            if buffer.layer in self._holds:
                return None
            buffer.give_to(stream.layer)
        jobs, vacated = [], None
        for unit in units:
            if (stream, unit) not in buffer.jobs:
                if self._side_stream is not None and vacated is None:
                    vacated = torch.cuda.current_stream(self.device).record_event()
                buffer.jobs[stream, unit] = self._reader.submit(self._fetch, stream, unit, vacated)
            jobs.append(buffer.jobs[stream, unit])
        return jobs

    def _fetch(self, stream: "_Stream", unit: int, vacated: torch.cuda.Event | None) -> torch.cuda.Event | None:
        """Runs on the reader's thread. `vacated` follows the last kernel that used the buffer's earlier contents."""
        rows = stream.rows_of(unit)
        out = stream.held(rows)
        if self._side_stream is None:
            stream.copy(self._readers_copier, rows.start, out)
            return None
        assert vacated is not None
        with torch.cuda.device(self.device), torch.cuda.stream(self._side_stream):
            self._side_stream.wait_event(vacated)
            stream.copy(self._readers_copier, rows.start, out)
            return self._side_stream.record_event()


class _Stream(RowSource):
    """One streamed matrix. It is fetched in units: whole, or an expert at a time."""

    def __init__(self, fetcher: Fetcher, matrix: PackedMatrix, stored: Stored) -> None:
        self._fetcher, self._stored, self._like = fetcher, stored, (matrix.values, matrix.scales)
        self._unit = matrix.outputs if isinstance(matrix, PackedExperts) else matrix.shape[0]
        self.layer = -1 if matrix.layer is None else matrix.layer
        self.files = stored[0].files | stored[1].files
        self.buffer: _Buffer | None = None

    def place_in(self, buffer: _Buffer, offsets: Sequence[int]) -> None:
        self.buffer = buffer
        self._held = [
            buffer.memory[offset : offset + like.nbytes].view(like.dtype).view(like.shape)
            for offset, like in zip(offsets, self._like, strict=True)
        ]

    def rows_of(self, unit: int) -> slice:
        return slice(unit * self._unit, (unit + 1) * self._unit)

    def held(self, rows: slice) -> Packed:
        return self._held[0][rows], self._held[1][rows]

    def copy(self, copier: Copier, first: int, out: Packed) -> None:
        for stored, tensor in zip(self._stored, out, strict=True):
            copier.copy(stored, first, tensor)

    def tiles(self, height: int) -> Iterator[Packed]:
        total, buffers = len(self._like[0]), None
        if (jobs := self._fetcher.begin(self, range(total // self._unit))) is None:
            buffers = self._empty(min(height, total), self._fetcher.device)
        self._fetcher.wait(jobs or ())
        for first in range(0, total, height):
            if buffers is None:
                yield self.held(slice(first, first + height))
            else:
                tile = buffers[0][: total - first], buffers[1][: total - first]
                self.copy(self._fetcher.copier, first, tile)
                yield tile

    def expect(self, experts: Sequence[int]) -> None:
        self._fetcher.begin(self, experts)

    def experts(self, span: slice, needed: Sequence[int]) -> Packed:
        if (jobs := self._fetcher.begin(self, needed)) is not None:
            self._fetcher.wait(jobs)
            return self.held(slice(span.start * self._unit, span.stop * self._unit))
        values, scales = self._empty((span.stop - span.start) * self._unit, self._fetcher.device)
        for expert in needed:
            rows = self.rows_of(expert - span.start)
            self.copy(self._fetcher.copier, expert * self._unit, (values[rows], scales[rows]))
        return values, scales

    def lookup(self, ids: Tensor) -> tuple[Packed, Tensor]:
        distinct, places = ids.unique(return_inverse=True)
        rows = distinct.tolist()
        if rows and not 0 <= rows[0] <= rows[-1] < len(self._like[0]):
            raise IndexError(f"the ids {rows[0]} to {rows[-1]} are not all among {len(self._like[0])} rows")
        values, scales = found = self._empty(len(rows), torch.device("cpu"))
        for stored, tensor in zip(self._stored, found, strict=True):
            if tensor.numel():
                stored.gather(rows, tensor)
        return (values.to(ids.device), scales.to(ids.device)), places

    def _empty(self, rows: int, device: torch.device) -> Packed:
        values, scales = (like.new_empty(rows, *like.shape[1:], device=device) for like in self._like)
        return values, scales


class FakeRows(RowSource):
    """Stands in for a streamed matrix in a dry run. It allocates what a read does, but not the layers' buffers."""

    def __init__(self, matrix: PackedMatrix) -> None:
        self._like = [(each.shape[1:], each.dtype) for each in (matrix.values, matrix.scales)]
        self._rows, self._is_held = matrix.shape[0], matrix.is_held
        self._unit = matrix.outputs if isinstance(matrix, PackedExperts) else self._rows

    def tiles(self, height: int) -> Iterator[Packed]:
        values, scales = self._empty(min(height, self._rows), self._is_held)
        for first in range(0, self._rows, height):
            yield values[: self._rows - first], scales[: self._rows - first]

    def expect(self, experts: Sequence[int]) -> None:
        pass

    def experts(self, span: slice, needed: Sequence[int]) -> Packed:
        return self._empty((span.stop - span.start) * self._unit, self._is_held)

    def lookup(self, ids: Tensor) -> tuple[Packed, Tensor]:
        return self._empty(min(ids.numel(), self._rows), False), ids

    def _empty(self, rows: int, is_held: bool) -> Packed:
        values, scales = (
            torch.empty(() if is_held else (rows, *shape), dtype=dtype).expand(rows, *shape)
            for shape, dtype in self._like
        )
        return values, scales
