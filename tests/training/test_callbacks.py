"""A user's callbacks see the run, may stop it, and never cost it a finished step."""

import json
import sys

import pytest

import glmtune

from support import many, runs, tiny
from support.processes import forks


class Recorder(glmtune.Callback):
    def __init__(self):
        self.calls, self.rows = [], []

    def on_step(self, event):
        self.calls.append(f"step {event.step}/{event.total_steps}")
        self.rows.append(dict(event.metrics))
        event.metrics.clear()  # The run has its own.

    def on_evaluate(self, event):
        self.calls.append(f"evaluate {event.step}")
        self.rows.append(event.metrics)

    def on_save(self, event):
        assert (event.path / "adapter_model.safetensors").is_file()
        self.calls.append(f"save {event.path.name}")

    def on_end(self, event):
        self.calls.append("end")
        self.summary = event.metrics


@pytest.fixture(scope="module")
def job(llama, data):
    recipe = {"batch_size": 4, "max_steps": 3, "learning_rate": 1e-2, "adam_epsilon": 1e-3}
    return {"model": llama, "data": data, "eval_data": data, "save_steps": 2, "eval_steps": 2, **recipe}


@pytest.fixture
def reference(job, tmp_path_factory):
    """The run without callbacks, which is trained once."""
    glmtune.train(**job, output=(folder := tmp_path_factory.getbasetemp() / "without-callbacks"))
    return folder


def test_callbacks_see_everything_and_change_nothing(job, reference, tmp_path, caplog):
    summary = glmtune.train(**job, output=tmp_path, callbacks=[seen := Recorder()])
    assert seen.calls == [
        *("step 1/3", "step 2/3", "save step-000002", "evaluate 2", "save best"),
        *("step 3/3", "save step-000003", "evaluate 3", "save best", "save final", "end"),
    ]
    assert seen.rows == tiny.read_jsonl(tmp_path / "metrics.jsonl")
    assert seen.summary == summary == json.loads((tmp_path / "summary.json").read_text())
    runs.assert_same_run(tmp_path, reference)
    glmtune.train(**job, output=tmp_path, callbacks=[again := Recorder()])
    assert again.calls == ["end"] and "finished already, so the callbacks get only on_end" in caplog.text


def test_a_stop_leaves_a_result_and_the_same_call_goes_on(job, reference, tmp_path):
    summary = glmtune.train(**job, output=tmp_path, callbacks=[lambda event: event.stop(), seen := Recorder()])
    assert (summary["steps"], summary["stopped_early"], summary["stopped_by_callback"]) == (1, True, True)
    assert seen.calls == ["step 1/3", "save step-000001", "evaluate 1", "save best", "save final", "end"]
    assert glmtune.train(**job, output=tmp_path)["steps"] == 3
    assert runs.losses(tmp_path) == runs.losses(reference)


@pytest.mark.parametrize(("hook", "saved"), [("on_step", 1), ("on_save", 2), ("on_evaluate", 2), ("on_end", 3)])
def test_an_exception_comes_through_and_loses_no_step(job, reference, tmp_path, hook, saved):
    def fail(self, event):
        raise OSError("mine")

    with pytest.raises(OSError, match=r"^mine"):
        glmtune.train(**job, output=tmp_path, callbacks=[type("Failing", (), {hook: fail})()])
    assert runs.checkpoints(tmp_path)[-1] == f"step-{saved:06}" and len(runs.losses(tmp_path)) == saved
    glmtune.train(**job, output=tmp_path)
    runs.assert_same_run(tmp_path, reference)


async def never_awaited(event):
    pass


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (Recorder, "Pass an instance"),
        (type("Other", (), {"on_step_end": print})(), "on_step_end, which would never be called"),
        (lambda step, metrics: None, "Give it one parameter"),
        (never_awaited, "async"),
        ("tensorboard", "no function and has no hook"),
    ],
)
def test_a_callback_that_would_not_run_is_refused(job, tmp_path, callback, message):
    with pytest.raises(glmtune.InputError, match=message):
        glmtune.train(**job, output=tmp_path, callbacks=[callback])


SEVERAL_PROCESSES = """
import json, sys, glmtune

def watch(event):
    print(event.metrics["loss"])
    if event.step == 2:
        raise KeyError("mine")

try:
    glmtune.train(**json.loads(sys.argv[1]), nproc=2, callbacks=[watch])
except KeyError:
    sys.exit(7)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and uses Linux's loopback interface")
def test_with_several_processes_records_reach_the_ranks_and_callbacks_run_in_the_caller(job, reference, tmp_path):
    job = job | {"data": tiny.records(10), "output": tmp_path / "run", "save_steps": 3, "sample_replies": 0}
    (script := tmp_path / "script.py").write_text(SEVERAL_PROCESSES)
    command = [sys.executable, script, json.dumps(job, default=str)]
    status, out, err = forks.Command(command, tmp_path, many.environment()).finish()
    assert status == 7, err
    assert list(map(float, out.split())) == runs.losses(tmp_path / "run")
    assert runs.checkpoints(tmp_path / "run") == ["step-000002"]
    glmtune.train(**job)
    many.assert_close_run(tmp_path / "run", reference)
