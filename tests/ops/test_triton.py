"""Triton decides on import whether it interprets or compiles, so `triton_cases.py` runs in processes of its own."""

import logging
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from glmtune.compat.torch import FakeTensorMode
from glmtune.ops import pointwise
from glmtune.ops.kernels import Kernel, Operation
from glmtune.ops.precision import in_float32
from glmtune.ops.triton import registration

needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")


def run_cases(selection, **environment):
    cases = Path(__file__).with_name("triton_cases.py")
    command = [sys.executable, "-m", "pytest", "--noconftest", "-q", "-p", "no:cacheprovider", "-k", selection, cases]
    quick = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, env=os.environ | quick | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@needs_triton
def test_every_kernel_matches_its_plain_form_under_the_interpreter():
    run_cases("not builds", TRITON_INTERPRET="1")


@needs_triton
def test_every_kernel_builds_for_ampere_and_hopper(tmp_path):
    run_cases("builds", TRITON_CACHE_DIR=str(tmp_path))


@pytest.mark.gpu
@needs_triton
def test_every_kernel_matches_its_plain_form_on_a_gpu():
    run_cases("not builds")


def doubling(kernel):
    form = Kernel("Doubling", kernel, "cpu", {torch.float32: 1e-6})
    return Operation(lambda values: values * 2, lambda run, draw, sizes: [run(draw(4))], [form])


class CompilerError(Exception):
    pass


@pytest.mark.parametrize("failing_length", [4, 3], ids=["in its check", "for a later shape"])
def test_a_kernel_that_does_not_compile_is_given_up_with_one_warning(failing_length, caplog):
    def kernel(values):
        if len(values) == failing_length:
            raise CompilerError("no C compiler")
        return values + values

    operation = doubling(kernel)
    with caplog.at_level(logging.WARNING):
        assert [operation.run(torch.ones(3)).tolist() for _ in range(2)] == [[2, 2, 2]] * 2
    assert [record.getMessage().split(".")[0] for record in caplog.records] == ["Doubling is off (no C compiler)"]


def test_running_out_of_memory_is_not_held_against_a_kernel():
    errors = [None, torch.OutOfMemoryError(), None, torch.OutOfMemoryError()]

    def kernel(values):
        if error := errors.pop():
            raise error
        return values + values

    operation = doubling(kernel)
    for _ in ("in its check", "in use"):
        with pytest.raises(torch.OutOfMemoryError):
            operation.run(torch.ones(3))
    assert operation.run(torch.ones(1)).tolist() == [2] and not errors


def test_the_dry_run_the_probe_and_the_compiler_get_the_plain_form():
    calls = []
    operation = doubling(lambda values: calls.append(values) or values + values)
    with FakeTensorMode():
        assert operation.run(torch.ones(3)).shape == (3,)
    with in_float32(torch.device("cpu")):
        assert operation.run(torch.ones(1)).tolist() == [2]
    assert torch.compile(lambda each: operation.run(each), backend="eager", fullgraph=True)(torch.ones(1)) == 2
    assert not calls


def test_a_first_use_inside_a_checkpointed_layer_leaves_its_gradient_right(monkeypatch):
    [kernel] = pointwise.NORM.kernels
    on_the_cpu = Kernel(kernel.name, kernel.run, "cpu", kernel.tolerances)
    operation = Operation(pointwise.NORM.plain, pointwise.NORM.trial, [on_the_cpu])
    monkeypatch.setattr(pointwise, "NORM", operation)
    hidden, weight = torch.randn(3, 8, requires_grad=True), torch.randn(8)
    found = checkpoint(pointwise.rms_norm, hidden, weight, 0.1, use_reentrant=False)
    gradients = (torch.autograd.grad(each.sum(), hidden) for each in (found, operation.plain(hidden, weight, 0.1)))
    torch.testing.assert_close(*gradients)
    assert operation.choose(hidden.device, hidden.dtype) is kernel.run


def test_a_first_use_under_a_callers_inference_mode_or_default_device_keeps_the_kernel():
    kernel = replace(pointwise.NORM.kernels[0], device_type="cpu")
    for setting in (torch.inference_mode(), torch.device("meta")):
        with setting:
            assert pointwise.NORM.passes_check(kernel, torch.device("cpu"), torch.float32, ())


def test_triton_is_left_out_where_it_is_switched_off_missing_or_the_card_is_old(monkeypatch):
    def why(capability):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        return registration.why_unavailable(torch.device("cuda"), "liger_kernel")

    monkeypatch.setattr(registration, "find_spec", lambda name: True)
    assert why((8, 6)) is None and "Ampere" in why((7, 5))
    monkeypatch.setattr(registration, "find_spec", lambda name: name == "triton")
    assert "pip install '.[kernels]'" in why((9, 0))
    monkeypatch.setenv("GLMTUNE_NO_TRITON", "1")
    assert why((9, 0)) == "GLMTUNE_NO_TRITON is set"
