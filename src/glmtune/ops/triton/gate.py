"""SwiGLU by Liger's kernels, which take contiguous tensors."""

from liger_kernel.ops import swiglu
from torch import Tensor, contiguous_format


def gate(gate: Tensor, up: Tensor | None, gradient: Tensor | None) -> tuple[Tensor, ...]:
    if up is None and gradient is None:
        return (swiglu.swiglu_fused_gate_up_forward(gate.contiguous())[1],)
    if gradient is None:
        assert up is not None
        return (swiglu.swiglu_forward(gate.contiguous(), up.contiguous())[2],)
    if up is None:
        joined = swiglu.swiglu_fused_gate_up_backward(gate.contiguous(), gradient.contiguous(), in_place=False)
        return (joined.view(gate.shape),)
    # This one writes the gradients over its inputs, which others may still need.
    copies = (each.clone(memory_format=contiguous_format) for each in (gate, up))
    return swiglu.swiglu_backward(*copies, gradient.contiguous())
