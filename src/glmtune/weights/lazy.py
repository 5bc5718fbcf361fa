"""A weight that is read each time an operation needs it, so that a model of any size runs in little memory."""

from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from glmtune.compat.torch import DisableTorchFunctionSubclass, make_wrapper_subclass, tree_map_only
from glmtune.weights.writing import DeferredTensor


class LazyTensor(Tensor):
    """A read-only tensor that is read as float32 on each use: by tiles or by experts where it can be, else whole."""

    source: DeferredTensor

    def __new__(cls, source: DeferredTensor, device: torch.device) -> Self:
        dtype = torch.float32 if source.dtype.is_floating_point else source.dtype
        device = torch.empty(0, device=device).device  # With its index, as a real tensor's has.
        lazy = make_wrapper_subclass(cls, tuple(source.shape), dtype=dtype, device=device)
        lazy.source = source
        return lazy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and len(args) == 3 and isinstance(args[1], cls):
            return args[1]._times(args[0], args[2])
        if func is functional.embedding and (kwargs or {}).get("max_norm") is None:
            return args[1]._rows(args[0])
        if func is Tensor.__getitem__ and isinstance(args[1], slice) and args[0].source.matrix:
            return args[0]._matrices(args[1])
        with DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:  # As `state_dict` does to every weight at once.
            return cls(args[0].source, args[0].device)
        args, kwargs = tree_map_only(cls, cls._whole, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _tiles(self) -> Iterator[tuple[slice, Tensor]]:
        return ((rows, piece.to(self.device, self.dtype)) for rows, piece in rows_and_pieces(self.source))

    def _whole(self) -> Tensor:
        if not self.ndim:
            return self.source.whole().to(self.device, self.dtype)
        whole = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        for rows, tile in self._tiles():
            whole[rows] = tile
        return whole

    def _matrices(self, experts: slice) -> Tensor:
        assert self.source.matrix
        indices = range(len(self))[experts]
        found = torch.empty(len(indices), *self.shape[1:], dtype=self.dtype, device=self.device)
        for place, index in zip(found, indices, strict=True):
            place.copy_(self.source.matrix(index))
        return found

    def _times(self, input: Tensor, bias: Tensor | None) -> Tensor:
        output = input.new_empty(*input.shape[:-1], len(self))
        for rows, tile in self._tiles():
            output[..., rows] = functional.linear(input, tile)
        return output if bias is None else output.add_(bias)

    def _rows(self, ids: Tensor) -> Tensor:
        found = torch.full((*ids.shape, self.shape[1]), torch.nan, device=self.device)
        for rows, tile in self._tiles():
            inside = (ids >= rows.start) & (ids < rows.stop)
            found[inside] = tile[ids[inside] - rows.start]
        return found


def rows_and_pieces(tensor: DeferredTensor) -> Iterator[tuple[slice, Tensor]]:
    rows = slice(0, 0)
    for piece in tensor.pieces():
        rows = slice(rows.stop, rows.stop + len(piece))
        yield rows, piece
