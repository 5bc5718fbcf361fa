"""An allocation that fails costs time, and nothing else."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import is_fake

import glmtune
from glmtune.commands import train
from glmtune.core.example import causal_example
from glmtune.core.parallel_layout import ParallelLayout
from glmtune.core.plan import Streaming
from glmtune.devices.out_of_memory import smaller_plan
from glmtune.ops.chunked_head import ChunkedHead

from support import build, runs

pytestmark = pytest.mark.planned


def fail_after_calls(monkeypatch, name, failing, device="cpu"):
    """Run out of memory after the given calls, so that there are gradients to discard."""
    real, calls = getattr(ChunkedHead, name), itertools.count(1)

    def patched(*arguments):
        result = real(*arguments)
        if not is_fake(result) and next(calls) in failing:
            torch.empty(2**60, dtype=torch.uint8, device=device)
        return result

    monkeypatch.setattr(ChunkedHead, name, patched)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("method", ["lora", "ptuning", "full"])
def test_a_step_is_redone_smaller_and_ends_with_the_same_weights(
    cli, llama, data, method, device, tmp_path, monkeypatch
):
    job = {"model": llama, "data": data, "method": method, "max_steps": 3, "micro_batch_tokens": 100}
    job |= {"eval_data": data, "device": device, "dtype": "float32", "adam_epsilon": 1e-4}
    expected = glmtune.train(**job, output=tmp_path / "plain")
    monkeypatch.setattr(train, "_is_worth_a_trial", lambda *_: False)
    fail_after_calls(monkeypatch, "backward", {2, 9}, device)
    fail_after_calls(monkeypatch, "logprobs", {2}, device)
    outcome = cli("train", *runs.flags(job), "--output", tmp_path / "failing", "--json")
    assert (outcome.err.count("ran out in a step"), outcome.err.count("ran out in an evaluation")) == (2, 1)
    assert outcome.json["eval_loss"] == pytest.approx(expected["eval_loss"], abs=1e-5)
    torch.testing.assert_close(runs.final_weights(tmp_path / "failing"), runs.final_weights(tmp_path / "plain"))


def test_the_largest_micro_batch_is_tried_first_and_changes_nothing(cli, llama, data, tmp_path, monkeypatch):
    job = {"model": llama, "data": data, "max_steps": 2, "lora_dropout": 0.1}
    for name, share in (("plain", 1), ("tried", 0)):
        monkeypatch.setattr(train, "_SHARE_WORTH_A_TRIAL", share)
        assert ("Trying the largest" in cli("train", *runs.flags(job), "--output", tmp_path / name).err) == (not share)
    runs.assert_same_run(tmp_path / "tried", tmp_path / "plain")
    fail_after_calls(monkeypatch, "backward", {1})
    assert "ran out in the trial" in cli("train", *runs.flags(job), "--output", tmp_path / "failing").err


def test_the_last_resorts_are_shorter_passes_tiles_and_offloading():
    examples = [causal_example([5] * 2000, [True] * 2000)] * 4

    def tried(layers=3, **changes):
        plan, plans = replace(build.plan(tokens=1, chunk=4), **changes), []
        while plan := smaller_plan(plan, examples, layers):
            keys = "pass_tokens", "checkpointed_layers", "feed_forward_tokens", "offloaded_activations"
            plans.append(tuple(getattr(plan, key) for key in keys))
        return plans

    assert tried() == [(None, 3, None, None), (None, 3, 512, "disk")]
    assert tried(streaming=Streaming(3), device=torch.device("cuda")) == [(4000, 3, None, None), (2000, 3, 512, "host")]
    assert tried(layers=0, streaming=Streaming(3)) == [(2048, 0, 512, None), (1024, 0, 512, None)]
    assert tried(layout=ParallelLayout(2, "fsdp")) == [(None, 3, None, None)]
