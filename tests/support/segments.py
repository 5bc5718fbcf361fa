"""Any forest of segments, and the check that an attention gives what one dense mask does."""

import torch
from hypothesis import strategies as st

from glmtune.core.batch import Segment

from support.plain import DenseAttention

_TOLERANCES = {
    torch.float32: {"atol": 1e-5, "rtol": 1e-4},
    torch.float16: {"atol": 5e-3, "rtol": 5e-3},
    torch.bfloat16: {"atol": 4e-2, "rtol": 4e-2},
}


@st.composite
def forests(draw, causal=st.booleans()):  # noqa: B008
    count = draw(st.integers(1, 5))
    parents = [draw(st.none() | st.integers(0, index - 1)) if index else None for index in range(count)]
    return [Segment(draw(st.integers(1, 9)), draw(causal), parent) for parent in parents]


def check_against_dense(
    attention,
    segments,
    prefix_length,
    groups,
    device="cpu",
    dtype=torch.float32,
    value_size=8,
    has_sinks=False,
    **options,
):
    torch.manual_seed(0)
    tokens = sum(segment.length for segment in segments)
    lengths = [tokens, prefix_length] if prefix_length else [tokens]
    shapes = [(4, tokens, 8), *((groups, n, size) for n in lengths for size in (8, value_size)), *[(4,)] * has_sinks]
    inputs = [torch.randn(shape, device=device, dtype=dtype).float().requires_grad_() for shape in shapes]
    prefix = [tuple(inputs[3:5])] if prefix_length else []
    options |= {"sinks": inputs[-1]} if has_sinks else {}
    ours = attention(segments, prefix)(0, *(each.to(dtype) for each in inputs[:3]), **options).float()
    plain = DenseAttention(segments, prefix)(0, *inputs[:3], **options)
    torch.testing.assert_close(ours, plain, **_TOLERANCES[dtype])
    upstream = torch.randn_like(plain)
    gradients = [torch.autograd.grad(output, inputs, upstream) for output in (ours, plain)]
    torch.testing.assert_close(*gradients, **_TOLERANCES[dtype])
