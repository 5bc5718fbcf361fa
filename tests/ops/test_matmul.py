"""oneDNN's matmuls give the gradients of torch's own."""

import os
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from glmtune.builders import hardware
from glmtune.core.example import causal_example
from glmtune.engines.gradients import accumulate_gradients
from glmtune.ops import matmul

from support import build, onednn, plain

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs a torch with oneDNN")


def use_kernel(patch, run):
    onednn.use_for_every_matmul(patch)
    patch.setattr(matmul.LINEAR, "kernels", [replace(matmul.ONEDNN, run=run)])


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("method", ["lora", "dora", "ptuning", "full"])
@pytest.mark.parametrize("family", ["qwen2", "glm"])
def test_onednn_gives_the_plain_gradients(model_folder, family, method, recompute, monkeypatch):
    examples = [causal_example(range(10, end), [True] * (end - 10)) for end in (13, 47)]
    loss, expected = plain.gradients_alone(build.tuned(model_folder(family), method), examples)
    shapes = set()
    use_kernel(monkeypatch, lambda *each: shapes.add(each[1].shape) or matmul.ONEDNN.run(*each))
    model = build.tuned(model_folder(family), method, recompute=recompute)
    shapes.clear()
    assert accumulate_gradients(model, examples).mean().item() == pytest.approx(loss, rel=1e-5)
    plain.assert_gradients(model, expected)
    head = model.network.module.lm_head.weight
    assert {head.shape, head.T.shape} < shapes


def test_on_intel_only_a_forward_matmul_of_few_rows_goes_to_onednn(monkeypatch):
    heights = []
    use_kernel(monkeypatch, lambda *each: heights.append(len(each[0])) or matmul.ONEDNN.run(*each))
    monkeypatch.setattr(matmul, "_is_amd", lambda: False)
    weight = torch.randn(9, 9)
    for rows in (torch.randn(32, 9), torch.randn(129, 9)):
        torch.testing.assert_close(matmul.linear(rows, weight, None), rows @ weight.T)
        torch.testing.assert_close(matmul.input_gradient(rows, weight), rows @ weight)
    assert heights.count(32) == 1 and 129 not in heights


def _missing(*_):
    raise AttributeError("no such operation")


@pytest.mark.parametrize(("kernel", "cause"), [(lambda input, *_: input, "differ"), (_missing, "no such operation")])
def test_a_kernel_that_is_wrong_or_missing_is_not_used(kernel, cause, monkeypatch, caplog):
    use_kernel(monkeypatch, kernel)
    rows, weight = torch.randn(2, 9, 9)
    torch.testing.assert_close(matmul.linear(rows, weight, None), rows @ weight.T)
    torch.testing.assert_close(matmul.input_gradient(rows, weight), rows @ weight)
    assert caplog.text.count("oneDNN's matmul is off") == 1 and cause in caplog.text


@pytest.mark.parametrize("by_onednn", [False, True])
def test_a_weights_tiles_give_the_matmuls_of_the_whole(by_onednn, monkeypatch):
    if by_onednn:
        onednn.use_for_every_matmul(monkeypatch)
    rows, weight, gradient = torch.randn(9, 7), torch.randn(20, 7), torch.randn(9, 20)
    output, total = torch.full((9, 20), torch.nan), torch.full((9, 7), torch.nan)
    for start in range(0, 20, 8):
        tile = slice(start, start + 8)
        matmul.linear_into(output[:, tile], rows, weight[tile])
        matmul.add_input_gradient(total, gradient[:, tile], weight[tile], first=not start)
    torch.testing.assert_close(output, rows @ weight.T)
    torch.testing.assert_close(total, gradient @ weight)


@pytest.mark.parametrize("units", ["amx_bf16", "avx512_bf16", "avx512_f"])
def test_bfloat16_warns_without_units_and_with_them_pads_an_experts_rows(units, monkeypatch, caplog):
    monkeypatch.setattr(matmul, "_cpu_features", lambda: {units: True})
    for module in (matmul, hardware):
        monkeypatch.setattr(module, "has_units_for", module.has_units_for.__wrapped__)
    monkeypatch.setattr(os, "environ", {})
    assert hardware.choose_dtype("bfloat16", torch.device("cpu"), None) == torch.bfloat16
    assert ("float32 is faster" in caplog.text) == (units == "avx512_f")
    rows, weight = (torch.randint(4, shape).bfloat16() for shape in [(13, 16), (24, 16)])
    with FlopCounterMode(display=False) as counter:
        product = matmul.linear_of_any_height(rows, weight)
    assert torch.equal(product, rows @ weight.T)
    assert counter.get_total_flops() == 2 * weight.numel() * (13 if units == "avx512_f" else 16)
