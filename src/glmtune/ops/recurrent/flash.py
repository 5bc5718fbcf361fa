"""The delta rule over the segment tree by flash-linear-attention's kernels, with one call for each depth."""

import math
from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from glmtune.compat.torch import is_fake
from glmtune.core.batch import Segment, send
from glmtune.ops.kernels import Sizes
from glmtune.ops.recurrent.footprint import Footprint, claim
from glmtune.ops.recurrent.rule import DeltaInputs

_CHUNK_SIZE, _WIDEST_KEY = 64, 256


def suits(device: torch.device, sizes: Sizes) -> bool:
    (_, key_size), *_ = sizes
    return key_size <= _WIDEST_KEY and find_spec("fla") is not None


def flash_delta_rule(
    inputs: DeltaInputs, segments: Sequence[Segment], initial: Mapping[int, Tensor], wanted: Sequence[int]
) -> tuple[Tensor, Sequence[Tensor]]:
    """A `DeltaRule`. A depth's final states are the next one's initial states, and the kernels differentiate both."""
    if is_fake(inputs.value):
        return claim(inputs, wanted, _footprint(inputs, segments))
    parents = [None if index in initial else segment.parent for index, segment in enumerate(segments)]
    depths: list[int] = []
    for parent in parents:
        depths.append(0 if parent is None else depths[parent] + 1)
    levels = [np.flatnonzero(np.equal(depths, depth)).tolist() for depth in range(max(depths) + 1)]
    lengths, device = np.array([segment.length for segment in segments]), inputs.value.device
    order = np.argsort(np.repeat(depths, lengths), kind="stable")
    sizes = [int(lengths[level].sum()) for level in levels]
    parts = [each.split(sizes) for each in _reordered(inputs, order)]

    needed = {*parents, *wanted}
    final: dict[int | None, Tensor] = {}
    outputs = []
    for level, *tensors in zip(levels, *parts, strict=True):
        given = [initial.get(index, final.get(parents[index])) for index in level]
        start = None
        if any(state is not None for state in given):
            zeros = torch.zeros(inputs.state_shape, dtype=torch.float32, device=device)
            start = torch.stack([zeros if state is None else state for state in given])
        output, states = _call(DeltaInputs(*tensors), lengths[level], start, not needed.isdisjoint(level))
        outputs.append(output)
        if states is not None:
            final.update(zip(level, states.unbind(), strict=True))
    (output,) = _reordered([torch.cat(outputs) if len(outputs) > 1 else outputs[0]], np.argsort(order))
    return output, [final[index] for index in wanted]


def _reordered(tensors: Sequence[Tensor], order: np.ndarray) -> Sequence[Tensor]:
    if np.array_equal(order, np.arange(len(order))):
        return tensors
    rows = send(order, tensors[0].device)
    return [each.index_select(0, rows) for each in tensors]


def _call(
    inputs: DeltaInputs, lengths: np.ndarray, start: Tensor | None, wants_final: bool
) -> tuple[Tensor, Tensor | None]:
    if inputs.decay.shape[-1] == 1:
        kernel, decay = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule, inputs.decay.squeeze(-1)
    else:
        kernel, decay = import_module("fla.ops.kda").chunk_kda, inputs.decay
    bounds = np.cumsum([0, *lengths], dtype=np.int64)
    output, final = kernel(
        q=inputs.query[None],
        k=inputs.key[None],
        v=inputs.value[None],
        g=decay[None],
        beta=inputs.beta.squeeze(-1)[None],
        initial_state=start,
        output_final_state=wants_final,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=send(bounds, decay.device),
        cu_seqlens_cpu=torch.from_numpy(bounds),  # Or it would wait for the device to read them.
    )
    return output.squeeze(0), final


def _footprint(inputs: DeltaInputs, segments: Sequence[Segment]) -> Footprint:
    """A generous count of the kernels' tensors, from their source. It has not been measured."""
    heads, key_size, value_size = inputs.state_shape
    rows, state = len(inputs.value) * heads * inputs.value.element_size(), math.prod(inputs.state_shape)
    chunks = sum(-(-segment.length // _CHUNK_SIZE) for segment in segments)
    states, edges = chunks * state * inputs.value.element_size(), 4 * len(segments) * state
    children = sum(segment.parent is not None for segment in segments)
    kept = 2 * rows * _CHUNK_SIZE + 4 * children * state + (inputs.decay.nbytes if inputs.decay.shape[-1] > 1 else 0)
    forward = rows * (5 * key_size + 3 * value_size + 2 * _CHUNK_SIZE) + states + edges
    backward = (
        rows * (10 * key_size + 5 * value_size + 4 * _CHUNK_SIZE) + 3 * inputs.decay.nbytes + 2 * (states + edges)
    )
    return Footprint(kept, forward, backward)
