"""Adapters of mixtures that stock peft wrote, and what `--lora-experts` refuses."""

import peft
import pytest
import torch

import glmtune
from glmtune.builders.setup import Setup
from glmtune.core.config.options import ModelOptions
from glmtune.engines.gradients import accumulate_gradients

from support import build, parity, runs

BOTH = ["experts.gate_up_proj", "experts.down_proj"]
SETTINGS = {
    "with attention": {"target_modules": ["o_proj"], "target_parameters": BOTH, "use_rslora": True},
    "one projection alone": {"target_modules": [], "target_parameters": ["mlp.experts.down_proj"]},
    # peft takes these for the experts too, and doubles the rank and alpha of the fused one.
    "by the old names": {"target_modules": ["gate_proj", "up_proj", "down_proj"]},
}


def peft_adapter(model, folder, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=3, init_lora_weights="gaussian", **settings)
    stock = peft.get_peft_model(parity.stock_model(model), config)
    for name, weight in stock.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    stock.save_pretrained(folder)
    return stock


@pytest.mark.parametrize("name", SETTINGS)
def test_pefts_adapter_has_its_loss_here_and_again_in_peft(current_model, name, tmp_path):
    folder, examples = current_model("glm4_moe_lite"), parity.tree_of_examples()
    wanted = parity.stock_mean_loss(peft_adapter(folder, tmp_path / "theirs", **SETTINGS[name]), examples).item()
    assert wanted != pytest.approx(parity.stock_mean_loss(parity.stock_model(folder), examples).item(), abs=1e-3)
    model = Setup(ModelOptions(model=folder, adapter=tmp_path / "theirs")).load(build.plan())
    assert accumulate_gradients(model, examples).mean().item() == pytest.approx(wanted, abs=1e-5)
    model.save(None, tmp_path)
    assert parity.stock_mean_loss(parity.stock_model(folder, tmp_path), examples).item() == pytest.approx(
        wanted, abs=1e-5
    )


def test_an_adapted_router_is_refused_and_not_left_out(current_model, data, tmp_path):
    peft_adapter(current_model("glm4_moe_lite"), tmp_path, target_modules="all-linear")
    with pytest.raises(glmtune.InputError, match=r"(?s)adapts the router .*mlp\.gate,.*Merge"):
        glmtune.evaluate(model=current_model("glm4_moe_lite"), adapter=tmp_path, data=data)


@pytest.mark.parametrize(
    ("model_type", "target", "is_trained"), [("gemma4", "proj", True), ("glm_moe_dsa", "wk", False)]
)
def test_pefts_dora_on_a_linear_router_or_an_indexer_runs_in_bfloat16(
    current_model, model_type, target, is_trained, tmp_path
):
    folder = current_model(model_type)
    peft_adapter(
        folder, tmp_path, target_modules=rf".*(router|indexer)\.{target}|.*model\.layers.*o_proj", use_dora=True
    )
    model = Setup(ModelOptions(model=folder, adapter=tmp_path)).load(build.plan(dtype=torch.bfloat16))
    assert accumulate_gradients(model, parity.tree_of_examples()).isfinite().all()
    assert all(weight.grad is not None for weight in model.trainable.values())
    assert any(f".{target}." in name for name in model.trainable) == is_trained


def test_a_run_resumes_to_the_same_weights(current_model, data, tmp_path):
    job = {"model": current_model("qwen3_moe"), "data": data, "lora_experts": True, "batch_size": 2}
    job |= {"schedule": "constant", "warmup_steps": 0}
    for name, steps in (("whole", 3), ("resumed", 1), ("resumed", 3)):
        glmtune.train(**job, max_steps=steps, output=tmp_path / name)
    runs.assert_same_run(tmp_path / "resumed", tmp_path / "whole")


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("qwen3", {"lora_experts": True}, "has no routed experts"),
        ("mixtral", {"lora_experts": True, "dora": True}, "--dora does not go with"),
        ("mixtral", {"lora_experts": True, "lora_dropout": 0.1}, "--lora-dropout does not go with"),
        ("mixtral", {"lora_targets": "q_proj,down_proj"}, "Use --lora-experts"),
    ],
)
def test_refusals(current_model, data, model_type, options, message, tmp_path):
    with pytest.raises(glmtune.InputError, match=message):
        glmtune.train(model=current_model(model_type), data=data, output=tmp_path, **options)
