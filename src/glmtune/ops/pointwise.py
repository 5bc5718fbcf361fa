"""RoPE, RMSNorm and SwiGLU, each with a backward pass that keeps less and copies less than autograd's would.

Without gradients they bypass `Function.apply`, whose overhead shows in decoding.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Pairs = Callable[[Tensor], tuple[Tensor, ...]]
"""Two views of the last dimension: the first and the second of each pair that is rotated together."""


@dataclass(frozen=True)
class Rotation:
    """A rotary position embedding, ready to apply to heads."""

    cos: Tensor
    """One for each value of a head: 1 for those that are not rotated."""
    sin: Tensor
    """One for each rotated pair."""
    pairs: Pairs

    def __call__(self, heads: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return _rotated(heads, self.cos, self.sin, self.pairs, 1)
        return _Rotate.apply(heads, self.cos, self.sin, self.pairs)


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if hidden.is_cuda and hidden.dtype == weight.dtype:  # Only here does torch have a kernel for it.
        with torch.autocast("cuda", enabled=False):
            return functional.rms_norm(hidden, weight.shape, weight, epsilon)
    return _RmsNorm.apply(hidden, weight, epsilon) if torch.is_grad_enabled() else _normed(hidden, weight, epsilon)[0]


def gated_silu(gate: Tensor, up: Tensor) -> Tensor:
    return _GatedSilu.apply(gate, up) if torch.is_grad_enabled() else functional.silu(gate).mul_(up)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor, pairs: Pairs) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.pairs = pairs
        return _rotated(heads, cos, sin, pairs, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(gradient, cos, sin, ctx.pairs, -1), None, None, None


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, pairs: Pairs, direction: int) -> Tensor:
    rotated = heads * cos
    (first, second), (new_first, new_second) = pairs(heads), pairs(rotated)
    new_first.addcmul_(second, sin, value=-direction)
    new_second.addcmul_(first, sin, value=direction)
    return rotated if rotated.dtype == heads.dtype else rotated.to(heads.dtype)


def _normed(hidden: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The result of RMSNorm, and the factor that scaled each token."""
    normed = hidden.float().square()
    factor = normed.mean(dim=-1, keepdim=True).add_(epsilon).rsqrt_()
    normed.copy_(hidden).mul_(factor).mul_(weight)
    return normed if hidden.dtype == normed.dtype else normed.to(hidden.dtype), factor


class _RmsNorm(torch.autograd.Function):
    """RMSNorm computed in float32, whatever the dtypes."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        normed, factor = _normed(hidden, weight, epsilon)
        ctx.save_for_backward(hidden, weight, factor)
        return normed

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, factor = ctx.saved_tensors
        scaled = gradient * factor
        terms = scaled * hidden
        grad_weight = terms.flatten(0, -2).sum(dim=0) if ctx.needs_input_grad[1] else None
        along_hidden = terms.mul_(weight).mean(dim=-1, keepdim=True).mul_(factor.square())
        return scaled.mul_(weight).addcmul_(hidden, along_hidden, value=-1), grad_weight, None


class _GatedSilu(torch.autograd.Function):
    """SwiGLU that recomputes the activated gate, which is a seventh of all that a layer would keep."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(gradient, gate).mul_(up), functional.silu(gate).mul_(gradient)
