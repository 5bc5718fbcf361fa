"""Under any plan, GRPO's loss and gradients are those of a plain loop."""

import functools
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from glmtune.core.config.options import TrainOptions
from glmtune.core.example import NO_TARGET, blank_filling_example
from glmtune.distributed.context import DistributedContext
from glmtune.engines.native import NativeEngine
from glmtune.objectives.grpo import Grpo, advantages
from glmtune.rewards.batches import reply_example
from glmtune.rewards.starting_weights import StartingWeights

from support import build, plain, tiny

tokens = st.lists(st.integers(3, tiny.VOCAB - 1), min_size=1, max_size=6)
prompts = st.builds(lambda start, own: [7] * start + own, st.sampled_from([0, 20]), tokens)
replies = st.lists(st.tuples(tokens, st.sampled_from([0.0, 0.0, 1.0, -2.5])), min_size=2, max_size=4)


@functools.cache
def trained_for_a_while(folder, method, device):
    """The model, its starting weights, and a second model that still has them."""
    model, reference = (build.tuned(folder, method, device=device) for _ in range(2))
    start, generator = StartingWeights(model, folder.parent), torch.Generator().manual_seed(2)
    for weight in model.trainable.values():
        weight.data += 0.02 * torch.randn(weight.shape, generator=generator).to(device)
    return model, start, reference


def group(family, prompt, scored):
    if family == "chatglm":
        asked, step = blank_filling_example(prompt, [5], len(prompt) - 1), (0, 1)
    else:
        asked, step = build.example_of(prompt), (1,)
    return tuple(reply_example(asked, reply, step, reward) for reply, reward in scored)


def plain_logprobs(model, example, temperature):
    targets = torch.from_numpy(example.target_ids).long().to(model.plan.device)
    logprobs = (plain.logits_alone(model, example) / temperature).log_softmax(1)[targets != NO_TARGET]
    return logprobs.gather(1, targets[targets != NO_TARGET, None])[:, 0]


def plain_loss(model, reference, groups, beta, temperature):
    losses = []
    for members in groups:
        rewards = torch.tensor([each.reward for each in members])
        for example, advantage in zip(members, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
            logprobs = plain_logprobs(model, example, temperature)
            gap = plain_logprobs(reference, example, temperature).detach() - logprobs
            losses.append((logprobs - logprobs.detach()).exp() * (beta * (gap.exp() - gap - 1) - float(advantage)))
    return torch.cat(losses).mean()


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


def check_a_plan(folder, family, method, beta, drawn, device="cpu"):
    groups = [group(family, *each) for each in drawn.draw(st.lists(st.tuples(prompts, replies), max_size=2))]
    groups.append(group(family, drawn.draw(prompts), [([4], 1.0), ([5, 6], 0.0)]))
    model, start, reference = trained_for_a_while(folder, method, device)
    model.temperature = temperature = drawn.draw(st.sampled_from([0.7, 1.0]))
    loss = plain_loss(model, reference, groups, beta, temperature)
    expected = dict(zip(model.trainable, torch.autograd.grad(loss, list(model.trainable.values())), strict=True))
    model.plan = replace(
        model.plan,
        micro_batch_tokens=drawn.draw(st.integers(1, 100)),
        loss_chunk_tokens=drawn.draw(st.integers(1, 30)),
        checkpointed_layers=drawn.draw(st.sampled_from([0, 1000])),
        concurrency=drawn.draw(st.sampled_from([1, 2] if method == "lora" and device == "cpu" else [1])),
    )
    objective = Grpo(beta, functools.partial(start.in_place, model))
    result = step(model, objective, groups, share_starts=drawn.draw(st.booleans()))
    assert result.metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    plain.assert_gradients(model, expected)


@pytest.mark.parametrize("beta", [0.0, 0.5])
@pytest.mark.parametrize(
    ("family", "method"), [("llama", "lora"), ("llama", "full"), ("chatglm", "ptuning"), ("mistral", "dora")]
)
@settings(max_examples=3)
@given(drawn=st.data())
def test_any_plan_gives_the_plain_loss_and_gradients(model_folder, family, method, beta, drawn):
    check_a_plan(model_folder(family), family, method, beta, drawn)


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["lora", "full"])
@settings(max_examples=5)
@given(drawn=st.data())
def test_any_plan_on_cuda(llama, method, drawn):
    check_a_plan(llama, "llama", method, 0.5, drawn, "cuda")


def test_a_prompt_is_computed_once_and_a_group_of_equal_rewards_not_at_all(llama, monkeypatch):
    model, passes = build.tuned(llama, "lora"), []
    hidden_states = model.hidden_states
    monkeypatch.setattr(model, "hidden_states", lambda batch: passes.append(batch) or hidden_states(batch))
    mixed, equal = (
        group("llama", [token] * 30, [([8 + sample] * 5, reward) for sample, reward in enumerate(rewards)])
        for token, rewards in ((3, [0, 1, 0, 1]), (4, [1, 1, 1, 1]))
    )
    step(model, Grpo(), [mixed, equal])
    assert step(model, Grpo(), [equal]).metrics == {"loss": 0}
    assert [len(batch.input_ids) for batch in passes] == [30 + 4 * 4, 1]
    assert not any(weight.grad.any() for weight in model.trainable.values())


def test_a_reply_without_a_reward_has_no_advantage_and_is_not_in_the_mean():
    assert advantages([1, math.nan, 0]).tolist() == pytest.approx([0.707, 0, -0.707], abs=1e-3)
    assert advantages([1e300, -1e300]).tolist() == pytest.approx([0.707, -0.707], abs=1e-3)
    for rewards in ([math.nan, 1], [math.nan, math.nan], [0.1 + 0.2, 0.3]):
        assert not advantages(rewards).any()
