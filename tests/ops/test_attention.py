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
from glmtune.ops.attention.kv_cache import KVCache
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


@pytest.mark.gpu
@settings(max_examples=40)
@given(forests(), st.sampled_from([0, 1, 12]), st.sampled_from([1, 4]))
def test_cuda_kernels_equal_one_dense_mask(segments, prefix, groups):
    check_against_dense(SegmentAttention, segments, prefix, groups, device="cuda")


@pytest.mark.parametrize("window", [None, 3])
def test_a_cache_gives_what_the_whole_sequence_gives(window):
    torch.manual_seed(0)
    query, key, value, *prefix = torch.randn(5, 2, 9, 8)
    whole = SegmentAttention([Segment(9)], [prefix])(0, query, key, value, window=window)
    caches = {0: KVCache(32)}
    parts = [
        SegmentAttention([Segment(part[0].shape[1])], [prefix], caches)(0, *part, window=window)
        for part in zip(*(tensor.split([6, 1, 2], dim=1) for tensor in (query, key, value)), strict=True)
    ]
    torch.testing.assert_close(torch.cat(parts), whole)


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
@pytest.mark.parametrize("options", [{}, {"window": 5}, {"softcap": 2.0}], ids=str)
def test_decoding_reads_grouped_keys_without_a_copy_for_each_head(device, options):
    torch.manual_seed(0)
    query, (key, value) = torch.randn(6, 1, 8, device=device), torch.randn(2, 2, 40, 8, device=device)
    cache = KVCache(40)
    cache.append(0, key[:, :-1], value[:, :-1])
    attention = SegmentAttention([Segment(1)], caches={0: cache}, target_device=torch.device("cuda"))
    with LargestTensor() as largest:
        ours = attention(0, query, key[:, -1:], value[:, -1:], **options)
    assert largest.size == key.numel()
    keys, values = (each[:, -options.get("window", 40) :].repeat_interleave(3, dim=0) for each in (key, value))
    scores = query @ keys.mT / 8**0.5
    scores = 2 * torch.tanh(scores / 2) if "softcap" in options else scores
    torch.testing.assert_close(ours, (scores.softmax(dim=-1) @ values).transpose(0, 1))
