"""Whole GRPO runs on tiny models: what is logged, what rewards are given, resuming, and several processes."""

import pytest

import glmtune

from support import many, runs, tiny

REWARDS = """
import json, os
from pathlib import Path

def odd(completion_ids, **columns):
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]

def noted(**arguments):
    with Path(__file__).with_name("calls.jsonl").open("a") as file:
        print(json.dumps(arguments), file=file)
    return [len(text) for text in arguments["completions"]]

def brittle(completion_ids, number):
    if Path(__file__).with_name("broken").exists() and 5 in number:
        raise KeyError("no judge")
    return odd(completion_ids)
"""


@pytest.fixture
def job(llama, tmp_path):
    """A function from a run's name and some options to all its options."""
    (tmp_path / "mine.py").write_text(REWARDS)
    rows = [{"prompt": f"Tell me about number {number}" + "!" * number, "number": number} for number in range(6)]
    data = tiny.write_jsonl(tmp_path / "prompts.jsonl", rows)

    def options(name="run", reward="odd", **more):
        usual = {"model": str(llama), "data": str(data), "task": "grpo", "reward": f"{tmp_path / 'mine.py'}:{reward}"}
        sizes = {"batch_size": 2, "group_size": 3, "max_new_tokens": 4, "learning_rate": 0.01}
        return usual | sizes | {"output": str(tmp_path / name)} | more

    return options


def test_the_reward_rises_and_evaluation_follows_it(job, tmp_path, cli):
    options = job(group_size=8, max_steps=16, learning_rate=0.02, max_new_tokens=2, method="full", patience=9)
    summary = glmtune.train(**options, eval_data=options["data"], eval_steps=8, temperature=0.8)
    steps = [row for row in runs.logged(tmp_path / "run") if "loss" in row]
    assert {"reward", "reward_std", "reply_length", "cut_replies", "equal_groups"} <= steps[0].keys()
    assert steps[0]["reward"] < 0.7 < 0.8 < steps[-1]["reward"] == summary["reward"]
    assert summary["eval_reward"] == -summary["best_eval_loss"] == 1
    page = (tmp_path / "run" / "report.html").read_text()
    assert page.count("Tell me about number") == 4 and "step 1<" in page and "step 16<" in page
    result = cli("eval", tmp_path / "run" / "run.yaml", "--predictions", tmp_path / "replies.jsonl", "--json").json
    assert (result["reward"], result["examples"], result["reply_length"]) == (1, 6, 2)
    assert [row["reward"] for row in tiny.read_jsonl(tmp_path / "replies.jsonl")] == [1] * 6


def test_a_function_gets_text_and_aligned_columns(job, tmp_path):
    asked = [{"role": "user", "content": "B?"}]
    rows = [{"prompt": "A?", "answer": 1.5, "tags": ["x"]}, {"prompt": asked, "question": "B", "answer": "b"}]
    glmtune.train(**job(reward="noted", data=rows, group_size=2, shuffle=False))
    [call] = tiny.read_jsonl(tmp_path / "calls.jsonl")
    assert [type(text) for text in call.pop("completions")] == [str] * 4
    assert call == {
        "prompts": ["A?", "A?", asked, asked],
        "answer": [1.5, 1.5, "b", "b"],
        "tags": [["x"], ["x"], None, None],
        "question": [None, None, "B", "B"],
    }


@pytest.mark.parametrize("more", [{}, {"beta": 0.1}, {"beta": 0.1, "method": "freeze"}], ids=str)
def test_a_reward_that_raises_saves_the_run_which_resumes_as_if_uninterrupted(job, tmp_path, cli, more):
    more = more | {"reward": "brittle", "shuffle": False, "max_steps": 4}
    glmtune.train(**job("whole", **more))
    (tmp_path / "broken").touch()
    with pytest.raises(
        glmtune.RunError, match=r"(?s)prompts.jsonl:6:\nTraceback.*mine.py.*brittle.*no judge"
    ) as caught:
        glmtune.train(**job(**more))
    assert isinstance(caught.value.__cause__, KeyError) and "user_code" not in str(caught.value)
    assert len(runs.checkpoints(tmp_path / "run")) == 1 and len(runs.logged(tmp_path / "run")) == 2
    (tmp_path / "broken").unlink()
    with pytest.raises(glmtune.InputError, match="the rewards have changed"):
        glmtune.train(**job(**more | {"reward": "odd"}))
    glmtune.train(**job(**more))
    runs.assert_same_run(tmp_path / "run", tmp_path / "whole")
    if "beta" in more:
        first, *_, last = runs.logged(tmp_path / "run")
        assert first["kl"] < 1e-9 < 1e-6 < last["kl"]


def test_a_reward_that_raises_on_one_rank_saves_the_run_and_gives_its_own_message(job, tmp_path):
    (tmp_path / "broken").touch()
    with pytest.raises(glmtune.RunError, match=r"(?s)^--reward .*jsonl:6:\nTraceback.*step 2 is saved[^\n]*$"):
        glmtune.train(**job(reward="brittle", shuffle=False, nproc=2, device="cpu"))
    assert runs.checkpoints(tmp_path / "run")[-1] == "step-000002"


def test_weights_that_diverge_in_sampling_name_the_step_and_the_remedy(job):
    with pytest.raises(glmtune.RunError, match=r"(?s)prompts.jsonl:\d got no reply at step 2.*lower --learning-rate"):
        glmtune.train(**job(method="full", learning_rate=1e30, schedule="constant", warmup_steps=0))


def test_the_reference_is_the_adapter_that_training_starts_from(job, tmp_path):
    glmtune.train(**job("first"))
    glmtune.train(**job(adapter=tmp_path / "first" / "final", beta=0.1, max_steps=2))
    first, second = runs.logged(tmp_path / "run")
    assert first["kl"] < 1e-9 < 1e-6 < second["kl"]


@pytest.mark.parametrize("family", ["llama", "chatglm"])
def test_no_plan_changes_the_run(job, tmp_path, model_folder, monkeypatch, family):
    common = {"model": model_folder(family), "beta": 0.1, "temperature": 0.7, "top_p": 0.9, "max_steps": 2}
    glmtune.train(**job("plain", **common))
    monkeypatch.setattr("glmtune.builders.tasks.grpo._MOST_REPLIES_AT_ONCE", 2)
    glmtune.train(**job(**common, micro_batch_tokens=1, loss_chunk_tokens=3, stream_weights=True, recompute=True))
    assert_close(tmp_path / "run", tmp_path / "plain")


@pytest.mark.planned
def test_the_plan_counts_the_cache_and_the_optimizer_while_sampling(job):
    phase = glmtune.plan(**job(method="full", max_new_tokens=200))["phases"]["generate"]
    assert phase["optimizer"] > 0 and phase["activations"] > 6 * 200 * 4


def assert_close(run, reference):
    for row, expected in zip(runs.logged(run), runs.logged(reference), strict=True):
        assert row == pytest.approx(expected, rel=1e-3, abs=1e-6)  # The loss is a sum that nearly cancels.
    assert any(row["grad_norm"] for row in runs.logged(reference) if "loss" in row)


def test_two_processes_equal_one_under_every_engine(job, tmp_path, request):
    engines = {"ddp": {}, "fsdp": {"engine": "fsdp"}}
    if request.config.getoption("--whole-table"):
        engines |= {f"zero{stage}": {"engine": "deepspeed", "zero_stage": stage} for stage in (2, 3)}
        engines["tp"] = {"tensor_parallel": 2}
    common = {"beta": 0.1, "batch_size": 3, "eval_size": 1, "max_steps": 2}
    glmtune.train(**job("one", **common))
    jobs = [("train", job(name, **common, **engine, micro_batch_tokens=40)) for name, engine in engines.items()]
    many.run_jobs(2, jobs, tmp_path)
    for name in engines:
        assert_close(tmp_path / name, tmp_path / "one")
