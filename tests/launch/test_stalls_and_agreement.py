"""What the ranks of a job must agree on, and which waits are not stalls."""

import os
import threading
import time

import psutil
import pytest

from glmtune import InputError
from glmtune.core.config.options import TrainOptions
from glmtune.core.config.recipe import recipe_names
from glmtune.core.storage.files import sync
from glmtune.distributed.context import DistributedContext
from glmtune.launch.heartbeat_monitor import HeartbeatMonitor
from glmtune.launch.liveness import LivenessCheck
from glmtune.training.checkpoint.record import check_ranks_match, check_same_recipe


def progresses_while(wait, monkeypatch):
    """Whether the heartbeats of a thread that calls `wait(block)` show progress while it is blocked."""
    monkeypatch.setattr(HeartbeatMonitor, "_disk_bytes", lambda _: 0)
    monkeypatch.setattr(HeartbeatMonitor, "_cpu_seconds", lambda _: 0.0)
    monitors, blocked, released = [], threading.Event(), threading.Event()

    def work():
        monitors.append(HeartbeatMonitor(DistributedContext(), on_gpu=False))
        wait(lambda *_: (blocked.set(), released.wait()))

    (thread := threading.Thread(target=work)).start()
    blocked.wait()
    progress = [(time.sleep(0.02), monitors[0].beat().progress)[1] for _ in range(10)]
    released.set()
    thread.join()
    return progress[-1] > progress[-2]


def test_a_wait_for_the_disk_is_progress_and_another_wait_is_not(monkeypatch, tmp_path):
    def slow_fsync(block):
        monkeypatch.setattr(os, "fsync", block)
        sync(tmp_path)

    assert progresses_while(slow_fsync, monkeypatch)
    assert not progresses_while(lambda block: block(), monkeypatch)
    monkeypatch.setattr(psutil.Process, "status", lambda _: psutil.STATUS_DISK_SLEEP)
    assert progresses_while(lambda block: block(), monkeypatch)


def test_a_rank_that_holds_the_gil_on_a_slow_disk_is_not_lost(monkeypatch):
    now, liveness = time.monotonic(), LivenessCheck(1, own_rank=-1)
    liveness.record([HeartbeatMonitor(DistributedContext(), on_gpu=False).beat()])
    monkeypatch.setattr(psutil.Process, "cpu_times", lambda _: (0.0, 0.0))
    monkeypatch.setattr(time, "monotonic", lambda: now + 1000)
    assert "no heartbeat" in liveness.check(300).message
    liveness.discount_pause(1000)  # As that process itself sees it, when it wakes.
    assert liveness.check(300) is None
    monkeypatch.setattr(time, "monotonic", lambda: now + 2000)
    monkeypatch.setattr(psutil.Process, "status", lambda _: psutil.STATUS_DISK_SLEEP)
    assert liveness.check(300) is None


def test_ranks_are_refused_for_every_difference_that_a_resume_is():
    names = recipe_names("lora")
    assert {"quantize", "max_length", "data_weights", "order", "cross_document_attention", "lora_rank"} <= set(names)
    fingerprints = dict.fromkeys(["model", "adapter", "data"], "same")
    record = TrainOptions(data="unread", num_attention_heads=2).model_dump() | {"fingerprints": fingerprints}
    record["total_steps"] = 1

    class TwoRanks(DistributedContext):
        first = None

        def gather(self, what, own):
            self.first = self.first or own
            return [self.first, own]

    check_ranks_match(record, None, world := TwoRanks())
    for name in [*names, "dtype", "patience"]:
        flag, other = f"--{name.replace('_', '-')}", record | {name: "another"}
        with pytest.raises(InputError, match=f"Rank 1 and rank 0 differ in {flag}"):
            check_ranks_match(other, None, world)
        if name in names:
            with pytest.raises(InputError, match=flag):
                check_same_recipe(record, other)
    check_ranks_match(record | {"data": ["moved"], "memory_limit": 1, "output": "elsewhere"}, None, world)
