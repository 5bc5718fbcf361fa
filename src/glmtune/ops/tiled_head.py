"""Log-probabilities and their gradient from one reading of a frozen head, a tile of the vocabulary at a time.

A log-probability's gradient is the target's row of the head less the mean row under the softmax. That mean is summed
as flash attention sums its values: with a running maximum, so that no tile is needed twice.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from glmtune.compat.torch import is_fake
from glmtune.ops import matmul
from glmtune.ops.chunked_head import Backward, ChunkedHead, Weights, plain_backward, weights_for

_MOST_TARGETS = 1024


class TiledMatrix(Protocol):
    shape: torch.Size
    dtype: torch.dtype

    def tiles(self) -> Iterator[tuple[slice, Tensor]]: ...

    def lookup(self, ids: Tensor) -> Tensor: ...


@dataclass(frozen=True, kw_only=True)
class TiledHead(ChunkedHead):
    """A head whose logits are `scale * (matrix @ hidden + bias)`, softly capped. With a cap it cannot smooth labels."""

    matrix: TiledMatrix
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None
    trained_rows: tuple[Tensor, Tensor] | None = None
    """Token ids, and the trainable rows that take the place of the matrix's for them."""

    @torch.no_grad()
    def logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return self._combined(hidden, targets, self._summed(hidden, targets, with_rows=False))

    def backward(
        self, hidden: Tensor, targets: Tensor, weights: Weights, backward: Backward = plain_backward
    ) -> Tensor:
        rows = hidden.detach()
        with torch.no_grad():
            sums = self._summed(rows, targets, with_rows=hidden.requires_grad)
        leaves = [sums.others, sums.target, *[rows] * bool(self.trained_rows or self.label_smoothing)]
        for leaf in leaves:
            leaf.requires_grad_()
        logprobs = self._combined(rows, targets, sums)
        backward(logprobs, weights_for(weights, logprobs).to(logprobs.dtype), leaves)
        if hidden.requires_grad:
            gradient = self._gradient(sums, targets, rows.grad).to(hidden.dtype)
            del sums, rows, leaves  # Or they would last through the body's backward pass.
            logprobs = logprobs.detach()
            backward(hidden, gradient, [])
        return logprobs.detach()

    def _summed(self, hidden: Tensor, targets: Tensor, with_rows: bool) -> "_Sums":
        hidden, (vocabulary, width) = hidden.to(self.matrix.dtype), self.matrix.shape
        sums = _Sums(hidden, width * with_rows)
        mask = None
        if self.trained_rows:
            mask = sums.row_total.new_zeros(vocabulary).index_fill_(0, self.trained_rows[0], -torch.inf)
        chunk = self.chunks if isinstance(self.chunks, int) else max(self.chunks)
        for columns, tile in self.matrix.tiles():
            step = min(max(chunk * vocabulary // len(tile), 1), _MOST_TARGETS)
            for start in range(0, len(hidden), step):
                rows = slice(start, start + step)
                self._add_tile(sums, rows, hidden[rows], targets[rows], columns, tile, mask)
                if is_fake(hidden):  # A dry run: the rest would need the same memory, and long to trace.
                    return sums.finished()
            if self.label_smoothing:
                sums.row_total += (tile if mask is None else tile[mask[columns] == 0]).sum(0, dtype=torch.float32)
        return sums.finished()

    def _add_tile(
        self,
        sums: "_Sums",
        rows: slice,
        hidden: Tensor,
        targets: Tensor,
        columns: slice,
        tile: Tensor,
        mask: Tensor | None,
    ) -> None:
        logits = self._shaped(matmul.linear(hidden, tile, None if self.bias is None else self.bias[columns]).float())
        slopes = self._cap_slopes(logits) if sums.mean_row.numel() else None
        # The target is kept apart. Where it is nearly certain, its share would cancel the gradient's digits.
        places = (targets - columns.start).clamp_(0, len(tile) - 1)[:, None]
        inside, found = places == targets[:, None] - columns.start, logits.gather(1, places)
        sums.target[rows] = found.where(inside, sums.target[rows, None])[:, 0]
        logits.scatter_(1, places, found.masked_fill_(inside, -torch.inf))
        if mask is not None:
            logits += mask[columns]
        peak = torch.maximum(sums.peak[rows], logits.amax(dim=1))
        decay, shares = (sums.peak[rows] - peak).exp_(), logits.sub_(peak[:, None]).exp_()
        sums.peak[rows], sums.mass[rows] = peak, sums.mass[rows] * decay + shares.sum(dim=1)
        if sums.mean_row.numel():
            total, shares = sums.mean_row[rows].mul_(decay[:, None]), shares if slopes is None else shares.mul_(slopes)
            if tile.dtype == torch.float32:
                matmul.add_input_gradient(total, shares, tile, first=False)
            else:
                total += shares.to(tile.dtype) @ tile

    def _combined(self, hidden: Tensor, targets: Tensor, sums: "_Sums") -> Tensor:
        """The log-probabilities, differentiable by the sums, the trained rows, and `hidden` where that is read here."""
        picked, terms = sums.target, [sums.others[:, None], sums.target[:, None]]
        total, frozen_bias = torch.zeros_like(picked), self.bias
        if self.trained_rows:
            ids, weight = self.trained_rows
            dtype, bias = self.matrix.dtype, None if self.bias is None else self.bias[ids]
            own = self._shaped(functional.linear(hidden.to(dtype), weight.to(dtype), bias).float())
            is_own = targets[:, None] == ids
            has_own = is_own.any(dim=1)
            terms = [terms[0], sums.target.masked_fill(has_own, -torch.inf)[:, None], own]
            picked = torch.where(has_own, own.where(is_own, 0).sum(dim=1), picked)
            total, frozen_bias = own.sum(dim=1), None if self.bias is None else self.bias.index_fill(0, ids, 0)
        if smoothing := self.label_smoothing:
            offset = 0 if frozen_bias is None else frozen_bias.sum(dtype=torch.float32)
            total = total + self.scale * (hidden.float() @ sums.row_total + offset)
            picked = (1 - smoothing) * picked + smoothing * total / self.matrix.shape[0]
        return picked - torch.cat(terms, dim=1).logsumexp(dim=1)

    @torch.no_grad()
    def _gradient(self, sums: "_Sums", targets: Tensor, direct: Tensor | None) -> Tensor:
        """The hidden states' gradient, in the memory of `sums.mean_row`."""
        assert sums.others.grad is not None and sums.target.grad is not None
        gradient = sums.mean_row.mul_((self.scale * sums.others.grad / sums.mass)[:, None])
        slopes = self._cap_slopes(sums.target)
        by_target = self.scale * sums.target.grad * (1 if slopes is None else slopes)
        for start in range(0, len(targets), _MOST_TARGETS):
            rows = slice(start, start + _MOST_TARGETS)
            gradient[rows].addcmul_(self.matrix.lookup(targets[rows]), by_target[rows, None])
        return gradient if direct is None else gradient.add_(direct)

    def _shaped(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits

    def _cap_slopes(self, capped: Tensor) -> Tensor | None:
        return (capped / self.cap).square_().neg_().add_(1) if self.cap else None


class _Sums:
    """For each target, what has been summed over the frozen rows of all the other tokens, in float32."""

    def __init__(self, hidden: Tensor, width: int) -> None:
        count = len(hidden)
        self.peak = hidden.new_full((count,), torch.finfo(torch.float32).min, dtype=torch.float32)
        self.mass, self.target = torch.zeros_like(self.peak), torch.zeros_like(self.peak)
        """The sum of exp(logit - peak), and the target's own logit."""
        self.mean_row = self.peak.new_zeros(count, width)
        """The rows, weighted as in `mass` and not yet divided by it."""
        self.row_total = self.peak.new_zeros(hidden.shape[1])

    def finished(self) -> "_Sums":
        self.others = self.peak + self.mass.log()
        return self
