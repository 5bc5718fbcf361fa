"""When a job waits, and how a run's folder is read."""

import json
import os
import sys

import pytest
from fastapi.testclient import TestClient

from glmtune.core.storage.run_results import LOCK_FILE, STATUS_FILE
from glmtune.web.app import make_app
from glmtune.web.jobs.job import Job, Memory
from glmtune.web.jobs.queue import JobQueue, fits_beside
from glmtune.web.jobs.request import JobRequest, NeedsConsent
from glmtune.web.runs import open_run


def needs(peak, usable=0, device="cpu"):
    return Memory(device=device, peak_bytes=peak, usable_bytes=usable)


@pytest.mark.parametrize(
    ("job", "running", "fits"),
    [
        (None, [], True),
        (needs(11, 10), [], True),
        (needs(4, 5), [needs(6, 10)], True),
        (needs(4, 5), [needs(6, 10), needs(1)], False),
        (needs(1, 10), [None], False),
        (None, [needs(1, 10)], False),
        (needs(1, 10), [needs(1, 10, "cuda")], False),
    ],
)
def test_a_job_starts_if_all_the_peaks_fit_or_it_is_alone(job, running, fits):
    assert fits_beside(job, running) is fits


@pytest.fixture
def terminal_run(workspace):
    """The folder of a run that needs 6 bytes, and the open lock file by which this process seems to train it."""
    (folder := workspace.root / "theirs").mkdir()
    (folder / "run.yaml").write_text("format_version: 1\ndevice: cpu\ntotal_steps: 2000\n")
    (folder / STATUS_FILE).write_text(json.dumps({"state": "running", "pid": os.getpid(), "predicted_peak_bytes": 6}))
    rows = [json.dumps({"step": step, "loss": float(step), "seconds": 2.0}) for step in range(1, 1001)]
    (folder / "metrics.jsonl").write_text("\n".join([*rows, '{"step": 1000, "eval_loss": NaN}', '{"step": 10']))
    with (folder / LOCK_FILE).open("w") as lock:
        yield lock


def test_a_job_waits_for_a_terminals_run_and_holds_up_later_ones(workspace, terminal_run, monkeypatch):
    started = []
    monkeypatch.setattr(Job, "start", lambda job, _: started.append(job.request.options["output"]) or job.stop())

    def submit(name, peak):
        options = {"model": "m", "data": ["data.csv"], "output": name}
        queue.submit(JobRequest(command="train", options=options), needs(peak, 10))

    queue = JobQueue(workspace)
    for name, peak in (("small", 4), ("large", 5), ("behind", 1)):
        submit(name, peak)
    assert started == ["small"]
    terminal_run.close()
    submit("last", 1)
    assert started == ["small", "large", "behind", "last"]


def test_a_long_torn_log_gives_thinned_curves_and_the_time_left(workspace, terminal_run):
    run = open_run("theirs", workspace).details()
    assert (run["state"], run["step"], run["seconds_left"], run["eval_loss"]) == ("running", 1000, 2000, None)
    assert len(run["curves"]["loss"]) <= 400 and run["curves"]["loss"][0] == (3, 2.0)
    terminal_run.close()  # The process with that number is no longer the run's.
    assert open_run("theirs", workspace).state == "killed"


def test_a_job_is_checked_again_when_it_starts(workspace):
    request = JobRequest(command="train", options={"model": "m", "data": ["data.csv"], "output": "run"})
    job = Job.create(workspace.root / "run/.jobs", request, None, workspace)
    (workspace.root / "data.csv").unlink()
    (workspace.root / "data.csv").symlink_to("../outside/data.csv")
    assert job.start({}) is None
    assert (job.state(), job.as_json()["refusals"][0]["option"]) == ("failed", "data")


def test_a_job_that_ends_while_it_is_read_is_not_shown_without_its_files(workspace, monkeypatch):
    request = JobRequest(command="predict", options={"output": "data.csv"})
    job = Job.create(workspace.root / "run/.jobs", request, None, workspace)
    states = iter(["running"])
    monkeypatch.setattr(Job, "state", lambda _: next(states, "finished"))
    client = TestClient(make_app(workspace, JobQueue(workspace), "token", 1), base_url="http://127.0.0.1:1")
    answers = [client.get("/api/job", params={"job": job.id, "token": "token"}).json() for _ in range(2)]
    last = next(answer for answer in answers if answer["state"] == "finished")
    assert [file["name"] for file in last["files"]] == ["data.csv"]


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS does not count what a process writes")
def test_a_download_shows_how_much_is_saved(workspace):
    job = Job.create(workspace.root / "run/.jobs", JobRequest(command="train"), None, workspace)
    job.record.pid = os.getpid()
    with (job.folder / "log.txt").open("w") as log:
        print("Fetching *.safetensors of a/b.", file=log, flush=True)
        before = job.as_json()["fetched_bytes"]
        (workspace.root / "weights").write_bytes(bytes(2**20))
        assert job.as_json()["fetched_bytes"] >= before + 2**20
        print("Plan: one example at a time.", file=log, flush=True)
        assert job.as_json()["fetched_bytes"] is None


def test_trying_a_stored_job_again_asks_before_its_code_runs(workspace):
    options = {"model": "m", "data": ["data.csv"], "converter": "own.py:f"}
    Job.create(workspace.root / "run/.jobs", JobRequest(command="train", options=options), None, workspace).stop()
    run = open_run("run", workspace)
    with pytest.raises(NeedsConsent):
        run.resuming(allows_code=False)
    assert run.resuming(allows_code=True).options == options | {"output": "run"}
