"""oneDNN's products give the gradients of torch's own."""

import pytest
import torch

from glmtune.core.example import causal_example
from glmtune.engines.gradients import accumulate_gradients
from glmtune.ops import matmul

from support import build, onednn, plain

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs a torch with oneDNN")


@pytest.fixture(autouse=True)
def _checked_anew():
    matmul._passes_check.cache_clear()
    yield
    matmul._passes_check.cache_clear()


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("method", ["lora", "dora", "ptuning", "full"])
@pytest.mark.parametrize("family", ["qwen2", "glm"])
def test_they_give_the_plain_gradients(model_folder, family, method, recompute, monkeypatch):
    examples = [causal_example(range(10, end), [True] * (end - 10)) for end in (13, 47)]
    loss, expected = plain.gradients_alone(build.tuned(model_folder(family), method), examples)
    shapes, real = set(), matmul._by_onednn
    onednn.take_for_every_product(monkeypatch)
    model = build.tuned(model_folder(family), method, recompute=recompute)
    monkeypatch.setattr(matmul, "_by_onednn", lambda *each: shapes.add(each[1].shape) or real(*each))
    assert accumulate_gradients(model, examples).mean().item() == pytest.approx(loss, rel=1e-5)
    plain.assert_gradients(model, expected)
    head = model.network.module.lm_head.weight
    assert {head.shape, head.T.shape} < shapes


def _missing(*_):
    raise AttributeError("no such operation")


@pytest.mark.parametrize(("kernel", "cause"), [(lambda input, *_: input, "differ"), (_missing, "no such operation")])
def test_a_kernel_that_is_wrong_or_missing_is_not_used(kernel, cause, monkeypatch, caplog):
    onednn.take_for_every_product(monkeypatch)
    monkeypatch.setattr(matmul, "_by_onednn", kernel)
    rows, weight = torch.randn(2, 9, 9)
    torch.testing.assert_close(matmul.linear(rows, weight, None), rows @ weight.T)
    torch.testing.assert_close(matmul.input_gradient(rows, weight), rows @ weight)
    assert caplog.text.count("oneDNN's products are off") == 1 and cause in caplog.text
