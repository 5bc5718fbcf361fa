"""RoPE, RMSNorm and SwiGLU, each with a backward pass that keeps less and copies less than autograd's would.

Without gradients they bypass `Function.apply`, whose overhead shows in decoding.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from glmtune.ops.kernels import Draw, Kernel, Operation, Sizes
from glmtune.ops.triton.registration import ANY_PRECISION, triton_kernel

# Liger gives a row to each program, and its launch costs more than the two small operations that it replaces.
_GATE_WIDTHS, _FEWEST_GATED = range(512, 2**16 + 1), 2**18

Norm = Callable[[Tensor, Tensor, float], Tensor]
Rotate = Callable[[Tensor, Tensor, Tensor, int, int], Tensor]
Gate = Callable[[Tensor, Tensor | None, Tensor | None], tuple[Tensor, ...]]
"""Takes the gate and the up projection, or both as the halves of the first. With a gradient, it gives theirs."""


@dataclass(frozen=True)
class Rotation:
    """A rotary position embedding, ready to apply to [tokens, heads, head size]."""

    cos: Tensor
    """[tokens, 1, head size]: 1 for the values at a head's end that are not rotated."""
    sin: Tensor
    """[tokens, 1, rotated pairs]"""
    distance: int
    """How far apart the two values of a pair are: 1 for neighbours, or half a head for Llama."""

    def __call__(self, heads: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return ROTATE.run(heads, self.cos, self.sin, self.distance, 1)
        return _Rotate.apply(heads, self.cos, self.sin, self.distance)


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if NORM.may_have_kernel(hidden, weight) and hidden.dtype == weight.dtype:
        return NORM.choose(hidden.device, hidden.dtype)(hidden, weight, epsilon)
    return _plain_norm(hidden, weight, epsilon)


def gated_silu(gate: Tensor, up: Tensor) -> Tensor:
    return _GatedSilu.apply(gate, up) if torch.is_grad_enabled() else _gate(gate, up, None)[0]


def gated_silu_of_halves(projected: Tensor) -> Tensor:
    """`gated_silu` of a fused projection, whose gradient is then made in one piece."""
    if torch.compiler.is_compiling():  # It cannot trace an operation into half of a tensor.
        return gated_silu(*projected.chunk(2, dim=-1))
    return _GatedSilu.apply(projected, None) if torch.is_grad_enabled() else _gate(projected, None, None)[0]


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor, distance: int) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.distance = distance
        return ROTATE.run(heads, cos, sin, distance, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        return ROTATE.run(gradient, cos, sin, ctx.distance, -1), None, None, None


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, distance: int, direction: int) -> Tensor:
    rotated, turning, sin = heads * cos, 2 * sin.shape[-1], sin.unflatten(-1, (-1, distance))
    old, new = (each[..., :turning].unflatten(-1, (-1, 2, distance)) for each in (heads, rotated))
    new.select(-2, 0).addcmul_(old.select(-2, 1), sin, value=-direction)
    new.select(-2, 1).addcmul_(old.select(-2, 0), sin, value=direction)
    return rotated if rotated.dtype == heads.dtype else rotated.to(heads.dtype)


def _plain_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return _RmsNorm.apply(hidden, weight, epsilon) if torch.is_grad_enabled() else _normed(hidden, weight, epsilon)[0]


def _torchs_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        return functional.rms_norm(hidden, weight.shape, weight, epsilon)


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
    def forward(ctx: Any, gate: Tensor, up: Tensor | None) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _gate(gate, up, None)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        gate, up = ctx.saved_tensors
        gradients = _gate(gate, up, gradient)
        return gradients[0], None if up is None else gradients[1]


def _gate(gate: Tensor, up: Tensor | None, gradient: Tensor | None) -> tuple[Tensor, ...]:
    # The kernel would copy other operands, which the memory estimate does not count.
    is_worth_it = GATE.may_have_kernel(gate) and gate.numel() >= _FEWEST_GATED and gate.is_contiguous()
    if is_worth_it and all(
        each is None or (each.dtype == gate.dtype and each.is_contiguous()) for each in (up, gradient)
    ):
        return GATE.run(gate, up, gradient, sizes=((gate.shape[-1] // (2 if up is None else 1),),))
    return _plain_gate(gate, up, gradient)


def _plain_gate(given: Tensor, other: Tensor | None, gradient: Tensor | None) -> tuple[Tensor, ...]:
    gate, up = given.chunk(2, dim=-1) if other is None else (given, other)
    if gradient is None:
        return (functional.silu(gate).mul_(up),)
    if other is not None:
        return torch.ops.aten.silu_backward(gradient, gate).mul_(up), functional.silu(gate).mul_(gradient)
    for_gate, for_up = (joined := torch.empty_like(given)).chunk(2, dim=-1)
    torch.ops.aten.silu_backward.grad_input(gradient, gate, grad_input=for_gate).mul_(up)
    torch.ops.aten.silu.out(gate, out=for_up).mul_(gradient)
    return (joined,)


def _norm_trial(form: Norm, draw: Draw, sizes: Sizes) -> list[Tensor]:
    inputs = draw(5, 3, 72).requires_grad_(), draw(72).requires_grad_()
    output = form(*inputs, 0.1)
    return [output.detach(), *torch.autograd.grad(output, inputs, draw(*output.shape))]


def _rotation_trial(form: Rotate, draw: Draw, sizes: Sizes) -> list[Tensor]:
    """Llama's halves going forward, and GLM's neighbours in half of a head going back."""
    heads, cos = draw(3, 5, 48).transpose(0, 1), draw(5, 1, 48)
    return [form(heads, cos, draw(5, 1, 24), 24, 1), form(heads.contiguous(), cos, draw(5, 1, 12), 1, -1)]


def _gate_trial(form: Gate, draw: Draw, sizes: Sizes) -> list[Tensor]:
    """`sizes` holds the width. The inputs are compared too, since they must be left as they were."""
    [(width,)] = sizes
    gate, up, joined, gradient = draw(3, width), draw(3, width), draw(3, 2 * width), draw(3, width)
    calls = (gate, up, None), (gate, up, gradient), (joined, None, None), (joined, None, gradient)
    return [*(result for each in calls for result in form(*each)), gate, up, joined]


NORM: Operation[Norm] = Operation(
    _plain_norm, _norm_trial, [Kernel("torch's RMSNorm", _torchs_norm, "cuda", ANY_PRECISION)]
)
ROTATE: Operation[Rotate] = Operation(_rotated, _rotation_trial, [triton_kernel("The rotary kernel", "rotary.rotate")])
GATE: Operation[Gate] = Operation(
    _plain_gate,
    _gate_trial,
    [
        triton_kernel(
            "Liger's SwiGLU", "gate.gate", suits=lambda sizes: sizes[0][0] in _GATE_WIDTHS, package="liger_kernel"
        )
    ],
)
