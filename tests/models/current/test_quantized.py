"""FP8 and MXFP4 releases, and experts that are quantized as they load, against plain models with the same weights."""

import json
import math
import re
from dataclasses import replace

import pytest
import torch
import transformers
from torch.nn import functional

import glmtune
from glmtune.builders.setup import ModelSetup
from glmtune.core.config.options import ModelOptions
from glmtune.core.errors import InputError
from glmtune.core.plan import Streaming
from glmtune.engines.gradients import accumulate_gradients
from glmtune.methods.base import Method
from glmtune.methods.tuned import TunedModel
from glmtune.models.loading.streamed import streamed_matrices, streaming_needs
from glmtune.models.loading.weight_store import SharedWeights
from glmtune.models.registry import open_family
from glmtune.weights.quantization.codecs import HalfPrecisionCodec, codec_named
from glmtune.weights.quantization.layers import PackedExperts, PackedMatrix
from glmtune.weights.quantization.small_floats import Float8, MicroscaledFloat4

from support import build, parity, plain
from support.data import checkpoints
from support.exporting import exports

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
RAGGED = [16, 20]  # The experts are 24 wide, and the hidden size is 64.
SKIPPED = "model.layers.1.self_attn.o_proj"


def write(source, folder, tensors, **config):
    """The shards part weights from their scales."""
    checkpoints.rewritten(source, folder, lambda _: tensors, shards=3)
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    return folder


def as_fp8(source, scratch, block, dtype=torch.float32):
    """A release whose other tensors are in `dtype`, and a plain checkpoint of the same values."""
    packed, same = {}, {}
    for name, weight in checkpoints.tensors_in(source).items():
        packed[name] = same[name] = weight.to(dtype)
        is_matrix = weight.ndim > 1 and re.search(r"layers\..*(proj\w*|\.w[123k]|wq_b|put_linear)(\.weight)?$", name)
        if is_matrix and not re.search(f"{SKIPPED}|eh_proj|visual", name):
            rows, columns = weight.shape[-2:]
            padded = functional.pad(weight, (0, -columns % block[1], 0, -rows % block[0]))
            scales = padded.unflatten(-1, (-1, block[1])).unflatten(-3, (-1, block[0])).abs().amax((-3, -1)) / 448
            spread = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :rows, :columns]
            packed[name], packed[f"{name}_scale_inv"] = (weight / spread).to(torch.float8_e4m3fn), scales
            same[name] = packed[name].float() * spread
    settings = {"quant_method": "fp8", "weight_block_size": block, "modules_to_not_convert": ["lm_head", SKIPPED]}
    return write(source, scratch / "fp8", packed, quantization_config=settings), write(source, scratch / "same", same)


def as_mxfp4(source, scratch):
    """With experts 32 wide, which is one block."""
    generator = torch.Generator().manual_seed(0)
    same = checkpoints.tensors_in(source)
    same |= {name: torch.randn(8, 64, generator=generator) / 5 for name in same if name.endswith("gate_up_proj_bias")}
    packed = dict(same)
    for name in [name for name in same if name.endswith("_proj")]:
        shape = 8, 64, 2 if "gate_up" in name else 1
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(121, 124, shape, dtype=torch.uint8, generator=generator)
        del packed[name]
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        values = torch.stack([E2M1[blocks.long() % 16], E2M1[blocks.long() // 16]], dim=-1).flatten(-2)
        same[name] = (values * 2.0 ** (scales[..., None] - 127.0)).flatten(-2).mT
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    return (
        write(source, scratch / "mxfp4", packed, intermediate_size=32, quantization_config=settings),
        write(source, scratch / "same", same, intermediate_size=32),
    )


@pytest.fixture
def release(current_model, tmp_path):
    def make(model_type, block=RAGGED, **more):
        source = current_model(model_type)
        return as_mxfp4(source, tmp_path) if model_type == "gpt_oss" else as_fp8(source, tmp_path, block, **more)

    return make


def tuned(folder, method="experts", quantize=None, **plan):
    return build.tuned(
        folder, method, ModelSetup(ModelOptions(model=str(folder), quantize=quantize)).quantization, **plan
    )


def codecs_of(model):
    slots = model.network.slots
    return {name: slot.owner.codec for name, slot in slots.items() if isinstance(slot.owner, PackedMatrix)}


def weights_of(model):
    """Dequantized, in the shapes of transformers' own modules."""
    weights = {}
    for name, slot in model.network.slots.items():
        if isinstance(owner := slot.owner, PackedExperts):
            weights[name] = torch.stack([owner[index] for index in range(owner.stored_shape[0])])
        else:
            weights[name] = owner.unpacked() if isinstance(owner, PackedMatrix) else slot.tensor.detach()
    return weights


def assert_same_step(ours, theirs):
    examples = parity.tree_of_examples()
    torch.testing.assert_close(accumulate_gradients(ours, examples), accumulate_gradients(theirs, examples))
    plain.assert_gradients(ours, {name: weight.grad for name, weight in theirs.trainable.items()})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "model_type", ["qwen3", "deepseek_v3", "mixtral", "granitemoe", "glm_moe_dsa", "qwen3_5_moe", "gpt_oss"]
)
def test_a_release_stays_packed_and_trains_as_its_plain_twin(release, model_type, device):
    folder, same = release(model_type)
    method = "lora" if model_type == "qwen3" else "experts"
    ours, theirs = tuned(folder, method, device=device, recompute=True), tuned(same, method, device=device)
    torch.testing.assert_close(weights_of(ours), weights_of(theirs), rtol=0, atol=0)
    wanted = {f"{mixture.path}.{name}" for mixture in ours.network.mixtures for name in mixture.shapes}
    if model_type != "gpt_oss":
        wanted |= {f"{path}.weight" for path in open_family(str(same)).build(torch.float32).linear_layers()}
    codec = MicroscaledFloat4() if model_type == "gpt_oss" else Float8(RAGGED[1])
    assert codecs_of(ours) == {name: codec for name in wanted if SKIPPED not in name}
    assert_same_step(ours, theirs)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("model_type", ["granitemoe", "gpt_oss"])
def test_a_release_streams_its_values_in_place(release, model_type, device):
    family = open_family(str(release(model_type)[0]))
    plan = replace(build.plan(device), streaming=Streaming(3, embeddings=True))
    ours, resident = (
        TunedModel(family, Method(), each, family.architecture.stored_quantization).load()
        for each in (plan, build.plan(device))
    )
    torch.testing.assert_close(weights_of(ours), weights_of(resident), rtol=0, atol=0)
    scales = (matrix.scales for matrix in streamed_matrices(ours.network).values() if isinstance(matrix.codec, Float8))
    needs = streaming_needs(ours.network, family, plan)
    assert (needs.cache_bytes, needs.cache_bytes_to_write) == (sum(each.nbytes for each in scales), 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model_type", ["glm4_moe", "gpt_oss"])
def test_the_weights_are_those_that_stock_transformers_dequantizes(release, model_type, dtype):
    folder, _ = release(model_type, [8, 8])  # It cannot read ragged blocks on a CPU.
    asked = {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if model_type == "gpt_oss" else {}
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **asked).state_dict()
    model = tuned(folder, dtype=dtype)
    weights = weights_of(model)
    assert codecs_of(model) and all(torch.equal(weights[name], stock[name]) for name in codecs_of(model))


@pytest.mark.parametrize("model_type", ["glm4_moe", "gpt_oss"])
def test_config_json_alone_gives_the_layers_that_the_files_do(release, model_type):
    folder, _ = release(model_type)
    loaded = tuned(folder)
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    family = open_family(str(folder))
    assert codecs_of(TunedModel(family, Method(), build.plan(), family.architecture.stored_quantization)) == codecs_of(
        loaded
    )


def test_narrow_weights_round_nothing_that_the_release_scaled(release):
    folder, same = release("glm_moe_dsa", dtype=torch.bfloat16)
    assert open_family(str(folder)).matrix_dtype == torch.bfloat16
    ours = tuned(folder, narrow=torch.bfloat16)
    assert codecs_of(ours)[f"{SKIPPED}.weight"] == HalfPrecisionCodec(torch.bfloat16)
    torch.testing.assert_close(weights_of(ours), weights_of(tuned(same)), rtol=0, atol=0)


def test_served_adapters_share_the_packed_weights(release):
    family = open_family(str(release("glm4_moe")[0]))
    base, other = (TunedModel(family, Method(), build.plan(), "fp8") for _ in range(2))
    other.load(SharedWeights(base.load().network))
    assert {tensor.data_ptr() for tensor in other.tensors if tensor.ndim > 1} <= {t.data_ptr() for t in base.tensors}
    examples = [build.example_of([9, 20, 31])]
    assert torch.equal(*(build.packed_logits(model, examples)[0] for model in (base, other)))


@pytest.mark.parametrize("kind", ["int4", "nf4"])
def test_fp8_is_quantized_again_to_fewer_bits(release, kind):
    folder, same = release("glm4_moe")
    ours, theirs = tuned(folder, quantize=kind), tuned(same, quantize=kind)
    assert {type(codec) for codec in codecs_of(ours).values()} == {type(codec_named(kind))}
    torch.testing.assert_close(weights_of(ours), weights_of(theirs), rtol=0, atol=0)


@pytest.mark.parametrize(("model_type", "kind"), [("glm4_moe", "int8"), ("gpt_oss", "nf4")])
def test_nothing_is_rounded_again_to_as_many_bits(release, model_type, kind):
    folder, _ = release(model_type)
    stored, asked = codecs_of(tuned(folder)), codecs_of(tuned(folder, quantize=kind))
    assert stored.items() <= asked.items() and type(asked[f"{SKIPPED}.weight"]) is type(codec_named(kind))


@pytest.mark.parametrize("model_type", ["glm4_moe", "gpt_oss"])
@pytest.mark.parametrize(("kind", "bits"), [("int8", 8), ("int4", 4), ("nf4", 4)])
def test_quantized_experts_train_as_plain_ones_with_their_values(current_model, model_type, kind, bits):
    ours, theirs = tuned(current_model(model_type), quantize=kind, recompute=True), tuned(current_model(model_type))
    weights, codec = weights_of(ours), codec_named(kind)
    for mixture in ours.network.mixtures:
        for name, (outputs, inputs) in mixture.shapes.items():
            packed, whole = getattr(mixture.experts, name), theirs.network.slots[f"{mixture.path}.{name}"].tensor
            values, scales = codec.pack((whole.mT if mixture.transposed else whole).flatten(0, 1))
            assert torch.equal(packed.values, values) and torch.equal(packed.scales, scales)
            width = 64 * math.ceil(inputs / 64) if kind == "nf4" else inputs
            assert packed.values.nbytes == mixture.count * outputs * width * bits // 8
    for name, slot in theirs.network.slots.items():
        slot.tensor.data.copy_(weights[name])
    assert_same_step(ours, theirs)


@pytest.mark.parametrize("model_type", ["glm4_moe", "gpt_oss"])
def test_float32_training_can_keep_experts_in_the_files_bfloat16(current_model, model_type, tmp_path):
    source = current_model(model_type)
    folder = write(
        source, tmp_path, {name: weight.bfloat16() for name, weight in checkpoints.tensors_in(source).items()}
    )
    ours = tuned(folder, narrow=open_family(str(folder)).matrix_dtype)
    assert {mixture.experts.down_proj.values.dtype for mixture in ours.network.mixtures} == {torch.bfloat16}
    assert_same_step(ours, tuned(folder))


def assert_exports(folder, adapter, output, quantize=None):
    result = glmtune.export(model=str(folder), adapter=str(adapter), output=str(output), quantize=quantize)
    assert result["logit_drift"] < 1e-4 and "quantization_config" not in (output / "config.json").read_text()
    wanted = exports.loaded_logits(model=str(folder), adapter=str(adapter), quantize=quantize)
    exports.assert_same_logits(exports.loaded_logits(model=str(output)), wanted)
    parity.stock_model(output)


@pytest.mark.parametrize("is_release", [False, True])
@pytest.mark.parametrize(("model_type", "kind"), [("glm4_moe", "int4"), ("gpt_oss", "nf4")])
def test_an_export_merges_into_the_rounded_base(current_model, release, model_type, kind, is_release, tmp_path):
    folder = release(model_type)[0] if is_release else current_model(model_type)
    (adapter := tmp_path / "adapter").mkdir()
    tuned(folder, quantize=kind).save(None, adapter)
    assert_exports(folder, adapter, tmp_path / "out", kind)


@pytest.mark.parametrize("model_type", ["glm4_moe_lite", "gpt_oss"])
def test_a_release_is_trained_prompted_and_exported_dequantized(current_model, model_type, data, tmp_path):
    source = current_model(model_type)
    if model_type == "gpt_oss":
        folder, same = as_mxfp4(source, tmp_path)
    else:
        source = checkpoints.rewritten(source, tmp_path / "source", checkpoints.with_prediction_layer)
        folder, same = as_fp8(source, tmp_path, RAGGED)
    settings = {"model": str(folder), "data": str(data), "output": str(tmp_path / "run"), "max_steps": 1}
    with pytest.raises(InputError, match=r"quantized to (fp8|mxfp4)"):
        glmtune.train(**settings, method="full")
    with pytest.raises(InputError, match="cannot be sharded"):
        glmtune.plan(model=str(folder), engine="fsdp", nproc=2)
    glmtune.train(**settings, lora_experts=True, batch_size=2, learning_rate=0.01)
    adapter = tmp_path / "run" / "final"
    replies = [glmtune.chat(model=base, adapter=adapter, prompt="a", max_new_tokens=4) for base in (folder, same)]
    assert replies[0] == replies[1]
    for base in (folder, same):  # An adapter also goes with the full-precision release.
        assert_exports(base, adapter, output := tmp_path / f"from-{base.name}")
        written, wanted = checkpoints.tensors_in(output), checkpoints.tensors_in(same)
        assert written.keys() == wanted.keys()
        assert all(torch.equal(written[name], wanted[name]) for name in wanted if ".layers.3." in name)


def test_other_formats_are_refused_before_anything_loads(shared, tmp_path):
    config = shared / "reference" / "current" / "configs" / "Gemma-4-31B-IT-NVFP4.json"
    (tmp_path / "config.json").write_bytes(config.read_bytes())
    with pytest.raises(InputError, match="NVFP4"):
        open_family(str(tmp_path))


def test_fp8_with_a_scale_for_each_output_evaluates_as_its_plain_twin(release, data, tmp_path):
    folder, same = release("glm4_moe", [1, 4096])
    tensors = {name.removesuffix("_inv"): tensor for name, tensor in checkpoints.tensors_in(folder).items()}
    groups = {"group_0": {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}}
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}
    folder = write(folder, tmp_path / "channel", tensors, quantization_config=settings)
    assert set(codecs_of(tuned(folder)).values()) == {Float8(None)}
    ours, theirs = (glmtune.evaluate(model=each, data=data, max_new_tokens=2) for each in (folder, same))
    assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-5)
