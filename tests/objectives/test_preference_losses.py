"""Under any plan, each preference loss and its gradients are those of a plain loop."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import logsigmoid

from glmtune.core.config.options import TrainOptions
from glmtune.core.example import blank_filling_example, causal_example
from glmtune.data.batching.order import first_epoch_neighbours, step_indices
from glmtune.data.batching.packing import divided_ties, micro_batches, split_evenly
from glmtune.data.batching.shared_prefix import with_shared_prefixes
from glmtune.distributed.context import DistributedContext
from glmtune.engines.native import NativeEngine
from glmtune.engines.scoring import ModelScorer
from glmtune.objectives.kto import Kto, mismatched
from glmtune.objectives.pairs import Dpo, Orpo, Simpo, tied_pairs

from support import build, plain, tiny

tuned = functools.cache(build.tuned)
tokens = st.lists(st.integers(3, tiny.VOCAB - 1), min_size=1, max_size=10)
prompts = st.builds(lambda start, own: [7] * start + own, st.sampled_from([0, 20, 40]), tokens)


def example(family, prompt, reply):
    if family == "chatglm":
        return blank_filling_example(prompt, [5, *reply], len(prompt) - 1)
    return causal_example(prompt + reply, [False] * len(prompt) + [True] * len(reply))


def reference(example):
    """Any number will do, so long as it is the example's own and keeps the sigmoids off their flat ends."""
    return -5.9 * example.target_count + int(example.input_ids.sum()) % 5


def plain_sum(model, example):
    targets = torch.from_numpy(example.target_ids).long().to(model.plan.device)
    return -torch.nn.functional.cross_entropy(plain.logits_alone(model, example), targets, reduction="sum")


def plain_loss(task, model, groups):
    first, second = (torch.stack([plain_sum(model, group[side]) for group in groups]) for side in (0, 1))
    lengths, before = (
        first.new_tensor([[each(member) for member in group] for group in groups]).T
        for each in (lambda member: member.target_count, reference)
    )
    chosen, rejected = first / lengths[0], second / lengths[1]
    if task == "dpo":
        return -logsigmoid(0.2 * (first - second - before[0] + before[1])).mean()
    if task == "simpo":
        return -logsigmoid(2 * (chosen - rejected) - 0.5).mean()
    if task == "orpo":
        odds = chosen - torch.log(1 - chosen.exp()) - rejected + torch.log(1 - rejected.exp())
        return (-chosen - 0.3 * logsigmoid(odds)).mean()
    gains = 0.2 * (first - before[0] - (second - before[1]).mean().clamp(min=0).detach())
    losses = [
        1.5 * (1 - gain.sigmoid()) if labelled.reward else 0.7 * (1 - (-gain).sigmoid())
        for gain, (labelled, _) in zip(gains, groups, strict=True)
    ]
    return torch.stack(losses).mean()


OBJECTIVES = {
    "dpo": Dpo(0.2, reference),
    "simpo": Simpo(2, 0.5),
    "orpo": Orpo(0.3),
    "kto": Kto(0.2, 1.5, 0.7, reference),
}


def step(model, objective, groups, **recipe):
    """One step of the real engine, which leaves its gradients in the weights."""
    kept = {}

    class Engine(NativeEngine):
        def _update(self, learning_rate):
            kept.update({weight: weight.grad for weight in self._weights.values()})
            return 1.0

    options = TrainOptions(data="data", **recipe)
    result = Engine(model, objective, options, DistributedContext()).step(groups, 0.0, 0, lambda: None)
    for weight, gradient in kept.items():
        weight.grad = gradient
    return result


def check_a_plan(folder, family, method, task, drawn, device="cpu"):
    records = drawn.draw(
        st.lists(st.tuples(prompts, tokens, tokens).filter(lambda r: r[1] != r[2]), min_size=1, max_size=4)
    )
    groups = [tuple(example(family, prompt, reply) for reply in replies) for prompt, *replies in records]
    if task == "kto":
        groups = [(replace(one, reward=float(drawn.draw(st.booleans()))), other) for one, other in groups]
    model = tuned(folder, method, device=device)
    loss = plain_loss(task, model, groups)
    expected = dict(zip(model.trainable, torch.autograd.grad(loss, list(model.trainable.values())), strict=True))
    model.plan = replace(
        model.plan,
        micro_batch_tokens=drawn.draw(st.integers(1, 150)),
        loss_chunk_tokens=drawn.draw(st.integers(1, 30)),
        checkpointed_layers=drawn.draw(st.sampled_from([0, 1000])),
        concurrency=drawn.draw(st.sampled_from([1, 2] if method == "lora" and device == "cpu" else [1])),
    )
    result = step(model, OBJECTIVES[task], groups, share_starts=drawn.draw(st.booleans()))
    assert result.metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    plain.assert_gradients(model, expected)
    evaluated = ModelScorer(model, DistributedContext(), lambda: None).metrics(OBJECTIVES[task], groups)
    assert evaluated == pytest.approx(result.metrics, abs=1e-4)


@pytest.mark.parametrize("task", OBJECTIVES)
@pytest.mark.parametrize(
    ("family", "method"), [("llama", "lora"), ("llama", "full"), ("chatglm", "ptuning"), ("mistral", "dora")]
)
@settings(max_examples=8)
@given(drawn=st.data())
def test_any_plan_gives_the_plain_loss_and_gradients(model_folder, family, method, task, drawn):
    check_a_plan(model_folder(family), family, method, task, drawn)


@pytest.mark.gpu
@pytest.mark.parametrize("task", OBJECTIVES)
@pytest.mark.parametrize("method", ["lora", "full"])
@settings(max_examples=5)
@given(drawn=st.data())
def test_any_plan_on_cuda(llama, method, task, drawn):
    check_a_plan(llama, "llama", method, task, drawn, "cuda")


def test_a_pair_that_fits_a_micro_batch_takes_one_pass_and_shares_its_prompt(llama, monkeypatch):
    model, passes = build.tuned(llama, "lora", tokens=40), []
    hidden_states = model.hidden_states
    monkeypatch.setattr(model, "hidden_states", lambda batch: passes.append(batch) or hidden_states(batch))
    groups = [tuple(example("llama", [token] * 30, [reply] * 5) for reply in (8, 9)) for token in (3, 4, 6)]
    assert step(model, OBJECTIVES["dpo"], groups).shared_tokens == 3 * 30
    assert [len(batch.input_ids) for batch in passes] == [40] * 3


@given(st.lists(st.tuples(prompts, tokens, tokens), min_size=1, max_size=8), st.integers(1, 150), st.integers(1, 3))
def test_a_pair_stays_on_one_rank_and_is_divided_only_when_that_is_foreseen(records, budget, ways):
    pairs = tied_pairs([[example("llama", prompt, reply) for reply in replies] for prompt, *replies in records])
    arranged = with_shared_prefixes([replace(each, index=index) for index, each in enumerate(pairs)])
    parts = split_evenly(arranged, ways)
    assert sorted(each.index for part in parts for each in part) == list(range(len(pairs)))
    for part in parts:
        assert [each.index + 1 for each in part[::2]] == [each.index for each in part[1::2]]
        divided = {pack[0].index for pack in micro_batches(part, budget) if pack[0].tied}
        assert divided == {each.index for each in divided_ties(part, budget) if each.tied}


@pytest.mark.parametrize("objective", [OBJECTIVES["dpo"], OBJECTIVES["kto"]], ids=["dpo", "kto"])
def test_the_first_step_may_be_its_own_reference(llama, objective):
    model = build.tuned(llama, "lora", tokens=8)
    groups = [tuple(example("llama", [3, token], [reply] * token) for reply in (8, 9)) for token in (1, 4, 6)]
    wanted = step(model, replace(objective, reference=lambda each: plain_sum(model, each).item()), groups)
    expected = {name: weight.grad for name, weight in model.trainable.items()}
    result = step(model, replace(objective, reference=lambda _: np.nan), groups)
    assert result.metrics == pytest.approx(wanted.metrics, abs=1e-5)
    plain.assert_gradients(model, expected)


def test_orpo_stays_finite_once_a_reply_is_certain():
    loss = OBJECTIVES["orpo"].loss([[example("llama", [3], reply) for reply in ([4], [5])]], None)
    for logprobs in torch.tensor([[0.0, -3.0], [-3.0, 0.0], [0.0, 0.0]]):
        assert loss.target_weights(loss.examples, "cpu")(logprobs).isfinite().all()
        assert loss.metrics(loss.examples, logprobs)["loss"].isfinite()


@pytest.mark.parametrize("family", ["llama", "chatglm"])
def test_a_mismatched_example_is_the_prompt_with_the_other_reply(family):
    own, other = example(family, [3, 4, 6], [7]), example(family, [8], [9, 10, 11])
    for room, reply in ((100, [9, 10, 11]), (len(own) + 1, [9, 10])):
        made, wanted = mismatched(own, other, room), example(family, [3, 4, 6], reply)
        for name in ("input_ids", "target_ids", "positions", "bidirectional"):
            np.testing.assert_array_equal(getattr(made, name), getattr(wanted, name))


@pytest.mark.parametrize(("count", "size"), [(8, 4), (9, 4), (10, 4), (5, 1), (3, 8)])
@pytest.mark.parametrize("seed", [1, None])
def test_kto_takes_a_mismatched_reply_from_the_same_step_where_it_can(count, size, seed):
    neighbours = first_epoch_neighbours(count, size, seed)
    assert all(neighbours != np.arange(count))
    for number in range(1, count // size + 2):
        if len(indices := step_indices(number, count, size, seed)) > 1 and (number - 1) * size < count:
            assert neighbours[indices].tolist() == [indices[-1], *indices[:-1]]
