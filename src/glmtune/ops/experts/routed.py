"""The routed experts of a mixture, with their LoRA updates, as one operation.

Tokens are sorted by expert, and a block of experts is computed at a time. Only the first projection's output is kept
for the backward pass, and no dequantized weight outlives its block. An expert without tokens costs nothing, and
gets a zero gradient, so every rank has a gradient for every weight.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor

from glmtune.compat.torch import is_fake
from glmtune.ops.experts.grouped import Block, grouped_matmul

# On a CPU one expert at a time stays in the cache. A GPU needs few, large calls.
_GPU_BLOCK_ELEMENTS = 2**27
_BUSIEST_OVER_MEAN = 3
"""A dry run knows no routing, so it takes the busiest block to have this many times the mean number of tokens."""

Activation = Callable[[Tensor], Tensor]


class PackedWeights(Protocol):
    def matrices(self, experts: slice, needed: Sequence[int], spent: Tensor | None) -> Tensor:
        """Dequantize some experts' weights, as [experts, out, in]. Only the `needed` ones must have their values.

        `spent` is an earlier result, whose memory may be used again.
        """

    def expect(self, experts: Sequence[int]) -> None:
        """Say which experts will be needed, so that streamed ones are fetched meanwhile."""


@dataclass(frozen=True)
class Projection:
    """One linear map of all the experts. The LoRA factors have the layout of peft's files."""

    weight: Tensor | PackedWeights  # [experts, out, in]
    bias: Tensor | None = None  # [experts, out]
    lora_a: Tensor | None = None  # [experts x rank, in]
    lora_b: Tensor | None = None  # [out, rank x experts]
    lora_scale: float = 1.0
    transposed: bool = False
    """Whether a plain `weight` is [experts, in, out]."""

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.weight if isinstance(self.weight, Tensor) else None, self.bias, self.lora_a, self.lora_b


@dataclass(frozen=True)
class Experts:
    count: int
    first: Projection
    activation: Activation
    second: Projection
    per_block: int = 1

    def __call__(self, hidden: Tensor, choices: Tensor, gates: Tensor) -> Tensor:
        """Sum the outputs of each token's chosen experts, times their gates. Both of those are [tokens, chosen]."""
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
        tensors = *self.first.tensors, *self.second.tensors
        with torch.autocast(device, enabled=False):
            output = _Routed.apply(self, torch.is_grad_enabled(), choices, hidden.to(dtype), gates, *tensors)
        return output.to(hidden.dtype)


def experts_per_block(device: torch.device, elements_each: int) -> int:
    return max(_GPU_BLOCK_ELEMENTS // elements_each, 1) if device.type == "cuda" else 1


class _Routed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, experts: Experts, keeps: bool, choices: Tensor, hidden: Tensor, gates: Tensor, *tensors: Tensor | None
    ) -> Tensor:
        order, blocks = choices.flatten().argsort(stable=True), _blocks(choices, experts)
        tokens, row_gates = order // choices.shape[1], gates.flatten()[order, None].to(hidden.dtype)
        first, second = (_Pass(each, experts.count, hidden.dtype) for each in (experts.first, experts.second))
        _expect(blocks, experts.first, experts.second)
        output, inner = torch.zeros_like(hidden, dtype=torch.float32), None
        for block in blocks:
            projected = first.forward(hidden.index_select(0, tokens[block.rows]), block)
            if keeps and any(ctx.needs_input_grad):
                inner = projected.new_empty(len(order), projected.shape[1]) if inner is None else inner
                inner[block.rows] = projected
            result = second.forward(experts.activation(projected), block).mul_(row_gates[block.rows])
            _add_rows(output, tokens[block.rows], result)
        ctx.experts, ctx.blocks = experts, blocks
        ctx.save_for_backward(hidden, gates, order, inner, *tensors)
        return output.to(hidden.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, gates, order, inner, *tensors = ctx.saved_tensors
        experts, needs = ctx.experts, ctx.needs_input_grad[5:]
        first = _Pass(_with_tensors(experts.first, tensors[:4]), experts.count, hidden.dtype, needs[:4])
        second = _Pass(_with_tensors(experts.second, tensors[4:]), experts.count, hidden.dtype, needs[4:])
        tokens, row_gates = order // gates.shape[1], gates.flatten()[order, None].to(hidden.dtype)
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_gates = gates.new_zeros(gates.numel())
        _expect(ctx.blocks, experts.second, experts.first)
        for block in ctx.blocks:
            rows, gate = tokens[block.rows], row_gates[block.rows]
            with torch.enable_grad():
                activated = experts.activation(projected := inner[block.rows].detach().requires_grad_())
            # The gate is moved to the second projection's input, so that its output need not be kept.
            grad_output = gradient.index_select(0, rows)
            grad_activated = second.backward(activated * gate if second.is_trained else None, grad_output, block, gate)
            by_gate = (grad_activated * activated).sum(dim=1, dtype=torch.float32)
            if (bias := second.bias_of_rows(block)) is not None:
                by_gate += (grad_output * bias).sum(dim=1, dtype=torch.float32)
            grad_gates[order[block.rows]] = by_gate.to(gates.dtype)
            [grad_projected] = torch.autograd.grad(activated, projected, grad_activated.mul_(gate))
            inputs = hidden.index_select(0, rows) if first.is_trained else None
            _add_rows(grad_hidden, rows, first.backward(inputs, grad_projected, block))
        inputs_gradients = grad_hidden.to(hidden.dtype), grad_gates.view_as(gates)
        return None, None, None, *inputs_gradients, *first.gradients(), *second.gradients()


class _Pass:
    """Computes one projection, block by block, in one forward or backward pass."""

    def __init__(self, projection: Projection, count: int, dtype: torch.dtype, needs: Sequence[bool] = ()) -> None:
        self._projection, self._dtype, self.is_trained = projection, dtype, any(needs)
        self._a = self._b = None
        self._spent: Tensor | None = None
        if projection.lora_a is not None and projection.lora_b is not None:
            self._a = projection.lora_a.unflatten(0, (count, -1))  # [experts, rank, in]
            self._b = projection.lora_b.unflatten(1, (-1, count)).permute(2, 1, 0)  # [experts, rank, out]
        self._grad_weight, self._grad_bias, self._grad_a, self._grad_b = (
            like.new_zeros(like.shape, dtype=torch.float32) if needed and like is not None else None
            for like, needed in zip((*projection.tensors[:2], self._a, self._b), needs or [False] * 4, strict=True)
        )

    def forward(self, input: Tensor, block: Block) -> Tensor:
        output = grouped_matmul(input, self._matrices(block).mT, block)
        if factors := self._factors(block):
            _add_matmul(output, grouped_matmul(input, factors[0].mT, block), factors[1], block)
        bias = self.bias_of_rows(block)
        return output if bias is None else output.add_(bias)

    def backward(self, input: Tensor | None, gradient: Tensor, block: Block, gate: Tensor | None = None) -> Tensor:
        """Store the block's weight gradients, for which `input` is needed, and return the input's gradient."""
        own, grad_input = block.experts, grouped_matmul(gradient, self._matrices(block), block)
        if factors := self._factors(block):
            grad_narrow = grouped_matmul(gradient, factors[1].mT, block)
            _add_matmul(grad_input, grad_narrow, factors[0], block)
            if input is not None and self._grad_a is not None and self._grad_b is not None:
                self._grad_a[own] = grouped_matmul(grad_narrow.T, input, block)
                self._grad_b[own] = grouped_matmul(grouped_matmul(input, factors[0].mT, block).T, gradient, block)
        if input is not None and self._grad_weight is not None:
            left, right = (input, gradient) if self._projection.transposed else (gradient, input)
            self._grad_weight[own] = grouped_matmul(left.T, right, block)
        if self._grad_bias is not None:
            gated = gradient if gate is None else gradient * gate
            self._grad_bias[own] = torch.stack([gated[run].sum(dim=0, dtype=torch.float32) for run in block.runs])
        return grad_input

    def gradients(self) -> tuple[Tensor | None, ...]:
        """In the order and the layouts of `Projection.tensors`."""
        if self._grad_a is None or self._grad_b is None:
            return self._grad_weight, self._grad_bias, None, None
        grad_b = self._grad_b.mul_(self._projection.lora_scale).permute(2, 1, 0).flatten(1)
        return self._grad_weight, self._grad_bias, self._grad_a.flatten(0, 1), grad_b

    def bias_of_rows(self, block: Block) -> Tensor | None:
        if (bias := self._projection.bias) is None:
            return None
        own = bias[block.experts].to(self._dtype)
        if len(own) == 1:
            return own
        rows = torch.arange(block.runs[-1].stop, dtype=torch.int32, device=own.device)
        return own[torch.searchsorted(block.offsets, rows, right=True)]

    def _factors(self, block: Block) -> tuple[Tensor, Tensor] | None:
        """The block's A, and its B with the scale. Decoding uses few experts, so the others are not converted."""
        if self._a is None or self._b is None:
            return None
        scaled = self._b[block.experts].contiguous() * self._projection.lora_scale
        return self._a[block.experts].to(self._dtype), scaled.to(self._dtype)

    def _matrices(self, block: Block) -> Tensor:
        weight = self._projection.weight
        if not isinstance(weight, Tensor):
            matrices = weight.matrices(block.experts, block.busy, self._spent)
            self._spent = matrices if matrices.is_cpu and len(matrices) == 1 else None  # New pages are slow there.
            return matrices.to(self._dtype)
        own = weight[block.experts].to(self._dtype)
        return own.mT if self._projection.transposed else own


def _expect(blocks: Sequence[Block], *projections: Projection) -> None:
    packed = [each.weight for each in projections if not isinstance(each.weight, Tensor)]
    for block in blocks:
        for weight in packed:
            weight.expect(block.busy)


def _with_tensors(projection: Projection, saved: Sequence[Any]) -> Projection:
    """Use the saved tensors, which FSDP and ZeRO have gathered again for the backward pass."""
    weight = projection.weight if saved[0] is None else saved[0]
    return replace(projection, weight=weight, bias=saved[1], lora_a=saved[2], lora_b=saved[3])


def _blocks(choices: Tensor, experts: Experts) -> list[Block]:
    """The blocks that have tokens. Reading the counts makes the host wait for a GPU, once in each layer."""
    size = min(experts.per_block, experts.count)
    if is_fake(choices):
        rows = min(
            _BUSIEST_OVER_MEAN * choices.numel() * size // experts.count + 1, len(choices) * size, choices.numel()
        )
        return [Block(0, [rows * index // size for index in range(size + 1)], choices.device)]
    bounds = [0, *accumulate(torch.bincount(choices.flatten(), minlength=experts.count).tolist())]
    blocks = []
    for first in range(0, experts.count, size):
        span = range(first, min(first + size, experts.count))
        busy = [expert for expert in span if bounds[expert] < bounds[expert + 1]]
        # A block's weights are dequantized or cast together, which is wasted if most are idle, as in decoding.
        ends = [(first, span.stop)] if 2 * len(busy) >= len(span) else [(expert, expert + 1) for expert in busy]
        blocks += [Block(start, bounds[start : stop + 1], choices.device) for start, stop in ends]
    return blocks


def _add_matmul(total: Tensor, left: Tensor, right: Tensor, block: Block) -> None:
    if len(right) == 1:
        total.addmm_(left, right[0])
    else:
        total += grouped_matmul(left, right, block)


def _add_rows(total: Tensor, rows: Tensor, values: Tensor) -> None:
    if total.is_cuda:  # There, index_add_ sums a token's experts in no fixed order.
        total.index_put_((rows,), values.float(), accumulate=True)
    else:
        total.index_add_(0, rows, values.float())
