"""Frozen layers whose weights stay packed. The float weight exists a tile at a time, while it is multiplied."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from glmtune.ops import matmul
from glmtune.weights.mapped import row_tiles
from glmtune.weights.quantization.codecs import Codec, HalfPrecisionCodec, Packed
from glmtune.weights.quantization.kernels import fused_matmul, unpack
from glmtune.weights.quantization.tensor import packed_as

# In float32 on a CPU a tile should stay in the cache. Elsewhere, few large matmuls are faster and round less.
_SMALL_TILE, _LARGE_TILE = 2**20, 2**26
# But for many tokens the matmul outweighs the unpacking, and it is slow on a tile of few rows.
_MANY_TOKENS, _ENOUGH_ROWS, _MEDIUM_TILE = 128, 512, 2**22


class RowSource(ABC):
    """Fetches a streamed matrix's packed rows to the device. They are valid only until it is asked for more."""

    @abstractmethod
    def tiles(self, height: int) -> Iterator[Packed]: ...

    @abstractmethod
    def experts(self, span: slice, needed: Sequence[int]) -> Packed:
        """The rows of a run of experts. Those of experts that are not `needed` have arbitrary values."""

    @abstractmethod
    def expect(self, experts: Sequence[int]) -> None:
        """Begin to fetch experts that will be asked for."""

    @abstractmethod
    def lookup(self, ids: Tensor) -> tuple[Packed, Tensor]:
        """The distinct rows among `ids`, and the place of each id among them."""


class PackedMatrix(nn.Module):
    """A frozen [outputs, inputs] matrix in a codec's format. A tied head and embedding share one."""

    values: Tensor
    scales: Tensor
    is_streamed = False
    layer: int | None = None
    """The layer that a streamed matrix is fetched with. An embedding or a head has none."""
    is_held = False
    """Whether it is fetched whole, into a buffer of its layer. Otherwise each use reads its own tiles."""
    source: RowSource | None = None

    def __init__(self, rows: int, columns: int, codec: Codec, dtype: torch.dtype, on_gpu: bool) -> None:
        super().__init__()
        self.shape, self.codec, self.dtype = torch.Size([rows, columns]), codec, dtype
        self._few_tokens_rows = max((_LARGE_TILE if on_gpu or dtype != torch.float32 else _SMALL_TILE) // columns, 1)
        self._tile_rows = max(self._few_tokens_rows, min(_ENOUGH_ROWS, _MEDIUM_TILE // columns))
        for name, tensor in zip(("values", "scales"), codec.empty(rows, columns), strict=True):
            self.register_buffer(name, tensor)

    def stream(self, layer: int | None, whole_layers: bool) -> None:
        """Hold no rows, but get them from `source`. `values` and `scales` stay on the meta device, for their shapes."""
        values, scales = self.values, self.scales
        del self.values, self.scales
        self.values, self.scales, self.is_streamed, self.layer = values, scales, True, layer
        self.is_held = whole_layers and layer is not None

    @property
    def is_loaded(self) -> bool:
        return self.source is not None or not self.values.is_meta

    @property
    def tile_bytes(self) -> int:
        """The memory that a matmul unpacks into."""
        return min(self._tile_rows, self.shape[0]) * self.shape[1] * self.dtype.itemsize

    def fill(self, weight: Tensor, first_row: int = 0) -> None:
        values, scales = (each[first_row : first_row + len(weight)] for each in (self.values, self.scales))
        for rows in row_tiles(weight):
            values[rows], scales[rows] = packed_as(self.codec, weight[rows], self.values.device)

    def unpacked(self) -> Tensor:
        """The whole matrix, in memory of its own."""
        if not self.source:
            return unpack(self.codec, self.values, self.scales, self._new_buffer(self.values))
        whole = None
        for rows, tile in self.tiles():
            whole = tile.new_empty(self.shape) if whole is None else whole
            whole[rows] = tile
        assert whole is not None
        return whole

    def lookup(self, ids: Tensor) -> Tensor:
        """Apply the matrix as an embedding."""
        if not self.source:
            return self._unpack(self.values[ids.flatten()], self.scales[ids.flatten()]).view(*ids.shape, self.shape[1])
        packed, places = self.source.lookup(ids)
        return functional.embedding(places, self._unpack(*packed))

    def tiles(self, tokens: int = _MANY_TOKENS) -> Iterator[tuple[slice, Tensor]]:
        """Yield (rows, dequantized tile). The tiles share a buffer, so each is valid only until the next."""
        height, buffer = self._tile_rows if tokens >= _MANY_TOKENS else self._few_tokens_rows, None
        spans = [slice(start, start + height) for start in range(0, self.shape[0], height)]
        packed = self.source.tiles(height) if self.source else ((self.values[s], self.scales[s]) for s in spans)
        for rows, (values, scales) in zip(spans, packed, strict=True):
            if self._needs_no_unpacking:
                yield rows, values
            else:
                buffer = self._new_buffer(values) if buffer is None else buffer
                yield rows, unpack(self.codec, values, scales, buffer[: len(values)])

    def linear(self, input: Tensor, bias: Tensor | None) -> Tensor:
        """Apply the matrix as a linear layer, without recording gradients."""
        if (output := self._fused_matmul(input, backward=False)) is None:
            output = input.new_empty(len(input), self.shape[0])
            for rows, tile in self.tiles(len(input)):
                matmul.linear_into(output[:, rows], input, tile)
        return output if bias is None else output.add_(bias)

    def input_gradient(self, gradient: Tensor) -> Tensor:
        if (total := self._fused_matmul(gradient, backward=True)) is not None:
            return total
        total = gradient.new_empty(len(gradient), self.shape[1])
        for rows, tile in self.tiles(len(gradient)):
            matmul.add_input_gradient(total, gradient[:, rows], tile, first=not rows.start)
        return total

    def _fused_matmul(self, input: Tensor, backward: bool) -> Tensor | None:
        if self.source:
            return None
        return fused_matmul(self.codec, input, self.values, self.scales, self.shape[1 if backward else 0], backward)

    @property
    def _needs_no_unpacking(self) -> bool:
        return isinstance(self.codec, HalfPrecisionCodec) and self.codec.dtype == self.dtype

    def _unpack(self, values: Tensor, scales: Tensor, out: Tensor | None = None) -> Tensor:
        if self._needs_no_unpacking:
            return values
        return unpack(self.codec, values, scales, self._new_buffer(values) if out is None else out)

    def _new_buffer(self, values: Tensor) -> Tensor:
        return values.new_empty(len(values), self.shape[1], dtype=self.dtype)


class PackedExperts(PackedMatrix):
    """One projection of all of a layer's experts, packed as their [outputs, inputs] matrices one below another."""

    def __init__(
        self, count: int, outputs: int, inputs: int, transposed: bool, codec: Codec, dtype: torch.dtype
    ) -> None:
        super().__init__(count * outputs, inputs, codec, dtype, on_gpu=False)
        self.outputs, self.transposed, self._tile_rows = outputs, transposed, outputs
        self.stored_shape = torch.Size([count, inputs, outputs] if transposed else [count, outputs, inputs])
        """The shape of the weight that it replaces."""

    def fill_expert(self, index: int, weight: Tensor, first_row: int = 0) -> None:
        """Pack [rows, inputs] of one expert's matrix."""
        self.fill(weight, index * self.outputs + first_row)

    def expect(self, experts: Sequence[int]) -> None:
        if self.source:
            self.source.expect(experts)

    def matrices(self, experts: slice, needed: Sequence[int] = (), spent: Tensor | None = None) -> Tensor:
        """[experts, outputs, inputs]. If only some are `needed`, the others may have any values.

        `spent` is an earlier result, whose memory may be used again.
        """
        needed = needed or range(experts.start, experts.stop)
        rows = slice(experts.start * self.outputs, experts.stop * self.outputs)
        packed = self.source.experts(experts, needed) if self.source else (self.values[rows], self.scales[rows])
        out = spent.flatten(0, 1) if spent is not None and len(spent) == experts.stop - experts.start else None
        return self._unpack(*packed, out).unflatten(0, (-1, self.outputs))

    def __getitem__(self, expert: int | Tensor) -> Tensor:
        """One expert's weight, as transformers' own forward pass reads it."""
        [matrix] = self.matrices(slice(int(expert), int(expert) + 1))
        return matrix.T if self.transposed else matrix


class PackedLinear(nn.Linear):
    """A linear layer over a packed matrix. It subclasses `nn.Linear` so that peft adapts it."""

    def __init__(self, matrix: PackedMatrix, bias: nn.Parameter | None) -> None:
        nn.Module.__init__(self)  # Not nn.Linear's, which would allocate a weight.
        self.matrix = matrix
        self.out_features, self.in_features = matrix.shape
        self.register_parameter("bias", bias)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The whole matrix, dequantized. DoRA reads it."""
        matrix = self.matrix
        return matrix.unpacked() if matrix.is_loaded else torch.empty(matrix.shape, dtype=matrix.dtype, device="meta")

    def forward(self, input: Tensor) -> Tensor:
        rows = input.to(self.matrix.dtype).reshape(-1, self.in_features)
        output = _PackedLinear.apply(rows, self.bias, self.matrix)
        # Changing a view in place, as trained token rows do to the logits, makes autograd copy the gradient twice more.
        return output if input.ndim == 2 else output.view(*input.shape[:-1], self.out_features)


class PackedEmbedding(nn.Module):
    embed_scale: Tensor | float | None

    def __init__(self, matrix: PackedMatrix, scale: Tensor | float | None = None) -> None:
        """`scale` multiplies the rows that are looked up, as in Gemma."""
        super().__init__()
        if isinstance(scale, Tensor):
            self.register_buffer("embed_scale", scale, persistent=False)
        else:
            self.embed_scale = scale
        self.matrix = matrix
        self.num_embeddings, self.embedding_dim = matrix.shape

    @property
    def weight(self) -> Tensor:
        return self.matrix.unpacked()

    def forward(self, ids: Tensor) -> Tensor:
        rows, scale = self.matrix.lookup(ids), self.embed_scale
        if scale is None:
            return rows
        return rows * (scale.to(self.matrix.dtype) if isinstance(scale, Tensor) else scale)


class _PackedLinear(torch.autograd.Function):
    """A linear layer that dequantizes again in the backward pass. Autograd would keep every float weight."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, bias: Tensor | None, matrix: PackedMatrix) -> Tensor:
        ctx.matrix = matrix
        return matrix.linear(input, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        return ctx.matrix.input_gradient(gradient), gradient.sum(dim=0) if ctx.needs_input_grad[1] else None, None
