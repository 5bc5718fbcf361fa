"""Mocked machines: unusable GPUs, WSL2, Windows, clusters and containers."""

import os
import platform
import socket
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import distributed

import glmtune
from glmtune.builders import hardware
from glmtune.core.config.options import PlanOptions
from glmtune.core.parallel_layout import ParallelLayout
from glmtune.core.system.launcher_environment import RankInfo
from glmtune.core.system.sizes import GIB, MIB
from glmtune.devices import cuda_checks, memory
from glmtune.distributed import context
from glmtune.launch import launcher, network_interface, rendezvous
from glmtune.planning.estimator.pinned import pinned_bytes

from support import tiny

CUDA = torch.device("cuda")
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120", "compute_120"]


@pytest.fixture(autouse=True)
def _private_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))


def device(name="auto", **named):
    return hardware.choose_device(PlanOptions(device=name), **named).type


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A function that sets what nvidia-smi prints, and the CUDA version of a torch that finds no device."""

    def set_up(answer, cuda, status=0):
        if answer is not None:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'\nexit {status}\n")
            (tmp_path / "nvidia-smi").chmod(0o700)
        monkeypatch.setattr(torch.version, "cuda", cuda)

    del os.environ["CUDA_VISIBLE_DEVICES"]
    os.environ["PATH"] = str(tmp_path)
    monkeypatch.setattr(cuda_checks, "_DEVICE_FILES", tmp_path)
    return set_up


@pytest.mark.parametrize(
    ("answer", "cuda", "message"),
    [
        ("Tesla T4, 580.65.06", None, "Tesla T4.*without CUDA.*Install a CUDA build"),
        ("NVIDIA A100, 535.104.05", "13.0", "A100.*needs driver 580, and this is 535.*cu126"),
        ("Tesla K80, 470.82.01", "12.6", "needs driver 525, and this is 470.*Upgrade the driver\\."),
        ("NVIDIA H100, 580.65.06", "13.0", "cannot start CUDA.*nvidia-smi"),
    ],
)
def test_a_gpu_that_torch_cannot_use_stops_the_job(machine, monkeypatch, answer, cuda, message):
    machine(answer, cuda)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    for name in ("auto", "cuda"):
        with pytest.raises(glmtune.InputError, match=f"(?s){message}.*--device cpu"):
            device(name)
    assert (device("cpu"), device("cuda", may_be_absent=True)) == ("cpu", "cuda")
    for hidden in ("", "-1", "NoDevFiles"):
        os.environ["CUDA_VISIBLE_DEVICES"] = hidden
        assert device() == "cpu"


def test_training_stops_before_it_writes_anything(machine, cli, llama, data, tmp_path):
    machine("Tesla V100, 535.104.05", "13.0")
    outcome = cli("train", "--model", llama, "--data", data, "--output", tmp_path / "run")
    assert outcome.status == 2 and "V100" in outcome.err and not (tmp_path / "run").exists()


@pytest.mark.parametrize("answer", [None, "No devices were found", "Failed to initialize NVML: version mismatch"])
def test_the_toolkit_without_a_gpu_is_a_cpu_machine(machine, tmp_path, answer):
    machine(answer, None, status=6)
    (tmp_path / "nvidiactl").touch()
    assert device() == "cpu"
    (tmp_path / "nvidia0").touch()
    with pytest.raises(glmtune.InputError, match="has an NVIDIA GPU"):
        device()


@pytest.fixture
def gpu(monkeypatch):
    def set_up(capability, built=CUDA_13):
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        answers = {"is_available": True, "get_arch_list": built, "get_device_capability": capability}
        for name, answer in (answers | {"get_device_name": "Card"}).items():
            monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)

    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        os.environ.pop(name, None)
    return set_up


def test_a_gpu_needs_kernels_of_its_generation_or_earlier_ptx(gpu):
    for capability in [(7, 5), (8, 9), (9, 0), (10, 3), (13, 0)]:
        gpu(capability)
        assert device() == "cuda"
    for capability, built, remedy in [((7, 0), CUDA_13, "cu126"), ((12, 0), ["sm_70", "sm_90"], "cu130")]:
        gpu(capability, built)
        with pytest.raises(glmtune.InputError, match=f"(?s)no kernels for this Card.*{remedy}.*--device cpu"):
            device()


@pytest.mark.parametrize(
    ("kernel", "expands"), [("6.8.0-45-generic", True), ("6.6.87.2-microsoft-standard-WSL2", False)]
)
def test_segments_are_not_expandable_under_wsl2(gpu, monkeypatch, kernel, expands):
    gpu((8, 6))
    monkeypatch.setattr(platform, "release", lambda: kernel)
    assert device() == "cuda"
    assert ("PYTORCH_CUDA_ALLOC_CONF" in os.environ) == expands


@pytest.fixture
def groups(monkeypatch):
    """Record the process groups that are asked for, without making any."""
    asked = []
    monkeypatch.setattr(distributed, "is_initialized", lambda: False)
    monkeypatch.setattr(distributed, "init_process_group", lambda backend, store, **_: asked.append((backend, store)))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    return asked


@pytest.mark.parametrize(("has_nccl", "backend"), [(False, "gloo"), (True, "cpu:gloo,cuda:nccl")])
def test_offloading_needs_neither_hash_store_nor_nccl(groups, monkeypatch, has_nccl, backend):
    monkeypatch.delattr(distributed, "HashStore")
    monkeypatch.setattr(distributed, "is_nccl_available", lambda: has_nccl)
    os.environ["LOCAL_RANK"] = "3"
    context.DistributedContext().connect(CUDA)
    [(chosen, store)] = groups
    store.set("key", "value")
    assert (chosen, store.get("key"), os.environ["LOCAL_RANK"]) == (backend, b"value", "0")


def test_deepspeed_is_told_the_one_gpu_that_a_process_sees(groups, monkeypatch):
    os.environ |= {"LOCAL_RANK": "3", "OMPI_COMM_WORLD_LOCAL_RANK": "3", "MASTER_ADDR": "127.0.0.1"}
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    store, taken = distributed.HashStore(), []
    monkeypatch.setattr(rendezvous, "rendezvous_store", lambda _: store)
    monkeypatch.setattr(
        rendezvous, "Watchdog", lambda *_, **__: SimpleNamespace(stop=lambda: None, conclude=lambda e: e)
    )
    monkeypatch.setattr(context.ProcessGroupContext, "numbers", lambda *_: [0])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", taken.append)
    with rendezvous.join_job(RankInfo(0, 1, 3, 4), CUDA, 60, None):
        assert (taken, os.environ["LOCAL_RANK"], os.environ["OMPI_COMM_WORLD_LOCAL_RANK"]) == ([0], "0", "0")
        assert os.environ["GLOO_SOCKET_IFNAME"] == "lo"
    assert os.environ["LOCAL_RANK"] == "3"


def test_gloo_takes_the_interface_that_reaches_the_other_nodes(monkeypatch):
    def on_node(rank, routes, **addresses):
        listed = {name: [SimpleNamespace(family=socket.AF_INET, address=each)] for name, each in addresses.items()}
        monkeypatch.setattr(psutil, "net_if_addrs", lambda: listed)
        monkeypatch.setattr(network_interface, "_address_towards", routes.get)
        return network_interface.gloo_settings(store, rank, 2)

    store = distributed.HashStore()
    os.environ["MASTER_ADDR"] = "first"
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    common = {"lo": "127.0.0.1", "docker0": "172.17.0.1"}
    assert on_node(1, {"first": "192.0.2.2"}, **common, eth1="192.0.2.2") == {"GLOO_SOCKET_IFNAME": "eth1"}
    # On the master itself, its name is the loopback's.
    master = {"first": "127.0.0.1", "192.0.2.2": "192.0.2.1"}
    assert on_node(0, master, **common, ens5="192.0.2.1") == {"GLOO_SOCKET_IFNAME": "ens5"}
    os.environ["GLOO_SOCKET_IFNAME"] = "ib0"
    assert on_node(0, master, **common, ens5="192.0.2.1") == {}


def test_windows_joins_without_libuv(monkeypatch):
    monkeypatch.setattr(distributed, "is_initialized", lambda: False)
    monkeypatch.setattr(distributed, "rendezvous", lambda *_, **__: iter([[os.environ.get("USE_LIBUV")]]))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        assert rendezvous.rendezvous_store.__wrapped__(RankInfo(0, 2, 0, 2)) == "0"


def test_threads_stay_within_the_cpu_quota_unless_they_were_chosen(monkeypatch):
    threads = [64]
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    for module in (hardware, launcher):
        monkeypatch.setattr(module, "usable_cores", lambda: 6)
    with hardware.managing_memory(PlanOptions(), ""):
        assert threads == [64] and "OMP_NUM_THREADS" not in launcher._environment(0, 2, 1)
    del os.environ["OMP_NUM_THREADS"]
    with hardware.managing_memory(PlanOptions(), ""):
        assert threads[-1] == 6 and launcher._environment(0, 2, 1)["OMP_NUM_THREADS"] == "3"
    assert threads[-1] == 64


@pytest.mark.parametrize(("earlier", "peak", "warnings"), [(400, 769, 1), (400, 700, 0), (900, 900, 0)])
def test_a_peak_past_the_limit_is_reported(llama, data, monkeypatch, caplog, earlier, peak, warnings):
    peaks = iter([earlier * MIB])
    monkeypatch.setattr(memory, "peak_bytes", lambda _: next(peaks, peak * MIB))
    monkeypatch.setattr(memory, "resident_bytes", lambda: 400 * MIB)
    glmtune.evaluate(model=llama, data=data, memory_limit="730MiB")
    assert caplog.text.count("used 769 MiB, which is past the --memory-limit of 730 MiB") == warnings
    assert caplog.text.count("past the --memory-limit") == warnings


def test_an_export_counts_the_logits_of_its_check(tmp_path, monkeypatch):
    folder = tiny.write_causal(tmp_path / "model", "llama", vocab_size=100_000, num_hidden_layers=1)
    monkeypatch.setattr(memory, "resident_bytes", lambda: 400 * MIB)
    with pytest.raises(glmtune.InputError, match="export needs about"):  # A weight has 12 MiB, and the logits 18.
        glmtune.export(model=folder, output=tmp_path / "export", memory_limit="430MiB")


def test_each_pinned_allocation_is_rounded_up_to_a_power_of_two():
    frozen, trained = torch.empty(5, MIB // 4, device="meta"), torch.empty(6, MIB // 4, device="meta")

    def pinned(*layout, **named):
        return pinned_bytes([frozen, trained], [trained], ParallelLayout(2, *layout, **named, offload=True)) / MIB

    assert pinned("fsdp") == 4 + 4 + 4
    assert pinned("deepspeed", zero_stage=2) == 4 * 4 + 8
    assert pinned("deepspeed", zero_stage=3) == (4 + 4) + 2 * 4 + 2 * 4


@pytest.mark.planned
def test_the_plan_for_offloading_counts_that_rounding(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 8200, "num_hidden_layers": 2}  # Just past 128 MiB a matrix.
    tiny.causal_config("llama", **sizes).save_pretrained(tmp_path)
    job = {"model": tmp_path, "device": "cuda", "method": "full", "max_length": 8, "batch_size": 1, "engine": "fsdp"}
    offloaded, plain = (glmtune.plan(**job, offload=offload) for offload in (True, False))
    rounding = offloaded["host_bytes"] - plain["host_bytes"] - 16 * plain["trainable_parameters"]
    assert rounding == pytest.approx(1.5 * GIB, rel=0.1)  # Six matrices and their gradients.
