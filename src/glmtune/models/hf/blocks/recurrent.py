"""Run transformers' gated delta net and Kimi delta attention over the segment tree.

A block projects its input, convolves the queries, keys and values, applies the delta rule, and normalizes and gates the
result. Models differ in how they arrange the projections, and a block is known by the names of its parts.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from glmtune.models.forwards import replace_forward
from glmtune.models.hf.support import RECURRENT, Unsupported
from glmtune.ops.attention.segments import SegmentAttention
from glmtune.ops.pointwise import gated_silu, rms_norm
from glmtune.ops.recurrent.convolution import causal_convolution
from glmtune.ops.recurrent.registry import delta_rule
from glmtune.ops.recurrent.rule import DeltaInputs

_SILU = ("silu", "swish")


class _Projected(NamedTuple):
    """Each is [1, tokens, ...]."""

    mixed: Tensor
    """The queries, keys and values side by side, before the convolution."""
    decay: Tensor
    beta: Tensor
    gate: Tensor


class _Arrangement(NamedTuple):
    parts: set[str]
    """The children that `project` calls."""
    project: Callable[[Any, Tensor], _Projected]
    norm: str
    output: str


def find_recurrent(layers: Sequence[nn.Module], config: Any) -> dict[int, nn.Module]:
    """The recurrent block of each layer that has one in place of attention, by the layer's number."""
    found = {}
    for index, kind in enumerate(getattr(config, "layer_types", None) or ()):
        if kind == "linear_attention":
            blocks = [block for block in layers[index].children() if _arrangement(block)]
            if len(blocks) != 1:
                raise Unsupported(RECURRENT)
            if blocks[0].activation not in _SILU:
                raise Unsupported(f"recurrent layers whose convolution ends in {blocks[0].activation}, not in SiLU")
            found[index] = blocks[0]
    return found


def use_delta_rule(block: Any, device: torch.device) -> None:
    """`device` is the one to choose a kernel for."""
    arrangement = _arrangement(block)
    assert arrangement

    def forward(block: Any, hidden_states: Tensor, *, segment_attention: SegmentAttention, **_: Any) -> Tensor:
        mixed, decay, beta, gate = (each.squeeze(0) for each in arrangement.project(block, hidden_states))
        outputs = _recur(block, mixed, decay, beta, segment_attention, device)
        del mixed
        gated = getattr(block, arrangement.norm)(outputs, gate.reshape(outputs.shape))
        return getattr(block, arrangement.output)(gated.flatten(1)[None])

    replace_forward(block, forward)
    replace_forward(block.conv1d, _convolve)  # Called as a module, so that ZeRO 3 gathers its weight.
    if getattr(norm := getattr(block, arrangement.norm), "activation", None) in (*_SILU, "sigmoid"):
        replace_forward(norm, _gated_norm)


def state_bytes(block: Any, dtype: torch.dtype) -> int:
    """What a sequence's cache holds for a block, at any length: a float32 state, and a convolution tail in `dtype`."""
    _, key_size, heads, value_size = _sizes(block)
    return 4 * heads * key_size * value_size + (block.conv_kernel_size - 1) * block.conv_dim * dtype.itemsize


def _sizes(block: Any) -> tuple[int, int, int, int]:
    """The keys' heads and size, then the values'."""
    if hasattr(block, "num_v_heads"):
        return block.num_k_heads, block.head_k_dim, block.num_v_heads, block.head_v_dim
    return block.num_heads, block.head_dim, block.num_heads, block.head_dim


@torch.compiler.disable  # type: ignore[untyped-decorator]  # It differs with every micro-batch's segments.
def _recur(
    block: Any, mixed: Tensor, decay: Tensor, beta: Tensor, attention: SegmentAttention, device: torch.device
) -> Tensor:
    segments, paths, layer = attention.segments, attention.paths, block.layer_idx
    if not all(segment.causal for segment in segments):
        raise ValueError("A recurrent layer cannot read a bidirectional segment.")
    cached = {index: entry for index, path in enumerate(paths) if (entry := path.states.get(layer))}
    wanted = range(len(paths))
    mixed, tails = block.conv1d(mixed, segments, {index: tail for index, (tail, _) in cached.items()}, wanted)
    key_heads, key_size, heads, value_size = _sizes(block)
    query, key, value = mixed.split([key_heads * key_size] * 2 + [heads * value_size], dim=1)
    by_head = zip((query, key, value, decay, beta), (key_heads, key_heads, heads, heads, heads), strict=True)
    inputs = DeltaInputs(*(each.reshape(len(each), count, -1) for each, count in by_head))
    initial = {index: state for index, (_, state) in cached.items()}
    outputs, states = delta_rule(inputs, segments, initial, wanted, device)
    for path, tail, state in zip(paths, tails, states, strict=True):
        path.states[layer] = tail, state
    return outputs


def _convolve(module: Any, mixed: Tensor, *tree: Any) -> tuple[Tensor, Sequence[Tensor]]:
    return causal_convolution(mixed, module.weight.squeeze(1), *tree)


def _gated_norm(module: Any, hidden: Tensor, gate: Tensor) -> Tensor:
    """The stock pass keeps five float32 copies of its input."""
    normed = rms_norm(hidden, module.weight, module.variance_epsilon)
    return gated_silu(gate, normed) if module.activation in _SILU else normed * gate.sigmoid()


def _head_decay(block: Any, step: Tensor) -> Tensor:
    return -block.A_log.float().exp() * functional.softplus(step.float() + block.dt_bias)


def _interleaved(block: Any, hidden: Tensor) -> _Projected:
    """Qwen3-Next: two projections, whose outputs are grouped by key head."""
    key_heads, key_size, heads, value_size = _sizes(block)
    sizes = [key_size] * 2 + [heads // key_heads * value_size] * 2
    *mixed, gate = block.in_proj_qkvz(hidden).unflatten(-1, (key_heads, -1)).split(sizes, dim=-1)
    beta, step = (each.flatten(2) for each in block.in_proj_ba(hidden).unflatten(-1, (key_heads, -1)).chunk(2, dim=-1))
    joined = torch.cat([each.flatten(2) for each in mixed], dim=-1)
    # As a view, the gate would keep the whole projection for the backward pass.
    return _Projected(joined, _head_decay(block, step), beta.sigmoid(), gate.contiguous())


def _joined(block: Any, hidden: Tensor) -> _Projected:
    """Qwen3.5: one projection for the queries, keys and values."""
    mixed, gate, beta = block.in_proj_qkv(hidden), block.in_proj_z(hidden), block.in_proj_b(hidden).sigmoid()
    return _Projected(mixed, _head_decay(block, block.in_proj_a(hidden)), beta, gate)


def _separate(block: Any, hidden: Tensor) -> _Projected:
    """A projection for each. Kimi delta attention has a forget gate with a decay for each channel."""
    mixed = torch.cat([block.q_proj(hidden), block.k_proj(hidden), block.v_proj(hidden)], dim=-1)
    is_kimi = hasattr(block, "forget_gate")
    decay = block.forget_gate(hidden).float() if is_kimi else _head_decay(block, block.a_proj(hidden))
    beta = block.b_proj(hidden).sigmoid()
    gate = block.g_proj(hidden) if hasattr(block, "g_proj") else block.g_b_proj(block.g_a_proj(hidden))
    return _Projected(mixed, decay, 2 * beta if getattr(block, "allow_neg_eigval", False) else beta, gate)


_SEPARATE = {"q_proj", "k_proj", "v_proj", "b_proj"}
_ARRANGEMENTS = (
    _Arrangement({"in_proj_qkvz", "in_proj_ba"}, _interleaved, "norm", "out_proj"),
    _Arrangement({"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"}, _joined, "norm", "out_proj"),
    _Arrangement({*_SEPARATE, "forget_gate", "g_a_proj", "g_b_proj"}, _separate, "o_norm", "o_proj"),
    _Arrangement({*_SEPARATE, "forget_gate", "g_proj"}, _separate, "o_norm", "o_proj"),
    _Arrangement({*_SEPARATE, "a_proj", "g_proj"}, _separate, "o_norm", "o_proj"),
)


def _arrangement(block: Any) -> _Arrangement | None:
    children = {name for name, _ in block.named_children()}
    matching = (each for each in _ARRANGEMENTS if children == {*each.parts, "conv1d", each.norm, each.output})
    return next((each for each in matching if block.conv1d.bias is None), None)
