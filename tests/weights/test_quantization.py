import importlib

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

import glmtune
from glmtune.core.config.options import MethodOptions, RecipeOptions
from glmtune.core.system.extras import bitsandbytes
from glmtune.engines.gradients import accumulate_gradients
from glmtune.engines.optim import adamw
from glmtune.methods.lora.token_rows import TokenRows
from glmtune.methods.registry import make_method
from glmtune.methods.tuned import TunedModel
from glmtune.models.loading.placement import Placement
from glmtune.models.registry import open_family
from glmtune.weights.quantization import layers
from glmtune.weights.quantization.codecs import RowScaled, codec_named

from support import build, runs
from support.plain import assert_gradients, stock_layers


@pytest.mark.parametrize("bits", [8, 4])
def test_a_round_trip_is_within_half_a_step(bits):
    torch.manual_seed(0)
    weight = torch.randn(6, 10)
    weight[2] = 0
    packed, scale = RowScaled(bits).pack(weight)
    assert (packed.dtype, packed.nbytes) == (torch.int8, 60 * bits // 8)
    # The quotient is rounded to fp16 first, which adds up to 1/32 of a step.
    assert ((RowScaled(bits).unpack(packed, scale, torch.empty(6, 10)) - weight).abs() <= 0.54 * scale[:, None]).all()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("method", ["lora", "dora", "ptuning"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "chatglm"])
@pytest.mark.parametrize("kind", ["int4", "nf4"])
def test_gradients_are_those_of_the_dequantised_model(model_folder, kind, family, method, device, monkeypatch):
    monkeypatch.setattr(layers, "_SMALL_TILE", 32 * 7)
    examples = [build.template_of(model_folder(family)).encode(build.conversation("a cat", "the red dog"))]
    ours, plain = (build.tuned(model_folder(family), method, kind, device=device, recompute=r) for r in (True, False))
    losses = accumulate_gradients(ours, examples)
    monkeypatch.setattr(layers.PackedLinear, "forward", lambda self, x: functional.linear(x, self.weight, self.bias))
    with stock_layers(plain):
        torch.testing.assert_close(accumulate_gradients(plain, examples), losses)
    assert_gradients(ours, {name: weight.grad for name, weight in plain.trainable.items()})


def test_no_float_weight_is_held_or_kept_for_the_backward_pass(model_folder):
    model = build.tuned(model_folder("chatglm"), "lora", "int4")
    shapes = {(96, 32), (64, 32), (32, 64), (32, 32), (32, 96)}
    kept = [tensor for tensor in model.network.module.state_dict().values() if tensor.is_floating_point()]
    example = build.template_of(model_folder("chatglm")).encode(build.conversation("a", "cat"))
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        build.packed_logits(model, [example])
    assert not shapes & {tuple(tensor.shape) for tensor in kept}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("method", ["lora", "ptuning"])
@pytest.mark.parametrize("family", ["llama", "chatglm"])
def test_it_trains_and_reloads(cli, model_folder, data, family, method, dtype, tmp_path):
    job = {"data": data, "quantize": "int8", "dtype": dtype}
    run = {"model": model_folder(family), "max_steps": 3, "batch_size": 10, "learning_rate": 0.02, "eval_data": data}
    summary = glmtune.train(**job, **run, **build.METHODS[method], output=tmp_path)
    assert summary["eval_loss"] < runs.losses(tmp_path)[0]
    assert glmtune.evaluate(**job, adapter=tmp_path / "final")["loss"] == pytest.approx(summary["eval_loss"], abs=1e-6)
    assert "trained on a base in int8" in cli("eval", "--data", data, "--adapter", tmp_path / "final").err


@pytest.mark.parametrize("method", ["full", "freeze"])
def test_quantised_weights_cannot_be_trained(llama, data, method, tmp_path):
    with pytest.raises(glmtune.InputError, match="quantized to int4"):
        glmtune.train(model=llama, data=data, method=method, quantize="int4", output=tmp_path)


def test_nf4_is_what_bitsandbytes_gives_and_takes_any_width():
    torch.manual_seed(0)
    codec, weight = codec_named("nf4"), torch.randn(6, 128)
    expected = bitsandbytes().dequantize_4bit(*bitsandbytes().quantize_4bit(weight, blocksize=64, quant_type="nf4"))
    assert torch.equal(codec.unpack(*codec.pack(weight), torch.empty(6, 128)), expected)
    ragged = codec.unpack(*codec.pack(weight[:, :70]), torch.empty(6, 70))
    assert torch.equal(ragged[:, :64], expected[:, :64]) and (ragged - weight[:, :70]).abs().max() < 0.5


@pytest.mark.parametrize("method", ["lora", "dora", "ptuning"])
def test_weights_kept_in_their_stored_dtype_give_the_same_gradients(model_folder, method, monkeypatch):
    monkeypatch.setattr(layers, "_SMALL_TILE", 32 * 7)
    folder = model_folder("chatglm")
    examples = [build.template_of(folder).encode(build.conversation("a cat", "the red dog"))]
    narrow, wide = (build.tuned(folder, method, narrow=dtype) for dtype in (torch.float16, None))
    torch.testing.assert_close(accumulate_gradients(narrow, examples), accumulate_gradients(wide, examples))
    assert_gradients(narrow, {name: weight.grad for name, weight in wide.trainable.items()})
    frozen_bytes = [sum(t.nbytes for t in model.tensors if not t.requires_grad) for model in (narrow, wide)]
    assert frozen_bytes[0] < 0.55 * frozen_bytes[1]


def test_the_8_bit_optimizer_is_that_of_bitsandbytes_in_the_bytes_it_promises(monkeypatch):
    monkeypatch.setitem(adamw._SLICE, "cpu", 1024)
    torch.manual_seed(0)
    ours = torch.nn.Parameter(torch.randn(70, 100))
    theirs = torch.nn.Parameter(ours.detach().clone())
    recipe = RecipeOptions(optimizer="adamw-8bit", weight_decay=0.1)
    our_optimizer = adamw.AdamW({"weight": ours}, recipe, Placement())
    bitsandbytes()
    stock = importlib.import_module("bitsandbytes").optim.AdamW8bit([theirs], lr=0.01, weight_decay=0.1)
    for _ in range(3):
        ours.grad = torch.randn(70, 100)
        theirs.grad = ours.grad.clone()
        our_optimizer.step(0.01)
        stock.step()
    torch.testing.assert_close(ours, theirs)
    held = sum(tensor.nbytes for tensor in our_optimizer.states["weight"].values())
    assert held == adamw.AdamW.state_bytes([ours], recipe) < 0.26 * 2 * ours.nbytes


def test_qlora_and_the_8_bit_optimizer_learn_and_resume_exactly(llama, data, tmp_path):
    job = {"model": llama, "data": data, "quantize": "nf4", "optimizer": "adamw-8bit", "lora_rank": 128}
    job |= {"batch_size": 10, "learning_rate": 0.005, "schedule": "constant"}
    glmtune.train(**job, max_steps=4, output=tmp_path / "whole")
    for steps in (2, 4):
        glmtune.train(**job, max_steps=steps, output=tmp_path / "resumed")
    runs.assert_same_run(tmp_path / "resumed", tmp_path / "whole")
    assert runs.losses(tmp_path / "whole")[-1] < runs.losses(tmp_path / "whole")[0]


def states_in(run):
    """The names of the weights whose state is stored in 8 bits, and in 32."""
    stored = load_file(max((run / "checkpoints").iterdir()) / "optimizer.safetensors")
    names = ({name.rpartition("/")[0] for name in stored if name.endswith(key)} for key in ("state1", "exp_avg"))
    return *names, sum(tensor.nbytes for tensor in stored.values())


@pytest.mark.planned
@pytest.mark.parametrize(
    ("family", "job", "embedding"),
    [
        ("llama", {"method": "full"}, "embed_tokens"),
        ("gpt2", {"method": "full"}, "wpe"),
        ("llama", {"method": "ptuning", "prefix_length": 64}, "prefix.embedding"),
    ],
)
def test_embeddings_keep_their_state_in_32_bits_as_predicted(model_folder, family, job, embedding, data, tmp_path):
    job = job | {"model": model_folder(family), "data": data, "optimizer": "adamw-8bit", "max_steps": 1}
    glmtune.train(**job, output=tmp_path)
    narrow, wide, held = states_in(tmp_path)
    assert any(embedding in name for name in wide) and not any("embed" in name or "wte" in name for name in narrow)
    assert narrow or job["method"] == "ptuning"
    assert glmtune.plan(**job)["phases"]["save"]["optimizer"] == held


def test_trained_token_rows_of_the_embedding_count_as_one(llama):
    family = open_family(str(llama))
    options = MethodOptions(method="lora", lora_targets="q_proj")
    model = TunedModel(family, make_method(options, family, None), build.plan())
    rows = TokenRows(family, model.network, [3, 4], None)
    rows.attach(model.network)
    assert [name for name, weight in model.trainable.items() if weight in model.embeddings] == [
        "model.model.embed_tokens.token_rows.weight"
    ]


def test_a_checkpoint_with_an_embeddings_state_in_8_bits_resumes_as_it_began(llama, data, tmp_path, monkeypatch):
    job = {"model": llama, "data": data, "method": "full", "optimizer": "adamw-8bit", "schedule": "constant"}
    with monkeypatch.context() as patch:  # As release 1 trained.
        patch.setattr(TunedModel, "embeddings", frozenset())
        glmtune.train(**job, max_steps=4, output=tmp_path / "whole")
        glmtune.train(**job, max_steps=2, output=tmp_path / "resumed")
    assert "model.model.embed_tokens.weight" in states_in(tmp_path / "resumed")[0]
    glmtune.train(**job, max_steps=4, output=tmp_path / "resumed")
    runs.assert_same_run(tmp_path / "resumed", tmp_path / "whole")
