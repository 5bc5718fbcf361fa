"""An interrupted `predict` goes on where it was, and replaces nothing that is not its own."""

import json
import os
import signal
import time
from itertools import islice

import pytest
from filelock import FileLock

import glmtune
from glmtune.prediction.journal import Journal

from support import tiny

RECORDS = [{"id": number, "prompt": " ".join(tiny.WORDS[number : number * 2])} for number in range(10)]
RECORDS[0]["prompt"], RECORDS[6]["prompt"] = "a", ""


@pytest.fixture
def job(llama, tmp_path):
    data = tiny.write_jsonl(tmp_path / "in.jsonl", RECORDS)
    return {"model": llama, "data": data, "max_new_tokens": 3, "temperature": 1.0, "batch_size": 1}


def stop_after(count, stop, monkeypatch):
    """Call `stop` once `count` more answers are in the journal."""
    recording = Journal.recording

    def stopping(journal, answers):
        yield from islice(recording(journal, answers), count)
        stop()

    monkeypatch.setattr(Journal, "recording", stopping)


def interrupt(count, **options):
    def stop():
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(glmtune.Stopped, match="same command resumes"):
        stop_after(count, stop, patch)
        glmtune.predict(**options)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_same_command_resumes_after_a_kill(job, tmp_path, monkeypatch):
    whole, output = tmp_path / "whole.csv", tmp_path / "out.csv"
    unbroken = glmtune.predict(**job, output=whole)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # Its threads would not survive a fork.
    if not (child := os.fork()):
        try:
            stop_after(5, lambda: os.kill(os.getpid(), signal.SIGKILL) or time.sleep(9), monkeypatch)
            glmtune.predict(**job, output=output)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert output.read_text(encoding="utf-8-sig").startswith("id,prompt,prediction\n0,a,")
    resumed = glmtune.predict(**job | {"batch_size": 3}, output=output)
    assert output.read_bytes() == whole.read_bytes()
    assert (resumed["resumed"], resumed["examples"], resumed["failed"]) == (5, 10, 1)
    assert resumed["generated_tokens"] < unbroken["generated_tokens"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.csv", "whole.csv"]


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_a_line_that_a_crash_cut_off_is_made_again(name, job, tmp_path):
    whole, output = tmp_path / f"whole-{name}", tmp_path / name
    glmtune.predict(**job, output=whole)
    interrupt(4, **job, output=output)
    for path in filter(os.path.exists, (output, Journal(output).path)):
        path.write_bytes(path.read_bytes()[:-5])
    interrupt(2, **job, output=output, overwrite=True)
    assert glmtune.predict(**job, output=output)["resumed"] == 5
    assert output.read_bytes() == whole.read_bytes()


def test_another_job_does_not_resume(job, model_folder, tmp_path):
    job["output"] = tmp_path / "out.csv"
    interrupt(2, **job)
    other = tiny.write_jsonl(tmp_path / "other.jsonl", [*RECORDS[:-1], RECORDS[-1] | {"id": 0}])
    changes = {
        "--seed 42": {"seed": 1},
        "other data": {"data": other},
        "another model": {"model": model_folder("qwen3")},
    }
    for cause, change in changes.items():
        with pytest.raises(glmtune.InputError, match=f"was begun with {cause}"):
            glmtune.predict(**job | change)
    job["output"].write_text("my own notes")
    with pytest.raises(glmtune.InputError, match="is not this job's"):
        glmtune.predict(**job)
    assert glmtune.predict(**job, seed=1, overwrite=True)["resumed"] == 0


def test_no_other_file_is_replaced_unasked(job, tmp_path):
    output = tmp_path / "out.jsonl"
    glmtune.predict(**job, output=output)
    finished = output.read_bytes()
    assert glmtune.predict(**job, output=output)["generated_tokens"] == 0
    with pytest.raises(glmtune.InputError, match="is not this job's"):
        glmtune.predict(**job, output=output, seed=1)
    with pytest.raises(glmtune.InputError, match="would replace the data"):
        glmtune.predict(**job | {"data": output}, output=output, overwrite=True)
    with FileLock(tmp_path / ".out.jsonl.lock"), pytest.raises(glmtune.InputError, match="Another glmtune process"):
        glmtune.predict(**job, output=output, overwrite=True)
    with pytest.raises(glmtune.InputError, match="does not name a format"):
        glmtune.predict(**job, output=tmp_path / "out.xls")
    Journal(output).path.write_text(json.dumps({"mine": 1}))
    with pytest.raises(glmtune.InputError, match="is not glmtune's"):
        glmtune.predict(**job, output=output)
    assert output.read_bytes() == finished


def test_an_output_in_the_folder_of_the_data_is_not_read_on_resuming(job, tmp_path):
    job |= {"data": tmp_path, "output": tmp_path / "out.jsonl"}
    interrupt(5, **job)
    assert glmtune.predict(**job)["examples"] == len(RECORDS)
