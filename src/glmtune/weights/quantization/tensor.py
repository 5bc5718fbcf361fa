"""A release's values and scales as one float tensor, so that code which renames or stacks weights needs no change."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from glmtune.compat.torch import DisableTorchFunctionSubclass, make_wrapper_subclass, tree_map_only
from glmtune.weights.quantization.codecs import Codec, Packed
from glmtune.weights.quantization.small_floats import Float8, SmallFloats, powers_of_two

_aten = torch.ops.aten


@dataclass(frozen=True)
class Blocks:
    """A matrix, or a stack of them, as a checkpoint stores it."""

    codec: SmallFloats
    values: Tensor  # [..., rows, packed columns]
    scales: Tensor  # [..., blocks down, blocks across]
    columns: int
    block_rows: int
    first_row: int = 0
    """Which row of the stored matrix `values` begins with."""

    def packed(self, device: torch.device) -> Packed:
        """In the codec's format, which has scales for each row."""
        values, scales = self.values.to(device).flatten(0, -2), self.scales.to(device)
        rows = torch.arange(self.first_row, self.first_row + self.values.shape[-2], device=device)
        if isinstance(self.codec, Float8):
            scales = powers_of_two(scales) if scales.itemsize == 1 else scales.float()
        scales = scales.index_select(-2, rows // self.block_rows).flatten(0, -2)
        if isinstance(self.codec, Float8):  # The codec would read a damaged file's NaN as a number on a CPU.
            scales.masked_fill_((values & 0x7F).amax(dim=1, keepdim=True) == 0x7F, torch.nan)
        return values, scales

    def swapped(self) -> "Blocks | None":
        """The transposed matrix in the same kind of format, where there is one."""
        rows = self.values.shape[-2]
        if not isinstance(self.codec, Float8) or self.first_row or -(-rows // self.block_rows) != self.scales.shape[-2]:
            return None
        return Blocks(Float8(self.block_rows), self.values.mT, self.scales.mT, rows, self.codec.block or self.columns)

    def dequantized(self, device: torch.device) -> Tensor:
        out = torch.empty(*self.values.shape[:-1], self.columns, dtype=torch.float32, device=device)
        if not out.is_meta:
            self.codec.unpack(*self.packed(out.device), out.flatten(0, -2))
        return out


class QuantizedTensor(Tensor):
    """A read-only float32 tensor. Taking experts or rows, or transposing, reads nothing; all else dequantizes it."""

    blocks: Blocks
    transposed: bool

    def __new__(cls, blocks: Blocks, transposed: bool = False) -> Self:
        *stack, rows, _ = blocks.values.shape
        shape = (*stack, blocks.columns, rows) if transposed else (*stack, rows, blocks.columns)
        tensor = make_wrapper_subclass(cls, shape, dtype=torch.float32, device=blocks.values.device)
        tensor.blocks, tensor.transposed = blocks, transposed
        return tensor

    def data_ptr(self) -> int:
        """Where the values are, by which the pages of their file are released."""
        return self.blocks.values.data_ptr()

    def dequantized(self, device: torch.device | None = None) -> Tensor:
        whole = self.blocks.dequantized(device or self.device)
        return whole.mT.contiguous() if self.transposed else whole

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if isinstance(args[0], cls) and (view := args[0]._view(func, *args[1:])) is not None:
            return view
        # In inference mode, operations such as `.T` arrive whole, and not as the views that they are made of.
        if (result := func.decompose(*args, **(kwargs or {}))) is not NotImplemented:
            return result
        args, kwargs = tree_map_only(cls, cls.dequantized, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _view(self, func: Any, *args: Any) -> Tensor | list[Tensor] | None:
        """The operation's result, if it can stay quantized."""
        blocks, transposed, last = self.blocks, self.transposed, self.ndim - 1
        dims = [each % self.ndim for each in args[:2] if isinstance(each, int)]
        is_stack = self.ndim == 3
        if func is _aten.unbind.int and is_stack and dims in ([], [0]):
            return [self[index] for index in range(len(self))]
        if func in (_aten.select.int, _aten.slice.Tensor) and is_stack and dims[:1] == [0]:
            blocks = replace(blocks, values=func(blocks.values, *args), scales=func(blocks.scales, *args))
        elif func is _aten.slice.Tensor and dims[:1] == [last if transposed else last - 1] and args[3:] in ((), (1,)):
            rows = range(blocks.values.shape[-2])[slice(*(*args, None, None)[1:3])]
            values = blocks.values[..., rows.start : rows.stop, :]
            blocks = replace(blocks, values=values, first_row=blocks.first_row + rows.start)
        elif (
            func is _aten.t.default
            or (func is _aten.transpose.int and sorted(dims) == [last - 1, last])
            or (func is _aten.permute.default and list(args[0]) == [*range(last - 1), last, last - 1])
        ):
            swapped = None if transposed else blocks.swapped()
            blocks, transposed = (swapped, False) if swapped else (blocks, not transposed)
        elif func not in (_aten.detach.default, _aten.alias.default):
            return None
        return QuantizedTensor(blocks, transposed)


def stored_codec(tensor: Tensor) -> SmallFloats | None:
    """The format in which a tensor's rows can be held just as they are stored, if it is quantized."""
    return tensor.blocks.codec if isinstance(tensor, QuantizedTensor) and not tensor.transposed else None


def packed_as(codec: Codec, matrix: Tensor, device: torch.device) -> Packed:
    """A stored matrix in a codec's format: its own bytes if it is stored so, or else its values, quantized."""
    if not isinstance(matrix, QuantizedTensor):
        return codec.pack(matrix.to(device))
    if stored_codec(matrix) == codec:
        return matrix.blocks.packed(device)
    return codec.pack(matrix.dequantized(device))
