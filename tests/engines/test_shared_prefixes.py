"""Computing a shared start once gives the gradients of running each example alone."""

import functools
from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import glmtune
from glmtune.core.batch import Batch
from glmtune.core.example import blank_filling_example, causal_example
from glmtune.data.batching import shared_prefix
from glmtune.data.batching.packing import computed_tokens, micro_batches, split_evenly
from glmtune.engines.gradients import add_gradients
from glmtune.objectives.cross_entropy import CrossEntropyLoss

from support import build, many, plain, runs

tuned = functools.cache(build.tuned)
# So few different runs that examples often begin alike, contain each other or are equal.
phrases = st.lists(st.sampled_from([[7, 8, 9], [7, 8], [300], [44, 7, 5, 5]]), min_size=1, max_size=3).map(
    lambda chosen: [token for phrase in chosen for token in phrase]
)


@st.composite
def steps(draw, bidirectional):
    examples = []
    for _ in range(draw(st.integers(2, 7))):
        prompt, reply = draw(phrases)[:3], draw(phrases)
        if bidirectional:
            examples.append(blank_filling_example(prompt, [5, *reply], draw(st.sampled_from([0, 0, len(prompt) - 1]))))
        else:
            learnt = [False, *(draw(st.booleans()) for _ in (prompt + reply)[2:]), True]
            examples.append(causal_example(prompt + reply, learnt))
    return examples


def arranged(examples, fewest):
    with mock.patch.object(shared_prefix, "_MIN_SEGMENT", fewest):
        return shared_prefix.with_shared_prefixes(examples)


@pytest.mark.parametrize("method", ["lora", "ptuning", "full"])
@pytest.mark.parametrize("family", ["llama", "chatglm", "mistral"])
@settings(max_examples=15)
@given(drawn=st.data())
def test_any_split_over_any_replicas(model_folder, family, method, drawn):
    examples, model = drawn.draw(steps(family == "chatglm")), tuned(model_folder(family), method)
    loss, expected = plain.gradients_alone(model, examples, 0.0)
    by_replica = split_evenly(arranged(examples, drawn.draw(st.integers(1, 3))), drawn.draw(st.integers(1, 3)))
    budget, targets = drawn.draw(st.integers(1, 60)), sum(example.target_count for example in examples)
    model.plan = replace(model.plan, checkpointed_layers=drawn.draw(st.integers(0, 3)))
    model.modules.zero_grad()
    packs = [pack for own in by_replica for pack in micro_batches(own, budget)]
    losses = -add_gradients(model, packs, CrossEntropyLoss(), 1 / targets)
    assert losses.mean().item() == pytest.approx(loss, rel=1e-5)
    plain.assert_gradients(model, expected)


@given(steps(bidirectional=False), st.integers(1, 40), st.integers(1, 4))
def test_each_distinct_start_is_computed_once_and_within_the_budget(examples, budget, ways):
    marked = arranged(examples, 1)
    distinct = {tuple(example.input_ids[: end + 1]) for example in examples for end in range(len(example))}
    assert len(Batch.of(marked, torch.device("cpu")).input_ids) == computed_tokens(marked) == len(distinct)
    packs = list(micro_batches(marked, budget))
    assert [example for pack in packs for example in pack] == marked
    assert all(len(pack) == 1 or computed_tokens(pack) <= budget for pack in packs)
    assert len(dealt := split_evenly(marked, ways)) == ways and sum(map(len, dealt)) == len(examples)


def test_a_run_says_what_it_saved_and_learns_the_same(llama, data, tmp_path):
    job = {"model": llama, "data": data, "system": "the red cat sat under the blue tree " * 3, "batch_size": 10}
    job |= {"max_steps": 2, "learning_rate": 0.01, "adam_epsilon": 1e-3}
    summary = glmtune.train(**job, output=tmp_path / "shared")
    assert summary["shared_tokens"] == 2 * glmtune.inspect(**job)["shared_tokens"] > 2 * 9 * 24
    assert glmtune.train(**job, share_starts=False, output=tmp_path / "apart")["shared_tokens"] == 0
    many.assert_close_run(tmp_path / "shared", tmp_path / "apart")
    assert glmtune.train(**job, lora_dropout=0.1, output=tmp_path / "dropout")["shared_tokens"] == 0
    assert runs.losses(tmp_path / "dropout") != runs.losses(tmp_path / "apart")
