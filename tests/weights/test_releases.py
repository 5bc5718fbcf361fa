"""FP8 and MXFP4 tensors read as their formats define them, bit for bit."""

import math
import random
from pathlib import Path

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from glmtune.core.errors import InputError
from glmtune.weights.quantization import small_floats
from glmtune.weights.quantization.layers import PackedExperts
from glmtune.weights.quantization.releases import read_release, without_quantization
from glmtune.weights.quantization.tensor import QuantizedTensor

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def release(method="fp8", **settings):
    return read_release({"quantization_config": {"quant_method": method, **settings}}, Path("model/config.json"))


def fp8_values(*shape):
    codes = torch.randint(256, shape, dtype=torch.uint8)
    return codes.masked_fill(codes % 128 == 127, 1).view(torch.float8_e4m3fn)  # Those two are NaN.


def fp8_matrix(shape, block):
    """A stored tensor, and what it means."""
    values = fp8_values(*shape)
    scales = torch.rand(*shape[:-2], *(math.ceil(size / each) for size, each in zip(shape[-2:], block, strict=True)))
    spread = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., : shape[-2], : shape[-1]]
    [tensor] = release(weight_block_size=block).joined({"w": values, "w_scale_inv": scales}).values()
    return tensor, values.float() * spread


@pytest.fixture(params=["cpu", "as on a GPU", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(small_floats, "_CACHED_ELEMENTS", 500)
    if request.param == "as on a GPU":
        monkeypatch.setattr(small_floats, "_on_a_real_cpu", lambda _: False)
    return "cuda" if request.param == "cuda" else "cpu"


def held(parts, dtype, device):
    """The matrices that one expert gives back, when it is filled with these, one below another."""
    codec, rows = parts[0].blocks.codec, sum(map(len, parts))
    experts = PackedExperts(2, rows, parts[0].shape[1], False, codec, dtype).to_empty(device=device)
    for number, part in enumerate(parts):
        experts.fill_expert(1, part, sum(map(len, parts[:number])))
    return experts.matrices(slice(1, 2))[0].cpu()


@pytest.mark.parametrize("dtype", DTYPES)
def test_fp8_matrices_of_any_size_stack(dtype, device):
    draw = random.Random(0).randint
    for _ in range(20):
        shape, block = (draw(1, 40), draw(1, 70)), [draw(1, 20), draw(1, 40)]
        (gate, plain_gate), (up, plain_up) = fp8_matrix(shape, block), fp8_matrix(shape, block)
        assert torch.equal(held([gate, up], dtype, device), torch.cat([plain_gate, plain_up]).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_mxfp4_is_that_of_the_specification_and_of_transformers(dtype, device):
    blocks = torch.randperm(2 * 8 * 3 * 16).to(torch.uint8).view(2, 8, 3, 16)  # Every byte.
    scales = torch.randint(115, 135, (2, 8, 3), dtype=torch.uint8)
    scales[0, 0, 0] = 0
    [tensor] = release("mxfp4").joined({"w_blocks": blocks, "w_scales": scales}).values()
    values = torch.stack([E2M1[blocks.long() % 16], E2M1[blocks.long() // 16]], dim=-1).flatten(-2)
    plain = (values.double() * 2.0 ** (scales.double()[..., None] - 127)).flatten(-2).mT
    assert torch.equal(tensor.clone(), plain.float())
    for matrix, wanted in zip(tensor, convert_moe_packed_tensors(blocks, scales, dtype=dtype), strict=True):
        assert torch.equal(held([matrix.T], dtype, device), wanted.T)


@pytest.fixture(params=[torch.no_grad, torch.inference_mode])
def mode(request):
    with request.param():
        yield


def test_views_read_nothing_and_mean_what_plain_ones_do(mode):
    tensor, plain = fp8_matrix((3, 22, 13), [4, 5])
    views = [
        *(
            lambda t: t[1],
            lambda t: t[1:],
            lambda t: t[-1][5:19][3:],
            lambda t: t[:, 7:-2],
            lambda t: t[2][1:].T[:, 9:],
        ),
        *(lambda t: t.mT[0].T[:99], lambda t: t.detach().transpose(1, 2), lambda t: t[0].narrow(0, 3, 6)),
    ]
    for view in views:
        assert isinstance(view(tensor), QuantizedTensor) and torch.equal(view(tensor).clone(), view(plain))
    for other in (lambda t: t[0, 3], lambda t: t[0][::2], lambda t: t[..., 2:], lambda t: t.reshape(6, -1).half()):
        assert torch.equal(other(tensor), other(plain))
    assert torch.equal(held([tensor.mT.unbind()[1]], torch.float32, "cpu"), plain[1].T)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8, torch.float8_e8m0fnu])
def test_ue8m0_scales_in_each_dtype_that_they_are_stored_in(dtype):
    values, exponents = fp8_values(4, 8), torch.tensor([[120, 127], [0, 131]], dtype=torch.uint8)
    factors = (2.0 ** (exponents.double() - 127)).float()
    stored = {"w": values, "w_scale_inv": exponents.view(dtype) if dtype.itemsize == 1 else factors.to(dtype)}
    tensor = release(weight_block_size=[2, 4], scale_fmt="ue8m0").joined(stored)["w"]
    assert torch.equal(tensor.clone(), values.float() * factors.repeat_interleave(2, 0).repeat_interleave(4, 1))


@pytest.mark.parametrize(("strategy", "shape"), [("channel", (5, 1)), ("tensor", (1,)), ("tensor", ())])
def test_fp8_with_a_scale_for_each_output_or_matrix(strategy, shape):
    groups = {"group_0": {"weights": {"type": "float", "num_bits": 8, "strategy": strategy}}}
    values, scales = fp8_values(5, 7), torch.rand(shape).bfloat16()
    stored = {"a.weight": values, "a.weight_scale": scales, "a.input_scale": torch.ones(1)}
    tensors = release("compressed-tensors", format="float-quantized", config_groups=groups).joined(stored)
    assert tensors.keys() == {"a.weight"} and torch.equal(tensors["a.weight"].clone(), values.float() * scales.float())


def test_skipped_modules_are_matched_by_whole_names():
    skipped = ["model.layers.1.mlp.gate", "model.layers.*.self_attn", "b_proj", "re:.*shared_expert$", "model.layers.3"]
    fp8 = release(modules_to_not_convert=skipped)
    kept = ["1.mlp.gate", "7.self_attn.q_proj", "0.linear.b_proj", "2.mlp.shared_expert", "3.mlp.up_proj"]
    for start in ("model.layers.", "model.language_model.layers."):
        assert not any(fp8.quantizes(start + path, False) for path in kept)
        assert all(
            fp8.quantizes(start + path, False) for path in ("1.mlp.gate_proj", "0.x.kv_b_proj", "31.mlp.up_proj")
        )


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        ({"method": "awq"}, "awq"),
        ({"method": "gptq"}, "gptq"),
        ({"method": None, "load_in_4bit": True}, "bitsandbytes"),
        ({"method": "compressed-tensors", "format": "pack-quantized", "config_groups": {}}, "pack-quantized"),
        ({"fmt": "e5m2"}, "e5m2"),
        ({"weight_block_size": [128]}, "block size"),
        ({"modules_to_not_convert": "lm_head"}, "not a list"),
        ({"modules_to_not_convert": ["*("]}, "bad pattern"),
    ],
)
def test_other_configs_are_refused_by_name(settings, named):
    with pytest.raises(InputError, match=named):
        release(**settings)


@pytest.mark.parametrize(
    ("method", "stored", "problem"),
    [
        ("fp8", {"w": fp8_values(4, 4)}, "lack w_scale_inv"),
        ("fp8", {"w": fp8_values(4, 200), "w_scale_inv": torch.ones(2, 1)}, r"shape \[1, 2\]"),
        ("fp8", {"w": torch.ones(4, 4), "w_scale_inv": torch.ones(1, 1)}, "not E4M3"),
        ("mxfp4", {"w_blocks": torch.ones(1, 2, 1, 16).byte()}, "lack w_scales"),
        ("mxfp4", {"w_blocks": torch.ones(1, 2, 1, 8).byte(), "w_scales": torch.ones(1, 2, 1).byte()}, "16 bytes"),
    ],
)
def test_files_that_do_not_fit_the_format_are_refused(method, stored, problem):
    with pytest.raises(InputError, match=problem):
        release(method).joined(stored)


def test_a_nested_quantization_config_is_read_and_removed():
    config = {"a": 1, "text_config": {"b": 2, "quantization_config": {"quant_method": "mxfp4"}}}
    assert read_release(config, Path()).name == "mxfp4"
    assert without_quantization(config) == {"a": 1, "text_config": {"b": 2}}


def test_a_nan_in_the_file_is_not_read_as_a_number():
    values = torch.tensor([[1, torch.nan], [1, 448]]).to(torch.float8_e4m3fn)
    tensor = release().joined({"w": values, "w_scale_inv": torch.ones(1, 1)})["w"]
    assert tensor[0, 1].isnan() and tensor[1].tolist() == [1, 448]
