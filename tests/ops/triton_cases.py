"""The Triton kernels against their plain forms, interpreted or on a GPU. `test_triton.py` runs this file.

With ALL_VARIANTS=1, the build test compiles every dtype and variant, which takes minutes.
"""

import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch.nn import functional
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

from glmtune.ops import pointwise
from glmtune.ops.chunked_head import SCORE, ChunkedHead
from glmtune.ops.pointwise import GATE, ROTATE, Rotation
from glmtune.weights.quantization import kernels
from glmtune.weights.quantization.codecs import codec_named
from glmtune.weights.quantization.kernels import DEQUANTIZE, MATMUL
from glmtune.weights.quantization.layers import PackedLinear, PackedMatrix

IS_INTERPRETED = bool(os.environ.get("TRITON_INTERPRET"))
DEVICE = torch.device("cuda" if torch.cuda.is_available() and not IS_INTERPRETED else "cpu")
TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
# The interpreter converts bfloat16, but has no arithmetic in it, which Liger's gate and the matmul use.
COMPUTED = list(TOLERANCES)[: 2 if IS_INTERPRETED else 3]
SELF_CHECKS = [
    (ROTATE, ()),
    (SCORE, ()),
    (GATE, ((520,),)),
    *((DEQUANTIZE, ((bits,),)) for bits in (4, 8)),
    *((MATMUL, (form,)) for form in ((4, 1), (4, 0), (8, 0))),
]


@pytest.fixture(autouse=True)
def used(monkeypatch, caplog):
    """Serve DEVICE with every kernel, unchecked, and list the operations whose kernel is called."""
    calls = []

    def serving(operation):
        [kernel] = operation.kernels
        form = replace(kernel, run=lambda *given: calls.append(operation) or kernel.run(*given))
        monkeypatch.setattr(operation, "kernels", [replace(form, device_type=DEVICE.type)])
        monkeypatch.setattr(operation, "choose", lambda *_: form.run)

    for operation in (ROTATE, SCORE, GATE, DEQUANTIZE, MATMUL):
        serving(operation)
    monkeypatch.setattr(pointwise, "_FEWEST_GATED", 0)
    torch.manual_seed(0)
    yield calls
    assert not [record.getMessage() for record in caplog.get_records("call") if record.name.startswith("glmtune")]


@pytest.fixture(autouse=True)
def _floats_as_the_compiler_passes_them(monkeypatch):
    """The interpreter leaves a float argument a Python float, on which Liger's kernel calls `.to`."""

    def converted(argument):
        if not isinstance(argument, float):
            return convert(argument)
        return tl.tensor(interpreter.TensorHandle(np.float32([argument]), tl.float32), tl.float32)

    convert = interpreter._implicit_cvt
    monkeypatch.setattr(interpreter, "_implicit_cvt", converted)


def draw(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def assert_near(found, expected, dtype):
    assert found.shape == expected.shape
    assert (found.double() - expected.double()).norm() <= TOLERANCES[dtype] * expected.double().norm()


def assert_same_function(ours, plain, inputs, dtype):
    """Forward and backward against autograd in float64, and nothing that is passed in changes."""
    exact = [each.detach().double().requires_grad_() for each in inputs]
    found, expected = ours(*(each.requires_grad_() for each in inputs)), plain(*exact)
    upstream = draw(*found.shape, dtype=dtype)
    kept = upstream.double()
    gradients = torch.autograd.grad(found, inputs, upstream), torch.autograd.grad(expected, exact, kept)
    for pair in [(found, expected), *zip(*gradients, strict=True)]:
        assert_near(*pair, dtype)
    assert all(
        torch.equal(now.double(), before) for now, before in zip([*inputs, upstream], [*exact, kept], strict=True)
    )


@pytest.mark.parametrize(("operation", "sizes"), SELF_CHECKS)
def test_the_self_check_passes(operation, sizes):
    [kernel] = operation.kernels
    assert all(operation.passes_check(kernel, DEVICE, each, sizes) for each in COMPUTED if each in kernel.tolerances)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("tokens", "count", "size", "turning", "distance"),
    [(3, 5, 24, 24, 12), (2, 19, 80, 40, 1), (2, 1, 16, 16, 4), (1, 3, 20, 6, 3), (0, 2, 8, 8, 4)],
)
def test_rotation(tokens, count, size, turning, distance, dtype, used):
    firsts = [column for column in range(turning) if column // distance % 2 == 0]
    seconds, angles = [column + distance for column in firsts], draw(tokens, 1, turning // 2)
    cos = torch.ones(tokens, 1, size, device=DEVICE)
    cos[..., firsts] = cos[..., seconds] = angles.cos()

    def plain(heads):
        turned, rotated = torch.complex(heads[..., firsts], heads[..., seconds]) * (1j * angles).exp(), heads.clone()
        rotated[..., firsts], rotated[..., seconds] = turned.real, turned.imag
        return rotated

    rotation = Rotation(cos, angles.sin().repeat(1, 1, 2)[..., : turning // 2], distance)
    sliced, transposed = draw(tokens, count, 3 * size, dtype=dtype), draw(size, count, tokens, dtype=dtype)
    for heads in (sliced[..., size : 2 * size], transposed.permute(2, 1, 0)):
        assert_same_function(rotation, plain, [heads], dtype)
    assert used == [ROTATE] * 4


@pytest.mark.parametrize("dtype", COMPUTED)
@pytest.mark.parametrize("shape", [(3, 37), (1, 2, 130), (0, 8)])
def test_gate(shape, dtype, used):
    def plain(gate, up):
        return functional.silu(gate) * up

    assert_same_function(pointwise.gated_silu, plain, [draw(*shape, dtype=dtype) for _ in "gu"], dtype)
    joined = draw(*shape[:-1], 2 * shape[-1], dtype=dtype)
    assert_same_function(pointwise.gated_silu_of_halves, lambda both: plain(*both.chunk(2, -1)), [joined], dtype)
    assert used == [GATE] * 4
    for strided in ((*joined.detach().chunk(2, -1), None), (*joined.detach().chunk(2, -1), draw(*shape, dtype=dtype))):
        for pair in zip(GATE.kernels[0].run(*strided), GATE.plain(*strided), strict=True):
            assert_near(*pair, dtype)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("rows", "width", "smoothing", "temperature"), [(3, 8193, 0.1, 0.7), (4, 7, 0, 1), (1, 2, 0.2, 1), (0, 5, 0, 1)]
)
def test_cross_entropy(rows, width, smoothing, temperature, dtype, used):
    """Through the head, whose logits are here every second column of a wider tensor."""
    hidden, weights = draw(rows, 2 * width + 1, dtype=dtype).mul(3).requires_grad_(), draw(2 * rows)[::2]
    targets = torch.tensor([width - 1, 0, 1, 0][:rows], dtype=torch.int64, device=DEVICE)
    head = ChunkedHead(lambda each: each.clone()[:, 1::2], 2, smoothing, temperature=temperature)
    exact = hidden.detach().double().requires_grad_()
    logits = exact[:, 1::2] / temperature
    expected = -functional.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
    (expected * weights).sum().backward()
    assert_near(head.logprobs(hidden, targets), expected, torch.float32)
    assert_near(head.backward(hidden, targets, weights), expected, torch.float32)
    assert_near(hidden.grad, exact.grad, dtype)
    assert used


def test_cross_entropy_of_extreme_logits():
    logits, targets = draw(3, 9000, dtype=torch.float16), torch.full((3,), 8999, device=DEVICE)
    logits[0, :8500], logits[1, 5], logits[2, 7] = -torch.inf, 20, torch.inf
    arguments = targets, torch.full((3,), 2.0**14, device=DEVICE), 0.0, 1.0
    expected, found = SCORE.plain(logits.clone(), *arguments), SCORE.run(logits, *arguments)
    for ours, plain in zip(found, expected, strict=True):
        torch.testing.assert_close(ours[:2], plain[:2], rtol=2e-3, atol=1e-7)  # The loss scale saves tiny gradients.
        assert not ours[2].isfinite().all()  # An overflow must reach the loss scaler.


@pytest.mark.parametrize("dtype", COMPUTED)
@pytest.mark.parametrize("name", ["int8", "int4", "nf4"])
@pytest.mark.parametrize(("tokens", "outputs", "inputs"), [(1, 33, 130), (16, 130, 6), (17, 5, 514), (0, 3, 2)])
def test_packed_linear(tokens, outputs, inputs, name, dtype, used):
    codec = codec_named(name)
    matrix = PackedMatrix(outputs, inputs, codec, dtype, on_gpu=True).to_empty(device=DEVICE)
    matrix.fill(draw(outputs, inputs))
    weight = codec.unpack(matrix.values, matrix.scales, torch.empty(outputs, inputs, dtype=dtype, device=DEVICE))
    rows = draw(inputs, tokens, dtype=dtype).T
    assert_same_function(PackedLinear(matrix, None), lambda each: each @ weight.double().T, [rows], dtype)
    assert used == ([MATMUL] * 2 if tokens <= kernels.FEW_TOKENS else [DEQUANTIZE] * 2 * (name != "nf4"))
    assert torch.equal(matrix.unpacked(), weight)


def test_offsets_past_32_bits():
    """Only the pages that are touched take memory."""
    far = torch.empty(2**31 + 64, dtype=torch.float16, device=DEVICE)
    rows = far.as_strided((3, 8), (2**30, 1)).copy_(draw(3, 8))
    rotation = draw(3, 1, 8), draw(3, 1, 4), 1, 1
    assert_near(ROTATE.run(rows[:, None], *rotation), ROTATE.plain(rows[:, None], *rotation), rows.dtype)
    values = far.view(torch.int8).as_strided((3, 8), (2**30, 1), 32).copy_(draw(3, 8) * 20)
    packed, out = (values, draw(3)), draw(3, 8)
    assert_near(DEQUANTIZE.run(out, *packed, 8), values * packed[1][:, None], torch.float32)
    assert_near(MATMUL.run(rows, *packed, None, 8, 3, False), rows.float() @ out.T, rows.dtype)
    scoring = torch.arange(3, device=DEVICE), draw(3), 0.0, 1.0
    expected = SCORE.plain(rows.clone(), *scoring)[1]
    assert_near(SCORE.run(rows, *scoring)[1], expected, rows.dtype)


@pytest.mark.parametrize("capability", [80, 90])
def test_each_kernel_builds(capability, monkeypatch):
    """Real launches, with their specializations, go to `triton.compile` and stop before they need a card."""
    built, launch = [], triton.JITFunction.run

    def build(kernel, *arguments, warmup, **named):
        built.append(launch(kernel, *arguments, warmup=True, **named))

    card = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", card)
    monkeypatch.setattr(triton.JITFunction, "run", build)
    is_whole = bool(os.environ.get("ALL_VARIANTS"))
    for operation, sizes in SELF_CHECKS if is_whole else [*SELF_CHECKS[:4], SELF_CHECKS[5]]:
        [kernel] = operation.kernels
        for dtype in kernel.tolerances if is_whole else [torch.bfloat16]:
            operation.trial(kernel.run, lambda *shape, dtype=dtype: draw(*shape, dtype=dtype), sizes)
    assert len({each.name for each in built}) == 8
    assert all(each.asm["cubin"] and f".target sm_{capability}" in each.asm["ptx"] for each in built)
    assert max(each.metadata.shared for each in built) <= 99 * 1024  # What an RTX card gives a block.
