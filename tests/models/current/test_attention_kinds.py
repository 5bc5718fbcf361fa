"""Attention sinks, sparse attention and Gemma 4's layers against stock transformers, and the probe of such models."""

import json
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import glmtune
from glmtune.core.batch import Batch
from glmtune.engines.gradients import accumulate_gradients
from glmtune.methods.tuned import TunedModel
from glmtune.models.hf.blocks import sparse
from glmtune.ops.attention.kv_cache import CachePath, KVCache
from glmtune.ops.attention.segments import SegmentAttention
from glmtune.ops.experts.routed import Experts

from support import build, parity, plain, tiny

SPARSE = ["glm_moe_dsa", "deepseek_v32", "glm5_next"]
MIXTURES = ["gpt_oss", *SPARSE, "gemma4"]
TYPES = [*MIXTURES, "gemma4_text"]
STEPS = [("lora", False), ("full", True), ("experts", True)]


def with_config(folder, to, **settings):
    config = json.loads((build.copy_of(folder, to) / "config.json").read_text(encoding="utf-8"))
    config.get("text_config", config).update(settings)
    (to / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return to


@pytest.mark.parametrize(
    ("model_type", "method", "recompute"),
    [
        *((name, *step) for name in TYPES for step in STEPS if name in MIXTURES or step[0] != "experts"),
        *[("gemma4_text", "lora", True), ("gemma4_text", "full", False), ("gemma4_text+moe", "experts", False)],
    ],
)
def test_a_packed_step_is_the_stock_one(current_model, model_type, method, recompute, tmp_path):
    parity.check_step(current_model(model_type), method, tmp_path, recompute=recompute)


@pytest.mark.parametrize("budget", [24, 2048])
@pytest.mark.parametrize("model_type", ["glm_moe_dsa", "glm5_next"])
def test_some_or_all_paths_may_be_within_the_budget(current_model, model_type, budget, tmp_path):
    folder = with_config(current_model(model_type), tmp_path / "model", index_topk=budget)
    model = parity.check_step(folder, "full", tmp_path)
    assert {indexer.index_topk for indexer in model.network.indexers} == {budget}


@pytest.mark.parametrize("model_type", TYPES)
def test_greedy_replies_are_the_stock_ones(current_model, model_type):
    """The prompt is within the window and the indexer's budget, and the reply goes past them."""
    model, stock = build.tuned(current_model(model_type), "freeze"), parity.stock_model(current_model(model_type))
    ids, cache, states, fed = list(range(40, 45)), KVCache(32), {}, 0
    wanted = stock.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False, eos_token_id=None)
    with model.evaluating():
        for _ in range(12):
            example = build.example_of(ids[fed:])
            example.positions[:] += fed
            path = CachePath(cache, torch.arange(len(ids)).numpy(), states)
            hidden, fed = model.hidden_states(Batch.of([example], model.device), [path]), len(ids)
            ids.append(int(model.logits(hidden[-1:]).argmax()))
    assert ids == wanted[0].tolist()
    held = [(len(each), each.shape[2]) for pair in cache.layers.values() for each in pair]
    assert sorted(held) == sorted(model.network.key_value_shapes())  # What the plan counts.


def test_compiled_layers_pass_on_their_choice_of_keys(current_model, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda forward, compile=torch.compile, **_: compile(forward, backend="eager"))
    parity.check_step(current_model("glm_moe_dsa"), "full", tmp_path, compiled=True, recompute=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("model_type", TYPES)
def test_bfloat16_loads_and_steps(current_model, model_type, device):
    folder, examples = current_model(model_type), parity.tree_of_examples()
    model = build.tuned(folder, "full", device=device, dtype=torch.bfloat16, recompute=True)
    loss = accumulate_gradients(model, examples).mean()
    with torch.no_grad():
        assert float(loss) == pytest.approx(
            float(parity.stock_mean_loss(parity.stock_model(folder), examples)), abs=0.1
        )
    assert all(weight.grad.isfinite().all() for weight in model.trainable.values())
    build.tuned(folder, "lora", device=device, dtype=torch.bfloat16)


@pytest.mark.planned
@pytest.mark.parametrize(("model_type", "device"), [*((name, "cuda") for name in TYPES), ("glm_moe_dsa", "cpu")])
def test_a_plan_needs_no_values(current_model, model_type, device):
    memory = {"memory_limit": "8GiB"} if device == "cuda" else {}
    assert glmtune.plan(model=current_model(model_type), device=device, max_length=64, batch_size=1, **memory)["phases"]


@pytest.mark.parametrize("model_type", ["gpt_oss", "gemma4_text", "deepseek_v3"])
def test_ptuning_has_the_gradients_of_each_example_alone(current_model, model_type):
    model, examples = build.tuned(current_model(model_type), "ptuning", recompute=True), parity.tree_of_examples()
    accumulate_gradients(model, examples)
    plain.assert_gradients(model, plain.gradients_alone(model, examples)[1])


@pytest.mark.parametrize(("model_type", "reason"), [("glm_moe_dsa", "indexer"), ("qwen3_next", "recurrent layers")])
def test_ptuning_is_refused_before_loading(current_model, model_type, reason, data, tmp_path, monkeypatch):
    monkeypatch.setattr(TunedModel, "load", None)
    with pytest.raises(glmtune.InputError, match=f"(?s)ptuning.*{reason}.*--method lora"):
        glmtune.train(model=current_model(model_type), data=data, method="ptuning", output=tmp_path / "run")


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("qwen4_text", {}, "sparse attention of another kind"),
        ("granitemoehybrid", {}, "recurrent layers"),
        ("glm5_next", {"index_kpool_always_select_tail": False}, "no key to attend to"),
    ],
)
def test_other_kinds_are_refused_before_loading(current_model, model_type, settings, reason, tmp_path):
    folder = with_config(current_model(model_type), tmp_path, **settings)
    (folder / "model.safetensors").unlink()
    with pytest.raises(glmtune.InputError, match=reason):
        build.tuned(folder)


def test_experts_without_the_common_interface_are_refused(tmp_path):
    tiny.causal_config("jetmoe").save_pretrained(tmp_path)
    with pytest.raises(glmtune.InputError, match="experts that lack"):
        build.tuned(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_probe_accepts_a_mixture_whose_routing_rounding_decides(current_model, dtype, tmp_path, monkeypatch):
    folder = build.copy_of(current_model("mixtral"), tmp_path)
    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        if name.endswith("gate.weight"):  # Every choice is a near tie.
            weight.copy_(weight[0] + torch.finfo(dtype).eps * weight)
    save_file(weights, folder / "model.safetensors")
    call = Experts.__call__

    def rounding_by_load(self, hidden, choices, gates):
        rows = torch.bincount(choices.flatten())[choices[:, :1]]
        return call(self, hidden, choices, gates) * (1 + torch.finfo(dtype).eps * (rows % 2)).to(hidden.dtype)

    monkeypatch.setattr(Experts, "__call__", rounding_by_load)
    build.tuned(folder, "lora", dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("leaking", ["MixtralSparseMoeBlock", "MixtralTopKRouter"])
def test_the_probe_catches_a_slight_leak_in_a_mixture(current_model, leaking, dtype, monkeypatch):
    folder, block = current_model("mixtral"), getattr(transformers.models.mixtral.modeling_mixtral, leaking)
    forward = block.forward
    monkeypatch.setattr(block, "forward", lambda self, x: forward(self, x + 0.004 * x.cumsum(-2)))
    with pytest.raises(glmtune.InputError, match="neighbouring example"):
        build.tuned(folder, "lora", dtype=dtype)


def test_the_probe_catches_a_router_whose_choice_alone_leaks(current_model, monkeypatch):
    folder, router = current_model("mixtral"), transformers.models.mixtral.modeling_mixtral.MixtralTopKRouter
    forward = router.forward

    def choosing_by_the_first_token(self, hidden):
        scores, gates, choices = forward(self, hidden)
        return scores, torch.full_like(gates, 0.5), (choices + choices[0, 0]) % 8

    monkeypatch.setattr(router, "forward", choosing_by_the_first_token)
    with pytest.raises(glmtune.InputError, match="a choice of experts or keys"):
        build.tuned(folder, "lora")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_probe_catches_another_indexer_behind_a_real_budget(current_model, dtype, tmp_path, monkeypatch):
    folder = with_config(current_model("deepseek_v32"), tmp_path, index_topk=2048)
    source = sys.modules[transformers.DeepseekV32Model.__module__]
    interleaved = {"apply_rotary_pos_emb_interleave": source.apply_rotary_pos_emb_interleave}
    monkeypatch.setattr(sparse, "_source", lambda _: type("Source", (), interleaved))
    with pytest.raises(glmtune.InputError, match="chooses other keys"):
        build.tuned(folder, "lora", dtype=dtype)


def test_the_probe_catches_a_branch_that_loses_its_prefix(llama, monkeypatch):
    start = SegmentAttention.__init__

    def without_parents(self, segments, *rest, **named):
        start(self, [type(segment)(segment.length) for segment in segments], *rest, **named)

    monkeypatch.setattr(SegmentAttention, "__init__", without_parents)
    with pytest.raises(glmtune.InputError, match="behind a shared prefix"):
        build.tuned(llama, "lora")
