"""The formats of quantized releases: 8-bit or 4-bit floats, with a scale for each block of a row.

A weight is the product of its value and its scale in float32, rounded once to the dtype that is asked for.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from glmtune.compat.torch import is_fake
from glmtune.weights.quantization.codecs import Codec, Packed

_CACHED_ELEMENTS = 2**17


@dataclass(frozen=True)
class SmallFloats(Codec):
    """A format that is only read: its matrices come packed from a checkpoint."""

    bits: ClassVar[int]
    block: int | None
    """How many columns share a scale, or None for the whole row. The last block may be shorter."""

    def pack(self, weight: Tensor) -> Packed:
        raise TypeError(f"{type(self).__name__} holds only matrices that are stored in it")

    def unpack(self, values: Tensor, scales: Tensor, out: Tensor) -> Tensor:
        if not _on_a_real_cpu(values):
            floats, factors = self._decode(values, scales)
            return self._scale(out.copy_(floats), factors)
        # A CPU is quick only in float32, and on as many rows as stay in its cache.
        step = max(_CACHED_ELEMENTS * torch.get_num_threads() // out.shape[1], 1)
        for start in range(0, len(out), step):
            rows = slice(start, start + step)
            floats, factors = self._decode(values[rows], scales[rows])
            if out.dtype == torch.float32:
                self._scale(out[rows].copy_(floats), factors)
            else:
                out[rows] = self._scale(floats.float(), factors)
        return out

    @abstractmethod
    def _decode(self, values: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """Values that every float dtype holds exactly, and their blocks' float32 factors."""

    def _scale(self, floats: Tensor, factors: Tensor) -> Tensor:
        block = self.block or floats.shape[1]
        whole, rest = divmod(floats.shape[1], block)
        if not rest:
            floats.unflatten(1, (whole, block)).mul_(factors[..., None])
        else:
            floats[:, :-rest].unflatten(1, (whole, block)).mul_(factors[:, :whole, None])
            floats[:, -rest:].mul_(factors[:, whole:])
        return floats


@dataclass(frozen=True)
class Float8(SmallFloats):
    """E4M3 values. Each row has a copy of its blocks' scales, so that matrices of any height can be stacked."""

    bits = 8

    def empty(self, rows: int, columns: int) -> Packed:
        blocks = -(-columns // (self.block or columns))
        values = torch.empty(rows, columns, dtype=torch.int8, device="meta")
        return values, torch.empty(rows, blocks, dtype=torch.float32, device="meta")

    def _decode(self, values: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        if not _on_a_real_cpu(values):
            return values.view(torch.float8_e4m3fn), scales
        # torch's own cast is twenty times slower here. Moved into a float16, the bits mean 2**-8 of their value.
        return values.short().mul_(2**7).bitwise_and_(~0x4000).view(torch.float16), scales * 2**8


@dataclass(frozen=True)
class MicroscaledFloat4(SmallFloats):
    """MXFP4: two E2M1 values in a byte, the even column in its low half, and a power of two for each 32."""

    bits = 4
    block: int = 32

    def empty(self, rows: int, columns: int) -> Packed:
        values = torch.empty(rows, columns // 2, dtype=torch.uint8, device="meta")
        return values, torch.empty(rows, columns // self.block, dtype=torch.uint8, device="meta")

    def _decode(self, values: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        # The product puts each half at the top of 16 bits. Moved into a float16, they mean 2**-14 of their value.
        halves = values.int().mul_(0x01001000).view(torch.int16).bitwise_right_shift_(3)
        return halves.bitwise_and_(~0x71FF).view(torch.float16), powers_of_two(scales).mul_(2**14)


def powers_of_two(exponents: Tensor) -> Tensor:
    """E8M0 scales as float32. Such a byte is a float32's exponent, except that 0 means the subnormal 2**-127."""
    return exponents.view(torch.uint8).int().mul_(2**23).clamp_(min=2**22).view(torch.float32)


def _on_a_real_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and not torch.compiler.is_compiling() and not is_fake(tensor)
