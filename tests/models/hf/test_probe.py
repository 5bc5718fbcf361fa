"""The probe's float32 reference and its memory, and the self-checks on a machine where TF32 is on."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import glmtune
from glmtune.methods import compiling
from glmtune.models.hf import probe
from glmtune.models.hf.blocks import fused
from glmtune.ops import matmul, precision

from support import build, tiny
from support.exporting.exports import write_adapter

aten = torch.ops.aten
HALF = [torch.float16, torch.bfloat16]


def changed(folder, change):
    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        change(name, weight)
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("family", "method"), [("llama", "lora"), ("llama", "dora"), ("gpt2", "freeze"), ("gpt_neox", "lora")]
)
def test_the_reference_is_what_the_same_weights_give_in_float32(model_folder, monkeypatch, family, method):
    monkeypatch.setattr(precision, "_TILE_ELEMENTS", 500)
    ids = torch.arange(20, 31)[None]
    network = build.tuned(model_folder(family), method, dtype=torch.bfloat16).network
    with network.as_stock(), torch.no_grad():
        with precision.in_float32(network.device):
            widened = network.module(input_ids=ids).logits
        torch.testing.assert_close(widened, network.module.float()(input_ids=ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("quantization", [None, "int4", "nf4"])
def test_scores_that_overflow_only_in_stock_attention_do_not_refuse_a_model(tmp_path, quantization):
    def large_biases(name, weight):  # As Qwen2 has. This pair of a head's values hardly turns with the position.
        if name.endswith(("0.self_attn.q_proj.bias", "0.self_attn.k_proj.bias")):
            weight.view(-1, 8)[:, 3] = 300
        if name.endswith(("0.self_attn.q_proj.weight", "0.self_attn.k_proj.weight")):
            weight.view(-1, 8, 32)[:, 3::4] = 0

    rope = {"rope_type": "default", "rope_theta": 1e12}
    folder = changed(tiny.write_causal(tmp_path, "qwen2", rope_parameters=rope), large_biases)
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16, attn_implementation="eager")
    assert not stock(torch.arange(9)[None]).logits.isfinite().all()
    model = build.tuned(folder, "lora", quantization, dtype=torch.float16)
    assert build.packed_logits(model, [build.example_of(list(range(9)))])[0].isfinite().all()


@pytest.mark.parametrize("scaled", ["1.mlp.down_proj.weight", "lm_head.weight"])
def test_a_model_that_really_overflows_is_refused(tmp_path, scaled):
    folder = changed(tiny.write_causal(tmp_path, "llama"), lambda name, w: name.endswith(scaled) and w.mul_(5e4))
    build.tuned(folder, "lora")
    with pytest.raises(glmtune.InputError, match=r"(?s)non-finite logits.*--dtype bfloat16"):
        build.tuned(folder, "lora", dtype=torch.float16)


@pytest.mark.parametrize("dtype", HALF, ids=str)
def test_a_path_that_really_differs_is_refused_in_half_precision(llama, monkeypatch, dtype):
    monkeypatch.setattr(fused, "_rotation_of_halves", fused._rotation_of_neighbours)
    with pytest.raises(glmtune.InputError, match=r"cannot reproduce.*logits that differ"):
        build.tuned(llama, "lora", dtype=dtype)


def test_a_difference_that_only_half_precision_has_names_the_dtype(llama, monkeypatch):
    norm = fused.rms_norm
    monkeypatch.setattr(fused, "rms_norm", lambda x, *rest: norm(x, *rest) * (1 if x.dtype == torch.float32 else 1.5))
    with pytest.raises(glmtune.InputError, match=r"(?s)right in float32, but in float16.*--dtype bfloat16"):
        build.tuned(llama, "lora", dtype=torch.float16)


def test_a_head_that_changes_one_token_is_refused(llama, monkeypatch):
    forward = transformers.LlamaForCausalLM.forward

    def suppressing(*arguments, **named):
        output = forward(*arguments, **named)
        output.logits[..., 101] = -50
        return output

    monkeypatch.setattr(probe, "_COLUMNS_COMPARED", 8)
    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", suppressing)
    with pytest.raises(glmtune.InputError, match="more than its output embedding"):
        build.tuned(llama, "lora")


@pytest.mark.planned
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_probe_of_a_large_vocabulary_stays_within_the_plan_for_loading(tmp_path, dtype):
    folder = tiny.write_causal(tmp_path, "mistral", vocab_size=250_000, num_hidden_layers=1, sliding_window=40)
    allowed = glmtune.plan(model=folder, dtype=dtype, max_length=8, batch_size=1)["phases"]["load"]["activations"]
    model = build.tuned(folder, "lora", dtype=getattr(torch, dtype))
    with torch.profiler.profile(profile_memory=True) as profile:
        probe.probe(model.network, model.plan.dtype, None)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    assert 0 < torch.tensor(sizes).cumsum(0).max() <= allowed


class Tf32(TorchDispatchMode):
    """While cuBLAS's setting allows it, a float32 matmul keeps 10 bits of its operands, as on an Ampere GPU."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_matmul = func.overloadpacket in (aten.mm, aten.bmm, aten.addmm, aten.addmm_)
        if is_matmul and torch.backends.cuda.matmul.fp32_precision == "tf32" and args[-1].dtype == torch.float32:
            args = (*args[:-2], *(each.half().float() for each in args[-2:]))
        return func(*args, **kwargs or {})


def settings():
    backends = torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    try:
        older = torch.get_float32_matmul_precision()
    except RuntimeError:  # The two ways of setting it are mixed.
        older = None
    return older, *(backend.fp32_precision for backend in backends)


SWITCHES = {
    "allow_tf32": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "cublas": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "everywhere": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
}


@pytest.fixture
def tf32(request):
    SWITCHES[getattr(request, "param", "allow_tf32")]()
    before = settings()
    yield
    after = settings()
    torch.set_float32_matmul_precision("highest")
    for backend in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        backend.fp32_precision = "none"
    assert after == before


@pytest.mark.parametrize("tf32", SWITCHES, indirect=True)
def test_the_probe_passes_however_tf32_was_turned_on(llama, tf32):
    with Tf32():
        assert build.tuned(llama, "lora").trainable


def test_an_export_is_exact_with_tf32_on(llama, tf32, tmp_path):
    adapter = write_adapter(llama, "lora", tmp_path / "adapter")
    with Tf32():
        result = glmtune.export(adapter=adapter, output=tmp_path / "export")
    assert result["logit_drift"] < 1e-4


def test_the_fast_paths_check_themselves_without_tf32(llama, tf32, monkeypatch):
    seen = []

    def record(result):
        seen.append(torch.backends.cuda.matmul.fp32_precision)
        return result

    kernel = replace(matmul.ONEDNN, run=lambda *args: record(torch.nn.functional.linear(*args)))
    with Tf32():
        assert matmul.LINEAR.passes_check(kernel, torch.device("cpu"), torch.float32, ())
    monkeypatch.setattr(compiling, "_compiled", lambda forward: lambda *args, **named: record(forward(*args, **named)))
    compiling.check_compiled(build.tuned(llama, "lora", compiled=True), build.example_of([5, 6, 7]))
    assert seen == ["ieee"] * 5


def test_tf32_from_the_environment_is_lifted_and_comes_back():
    script = """
import os, torch
from glmtune.ops.precision import without_tf32
with without_tf32():
    print(torch.backends.cuda.matmul.allow_tf32)
print(torch.backends.cuda.matmul.allow_tf32)
"""
    environment = os.environ | {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["False", "True"], done.stderr


def test_cublas_own_override_becomes_torchs_setting_for_the_job(monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    with precision.tf32_under_torchs_control():
        assert "NVIDIA_TF32_OVERRIDE" not in os.environ and torch.backends.cuda.matmul.allow_tf32
    assert os.environ["NVIDIA_TF32_OVERRIDE"] == "1" and not torch.backends.cuda.matmul.allow_tf32
