"""Any plan gives the gradients of running each example alone."""

import functools
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from glmtune.core.example import blank_filling_example, causal_example
from glmtune.data.batching.packing import micro_batches
from glmtune.engines.gradients import accumulate_gradients

from support import build, plain, tiny

tokens = st.lists(st.integers(0, tiny.VOCAB - 1), min_size=1, max_size=12)
tuned = functools.cache(build.tuned)


@st.composite
def examples_for(draw, family):
    # The padding token's embedding is zero, so a prompt of nothing else would have no gradient to compare.
    prompt, reply = draw(tokens.filter(lambda ids: ids[0] != 2)), draw(tokens)
    if family == "chatglm":
        return blank_filling_example(prompt, [5, *reply], len(prompt) - 1)
    learnt = [False, *(draw(st.booleans()) for _ in (prompt + reply)[2:]), True]
    return causal_example(prompt + reply, learnt)


def check_a_plan(folder, family, method, device, drawn):
    examples = drawn.draw(st.lists(examples_for(family), min_size=1, max_size=6))
    smoothing = drawn.draw(st.sampled_from([0.0, 0.1]))
    loss, expected = plain.gradients_alone(tuned(folder, method, device=device), examples, smoothing)
    for recompute in (False, True):
        model = tuned(folder, method, device=device, recompute=recompute)
        budget, chunk = drawn.draw(st.integers(1, 100)), drawn.draw(st.integers(1, 30))
        model.plan = replace(model.plan, micro_batch_tokens=budget, loss_chunk_tokens=chunk)
        model._modules.zero_grad()
        losses = accumulate_gradients(model, drawn.draw(st.permutations(examples)), smoothing=smoothing)
        assert losses.mean().item() == pytest.approx(loss, rel=1e-5)
        plain.assert_gradients(model, expected)


@pytest.mark.parametrize("method", build.DENSE_METHODS)
@pytest.mark.parametrize("family", ["llama", "chatglm", "gpt2", "mistral"])
@settings(max_examples=10)
@given(drawn=st.data())
def test_any_split_with_or_without_recomputation(model_folder, family, method, drawn):
    check_a_plan(model_folder(family), family, method, "cpu", drawn)


@pytest.mark.gpu
@pytest.mark.parametrize("method", build.DENSE_METHODS)
@pytest.mark.parametrize("family", ["llama", "chatglm"])
@settings(max_examples=5)
@given(drawn=st.data())
def test_any_split_on_cuda(model_folder, family, method, drawn):
    check_a_plan(model_folder(family), family, method, "cuda", drawn)


@pytest.mark.parametrize("method", ["lora", "ptuning", "full"])
@pytest.mark.parametrize("family", ["llama", "chatglm"])
@settings(max_examples=15)
@given(drawn=st.data())
def test_changing_one_example_leaves_its_neighbours_alone(model_folder, family, method, drawn):
    model = tuned(model_folder(family), method)
    examples = drawn.draw(st.lists(examples_for(family), min_size=2, max_size=5))
    index = drawn.draw(st.integers(0, len(examples) - 1))
    same_length = replace(examples[index], input_ids=(examples[index].input_ids + 1) % tiny.VOCAB)
    before = build.packed_logits(model, examples)
    for other, tolerance in ((same_length, 0), (drawn.draw(examples_for(family)), 1e-4)):
        after = build.packed_logits(model, [*examples[:index], other, *examples[index + 1 :]])
        neighbours = [logits[:index] + logits[index + 1 :] for logits in (before, after)]
        torch.testing.assert_close(*neighbours, atol=tolerance, rtol=0)
        assert other is not same_length or not torch.allclose(before[index], after[index])


@pytest.mark.parametrize("method", ["lora", "ptuning"])
@pytest.mark.parametrize("family", ["llama", "chatglm"])
def test_recomputation_keeps_far_less(model_folder, family, method):
    example = (
        blank_filling_example(range(40), range(40), 39)
        if family == "chatglm"
        else causal_example(range(80), [True] * 80)
    )

    def kept(recompute):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.nbytes), lambda _: None):
            build.packed_logits(build.tuned(model_folder(family), method, recompute=recompute), [example])
        return sum(sizes)

    assert kept(True) < kept(False) / 3


@given(st.lists(st.integers(1, 30), max_size=20), st.integers(1, 50))
def test_micro_batches_keep_every_example_within_the_budget(lengths, budget):
    examples = [causal_example([0] * length, [True] * length) for length in lengths]
    packs = list(micro_batches(examples, budget))
    assert [example for pack in packs for example in pack] == examples
    assert all(len(pack) == 1 or sum(map(len, pack)) <= budget for pack in packs)
