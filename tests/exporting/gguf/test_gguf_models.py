"""llama.cpp runs each exported architecture as glmtune does, or the export is refused."""

import gguf
import peft
import pytest
import torch
import transformers

import glmtune
from glmtune.exporting.gguf import file
from glmtune.methods.lora.merging import Update

from support import tiny
from support.exporting.exports import write_adapter
from support.exporting.gguf_exports import QUESTION, Trained, export, messages

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3["original_max_position_embeddings"] = 32
SCALED = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
PLAIN = {"rope_type": "default", "rope_theta": 1e4}
GEMMA3 = {"full_attention": PLAIN | {"rope_type": "linear", "factor": 8.0}, "sliding_attention": PLAIN}
SHARED = {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
GLM4V = {"vision": VISION, "rope_parameters": PLAIN | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}}
QWEN_VL = {"vision": VISION, "rope_parameters": PLAIN | {"mrope_section": [4, 2, 2]}}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
TYPES = {
    "glm4v": GLM4V,
    "glm4v_moe": GLM4V | ROUTED | {"n_routed_experts": 4},
    "qwen2_5_vl": QWEN_VL,
    "qwen3_vl": QWEN_VL,
    "qwen3_vl_moe": QWEN_VL | ROUTED | {"num_experts": 4},
    "glm4": {},
    "glm4_moe_lite": {},
    "glm_moe_dsa": {"index_topk": 64},
    "deepseek_v3": {"rope_parameters": SCALED},
    "llama": {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True},
    "mixtral": {},
    "ministral3": {"rope_parameters": SCALED | {"original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.1}},
    "granitemoe": {},
    "qwen2": {"rope_parameters": YARN},
    "qwen2_moe": SHARED | {"tie_word_embeddings": True},
    "qwen3_moe": {},
    "qwen3_next": {"linear_value_head_dim": 16},
    "qwen3_5": {"linear_value_head_dim": 16},
    "gemma": {},
    "gemma2": {"sliding_window": 8, "query_pre_attn_scalar": 24},
    "gemma3": {"rope_parameters": GEMMA3, "query_pre_attn_scalar": 30},
    "gemma4_text": {},
    "gemma4_text+moe": {},
}


def stored_types(folder):
    return {each.name: each.tensor_type.name for each in gguf.GGUFReader(folder / "model.gguf").tensors}


@pytest.mark.parametrize("model_type", TYPES)
def test_llama_cpp_gives_the_same_logits(model_type, tiny_model, serving, tmp_path):
    model = tiny_model(model_type, **TYPES[model_type])
    export(tmp_path, model=model)
    with serving(tmp_path) as server:  # Its GELU is a table of half-precision values.
        assert Trained(model=model).difference(server) < (5e-3 if "gemma" in model_type else 1e-4)


@pytest.mark.parametrize(("model_type", "method"), [("glm", "dora"), ("glm4_moe", "experts")])
def test_a_tuned_glm_gives_chats_ids_and_reply(model_type, method, tiny_model, serving, tmp_path):
    model = tiny_model(model_type, **{"moe_intermediate_size": 32} if method == "experts" else {})
    if has_mtp := model_type == "glm4_moe":
        tiny_model.add_mtp_layer(model)
    options = {"model": model, "adapter": write_adapter(model, method, tmp_path / "lora"), "system": "Be brief."}
    # A random model's other tokens are parts of characters, which llama.cpp's server refuses to send.
    trained = Trained(**options)
    bias = {token: -100 for token in range(360) if not trained.setup.template.decode([token]).strip().isalpha()}
    reply = glmtune.chat(**options, prompt=QUESTION, max_new_tokens=12, logit_bias=[f"{token}=-100" for token in bias])
    result = export(tmp_path / "out", **options)
    assert result["same_prompt_ids"] and any("MTP" in each for each in result["differences"]) == has_mtp
    with serving(tmp_path / "out") as server:
        assert server.prompt_ids(messages(QUESTION)) == trained.prompt
        assert server.reply(messages(QUESTION), 12, logit_bias=[*bias.items()]) == reply["reply"] != ""
        assert trained.difference(server) < 1e-4
    export(tmp_path / "out", "q8_0", **options)
    with serving(tmp_path / "out") as server:
        assert 1e-4 < trained.difference(server) < 0.05 * trained.logits(trained.prompt).abs().max()


@pytest.mark.parametrize(("kind", "limit"), [("f16", 0.01), ("bf16", 0.05), ("q4_0", 0.5)])
def test_each_type_loads_and_keeps_what_it_cannot_round(kind, limit, tiny_model, serving, tmp_path, monkeypatch):
    monkeypatch.setattr(file, "_TILE_VALUES", 2000)
    model = tiny_model("mixtral", num_hidden_layers=1, num_experts_per_tok=8)
    result, trained = export(tmp_path, kind, model=model), Trained(model=model)
    types, is_quantized = stored_types(tmp_path), kind == "q4_0"
    assert types["blk.0.ffn_up_exps.weight"] == kind.upper() and result["dtype"] == kind
    assert types["blk.0.ffn_gate_inp.weight"] == types["output_norm.weight"] == "F32"
    assert types["output.weight"] == ("Q8_0" if is_quantized else kind.upper())
    assert types["blk.0.ffn_down_exps.weight"] == ("F16" if is_quantized else kind.upper())  # Its rows have 24 values.
    assert any("multiple of 32" in each for each in result["differences"]) == is_quantized
    with serving(tmp_path) as server:
        assert trained.difference(server) < limit * trained.logits(trained.prompt).abs().max()


def test_trained_tokens_on_a_quantized_base(model_folder, data, serving, tmp_path):
    """The embedding is tied, and has more rows than the tokenizer has tokens."""
    options = {"quantize": "int4", "trainable_tokens": ["<|im_end|>"], "learning_rate": 0.05, "sample_replies": 0}
    glmtune.train(model=model_folder("qwen3"), data=data, output=tmp_path / "run", max_steps=2, **options)
    export(tmp_path / "out", adapter=tmp_path / "run" / "final")
    assert "output.weight" not in stored_types(tmp_path / "out")
    with serving(tmp_path / "out") as server:
        assert Trained(adapter=tmp_path / "run" / "final", quantize="int4").difference(server) < 1e-4


def test_an_adapter_on_a_tied_head_unties_it(model_folder, serving, tmp_path):
    model = model_folder("qwen3")
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), config)
    adapted.save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    export(tmp_path / "out", model=model, adapter=tmp_path / "lora")
    with serving(tmp_path / "out") as server:
        assert Trained(model=model, adapter=tmp_path / "lora").difference(server) < 1e-4


def test_a_window_that_llama_cpp_lacks_is_reported(model_folder, tmp_path):
    assert "over 6 tokens" in export(tmp_path, model=model_folder("mistral"))["differences"][0]
    with pytest.raises(glmtune.InputError, match="holds a GGUF file"):
        glmtune.chat(model=tmp_path, prompt="a")


def test_quantization_hides_no_wrong_merge(llama, tmp_path, monkeypatch):
    adapter, added_to = write_adapter(llama, "lora", tmp_path / "lora"), Update.added_to
    monkeypatch.setattr(Update, "added_to", lambda u, weight: added_to(Update(u.down, u.up, u.scale * 1.01), weight))
    with pytest.raises(glmtune.RunError, match="logits differ"):
        export(tmp_path / "out", "q4_0", model=llama, adapter=adapter)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        ("chatglm", "", "bidirectional"),
        ("glm10b", "", "bidirectional"),
        ("gpt2", "", "gpt2 is not among"),
        ("qwen3_moe", "", "norm_topk_prob = False"),
        (("llama", {"hidden_act": "gelu"}), "", "hidden_act = gelu"),
        (("qwen3", {"attention_bias": True}), "", "o_proj.bias"),
        (("gemma2", {"tie_word_embeddings": False}), "", "a head that differs"),
        (("qwen3", {"rope_parameters": LLAMA3}), "", "llama3 rotary scaling"),
        ("llama", "--no-merge", "whole model"),
        ("llama", "--dtype bfloat16", "--gguf-type bf16"),
        ("llama", "--layout original", "llama.cpp's layout"),
        ("llama", "--format safetensors --gguf-type q8_0", "Add --format gguf"),
    ],
)
def test_refusals_come_before_any_work(model, flags, message, model_folder, cli, tmp_path, monkeypatch):
    folder = (
        model_folder(model) if isinstance(model, str) else tiny.write_causal(tmp_path / "model", model[0], **model[1])
    )
    monkeypatch.setattr("glmtune.commands.export.StreamedModel", None)
    flags = flags.split() + ["--format", "gguf"] * ("--format" not in flags)
    status, _, errors = cli("export", "--model", folder, "--output", tmp_path / "out", *flags)
    assert status == 2 and message in " ".join(errors.split()) and not (tmp_path / "out").exists()


def test_a_prefix_is_refused_with_the_alternative(shared, tmp_path):
    folder = shared / "reference" / "chatglm3-6b"
    with pytest.raises(glmtune.InputError, match="glmtune serve --adapter"):
        export(tmp_path, model=folder / "model", adapter=folder / "ptuning" / "plain")


def test_a_missing_package_names_its_extra(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("glmtune.core.system.extras.find_spec", lambda name: name != "gguf")
    with pytest.raises(glmtune.InputError, match=r"\[gguf\]"):
        export(tmp_path, model=llama)
