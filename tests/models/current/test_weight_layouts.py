"""Every published layout streams into the network, and a model with a tower opens as a text model."""

import json
import re

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import glmtune
from glmtune.methods.adapter import read_adapter
from glmtune.models.loading.loader import fill, pack_frozen_weights, set_dtypes
from glmtune.models.loading.placement import Placement
from glmtune.models.registry import open_family
from glmtune.weights.joined import JoinedTensor, split_into, transposed
from glmtune.weights.quantization.layers import PackedExperts, PackedLinear
from glmtune.weights.writing import DeferredTensor

from support import build, parity
from support.data.checkpoints import in_bfloat16, rewritten, tensors_in, with_prediction_layer

TOWERS = ["gemma3", "mistral3", "glm4v", "glm4v_moe", "qwen3_vl", "qwen3_vl_moe", "qwen2_5_vl"]
LAYOUTS = ["glm4_moe", "mixtral", "granitemoe", "gpt_oss", "qwen3_5_moe", "qwen3_5_moe_text", "glm5_next", "gemma4"]
EXPERT = "model.layers.1.mlp.experts.{}.weight"


def loaded(folder, quantization=None, narrow=None):
    """The network with its weights, without running it."""
    family = open_family(str(folder))
    network = family.build(torch.float32)
    set_dtypes(network, set(), torch.float32)
    pack_frozen_weights(network, build.plan(narrow=narrow), quantization)
    Placement().allocate(network, torch.device("cpu"))
    fill(family, network.slots, Placement())
    return network


@pytest.mark.parametrize("model_type", [*LAYOUTS, "mistral3", "qwen3_vl_moe", "qwen2_5_vl"])
def test_scattered_shards_stream_to_the_stock_weights(published, model_type, tmp_path, monkeypatch, caplog):
    stock = parity.stock_model(published(model_type)).state_dict()
    folder = rewritten(published(model_type), tmp_path / "model", shards=3)
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", None)
    ours = loaded(folder).module.state_dict()
    assert ours.keys() == {name for name in stock if not re.search("visual|vision|multi_modal", name)}
    assert all(torch.equal(tensor, stock[name]) for name, tensor in ours.items())
    assert not caplog.records


@pytest.mark.parametrize("model_type", TOWERS)
def test_a_model_with_a_tower_trains_as_a_text_model(published, model_type, tmp_path):
    model = parity.check_step(published(model_type), "lora", tmp_path)
    assert not any(re.search("visual|vision", name) for name, _ in model.network.module.named_modules())


def test_another_tools_adapter_loses_its_tower_part_with_a_warning(published, tmp_path, caplog):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(parity.stock_model(published("gemma3")), config).save_pretrained(tmp_path)
    adapter = read_adapter(tmp_path).for_family(open_family(str(published("gemma3"))))
    assert adapter.tensors and all(".language_model." in name for name in adapter.tensors)
    assert "vision or audio tower" in caplog.text


def test_an_adapter_of_the_text_only_class_fits_the_whole_model(published, tmp_path):
    text_only = transformers.AutoModelForCausalLM.from_pretrained(published("qwen3_5"))
    config = peft.LoraConfig(target_modules=["q_proj", "model.layers.0.mlp.up_proj"], init_lora_weights=False)
    (stock := peft.get_peft_model(text_only, config)).save_pretrained(tmp_path / "adapter")
    glmtune.export(model=published("qwen3_5"), adapter=tmp_path / "adapter", output=tmp_path / "export")
    ids = torch.arange(8, 30)[None]
    torch.testing.assert_close(
        parity.stock_model(tmp_path / "export")(ids).logits, stock(ids).logits, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("quantization", ["int8", "int4", "nf4"])
def test_experts_are_packed_alike_from_either_form(published, quantization, tmp_path):
    fused = parity.stock_model(published("glm4_moe")).state_dict()
    folders = published("glm4_moe"), rewritten(published("glm4_moe"), tmp_path / "fused", lambda _: fused)
    one, other = (loaded(folder, quantization).module.state_dict() for folder in folders)
    assert any(name.endswith("experts.gate_up_proj.scales") for name in one)
    assert all(torch.equal(tensor, other[name]) for name, tensor in one.items())


def test_a_few_float32_matrices_stay_unpacked_beside_half_precision_ones(published, tmp_path):
    odd = "model.layers.0.self_attn.o_proj"

    def mixed(tensors):
        return in_bfloat16(tensors) | {f"{odd}.weight": tensors[f"{odd}.weight"]}

    folder = rewritten(published("glm4_moe"), tmp_path / "model", mixed, shards=2)
    assert open_family(str(folder)).matrix_dtype == torch.bfloat16
    module, stock = loaded(folder, narrow=torch.bfloat16).module, parity.stock_model(folder)
    assert isinstance(module.model.layers[0].self_attn.q_proj, PackedLinear)
    for path in (odd, "model.layers.1.mlp.gate"):
        assert torch.equal(module.get_parameter(f"{path}.weight"), stock.get_parameter(f"{path}.weight"))
    experts = module.model.layers[1].mlp.experts.gate_up_proj
    assert isinstance(experts, PackedExperts)
    assert torch.equal(experts.matrices(slice(0, 8)), stock.model.layers[1].mlp.experts.gate_up_proj)


@pytest.mark.parametrize("model_type", ["glm4_moe_lite", "qwen3_5", "glm5_next"])
def test_a_prediction_layer_is_skipped_silently_and_a_stray_tensor_is_not(published, model_type, tmp_path, caplog):
    stray = {"model.layers.7.mlp.up_proj.weight": torch.ones(2, 2)}
    loaded(rewritten(published(model_type), tmp_path / "model", lambda each: with_prediction_layer(each) | stray))
    [message] = caplog.messages
    assert message.endswith("does not use: model.layers.7.mlp.up_proj.weight.")


def without(part):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if not re.search(part, name)}


def adding(name, *shape):
    return lambda tensors: tensors | {name: torch.ones(shape)}


@pytest.mark.parametrize(
    ("model_type", "change", "named"),
    [
        ("glm4_moe", without(EXPERT.format("5.up_proj")), f"lack {EXPERT.format('5.up_proj')}"),
        ("glm4_moe", without(EXPERT.format(r"\d.gate_proj")), f"lack {EXPERT.format('0.gate_proj')}"),
        ("glm4_moe", without(r"layers.1.mlp.experts.\d.down"), "lack model.layers.1.mlp.experts.down_proj"),
        ("glm4_moe", adding(EXPERT.format("8.down_proj"), 64, 24), "experts.8.down_proj.weight, beside the 8"),
        ("glm4_moe", adding(EXPERT.format("3.down_proj"), 24, 64), r"3.down_proj.weight is .*24, 64.*\[64, 24\]"),
        ("glm4_moe", adding("model.layers.1.mlp.experts.down_proj", 8, 64, 24), "experts.down_proj twice"),
        ("mixtral", without("layers.0.*experts.7.w3"), "lack model.layers.0.block_sparse_moe.experts.7.w3.weight"),
        ("glm5_next", without("layers.0.*k_conv1d"), "layers.0.*lack.*k_conv1d"),
    ],
)
def test_a_faulty_part_is_named(published, model_type, change, named, tmp_path):
    with pytest.raises(glmtune.InputError, match=named):
        loaded(rewritten(published(model_type), tmp_path / "model", change, shards=2))


def test_an_expert_in_two_shards_is_named(published, tmp_path):
    folder, name = rewritten(published("glm4_moe"), tmp_path / "model", shards=2), EXPERT.format("2.up_proj")
    twin = {name: tensors_in(folder)[name].clone()}
    for path in folder.glob("*.safetensors"):
        save_file({key: tensor.clone() for key, tensor in load_file(path).items()} | twin, path)
    with pytest.raises(glmtune.InputError, match=f"00002-of.* has {name}, which model-00001"):
        loaded(folder)


def test_a_type_that_transformers_knows_gets_no_advice_to_upgrade(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "vit"}))
    with pytest.raises(glmtune.InputError, match="not a causal model") as caught:
        open_family(str(tmp_path))
    assert "pgrade" not in str(caught.value)


@pytest.mark.parametrize("each", [7, 24, 50, 72])
def test_a_flat_shard_takes_its_own_run_of_the_parts(each):
    whole = torch.arange(1.0, 73).view(3, 4, 6)
    joined = JoinedTensor(whole.shape, whole.flatten(0, 1).split(2), True)
    shards = torch.full((-(-72 // each) + 1, each), torch.nan)
    for rank, shard in enumerate(shards):
        placement = Placement()
        placement.shard_start = lambda _, start=rank * each: start
        placement.put_joined(shard, joined)
    assert torch.equal(shards.flatten()[:72], whole.flatten()) and not shards.flatten()[72:].any()


@pytest.mark.parametrize("piece", [1, 5, 24, 100])
def test_splitting_reads_a_tensor_once_in_order_and_rightly_in_any(piece):
    whole, reads = torch.arange(72.0).view(3, 4, 6), []
    source = DeferredTensor(whole.shape, whole.dtype, lambda: reads.append(1) or iter(whole.flatten().split(piece)))
    parts, wanted = split_into(source, [(2, 6)] * 6), whole.view(6, 2, 6)
    assert torch.equal(torch.stack([part.whole() for part in parts]), wanted) and len(reads) == 1
    assert all(torch.equal(parts[index].whole(), wanted[index]) for index in (4, 1, 1, 5, 0, 3))
    assert torch.equal(transposed(source).whole(), whole.mT)


def test_a_prediction_layer_that_the_index_omits_passes_through(published, data, tmp_path):
    folder = rewritten(published("glm4_moe"), tmp_path / "model", shards=2)
    own = tensors_in(folder)
    extra = {name: tensor for name, tensor in with_prediction_layer(own).items() if name not in own}
    save_file(extra, folder / "mtp.safetensors")
    glmtune.export(model=folder, output=tmp_path / "export")
    exported = tensors_in(tmp_path / "export")
    assert extra and all(torch.equal(exported[name], tensor) for name, tensor in extra.items())


def test_building_a_model_allocates_no_stack_of_experts(shared, tmp_path):
    config = json.loads((shared / "reference" / "current" / "configs" / "GLM-4.5-Air.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2, "n_routed_experts": 2**18}))
    [mixture] = open_family(str(tmp_path)).build(torch.float32).mixtures
    assert mixture.experts.gate_up_proj.is_meta and mixture.experts.gate_up_proj.nbytes > 2**43


def test_half_precision_leaves_decay_rates_and_hyper_connections_in_float32(published):
    model = build.tuned(published("qwen3_5"), "freeze", dtype=torch.bfloat16)
    assert model.network.recurrent[0].A_log.dtype == torch.float32
    mixer = build.tuned(published("glm5_next"), "lora", dtype=torch.bfloat16).network.layers[0].attn_hc
    streams = torch.randn(1, 5, mixer.hc_mult, 64).bfloat16()
    wanted = type(mixer).forward(mixer, streams)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(mixer(streams), wanted, rtol=0, atol=0)
