"""A delta rule in the planner's dry run. Tracing its loops would take minutes, so it only claims their memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from glmtune.ops.recurrent.rule import DeltaInputs


class Footprint(NamedTuple):
    """Bytes beyond the inputs, the outputs and their gradients."""

    kept: int
    forward: int
    backward: int


def claim(inputs: DeltaInputs, wanted: Sequence[int], footprint: Footprint) -> tuple[Tensor, Sequence[Tensor]]:
    """Allocate what a `DeltaRule` would, for as long, and compute nothing."""
    final = [inputs.value.new_empty(inputs.state_shape, dtype=torch.float32) for _ in wanted]
    return _Claim.apply(footprint, *inputs), final


class _Claim(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, footprint: Footprint, *inputs: Tensor) -> Tensor:
        value = DeltaInputs(*inputs).value
        ctx.footprint = footprint
        ctx.save_for_backward(value.new_empty(footprint.kept, dtype=torch.uint8), *inputs)
        output = value.new_empty(value.shape)
        value.new_empty(footprint.forward, dtype=torch.uint8)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        kept, *inputs = ctx.saved_tensors
        gradients = [each.new_empty(each.shape) for each in inputs]
        kept.new_empty(ctx.footprint.backward)
        return None, *gradients
