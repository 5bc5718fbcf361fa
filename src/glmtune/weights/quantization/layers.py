"""Frozen layers whose weights stay packed. The float weight exists a tile at a time, while it is multiplied."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from glmtune.weights.mapped import row_tiles
from glmtune.weights.quantization.codecs import Codec
from glmtune.weights.quantization.tensor import packed_as

# In float32 on a CPU a tile should stay in the cache. Elsewhere, few large matmuls are faster and round less.
_SMALL_TILE, _LARGE_TILE = 2**20, 2**26


class PackedMatrix(nn.Module):
    """A frozen [outputs, inputs] matrix in a codec's format. A tied head and embedding share one."""

    values: Tensor
    scales: Tensor

    def __init__(self, rows: int, columns: int, codec: Codec, dtype: torch.dtype, on_gpu: bool) -> None:
        super().__init__()
        self.shape, self.codec, self.dtype = torch.Size([rows, columns]), codec, dtype
        self._tile_rows = max((_LARGE_TILE if on_gpu or dtype != torch.float32 else _SMALL_TILE) // columns, 1)
        for name, tensor in zip(("values", "scales"), codec.empty(rows, columns), strict=True):
            self.register_buffer(name, tensor)

    @property
    def tile_bytes(self) -> int:
        """The memory that a matmul unpacks into."""
        return min(self._tile_rows, self.shape[0]) * self.shape[1] * self.dtype.itemsize

    def fill(self, weight: Tensor, first_row: int = 0) -> None:
        values, scales = (each[first_row : first_row + len(weight)] for each in (self.values, self.scales))
        for rows in row_tiles(weight):
            values[rows], scales[rows] = packed_as(self.codec, weight[rows], self.values.device)

    def unpacked(self, rows: slice | Tensor = slice(None)) -> Tensor:
        values = self.values[rows]
        return self.codec.unpack(values, self.scales[rows], self._new_buffer(len(values)))

    def tiles(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield (rows, dequantized tile). The tiles share a buffer, so each is valid only until the next."""
        buffer = self._new_buffer(min(self._tile_rows, self.shape[0]))
        for start in range(0, self.shape[0], self._tile_rows):
            rows = slice(start, start + self._tile_rows)
            values = self.values[rows]
            yield rows, self.codec.unpack(values, self.scales[rows], buffer[: len(values)])

    def linear(self, input: Tensor, bias: Tensor | None) -> Tensor:
        """Apply the matrix as a linear layer, without recording gradients."""
        output = input.new_empty(len(input), self.shape[0])
        for rows, tile in self.tiles():
            torch.mm(input, tile.T, out=output[:, rows])
        return output if bias is None else output.add_(bias)

    def input_gradient(self, gradient: Tensor) -> Tensor:
        total = gradient.new_empty(len(gradient), self.shape[1])
        for rows, tile in self.tiles():
            total.addmm_(gradient[:, rows], tile, beta=min(rows.start, 1))
        return total

    def _new_buffer(self, rows: int) -> Tensor:
        return self.values.new_empty(rows, self.shape[1], dtype=self.dtype)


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

    def matrices(self, experts: slice) -> Tensor:
        rows = slice(experts.start * self.outputs, experts.stop * self.outputs)
        return self.unpacked(rows).unflatten(0, (-1, self.outputs))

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
        return (
            torch.empty(matrix.shape, dtype=matrix.dtype, device="meta") if matrix.values.is_meta else matrix.unpacked()
        )

    def forward(self, input: Tensor) -> Tensor:
        rows = input.to(self.matrix.dtype).reshape(-1, self.in_features)
        output = _PackedLinear.apply(rows, self.bias, self.matrix)
        # Changing a view in place, as trained token rows do to the logits, makes autograd copy the gradient twice more.
        return output if input.ndim == 2 else output.view(*input.shape[:-1], self.out_features)


class PackedEmbedding(nn.Module):
    def __init__(self, matrix: PackedMatrix) -> None:
        super().__init__()
        self.matrix = matrix
        self.num_embeddings, self.embedding_dim = matrix.shape

    @property
    def weight(self) -> Tensor:
        return self.matrix.unpacked()

    def forward(self, ids: Tensor) -> Tensor:
        return self.matrix.unpacked(ids.flatten()).view(*ids.shape, self.embedding_dim)


class _PackedLinear(torch.autograd.Function):
    """A linear layer that dequantizes again in the backward pass. Autograd would keep every float weight."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, bias: Tensor | None, matrix: PackedMatrix) -> Tensor:
        ctx.matrix = matrix
        return matrix.linear(input, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        return ctx.matrix.input_gradient(gradient), gradient.sum(dim=0) if ctx.needs_input_grad[1] else None, None
