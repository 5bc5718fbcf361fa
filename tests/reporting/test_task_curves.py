"""The report of a run on preferences or rewards."""

import re

import pytest

import glmtune
from glmtune.reporting import page
from glmtune.reporting.facts import RunFacts, Sample, SampleReply
from glmtune.reporting.findings import find_problems
from glmtune.reporting.task_curves import task_charts

from support import tiny


def facts(task, **curves):
    run = RunFacts("run", {}, 40, 64, {}, task)
    for step in range(1, 41):
        run.history.add({"step": step} | {name: curve(step) for name, curve in curves.items()})
    return run


def test_a_tuned_model_reports_its_pairs_and_reads_their_columns_again(llama, tmp_path):
    rows = [{"ask": f"cat {n}", "A": "red", "B": "blue one"} for n in range(6)]
    data, run = tiny.write_jsonl(tmp_path / "d.jsonl", rows), tmp_path / "run"
    named = {"prompt_column": "ask", "chosen_column": "A", "rejected_column": "B"}
    job = {"task": "dpo", "batch_size": 2, "max_steps": 2, "eval_fraction": 0.34, "sample_tokens": 3}
    glmtune.train(model=llama, data=data, output=run, **job, **named)
    html = (run / "report.html").read_text(encoding="utf-8")
    lines = {"training", "evaluation", "training chosen", "evaluation rejected"}
    assert lines <= set(re.findall(r'<polyline class="([^"]*)"', html))
    assert all(text in html for text in ("Preference accuracy", "4 pairs", "Chosen reply", "Evaluation accuracy"))
    scores = glmtune.evaluate(adapter=run / "final", data=data, task="dpo", generate=True, max_new_tokens=2)
    assert 0 <= scores["accuracy"] <= 1
    assert (
        glmtune.predict(adapter=run / "final", data=data, output=tmp_path / "o.jsonl", max_new_tokens=2)["examples"]
        == 6
    )


def test_only_what_was_logged_is_charted_and_in_the_tasks_words():
    assert not task_charts(facts("sft", loss=float))
    [chart] = task_charts(facts("kto", chosen_reward=float, eval_rejected_reward=float))
    assert list(chart.legend.values()) == ["desirable in training", "undesirable in evaluation"]
    html = page.render(facts("grpo", loss=float, reward=float, **{"rewards/<b>": float}))
    assert "Reward: &lt;b&gt;" in html
    assert ">Loss<" not in html


@pytest.mark.parametrize(
    ("task", "curves", "titles"),
    [
        ("grpo", {"loss": float, "reward": float, "eval_loss": float}, []),
        ("grpo", {"reward": lambda step: -step}, ["The reward is not rising"]),
        ("grpo", {"reward": lambda step: 0, "equal_groups": lambda step: 1}, ["Most groups teach nothing"]),
        ("dpo", {"chosen_reward": lambda step: -step / 10}, ["The chosen replies are becoming unlikely"]),
        ("simpo", {"chosen_reward": lambda step: -5}, []),
    ],
)
def test_the_findings_go_by_the_tasks_own_measure(task, curves, titles):
    assert [finding.title for finding in find_problems(facts(task, **curves))] == titles


@pytest.mark.parametrize("stopped_before", [False, True])
def test_a_long_reply_is_blamed_on_preferences_only_if_it_used_to_stop(stopped_before):
    run = facts("dpo")
    before, after = SampleReply("a", stopped_before, not stopped_before, False), SampleReply("a", False, True, False)
    run.samples = [Sample("d:1", "q", "r", before, after)]
    assert len(find_problems(run)) == stopped_before
