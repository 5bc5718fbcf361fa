"""SwanLab gets a run's metrics and options, and nothing else. Its real client runs offline."""

import os
import signal
import socket
import sys
from unittest import mock

import pytest

import glmtune
from glmtune.reporting import trackers

from support import tiny


@pytest.fixture
def job(llama, data, tmp_path, monkeypatch):
    no_network = mock.Mock(side_effect=OSError("offline"))
    monkeypatch.setattr(socket, "getaddrinfo", no_network)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    with mock.patch.dict(os.environ, SWANLAB_SAVE_DIR=str(tmp_path), SWANLAB_ROOT=str(tmp_path)):
        yield {"model": llama, "data": data, "batch_size": 2, "sample_replies": 0, "output": tmp_path / "run"}
    no_network.assert_not_called()


def test_it_gets_every_row_across_a_failure_and_a_resume(job, monkeypatch, caplog):
    swanlab, handlers = trackers.import_swanlab(), set()
    for name in ("init", "log"):
        monkeypatch.setattr(swanlab, name, mock.Mock(wraps=getattr(swanlab, name)))

    def fail_once(event):
        handlers.add(signal.getsignal(signal.SIGINT).__module__.partition(".")[0])
        if swanlab.init.call_count == 1:
            raise ValueError("Stop here.")

    job |= {"swanlab": "team/sql", "swanlab_mode": "offline", "eval_data": job["data"], "max_steps": 2}
    with pytest.raises(ValueError, match="Stop here"):
        glmtune.train(**job, callbacks=[fail_once])
    glmtune.train(**job, callbacks=[fail_once])
    assert "Could not write" not in caplog.text
    assert handlers == {"glmtune"}
    sent = [{"step": call.kwargs["step"], **call.args[0]} for call in swanlab.log.call_args_list]
    rows = tiny.read_jsonl(job["output"] / "metrics.jsonl")
    assert sent == [{name: value for name, value in row.items() if name != "eval_set"} for row in rows]
    first, resumed = (call.kwargs for call in swanlab.init.call_args_list)
    assert (first["workspace"], first["project"], first["id"]) == ("team", "sql", resumed["id"])
    stored = b"".join(path.read_bytes() for path in job["output"].glob("swanlog/**/*") if path.is_file())
    assert b"eval_loss" in stored
    assert b"lora_rank" in stored
    assert not any(text.encode() in stored for text in ("tokens/s", "torch==", sys.executable))


def test_refusals(job, monkeypatch):
    with pytest.raises(glmtune.InputError, match="--swanlab-mode needs --swanlab"):
        glmtune.train(**job, swanlab_mode="offline")
    monkeypatch.setitem(sys.modules, "swanlab", None)
    with pytest.raises(glmtune.InputError, match=r"pip install '\.\[swanlab\]'"):
        glmtune.train(**job, swanlab="sql")
