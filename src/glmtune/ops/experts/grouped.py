"""Grouped matmul: consecutive runs of rows, each multiplied by its own expert's matrix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from glmtune.compat.torch import is_fake
from glmtune.core.batch import send
from glmtune.ops import matmul
from glmtune.ops.kernels import Draw, Kernel, Operation, Sizes


@dataclass(frozen=True)
class Block:
    """Consecutive experts that are computed together, and their rows among those that are sorted by expert."""

    first: int
    bounds: Sequence[int]
    """Where each expert's rows start, and where the last one's end."""
    device: torch.device

    @property
    def experts(self) -> slice:
        return slice(self.first, self.first + len(self.bounds) - 1)

    @property
    def busy(self) -> list[int]:
        """The experts that have rows."""
        return [expert for expert, (start, end) in enumerate(pairwise(self.bounds), self.first) if start < end]

    @property
    def rows(self) -> slice:
        return slice(self.bounds[0], self.bounds[-1])

    @property
    def runs(self) -> list[slice]:
        """Each expert's rows, counted from the block's first."""
        return [slice(start - self.bounds[0], end - self.bounds[0]) for start, end in pairwise(self.bounds)]

    @cached_property
    def offsets(self) -> Tensor:
        return send(np.array([run.stop for run in self.runs], dtype=np.int32), self.device)


GroupedMatmul = Callable[[Tensor, Tensor, Block], Tensor]


def grouped_matmul(left: Tensor, right: Tensor, block: Block) -> Tensor:
    """[rows, a] x [experts, a, b] gives [rows, b]; [a, rows] x [rows, b] gives [experts, a, b]. No gradients."""
    if len(block.bounds) > 2 and is_fake(left):  # A dry run for a GPU, which would take long to trace each expert.
        return left.new_empty(*[len(block.runs)] * (right.ndim == 2), len(left), right.shape[-1])
    widths = (*right.shape[1:], len(left)) if right.ndim == 2 else right.shape[1:]
    if len(block.bounds) == 2 or any(width % 8 for width in widths):  # The kernel needs rows of whole 16 bytes.
        return _by_expert(left, right, block)
    return GROUPED_MATMUL.run(left, right, block)


def _by_expert(left: Tensor, right: Tensor, block: Block) -> Tensor:
    if right.ndim == 2:
        parts = [(left[:, run] @ right[run])[None] for run in block.runs]
    else:
        parts = [
            matmul.linear_of_any_height(left[run], matrix.T) for run, matrix in zip(block.runs, right, strict=True)
        ]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _in_one_call(left: Tensor, right: Tensor, block: Block) -> Tensor:
    product = functional.grouped_mm(left, right, offs=block.offsets)
    # On a B200, the sum over an idle expert's no rows is left unwritten (pytorch/pytorch#172439).
    if right.ndim == 2 and (idle := [index for index, run in enumerate(block.runs) if run.start == run.stop]):
        product.index_fill_(0, send(np.array(idle, dtype=np.int64), product.device), 0)
    return product


def _trial(kernel: GroupedMatmul, draw: Draw, sizes: Sizes) -> list[Tensor]:
    """With every memory layout that the experts use, and an expert that has no rows."""
    rows, others, matrices = draw(37, 16), draw(37, 24), draw(3, 16, 24)
    block = Block(0, [0, 5, 5, 37], rows.device)
    return [kernel(rows, matrices, block), kernel(others, matrices.mT, block), kernel(rows.T, others, block)]


TORCH_GROUPED_MM: Kernel[GroupedMatmul] = Kernel("torch's grouped matmul", _in_one_call, "cuda", {torch.bfloat16: 2e-2})
GROUPED_MATMUL: Operation[GroupedMatmul] = Operation(_by_expert, _trial, [TORCH_GROUPED_MM])
