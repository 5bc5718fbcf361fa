"""The variable-length path. On a CPU, a plain stand-in for the kernel checks the indices that it is given."""

import functools
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from glmtune.compat.torch import FakeTensorMode
from glmtune.core.batch import Segment
from glmtune.core.example import blank_filling_example, causal_example
from glmtune.data.batching.shared_prefix import with_shared_prefixes
from glmtune.engines.gradients import accumulate_gradients
from glmtune.ops import kernels
from glmtune.ops.attention import varlen
from glmtune.ops.attention.registry import ATTENTION, BLOCKED, VARLEN

from support import build, plain
from support.segments import check_against_dense, forests

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


def plain_kernel(inputs, call, scale, dropout, window):
    """As FlashAttention documents it: the causal edge and the window end at the bottom right."""
    query, key, value = inputs
    assert call.query_bounds.dtype == call.key_bounds.dtype == torch.int32
    assert (call.query_bounds[-1], call.key_bounds[-1]) == (len(query), len(key))
    assert (call.query_bounds.diff().max(), call.key_bounds.diff().max()) == (call.most_queries, call.most_keys)
    outputs = []
    for own, seen in zip(pairwise(call.query_bounds.tolist()), pairwise(call.key_bounds.tolist()), strict=True):
        heads = [each.transpose(0, 1) for each in (query[slice(*own)], key[slice(*seen)], value[slice(*seen)])]
        ahead = torch.arange(seen[0] - seen[1], 0) - torch.arange(own[0] - own[1], 0)[:, None]
        mask = (ahead <= 0) & (ahead > -(window or len(key))) if call.causal else None
        attend = torch.nn.functional.scaled_dot_product_attention
        outputs.append(attend(*heads, mask, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs)


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setattr(varlen, "flash", plain_kernel)


@settings(max_examples=80)
@given(forests(), st.sampled_from([0, 1, 12]), st.sampled_from([1, 2, 4]), st.sampled_from([None, None, 2.0]))
def test_any_forest_equals_one_dense_mask(kernel, segments, prefix, groups, softcap):
    check_against_dense(varlen.VarlenAttention, segments, prefix, groups, softcap=softcap)


@settings(max_examples=60)
@given(forests(causal=st.just(True)), st.sampled_from([0, 0, 3]), st.integers(1, 12))
def test_a_window_spans_ancestors_and_spares_the_prefix(kernel, segments, prefix, window):
    check_against_dense(varlen.VarlenAttention, segments, prefix, 2, window=window, scale=0.5)


def scores_of(query, key, query_bounds, key_bounds, causal, scale, window_size_left=None, window_size_right=None):
    """[heads, all queries, all keys], hidden outside each query's own sequence."""
    mask = torch.zeros(len(query), len(key), dtype=torch.bool)
    for own, seen in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        ahead = torch.arange(seen[0] - seen[1], 0) - torch.arange(own[0] - own[1], 0)[:, None]
        left = len(key) if window_size_left is None else window_size_left
        mask[slice(*own), slice(*seen)] = (ahead <= 0) & (ahead >= -left) if causal else True
    return (query.transpose(0, 1) @ by_head(key, query).mT * scale).masked_fill(~mask, -torch.inf)


def by_head(groups, query):
    return groups.repeat_interleave(query.shape[1] // groups.shape[1], dim=1).transpose(0, 1)


def plain_forward(query, key, value, query_bounds, key_bounds, _, __, dropout, causal, debug, **named):
    scores = scores_of(query, key, query_bounds, key_bounds, causal, **named)
    output = (scores.softmax(-1) @ by_head(value, query)).transpose(0, 1)
    return output, scores.logsumexp(-1), *torch.zeros(3)


def plain_backward(gradient, query, key, value, output, log_sum, query_bounds, key_bounds, *rest, **named):
    """FlashAttention's algorithm: it knows the softmax only from the output and the log-sum-exp."""
    weights = (scores_of(query, key, query_bounds, key_bounds, rest[3], **named) - log_sum[..., None]).exp()
    gradient, output = gradient.transpose(0, 1), output.transpose(0, 1)
    of_weights = gradient @ by_head(value, query).mT
    of_scores = weights * (of_weights - (gradient * output).sum(-1, keepdim=True)) * named["scale"]
    of_heads = of_scores.mT @ query.transpose(0, 1), weights.mT @ gradient
    of_groups = (each.unflatten(0, (key.shape[1], -1)).sum(1) for each in of_heads)
    return [each.transpose(0, 1) for each in (of_scores @ by_head(key, query), *of_groups)]


@pytest.fixture
def kernel_with_sinks(kernel, monkeypatch):
    monkeypatch.setattr(varlen, "flash_attention_forward", plain_forward)
    monkeypatch.setattr(varlen, "flash_attention_backward", plain_backward)


@settings(max_examples=80)
@given(
    st.data(),
    st.sampled_from([0, 0, 3]),
    st.sampled_from([4, 8, 12, 264]),
    st.booleans(),
    st.none() | st.integers(1, 6),
)
def test_sinks_and_unequal_sizes_equal_one_dense_mask(kernel_with_sinks, drawn, prefix, size, sinks, window):
    segments = drawn.draw(forests(causal=st.just(True)) if window else forests())
    check_against_dense(varlen.VarlenAttention, segments, prefix, 2, value_size=size, has_sinks=sinks, window=window)


def test_the_check_covers_the_gradient_with_sinks(kernel_with_sinks, monkeypatch):
    check = functools.partial(
        ATTENTION.passes_check, replace(VARLEN, tolerances={torch.float32: 1e-5}), CPU, torch.float32
    )
    assert check(((16, 16, 1), (24, 16)))
    monkeypatch.setattr(varlen, "flash_attention_backward", lambda *a, **n: [2 * x for x in plain_backward(*a, **n)])
    assert check(((16, 16),)) and not check(((16, 16, 1),))


def test_sinks_call_the_real_operators_with_the_right_shapes():
    with FakeTensorMode(allow_non_fake_inputs=True):
        *heads, sinks = inputs = [
            torch.empty(shape, requires_grad=True) for shape in [(4, 9, 8), *[(2, 9, 8)] * 2, (4,)]
        ]
        output = varlen.VarlenAttention([Segment(5), Segment(4, parent=0)])(0, *heads, sinks=sinks, window=3)
        output.sum().backward()
    assert output.shape == (9, 4, 8) and all(each.grad.shape == each.shape for each in inputs)


def test_unrelated_causal_examples_are_one_call_and_are_not_copied():
    [call], order = varlen._index([Segment(3), Segment(5)], 0, CPU)
    assert (call.query_rows, call.key_rows, order, call.key_bounds.tolist()) == (None, None, None, [0, 3, 8])


def test_the_check_turns_away_a_kernel_that_is_missing_or_wrong(monkeypatch, caplog):
    def blind_to_the_edge(inputs, call, *settings):
        return plain_kernel(inputs, varlen.Call(**vars(call) | {"causal": False}), *settings)

    check = functools.partial(ATTENTION.passes_check, VARLEN, CPU, torch.bfloat16, ((16, 16),))
    monkeypatch.setattr(kernels.log, "handlers", [caplog.handler])
    assert not check() and "Variable-length attention is off" in caplog.text
    monkeypatch.setattr(varlen, "flash", blind_to_the_edge)
    assert not check() and "differs from the plain form" in caplog.text
    monkeypatch.setattr(varlen, "flash", plain_kernel)
    assert check()


def test_it_is_only_for_what_the_kernel_takes():
    def is_chosen(device, dtype, sizes):
        return ATTENTION.choose(device, dtype, (sizes,), check=False) is varlen.VarlenAttention

    assert is_chosen(CUDA, torch.float16, (128, 128))
    assert not is_chosen(CPU, torch.float16, (128, 128)) and not is_chosen(CUDA, torch.float32, (128, 128))
    assert not is_chosen(CUDA, torch.float16, (20, 20)) and not is_chosen(CUDA, torch.float16, (512, 512))
    assert is_chosen(CUDA, torch.float16, (192, 128)) and is_chosen(CUDA, torch.float16, (64, 64, 1))


def test_the_blocked_kernel_passes_its_check_on_a_cpu():
    assert ATTENTION.choose(CPU, torch.float32) is BLOCKED.run


def examples_for(family):
    start, replies = list(range(10, 50)), [range(60, 90), range(100, 105), range(5, 45)]
    if family == "chatglm":
        return [blank_filling_example(start[: 20 if n else 40], reply, 19) for n, reply in enumerate(replies)]
    return [causal_example([*start, *reply], [False] * 40 + [True] * len(reply)) for reply in replies]


@pytest.mark.parametrize("method", ["lora", "ptuning"])
@pytest.mark.parametrize("family", ["llama", "chatglm", "mistral", "gpt2"])
def test_a_model_gets_the_gradients_of_each_example_alone(kernel, model_folder, family, method):
    model, examples = build.tuned(model_folder(family), method, recompute=True), examples_for(family)
    model.attention_kernel = varlen.VarlenAttention
    accumulate_gradients(model, with_shared_prefixes(examples))
    plain.assert_gradients(model, plain.gradients_alone(model, examples)[1])


needs_flash = pytest.mark.skipif(not varlen.suits(CUDA, ((8, 8),)), reason="needs an Ampere GPU or a later one")


@pytest.mark.gpu
@needs_flash
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@settings(max_examples=40)
@given(drawn=st.data())
def test_the_real_kernel_equals_one_dense_mask(dtype, drawn):
    window = drawn.draw(st.none() | st.integers(1, 12))
    segments = drawn.draw(forests(causal=st.just(True)) if window else forests())
    prefix, groups = drawn.draw(st.sampled_from([0, 0, 12])), drawn.draw(st.sampled_from([1, 2, 4]))
    kind = {"value_size": drawn.draw(st.sampled_from([4, 8, 16])), "has_sinks": drawn.draw(st.booleans())}
    check_against_dense(varlen.VarlenAttention, segments, prefix, groups, "cuda", dtype, window=window, **kind)


@pytest.mark.gpu
@needs_flash
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("method", ["lora", "ptuning", "full"])
@pytest.mark.parametrize("family", ["llama", "glm", "chatglm"])
def test_a_gpu_gets_those_gradients_without_the_host_waiting(model_folder, family, method, recompute):
    examples, folder = examples_for(family), model_folder(family)
    model = build.tuned(folder, method, device="cuda", dtype=torch.float16, tokens=100, recompute=recompute)
    assert model.attention_kernel is varlen.VarlenAttention
    accumulate_gradients(model, with_shared_prefixes(examples))  # The host does wait for each kernel's self-check.
    model.modules.zero_grad()
    torch.cuda.set_sync_debug_mode("error")
    try:
        accumulate_gradients(model, with_shared_prefixes(examples))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    exact = plain.gradients_alone(build.tuned(folder, method, device="cuda"), examples)[1]
    plain.assert_gradients(model, exact, tolerance=5e-2)
