"""Ways to hold a frozen matrix in less memory. Each packs and unpacks any run of rows by itself."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from glmtune.core.system.extras import bitsandbytes

Packed = tuple[Tensor, Tensor]
"""Values and scales, each with a row for each row of the matrix."""


class Codec(ABC):
    """A quantization format."""

    @abstractmethod
    def empty(self, rows: int, columns: int) -> Packed:
        """The packed tensors of a matrix of this shape, on the meta device."""

    @abstractmethod
    def pack(self, weight: Tensor) -> Packed: ...

    @abstractmethod
    def unpack(self, values: Tensor, scales: Tensor, out: Tensor) -> Tensor:
        """Dequantize rows. They may be written into `out`, which has their shape and dtype."""


@dataclass(frozen=True)
class HalfPrecisionCodec(Codec):
    """Keeps a matrix in the checkpoint's own half-precision dtype, or a streamed one as it is computed with."""

    dtype: torch.dtype

    def empty(self, rows: int, columns: int) -> Packed:
        return torch.empty(rows, columns, dtype=self.dtype, device="meta"), torch.empty(rows, 0, device="meta")

    def pack(self, weight: Tensor) -> Packed:
        assert weight.dtype == self.dtype
        return weight, weight.new_empty(len(weight), 0)

    def unpack(self, values: Tensor, scales: Tensor, out: Tensor) -> Tensor:
        return out.copy_(values)


@dataclass(frozen=True)
class RowScaled(Codec):
    """ChatGLM's own format: int8 or int4 values, and one scale for each row."""

    bits: int

    def empty(self, rows: int, columns: int) -> Packed:
        values = torch.empty(rows, columns * self.bits // 8, dtype=torch.int8, device="meta")
        return values, torch.empty(rows, device="meta")

    def pack(self, weight: Tensor) -> Packed:
        """Quantize to the published checkpoints' bytes, whose scale and quotient are both rounded to fp16."""
        largest = 2 ** (self.bits - 1) - 1
        scale = (weight.abs().amax(dim=1).float() / largest).half()
        divisor = torch.where(scale > 0, scale, 1)[:, None]
        values = (weight / divisor).half().round_().clamp_(-largest, largest).to(torch.int8)
        if self.bits == 4:  # An even column is a byte's high half.
            values = (values[:, 0::2] << 4) | (values[:, 1::2] & 0xF)
        return values, scale.float()

    def unpack(self, values: Tensor, scales: Tensor, out: Tensor) -> Tensor:
        if self.bits == 4:  # The product puts each half at the top of a byte, and shifting right keeps its sign.
            values = values.contiguous().view(torch.uint8).short().mul_(0x1001).view(torch.int8).bitwise_right_shift_(4)
        return out.copy_(values).mul_(scales.to(out.dtype)[:, None])


class NormalFloat4(Codec):
    """QLoRA's NF4, by bitsandbytes. A row is padded to whole blocks, so that no block spans two."""

    _BLOCK = 64

    def __init__(self) -> None:
        self._library = bitsandbytes()

    def empty(self, rows: int, columns: int) -> Packed:
        blocks = -(-columns // self._BLOCK)
        values = torch.empty(rows, blocks * self._BLOCK // 2, dtype=torch.uint8, device="meta")
        return values, torch.empty(rows, blocks, device="meta")

    def pack(self, weight: Tensor) -> Packed:
        padded = functional.pad(weight, (0, -weight.shape[1] % self._BLOCK)).contiguous()
        values, state = self._library.quantize_4bit(padded, blocksize=self._BLOCK, quant_type="nf4")
        return values.view(len(weight), -1), state.absmax.view(len(weight), -1)

    def unpack(self, values: Tensor, scales: Tensor, out: Tensor) -> Tensor:
        shape = torch.Size([len(values), 2 * values.shape[1]])
        state = self._library.QuantState(scales.flatten(), shape, None, self._BLOCK, "nf4", out.dtype)
        return self._library.dequantize_4bit(values.view(-1, 1), state)[:, : out.shape[1]]


def codec_named(name: str) -> Codec:
    return NormalFloat4() if name == "nf4" else RowScaled(int(name.removeprefix("int")))
