from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from glmtune.core.batch import Segment
from glmtune.ops.attention import blocked
from glmtune.ops.attention import segments as segment_attention
from glmtune.ops.attention.segments import SegmentAttention

from support.segments import check_against_dense, forests


@pytest.mark.parametrize("target_device", ["cpu", "cuda"])
@settings(max_examples=80)
@given(forests(), st.sampled_from([0, 1, 12]), st.sampled_from([1, 2, 4]), st.sampled_from([None, 2.0]))
def test_any_forest_of_segments_equals_one_dense_mask(target_device, segments, prefix, groups, softcap):
    check_against_dense(
        partial(SegmentAttention, target_device=torch.device(target_device)), segments, prefix, groups, softcap=softcap
    )


@settings(max_examples=60)
@given(forests(causal=st.just(True)), st.sampled_from([0, 3]), st.integers(1, 12), st.sampled_from([None, 2.0]))
def test_a_window_spans_ancestors_and_spares_the_prefix(segments, prefix, window, softcap):
    check_against_dense(SegmentAttention, segments, prefix, 2, window=window, softcap=softcap, scale=0.5)


@settings(max_examples=80)
@given(forests(), st.sampled_from([0, 1, 12]), st.sampled_from([1, 2, 4]), st.integers(1, 10))
def test_blocks_of_queries_equal_one_dense_mask(segments, prefix, groups, block):
    with mock.patch.object(blocked, "QUERIES_IN_A_BLOCK", block):
        check_against_dense(blocked.BlockedAttention, segments, prefix, groups, scale=0.5)


@settings(max_examples=40)
@given(forests(causal=st.just(True)), st.sampled_from([0, 3]), st.integers(1, 20), st.sampled_from([None, None, 2.0]))
def test_blocks_leave_a_window_and_a_cap_to_the_general_path(segments, prefix, window, softcap):
    check_against_dense(blocked.BlockedAttention, segments, prefix, 2, window=window, softcap=softcap)


@pytest.mark.parametrize("target_device", ["cpu", "cuda"])
@settings(max_examples=80)
@given(st.data(), st.sampled_from([0, 3]), st.sampled_from([4, 8, 12]), st.booleans(), st.none() | st.integers(1, 6))
def test_sinks_unequal_sizes_and_blocks_of_a_window_equal_one_dense_mask(
    target_device, drawn, prefix, size, sinks, window
):
    segments = drawn.draw(forests(causal=st.just(True)) if window else forests())
    options = {
        "value_size": size,
        "has_sinks": sinks,
        "window": window,
        "softcap": drawn.draw(st.sampled_from([None, None, 2.0])),
    }
    attention = partial(blocked.BlockedAttention, target_device=torch.device(target_device))
    with mock.patch.object(segment_attention, "MASKED_QUERIES", drawn.draw(st.integers(1, 9))):
        check_against_dense(attention, segments, prefix, 2, **options)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@settings(max_examples=40)
@given(st.data(), st.sampled_from([0, 12]), st.booleans(), st.none() | st.integers(1, 12), st.integers(1, 3))
def test_recomputed_blocks_of_queries_equal_one_dense_mask(device, drawn, prefix, sinks, window, block):
    segments = drawn.draw(forests(causal=st.just(True)) if window else forests())
    options = {"has_sinks": sinks, "window": window, "softcap": drawn.draw(st.sampled_from([None, 2.0]))}
    with mock.patch.multiple(segment_attention, SCORES_AT_ONCE=0, _FEWEST_QUERIES=block):
        check_against_dense(SegmentAttention, segments, prefix, 2, device, **options)


def test_half_precision_does_not_round_a_sink():
    query = key = torch.zeros(1, 2, 8, dtype=torch.bfloat16)
    query, key = query + 32, key + 1  # Each score is 256 times the scale.
    scale = 0.2501
    sinks = torch.tensor([256 * scale + 0.2])
    output = SegmentAttention([Segment(2)])(0, query, key, torch.ones_like(key), scale=scale, sinks=sinks)
    assert float(output[0, 0, 0]) == pytest.approx(float(torch.tensor(-0.2).sigmoid()), abs=5e-3)


@pytest.mark.gpu
@settings(max_examples=40)
@given(forests(), st.sampled_from([0, 1, 12]), st.sampled_from([1, 4]), st.sampled_from([4, 8]), st.booleans())
def test_cuda_kernels_equal_one_dense_mask(segments, prefix, groups, size, sinks):
    check_against_dense(SegmentAttention, segments, prefix, groups, device="cuda", value_size=size, has_sinks=sinks)


def test_a_long_example_behind_a_prefix_keeps_nothing_quadratic():
    query, key, value = torch.randn(3, 2, 600, 8, requires_grad=True)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()), lambda _: None):
        SegmentAttention([Segment(600)], [tuple(torch.randn(2, 2, 16, 8))])(0, query, key, value)
    assert max(kept) < 600 * 600 / 10


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.size = max([self.size, *(each.numel() for each in tree_leaves(result) if isinstance(each, torch.Tensor))])
        return result


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("size", "has_sinks", "window"), [(4, False, None), (16, False, None), (8, True, None), (8, True, 16)]
)
def test_sinks_windows_and_unequal_sizes_make_nothing_quadratic(device, size, has_sinks, window, monkeypatch):
    monkeypatch.setattr(segment_attention, "MASKED_QUERIES", 64)
    shapes = (4, 1000, 8), (2, 1000, 8), (2, 1000, size), (4,)
    *inputs, sinks = (torch.randn(shape, device=device, requires_grad=True) for shape in shapes)
    with LargestTensor() as largest:
        SegmentAttention([Segment(1000)])(
            0, *inputs, window=window, sinks=sinks if has_sinks else None
        ).sum().backward()
    assert largest.size < 1000 * 1000 / 5
