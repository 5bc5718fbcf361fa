import getpass
import json
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

import glmtune
from glmtune.commands.check import fast_paths, privacy, runner
from glmtune.commands.check.bench import Bench
from glmtune.commands.check.catalogue import CHECKS
from glmtune.commands.check.worker import outcome_of
from glmtune.ops import pointwise
from glmtune.ops.attention import registry
from glmtune.ops.attention.cached import CachedAttention

IN_ONE_PROCESS = [name for name, check in CHECKS.items() if not check.function.startswith("processes.")]
WORKER = """
import json, os, subprocess, sys, time
job = json.loads(sys.argv[1])
for name in job["names"]:
    if name == "packing":
        print("Illegal instruction in", os.path.expanduser("~/work/lib.so"), file=sys.stderr, flush=True)
        os._exit(132)
    if name == "collective":
        rank = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        open(os.environ["RANK_PID"], "w").write(str(rank.pid))
        time.sleep(600)
    status = "failed" if name == "device" and job["device"] == "cuda" else "passed"
    print(json.dumps([{"status": status, "detail": job["device"]}, True]), flush=True)
"""


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("check"), "cpu")


@pytest.fixture
def stand_in_worker(tmp_path, monkeypatch):
    (tmp_path / "stand_in_worker.py").write_text(WORKER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("RANK_PID", str(tmp_path / "pid"))
    monkeypatch.setattr(runner, "_WORKER", "stand_in_worker")


@pytest.mark.parametrize("name", IN_ONE_PROCESS)
def test_each_check_passes_on_a_cpu_or_says_why_it_is_skipped(bench, name):
    outcome = outcome_of(name, bench)
    may_skip = name == "driver" or name.startswith("kernel-")
    assert outcome.detail and outcome.status in ("passed", *["skipped"] * may_skip), outcome


def test_a_wrong_gradient_a_wrong_cache_and_a_wrong_kernel_are_found(bench, monkeypatch):
    rotate, attend = pointwise.ROTATE.plain, CachedAttention.__call__
    monkeypatch.setattr(pointwise.ROTATE, "plain", lambda *given: rotate(*given[:-1], 1))
    monkeypatch.setattr(CachedAttention, "__call__", lambda *given, **named: attend(*given, **named) + 0.01)
    assert [outcome_of(name, bench).status for name in ("fused-lora", "generation")] == ["failed"] * 2
    monkeypatch.undo()
    monkeypatch.setattr(registry.ATTENTION, "kernels", [replace(registry.BLOCKED, run=lambda *_: 1 / 0)])
    monkeypatch.setattr(registry.ATTENTION, "_chosen", {})
    assert "ZeroDivisionError" in outcome_of("kernel-attention", bench).detail
    fallen_back = outcome_of("packing", bench)
    assert fallen_back.status == "failed" and "Blocked attention is off" in fallen_back.detail


def test_half_precision_is_allowed_the_rounding_of_the_plain_path_and_no_more():
    def status(ours, plain):
        found, exact = [torch.tensor(1 + ours)], [torch.tensor(1.0)]
        return fast_paths._compared("", found, exact, torch.bfloat16, lambda _: [torch.tensor(1 + plain)]).status

    assert [status(0.2, 0.1), status(0.2, 0.01), status(torch.nan, 0.1)] == ["passed", "failed", "failed"]


def test_a_crash_and_a_hang_fail_their_own_checks_and_leave_no_process(cli, stand_in_worker, tmp_path):
    done = cli("check", "--json", "--time-limit", 3, *(f"--only={name}" for name in ("collective", "packing", "int8")))
    checks = {each["name"]: each for each in done.json["checks"]}
    assert done.status == 1 and not done.json["passed"]
    assert [name for name, each in checks.items() if each["status"] == "failed"] == ["collective", "packing"]
    assert "within 3 s" in checks["collective"]["detail"] and "NCCL_P2P_DISABLE" in checks["collective"]["remedy"]
    assert checks["packing"]["detail"] == "Its process ended with status 132. Illegal instruction in .../lib.so"
    assert checks["int8"]["status"] == "passed"
    rank = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(rank) or psutil.Process(rank).status() == psutil.STATUS_ZOMBIE


def test_a_gpu_that_cannot_be_used_fails_and_the_rest_runs_on_the_cpu(cli, stand_in_worker):
    result = glmtune.check(device="cuda", only=["int8"])
    assert [(each["status"], each["detail"]) for each in result["checks"][2:]] == [
        ("failed", "cuda"),
        ("passed", "cpu"),
    ]
    done = cli("check", "--only", "int8")
    assert done.status == 0 and "4 passed, 0 failed, 0 skipped" in done.out


def test_an_unknown_check_is_refused(cli):
    done = cli("check", "--only", "paking")
    assert done.status == 2 and "Did you mean packing?" in done.err


def test_the_real_worker_reports_a_torch_that_cannot_be_imported(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudnn.so.9: cannot open shared object file')")
    monkeypatch.setenv(
        "PYTHONPATH", f"{tmp_path}{';' if sys.platform == 'win32' else ':'}{Path(glmtune.__file__).parents[1]}"
    )
    result = glmtune.check(device="cpu", only=["packing"])
    assert [each["status"] for each in result["checks"]] == ["failed", "skipped", "failed", "failed"]
    assert "libcudnn.so.9" in result["checks"][0]["detail"] and "peft" in result["checks"][0]["detail"]


def test_a_message_loses_names_paths_addresses_and_secrets(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0123456789abcdef")
    monkeypatch.setattr(getpass, "getuser", lambda: "lihua")
    monkeypatch.setattr(privacy.platform, "node", lambda: "node7.lab")
    monkeypatch.setattr(Path, "home", lambda: Path("/home/li hua"))
    text = (
        r"lihua@node7.lab 10.1.2.3 /home/li hua/acme/a.py C:\Users\Wang\b.dll '/data/acme/c' /tmp/torchinductor_lihua "
        f"0123456789abcdef hf_{'x' * 30} http://me:pw@proxy:80 /dev/shm torch 2.13.0+cu130 and/or"
    )
    assert privacy.anonymous(text) == (
        "<user>@<host> <address> .../a.py .../b.dll '.../c' .../torchinductor_<user> "
        "<secret> <secret> <address> /dev/shm torch 2.13.0+cu130 and/or"
    )
    assert privacy.anonymous("pip install '.[kernels]'") == "pip install '.[kernels]'"


@pytest.mark.gpu
def test_the_checks_of_one_process_pass_on_a_gpu(tmp_path):
    outcomes = {name: outcome_of(name, Bench(tmp_path, "cuda")) for name in IN_ONE_PROCESS}
    assert not {name: each for name, each in outcomes.items() if each.status == "failed"}
    json.dumps([each.figures for each in outcomes.values()], allow_nan=False)
