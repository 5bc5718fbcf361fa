"""The gated delta rule: its inputs, and the step for one token.

Each head has a [key size, value size] state S. With keys and queries scaled to unit length, a token does

    S = exp(decay) * S
    S = S + outer(key, beta * (value - key @ S))
    output = query @ S / sqrt(key size)
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from glmtune.core.batch import Segment

_NORM_EPSILON = 1e-6


class DeltaInputs(NamedTuple):
    query: Tensor
    """[tokens, key heads, key size]. A key head serves one or more neighbouring heads."""
    key: Tensor
    value: Tensor
    """[tokens, heads, value size]."""
    decay: Tensor
    """A logarithm, at most 0: [tokens, heads, 1] in a gated delta net, [tokens, heads, key size] in Kimi's form."""
    beta: Tensor
    """[tokens, heads, 1]."""

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.value.shape[1], self.key.shape[2], self.value.shape[2]


DeltaRule = Callable[
    [DeltaInputs, Sequence[Segment], Mapping[int, Tensor], Sequence[int]], tuple[Tensor, Sequence[Tensor]]
]
"""(inputs, segments, initial states by segment, wanted segments) -> (outputs, the wanted segments' final states).

A segment starts from its initial state, else from its parent's final one, else from zeros. Outputs are like the values.
The states that go in and out are float32, and are for caches: gradients need not pass through them.
"""


def unit_heads(query: Tensor, key: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """Normalize float32 [any, key heads, ..., size] queries and keys, and repeat them for the heads that they serve."""

    def unit(each: Tensor, length: float) -> Tensor:
        each = each * ((each.square().sum(dim=-1, keepdim=True) + _NORM_EPSILON).rsqrt() * length)
        # Not repeat_interleave: its backward pass adds in no fixed order on CUDA.
        return each.unsqueeze(2).expand(-1, -1, heads // each.shape[1], *each.shape[2:]).flatten(1, 2)

    return unit(query, query.shape[-1] ** -0.5), unit(key, 1)


@torch.no_grad()
def decode(inputs: DeltaInputs, states: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
    """Advance each of the states by one token, all at once. The given states are left as they are."""
    with torch.autocast(inputs.value.device.type, enabled=False):
        query, key, value, decay, beta = (each.float().unsqueeze(2) for each in inputs)
        query, key = unit_heads(query, key, value.shape[1])
        state = torch.stack(list(states)).mul_(decay.exp().mT)
        state.addcmul_(key.mT, beta * (value - key @ state))
        return (query @ state).squeeze(2).to(inputs.value.dtype), state.unbind()
