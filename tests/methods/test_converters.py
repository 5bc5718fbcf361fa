"""The fused forward passes give what the stock ones do."""

import pytest
import torch
from torch.nn import functional

import glmtune
from glmtune.core.example import causal_example
from glmtune.engines.gradients import accumulate_gradients
from glmtune.methods import compiling
from glmtune.methods.lora import method as lora
from glmtune.models.hf.blocks import fused
from glmtune.ops.pointwise import Rotation, gated_silu, gated_silu_of_halves, rms_norm

from support import build, many, plain, tiny

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
DTYPES = {torch.float32: 1e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}


def assert_same_function(ours, slow, shapes, dtype, device):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]
    exact = [each.detach().double().requires_grad_() for each in inputs]
    found, expected = ours(*inputs), slow(*exact)
    assert found.dtype == dtype
    upstream = torch.randn_like(found)
    gradients = torch.autograd.grad(found, inputs, upstream), torch.autograd.grad(expected, exact, upstream.double())
    for mine, theirs in [(found, expected), *zip(*gradients, strict=True)]:
        assert (mine - theirs).norm() <= DTYPES[dtype] * theirs.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rope_norm_and_swiglu_equal_autograds(dtype, device):
    def turned(heads):
        pairs = torch.view_as_complex(heads.unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)

    def normed(hidden, weight):
        return weight * hidden / (hidden.square().mean(-1, keepdim=True) + 0.1).sqrt()

    angles = torch.arange(20.0, device=device).view(5, 1, 4)
    rotation = Rotation(angles.cos().repeat_interleave(2, -1), angles.sin(), 1)
    assert_same_function(rotation, turned, [(5, 3, 8)], dtype, device)
    assert_same_function(lambda *each: rms_norm(*each, 0.1), normed, [(5, 3, 16), (16,)], dtype, device)
    assert_same_function(gated_silu, lambda gate, up: functional.silu(gate) * up, [(7, 9)] * 2, dtype, device)
    assert_same_function(
        gated_silu_of_halves, lambda both: functional.silu(both[..., :9]) * both[..., 9:], [(2, 7, 18)], dtype, device
    )


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("family", fused._CLASS_PREFIXES)
def test_fused_blocks_give_the_stock_gradients_and_keep_less(model_folder, family, method):
    model, example = build.tuned(model_folder(family), method), causal_example(range(10, 210), [True] * 200)

    def kept():
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
            build.packed_logits(model, [example])
        weights = {each.data_ptr() for each in model.tensors}
        return sum(storage.nbytes() for place, storage in storages.items() if place not in weights)

    loss, expected = plain.gradients_alone(model, [example])
    assert accumulate_gradients(model, [example]).mean().item() == pytest.approx(loss, rel=1e-5)
    plain.assert_gradients(model, expected)
    ours = kept()
    with plain.stock_layers(model):
        assert ours < kept()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"hidden_act": "gelu", "attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    ],
)
def test_fused_blocks_follow_the_config(family, settings, tmp_path):
    model = build.tuned(tiny.write_causal(tmp_path, family, **settings), "lora")
    example = causal_example(range(10, 40), [True] * 30)
    accumulate_gradients(model, [example])
    plain.assert_gradients(model, plain.gradients_alone(model, [example])[1])


@pytest.mark.parametrize("method", ["lora", "dora"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "chatglm"])
def test_a_new_adapters_tensors_are_named_as_peft_names_them(model_folder, family, method):
    module = build.tuned(model_folder(family), method).network.module
    ours, theirs = (find(module) for find in (lora._new_tensors, lora._adapter_tensors))
    assert ours and {name: id(each) for name, each in ours.items()} == {name: id(each) for name, each in theirs.items()}


def test_a_fused_block_that_is_wrong_does_not_pass_the_probe(llama, monkeypatch):
    monkeypatch.setattr(fused, "_rotation_of_halves", fused._rotation_of_neighbours)
    with pytest.raises(glmtune.InputError, match="logits that differ"):
        build.tuned(llama, "lora")


@pytest.fixture
def compiler(monkeypatch):
    """Traces as the real one does, and runs the graphs as they are. Returns them."""
    graphs, real = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda forward, options, **named: real(forward, backend=backend, **named))
    return graphs


def test_compiled_layers_learn_the_same_and_share_their_graphs(llama, data, compiler, tmp_path):
    job = {"model": llama, "data": data, "batch_size": 2, "max_steps": 5, "adam_epsilon": 1e-3}
    job["lora_targets"] = "v_proj"  # Each takes a second to trace.
    glmtune.train(**job, output=tmp_path / "plain")
    glmtune.train(**job, compile=True, recompute=True, output=tmp_path / "compiled")
    many.assert_close_run(tmp_path / "compiled", tmp_path / "plain")
    assert 0 < len(compiler) <= 2 * 4  # The first layer's input needs no gradient, so it has its own.


def test_a_compiler_that_is_wrong_or_fails_is_refused(cli, llama, data, tmp_path, monkeypatch):
    def failing(*_, **__):
        raise torch._dynamo.exc.TorchDynamoException("no C++ compiler")

    arguments = "train", "--model", llama, "--data", data, "--output", tmp_path, "--compile"
    for compiled, message in ((lambda hidden, **_: hidden, "changes this model's"), (failing, "no C++ compiler")):
        monkeypatch.setattr(compiling, "_compiled", lambda _, compiled=compiled: compiled)
        outcome = cli(*arguments)
        assert outcome.status == 2 and message in outcome.err
    assert "leave out --compile" in cli(*arguments, "--engine", "deepspeed").err


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "chatglm"])
def test_the_real_compiler_on_a_gpu(model_folder, family, data, tmp_path):
    job = {"model": model_folder(family), "data": data, "batch_size": 2, "max_steps": 5, "adam_epsilon": 1e-3}
    glmtune.train(**job, dtype="float32", output=tmp_path / "plain")
    glmtune.train(**job, dtype="float32", compile=True, output=tmp_path / "compiled")
    many.assert_close_run(tmp_path / "compiled", tmp_path / "plain")
