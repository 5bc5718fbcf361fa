"""Two concurrent micro-batches give what one at a time does, whichever thread is faster."""

import threading
import time
from dataclasses import replace

import pytest
import torch

import glmtune
from glmtune.builders import planner
from glmtune.core.config.options import TrainOptions
from glmtune.core.example import causal_example
from glmtune.data.batching.packing import split_concurrent
from glmtune.data.batching.shared_prefix import with_shared_prefixes
from glmtune.ops.chunked_head import ChunkedHead

from support import build, many, runs


@pytest.fixture(autouse=True)
def _two_threads():
    torch.set_num_threads(2)
    yield
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    assert threads == 2


@pytest.fixture
def job(llama, data):
    job = {"model": llama, "data": data, "max_steps": 3, "micro_batch_tokens": 60, "loss_chunk_tokens": 5}
    return job | {"learning_rate": 0.01, "adam_epsilon": 1e-3, "label_smoothing": 0.1, "sample_replies": 0}


def before_each_loss(monkeypatch, action):
    """`action` is told whether it is on the worker thread."""
    real = ChunkedHead.backward

    def noted(*arguments):
        action(threading.current_thread() is not threading.main_thread())
        return real(*arguments)

    monkeypatch.setattr(ChunkedHead, "backward", noted)


def use_two_threads(monkeypatch):
    """Without planning, which takes longer than these runs."""
    monkeypatch.setattr(
        planner,
        "_choose",
        lambda job, options, plans, room: planner.PlanSelection(replace(plans[0], concurrency=2), room, None),
    )


@pytest.mark.parametrize(("family", "method"), [("llama", "lora"), ("llama", "ptuning"), ("chatglm", "dora")])
def test_two_threads_learn_what_one_does(job, model_folder, family, method, tmp_path, monkeypatch):
    job |= {"model": model_folder(family), "prompt_prefix": "the red cat sat " * 4, **build.METHODS[method]}
    glmtune.train(**job, output=tmp_path / "one")
    seen = set()
    before_each_loss(monkeypatch, lambda is_second: seen.add((is_second, torch.get_num_threads())))
    use_two_threads(monkeypatch)
    glmtune.train(**job | {"micro_batch_tokens": 150}, output=tmp_path / "two")
    assert seen >= {(False, 1), (True, 1)}
    many.assert_close_run(tmp_path / "two", tmp_path / "one")


def test_the_result_is_the_same_bit_for_bit_whichever_is_slower(job, tmp_path, monkeypatch):
    use_two_threads(monkeypatch)
    for slow in (False, True):
        before_each_loss(monkeypatch, lambda is_second, slow=slow: time.sleep(0.02 * (is_second == slow)))
        glmtune.train(**job, output=tmp_path / str(slow))
    runs.assert_same_run(tmp_path / "False", tmp_path / "True")


@pytest.mark.parametrize("in_second", [False, True])
def test_when_memory_runs_out_in_either_the_step_is_redone_in_one(cli, job, in_second, tmp_path, monkeypatch):
    def fail_once(is_second):
        if is_second == in_second and failures:
            raise failures.pop()

    glmtune.train(**job, output=tmp_path / "plain")
    failures = [MemoryError()]
    use_two_threads(monkeypatch)
    before_each_loss(monkeypatch, fail_once)
    outcome = cli("train", *runs.flags(job), "--output", tmp_path / "failing")
    assert not failures and "redone with micro-batches of 60 tokens, logits" in outcome.err
    many.assert_close_run(tmp_path / "failing", tmp_path / "plain")


@pytest.mark.parametrize("change", [{"lora_dropout": 0.1}, {"model_dropout": True}, {"method": "full"}])
def test_two_threads_are_not_for_dropout_or_large_gradients(change):
    assert (
        TrainOptions(data="-").allows_concurrent_micro_batches
        and not TrainOptions(data="-", **change).allows_concurrent_micro_batches
    )


@pytest.mark.planned
def test_two_threads_are_the_default_where_there_is_room_to_spare(cli, job, tmp_path):
    assert "two concurrent micro-batches" in cli("train", *runs.flags(job), "--output", tmp_path).err
    free = glmtune.plan(**job)
    held = glmtune.plan(**job, memory_limit=int(1.3 * free["peak_bytes"]))
    assert [(each["plan"]["lanes"], each["plan"]["reuses_memory"]) for each in (free, held)] == [(2, True), (1, False)]


def test_a_step_is_divided_only_if_evenly_and_keeps_a_schema_together():
    def example(schema, question, length):
        return causal_example([schema] * length + [question] * 5, [True] * (length + 5))

    assert len(split_concurrent([example(1, 1, 100), example(2, 1, 20)], 2)) == 1
    step = [example(schema, question, length) for schema, length in ((1, 60), (2, 90), (3, 20)) for question in (7, 8)]
    halves = split_concurrent(with_shared_prefixes(step), 2)
    assert [[int(each.input_ids[0]) for each in half] for half in halves] == [[2, 2], [1, 1, 3, 3]]
