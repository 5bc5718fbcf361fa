"""Sparse attention's choice of keys, and the attention to them, against a loop over the tokens."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from glmtune.core.batch import Segment
from glmtune.ops.attention import indexer, segments
from glmtune.ops.attention.blocked import BlockedAttention
from glmtune.ops.attention.cached import CachedAttention
from glmtune.ops.attention.indexer import Indexer
from glmtune.ops.attention.kv_cache import CachePath, KVCache
from glmtune.ops.attention.segments import SegmentAttention
from glmtune.ops.attention.varlen import VarlenAttention

from support.plain import DenseAttention, visibility
from support.segments import forests


def drawn_inputs(tokens, device="cpu"):
    """The indexer's keys, gates, queries and weights. With two heads, many scores tie at zero."""
    torch.manual_seed(0)
    return [torch.randn(tokens, *shape).to(device) for shape in [(4,), (4,), (2, 4), (2,)]]


def select(rule, attention, key, gate, query, weight):
    return rule.select(attention, lambda n: (key[:n], gate[:n]), lambda n: (query[:n], weight[:n]))


def plain_mask(rule, tree, key, gate, query, weight):
    mask, size = visibility(tree), rule.pool_size
    for token, row in enumerate(mask):
        path = row.nonzero()[:, 0]
        pools = path[: len(path) // size * size].view(-1, size)
        pooled = ((gate[pools] + (0 if rule.pool_bias is None else rule.pool_bias)).softmax(1) * key[pools]).sum(1)
        scores = (weight[token] @ (query[token] @ pooled.T).relu()).tolist()
        dropped = sorted(range(len(pools)), key=lambda pool: -scores[pool])[rule.budget // size :]
        row[pools[dropped].flatten()] = False
    return mask


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@settings(max_examples=80)
@given(forests(causal=st.just(True)), st.integers(1, 4), st.integers(1, 3), st.integers(1, 9), st.integers(1, 200))
def test_each_token_attends_to_the_best_keys_on_its_own_path(device, tree, size, kept, block, scores):
    tokens = sum(segment.length for segment in tree)
    inputs = drawn_inputs(tokens, device)
    rule = Indexer(0, kept * size, torch.randn(size, 4, device=device) if size > 1 else None)
    heads = [torch.randn(4, tokens, width, device=device, requires_grad=True) for width in (8, 8, 4)]
    attention, dense = BlockedAttention(tree, ()), DenseAttention(tree)
    with mock.patch.object(segments, "MASKED_QUERIES", block), mock.patch.object(indexer, "SCORES_AT_ONCE", scores):
        ours = attention(0, *heads, selection=select(rule, attention, *inputs))
    dense.visible = plain_mask(rule, tree, *inputs)
    plain = dense(0, *heads)
    torch.testing.assert_close(ours, plain, atol=1e-5, rtol=1e-4)
    gradients = [torch.autograd.grad(output, heads, plain.detach()) for output in (ours, plain)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("size", [1, 3])
def test_a_cache_gives_what_the_whole_sequence_gives(size):
    inputs, heads = drawn_inputs(20), torch.randn(3, 20, 2, 8)
    rule, cache = Indexer(0, 6, torch.randn(size, 4) if size > 1 else None), KVCache(20)

    def attend(attention, *parts):
        selection = select(rule, attention, *parts[3:])
        return attention(0, *(each.transpose(0, 1) for each in parts[:3]), selection=selection)

    steps = zip(*(each.split([4, 1, 6, 1, 1, 7]) for each in (*heads, *inputs)), strict=True)
    parts, slots = [], torch.randperm(20).numpy()
    for step, end in zip(steps, [4, 5, 11, 12, 13, 20], strict=True):
        attention = CachedAttention([Segment(len(step[0]))], [CachePath(cache, slots[:end])], torch.device("cpu"))
        parts.append(attend(attention, *step))
    torch.testing.assert_close(torch.cat(parts), attend(VarlenAttention([Segment(20)]), *heads, *inputs))


def test_within_the_budget_nothing_is_scored_but_each_projection_is_called():
    key, gate, query, weight = drawn_inputs(16)
    keys, queries = mock.Mock(return_value=(key, gate)), mock.Mock(return_value=(query, weight))
    assert Indexer(0, 8).select(SegmentAttention([Segment(8), Segment(8)]), keys, queries) is None
    assert keys.mock_calls == queries.mock_calls == [mock.call(1)]


def test_no_mask_is_kept_for_the_backward_pass():
    attention, heads, kept = SegmentAttention([Segment(600)]), torch.randn(3, 2, 600, 8, requires_grad=True), []
    selection = select(Indexer(0, 8), attention, *drawn_inputs(600))
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()) or tensor, lambda x: x):
        attention(0, *heads, selection=selection)
    assert max(kept) < 600 * 600 / 10
