"""The kernels that compute the delta rule, and the choice among them."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from glmtune.compat.torch import is_fake
from glmtune.core.batch import Segment
from glmtune.ops.kernels import Draw, Kernel, Operation, Sizes
from glmtune.ops.recurrent import flash
from glmtune.ops.recurrent.chunked import chunked_delta_rule
from glmtune.ops.recurrent.rule import DeltaInputs, DeltaRule, decode

# The third has one token, so most of what its child sees, and sends back, passes through its state.
_TREE = [Segment(70), Segment(20), Segment(1, parent=0), Segment(90, parent=0), Segment(9, parent=2)]


def _trial(rule: DeltaRule, draw: Draw, sizes: Sizes) -> list[Tensor]:
    """`sizes` is the shape of one token's key, value and decay."""
    tokens, (key, value, decay) = sum(segment.length for segment in _TREE), sizes
    drawn = [draw(tokens, *shape) for shape in (key, key, value, decay, (value[0], 1))]
    inputs = DeltaInputs(drawn[0], drawn[1], drawn[2], -functional.softplus(drawn[3].float()) / 16, drawn[4].sigmoid())
    output, final = rule(DeltaInputs(*(each.requires_grad_() for each in inputs)), _TREE, {}, [3, 4])
    gradients = torch.autograd.grad(output, inputs, draw(*output.shape))
    return [each.detach() for each in (output, *final, *gradients)]


FLASH: Kernel[DeltaRule] = Kernel(
    "flash-linear-attention", flash.flash_delta_rule, "cuda", {torch.bfloat16: 3e-2, torch.float16: 1e-2}, flash.suits
)
DELTA_RULE: Operation[DeltaRule] = Operation(chunked_delta_rule, _trial, [FLASH])


def delta_rule(
    inputs: DeltaInputs,
    segments: Sequence[Segment],
    initial: Mapping[int, Tensor],
    wanted: Sequence[int],
    device: torch.device,
) -> tuple[Tensor, Sequence[Tensor]]:
    """A `DeltaRule`, in the fastest form for these segments on `device`. In a dry run the tensors are elsewhere."""
    if len(initial) == len(inputs.value) and not torch.is_grad_enabled():  # Each has one token, after a cached state.
        output, final = decode(inputs, [initial[index] for index in range(len(segments))])
        return output, [final[index] for index in wanted]
    sizes = tuple(tuple(each.shape[1:]) for each in (inputs.key, inputs.value, inputs.decay))
    rule = DELTA_RULE.choose(device, inputs.value.dtype, sizes, check=not is_fake(inputs.value))
    return rule(inputs, segments, initial, wanted)
