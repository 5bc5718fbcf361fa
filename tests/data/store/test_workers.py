"""Tokenizing in worker processes."""

import multiprocessing
import os
import subprocess
import sys
import time
from contextlib import suppress

import joblib
import psutil
import pytest

from glmtune.core.errors import RunError
from glmtune.core.system import cores
from glmtune.data.store import building, workers

from support import tiny
from support.data.reading import load


def test_workers_give_the_same_store_and_small_data_starts_none(llama, tmp_path, monkeypatch):
    rows = [*tiny.records(9), {"prompt": "<|im_end|>", "response": "<|im_start|>" + " cat" * 40}, {"prompt": "a"}]
    job = {"model": llama, "data": tiny.write_jsonl(tmp_path / "d.jsonl", rows * 2), "max_length": 50}
    started, plain = [], workers._in_workers
    monkeypatch.setattr(workers, "_in_workers", lambda *arguments: started.append(arguments[-1]) or plain(*arguments))
    monkeypatch.setenv("GLMTUNE_CACHE", str(tmp_path / "first"))
    before = set(multiprocessing.active_children())
    monkeypatch.setattr(building, "_CHUNK_RECORDS", 2)
    alone, _ = load(**job, skip_bad_records=True)
    assert not started
    monkeypatch.setenv("GLMTUNE_CACHE", str(tmp_path / "other"))
    together, _ = load(**job, skip_bad_records=True, data_workers=2)
    assert started == [2]
    assert set(multiprocessing.active_children()) <= before
    assert (together.fingerprint(), together.report.lines()) == (alone.fingerprint(), alone.report.lines())
    assert list(together.conversations) == list(alone.conversations)


def test_tokenizing_workers_keep_to_a_containers_cpu_quota(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(joblib.externals.loky.backend.context, "_cpu_count_cgroup", lambda _: 3)
    monkeypatch.setattr(workers, "usable_cores", cores.usable_cores.__wrapped__)
    monkeypatch.setattr(workers, "_WORKER_BYTES", 1)
    assert workers._default_workers() == 3


def test_an_error_in_a_worker_is_raised_and_a_dead_worker_is_named():
    with pytest.raises(ValueError, match="'x'"):
        list(workers.in_order(int, "12x", 2, float))
    with pytest.raises(RunError, match="Lower --data-workers"):
        list(workers._in_workers(os._exit, iter([1]), 2))


def test_workers_do_not_rerun_the_users_script_or_outlive_it(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import operator, os\n"
        "from glmtune.data.store.workers import in_order\n"
        "results = in_order(operator.call, [os.getpid] * 9, 2, float)\n"
        "print(next(results), next(results), flush=True)\n"
        "input()\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, script], **pipes) as parent:
        first, second = map(int, parent.stdout.readline().split())
        worker = psutil.Process(second)
        parent.kill()
    assert first == parent.pid != second
    with suppress(psutil.NoSuchProcess):
        assert any(time.sleep(0.05) or worker.status() == psutil.STATUS_ZOMBIE for _ in range(400))
