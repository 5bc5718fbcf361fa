"""A causal depthwise convolution, followed by SiLU, in which a segment's first tokens see its ancestors' last ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from glmtune.core.batch import Segment, send


def causal_convolution(
    inputs: Tensor, weight: Tensor, segments: Sequence[Segment], initial: Mapping[int, Tensor], wanted: Sequence[int]
) -> tuple[Tensor, Sequence[Tensor]]:
    """Convolve [tokens, channels] inputs with a [channels, width] weight. Also return the `wanted` segments' tails.

    A tail is the last `width - 1` inputs up to a segment's end. A segment in `initial` follows that tail instead of its
    parent's.
    """
    reach = weight.shape[1] - 1
    # The table's rows are the inputs, the initial tails, and zeros for what comes before an example.
    table = torch.cat([inputs, *initial.values(), inputs.new_zeros(1, inputs.shape[1])])
    given = {index: len(inputs) + n * reach + np.arange(reach) for n, index in enumerate(initial)}
    windows: list[NDArray[np.int64]] = []
    tails: list[NDArray[np.int64]] = []
    end = 0
    for index, segment in enumerate(segments):
        inherited = np.full(reach, len(table) - 1) if segment.parent is None else tails[segment.parent]
        windows.append(np.concatenate([given.get(index, inherited), np.arange(end, end := end + segment.length)]))
        tails.append(windows[-1][segment.length :])

    def rows(parts: Sequence[NDArray[np.int64]]) -> Tensor:
        # Unlike index_select's, this backward pass adds up a row's copies in float32, and in a fixed order.
        return functional.embedding(send(np.concatenate(parts), inputs.device), table)

    owners = np.repeat(np.arange(len(segments)), [segment.length for segment in segments])
    places = send(np.arange(len(inputs)) + reach * owners, inputs.device)
    final = rows([tails[index] for index in wanted]).unflatten(0, (len(wanted), reach)).unbind() if wanted else ()
    return _Convolve.apply(rows(windows), weight.T.contiguous().float(), places), final


class _Convolve(torch.autograd.Function):
    """Slides [width, channels] taps along the rows in float32, and gives the results that start at `places`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, taps: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(rows, taps, places)
        return functional.silu(_slide(rows, taps), inplace=True).to(rows.dtype).index_select(0, places)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        rows, taps, places = ctx.saved_tensors
        sums = _slide(rows, taps)
        grad_sums = torch.zeros_like(sums).index_copy_(0, places, gradient.float())
        torch.ops.aten.silu_backward(grad_sums, sums, grad_input=grad_sums)
        grad_taps = None
        if ctx.needs_input_grad[1]:
            products = (torch.mul(grad_sums, shifted, out=sums) for shifted in _shifts(rows, len(taps)))
            grad_taps = torch.stack([each.sum(dim=0) for each in products])
        del sums
        grad_rows = torch.zeros_like(rows, dtype=torch.float32)
        for shifted, tap in zip(_shifts(grad_rows, len(taps)), taps.unbind(), strict=True):
            shifted.addcmul_(grad_sums, tap)
        return grad_rows.to(rows.dtype), grad_taps, None


def _slide(rows: Tensor, taps: Tensor) -> Tensor:
    (first, first_tap), *others = zip(_shifts(rows, len(taps)), taps.unbind(), strict=True)
    sums = first * first_tap
    for shifted, tap in others:
        sums.addcmul_(shifted, tap)
    return sums


def _shifts(rows: Tensor, width: int) -> list[Tensor]:
    return [rows[shift : len(rows) - width + 1 + shift] for shift in range(width)]
