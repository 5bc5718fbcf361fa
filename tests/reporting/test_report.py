"""`report.html`, its sample replies, and the trackers."""

import functools
import json
import math
import sys
import time
from html.parser import HTMLParser
from unittest import mock

import pytest

import glmtune
from glmtune.builders import callbacks, sample_replies
from glmtune.commands import train
from glmtune.core.system.sizes import show_size
from glmtune.engines.native import NativeEngine
from glmtune.reporting import page, trackers
from glmtune.reporting.facts import DataFacts, RunFacts
from glmtune.reporting.findings import find_problems

from support import build, runs, tiny

pytestmark = pytest.mark.planned

HOSTILE = '<script>alert(1)</script>"><img src=x>{{ 7 * 7 }}'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    @classmethod
    def of(cls, run):
        return cls((run / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, text):
        self.text += text


@pytest.fixture
def job(llama, data, tmp_path):
    recipe = {"batch_size": 2, "max_steps": 2, "learning_rate": 0.05, "sample_tokens": 5}
    return {"model": llama, "data": data, "output": tmp_path / "run", **recipe}


def samples(run):
    return json.loads((run / "samples.json").read_text(encoding="utf-8"))["samples"]


def facts(losses, evaluations=None, **others):
    run = RunFacts("run", {}, max(len(losses), 1), 64, {"train": 2**30}, **others)
    for step, loss in enumerate(losses, start=1):
        run.history.add({"step": step, "loss": loss, "grad_norm": loss, "learning_rate": 1e-4})
    for step, loss in (evaluations or {}).items():
        run.history.add({"step": step, "eval_loss": loss})
    return run


def test_the_report_shows_the_run_and_escapes_its_text(job, tmp_path):
    rows = [{"prompt": HOSTILE, "response": "你好，世界"}, {"prompt": "long", "response": "cat " * 200}]
    data = tiny.write_jsonl(tmp_path / "<b>.jsonl", rows)
    summary = glmtune.train(**job | {"data": data}, eval_data=data, max_length=100)
    shown = Page.of(job["output"])
    assert not {"script", "img", "b", "link"} & set(shown.tags) and not {"src", "href"} & shown.attributes
    assert (shown.tags.count("svg"), shown.tags.count("polyline")) == (6, 4)
    memory = [show_size(summary[name]) for name in ("peak_bytes", "predicted_peak_bytes")]
    for text in (
        HOSTILE,
        "你好，世界",
        "<b>.jsonl:2",
        "1 truncated",
        "finished",
        f"{summary['eval_loss']:.4f}",
        *memory,
    ):
        assert text in shown.text


@pytest.mark.parametrize("method", ["dora", "ptuning", "full"])
def test_samples_are_the_replies_before_and_after_and_change_nothing(job, method, tmp_path, monkeypatch):
    job |= build.METHODS[method] | {"lora_dropout": 0.1, "prefix_dropout": 0.1, "schedule": "constant", "max_steps": 3}
    glmtune.train(**job | {"output": tmp_path / "plain"}, sample_replies=0)
    assert "Switched off" in Page.of(tmp_path / "plain").text
    monkeypatch.setattr(sample_replies, "_STEPS_BETWEEN", 1)
    glmtune.train(**job | {"max_steps": 2})
    glmtune.train(**job)  # Resumed, when a full run no longer has its first weights.
    runs.assert_same_run(job["output"], tmp_path / "plain")
    sample, final = samples(job["output"])[2], job["output"] / "final"
    ask = functools.partial(glmtune.chat, prompt=sample["prompt"], max_new_tokens=5)
    after = ask(**{"model" if method == "full" else "adapter": final})["reply"]
    texts = ask(model=job["model"])["reply"], sample["before"]["text"], sample["after"]["text"], after
    asked_before, before, sampled_after, after = (text.rstrip("\ufffd") for text in texts)  # As chat does.
    assert asked_before == before != sampled_after == after


@pytest.mark.parametrize("is_main", [True, False])
def test_every_rank_samples_outside_the_training_time_and_one_writes(job, is_main, monkeypatch):
    clock, steps_done, real = time.perf_counter, [], sample_replies.generate

    def generate(*arguments):
        steps_done.append(len(runs.losses(job["output"])))
        return real(*arguments)

    monkeypatch.setattr(sample_replies, "generate", generate)
    monkeypatch.setattr(sample_replies, "_STEPS_BETWEEN", 2)
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 1e4 * len(steps_done))
    monkeypatch.setattr(train, "make_callback", lambda *given, **_: callbacks.make_callback(*given, is_main=is_main))
    assert glmtune.train(**job | {"max_steps": 4})["train_seconds"] < 1e4
    assert steps_done == [2, 2, 4]
    assert [(job["output"] / name).exists() for name in ("report.html", "samples.json")] == [is_main] * 2


def test_samples_are_batched_within_the_spare_memory(job, monkeypatch):
    sizes, real = [], sample_replies.generate
    monkeypatch.setattr(sample_replies, "generate", lambda *given: sizes.append(len(given[2])) or real(*given))
    costs = iter([0.6, 2, 0.3, 0.3])
    monkeypatch.setattr(sample_replies.ReplySampler, "_bytes_to_answer", lambda self, _: int(next(costs) * self._spare))
    glmtune.train(**job)
    assert sizes == [2, 1, 2, 1]
    assert [sample["record"][-1] for sample in samples(job["output"])] == ["1", "3", "4"]


def test_a_model_that_loops_is_warned_of_and_a_good_one_is_not(job, tmp_path):
    def trained_on(reply):
        data = tiny.write_jsonl(tmp_path / "d.jsonl", [{"prompt": "one", "response": reply}])
        held_out = tiny.write_jsonl(tmp_path / "e.jsonl", [{"prompt": "one", "response": "cat"}])
        changes = {"data": data, "max_steps": 12, "learning_rate": 0.02, "sample_tokens": 20, "batch_size": 1}
        glmtune.train(**job | changes, method="full", eval_data=held_out, overwrite=True)
        return Page.of(job["output"]).text

    looping = trained_on("cat" + " cat" * 60)
    assert "Repetition" in looping and "never stop" in looping
    assert "No warnings" in trained_on("cat")


@pytest.mark.parametrize(
    ("run", "titles"),
    [
        (facts([4, 3, 2, 1], {2: 2.0, 4: 1.9}), []),
        (facts([4, 3, 2, 1], {2: 2.0, 4: 2.02}), []),
        (facts([4, 3, 2, 1], {1: None, 2: 2.0, 4: 2.3}), ["Overfitting"]),
        (facts([2, 2, 3, 4], {2: 2.0, 4: 2.3}), ["The model is getting worse"]),
        (facts([4, 3], {2: None}), ["The evaluation loss is not finite"]),
        (facts([3, 3] * 10), ["The loss is not falling"]),
        (facts([1], peak_bytes=2**31), ["More memory than predicted"]),
        (facts([1], data=[DataFacts("Data", 10, [64] * 10, 3, 2, 0, [])]), ["Replies are truncated"]),
        (facts([]), []),
        (facts([0.0]), []),
    ],
)
def test_warnings(run, titles):
    assert [finding.title for finding in find_problems(run)] == titles
    assert all(title in Page(page.render(run)).text for title in titles or ["No warnings"])


def test_a_long_run_makes_a_small_page_that_keeps_a_spike():
    losses = [2 + math.sin(step) for step in range(50_000)]
    losses[31_234] = 900
    html = page.render(facts(losses))
    assert len(html) < 40_000 and ">1000</text>" in html


def test_a_huge_data_set_is_only_sampled():
    examples = mock.MagicMock(**{"__len__.return_value": 10**10, "__getitem__.return_value": [0] * 7})
    found = callbacks._data_facts("Data", mock.MagicMock(examples=examples))
    assert found.examples == 10**10 and found.lengths == [7] * examples.__getitem__.call_count
    assert len(found.lengths) <= 2000 and not examples.__iter__.called


def test_the_report_is_refreshed_during_the_run_and_shows_a_failure(job, monkeypatch):
    seen, step = [], NativeEngine.step

    def looking(*arguments):
        if done := len(runs.losses(job["output"])):
            seen.append(Page.of(job["output"]).text)
        if done == 2:
            raise glmtune.RunError("The GPU fell out.")
        return step(*arguments)

    monkeypatch.setattr(NativeEngine, "step", looking)
    monkeypatch.setattr(callbacks, "_SECONDS_BETWEEN_PAGES", 0)
    with pytest.raises(glmtune.RunError):
        glmtune.train(**job | {"max_steps": 5})
    assert "running" in seen[0] and "1 of 5" in seen[0] and "2 of 5" in seen[1]
    assert "failed" in Page.of(job["output"]).text and "The GPU fell out." in Page.of(job["output"]).text


def test_a_failing_callback_does_not_end_the_run(cli, job, monkeypatch):
    wandb = mock.Mock(**{"init.return_value.log.side_effect": ConnectionError("no network")})
    monkeypatch.setattr(trackers, "import_wandb", lambda: wandb)
    monkeypatch.setattr(page, "render", mock.Mock(side_effect=OSError("no space")))
    monkeypatch.setattr(sample_replies, "generate", mock.Mock(side_effect=MemoryError))
    outcome = cli("train", *runs.flags(job), "--wandb", "sql")
    assert outcome.status == 0 and runs.final_weights(job["output"])
    assert [outcome.err.count(text) for text in ("no network", "no space", "sample replies failed")] == [1, 1, 1]


def test_someone_elses_report_is_not_replaced(job, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(glmtune.InputError, match=r"not a glmtune run, and has report\.html"):
        glmtune.train(**job | {"output": tmp_path})


def test_the_trackers_get_every_row_across_a_resume(job, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    wandb, run = mock.Mock(), job["output"]
    monkeypatch.setattr(trackers, "import_wandb", lambda: wandb)
    job |= {"tensorboard": True, "wandb": "sql", "eval_data": job["data"], "sample_replies": 0}
    glmtune.train(**job, seed=1)
    wandb.init.return_value.log.reset_mock()
    glmtune.train(**job, overwrite=True)
    glmtune.train(**job | {"max_steps": 3})
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(runs.losses(run))
    assert [event.step for event in events.Scalars("eval_loss")] == [2, 3]
    assert len(list((run / "tensorboard").iterdir())) == 2
    sent = [call.args[0] for call in wandb.init.return_value.log.call_args_list]
    rows = tiny.read_jsonl(run / "metrics.jsonl")
    assert sent == [{name: value for name, value in row.items() if name != "eval_set"} for row in rows]
    replaced, first, resumed = (call.kwargs for call in wandb.init.call_args_list)
    assert replaced["id"] != first["id"] == resumed["id"] and first["project"] == "sql"


def test_only_what_is_asked_for_is_imported(job, monkeypatch):
    for name in {"jieba", "nltk", "rouge_chinese", "tensorboard", "wandb"}:
        monkeypatch.setitem(sys.modules, name, None)
    for option in ({"tensorboard": True}, {"wandb": "sql"}):
        with pytest.raises(glmtune.InputError, match=rf"pip install '\.\[{next(iter(option))}\]'"):
            glmtune.train(**job, **option)
    glmtune.train(**job)
    assert "After step 2" in Page.of(job["output"]).text
