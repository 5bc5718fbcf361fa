"""Each transformers architecture gives the stock losses and gradients, or is refused with the reason."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn import functional

import glmtune
from glmtune.core.example import causal_example
from glmtune.engines.gradients import accumulate_gradients

from support import build, tiny

pytestmark = pytest.mark.planned

WINDOW = {"sliding_window": 6}
REPRODUCED = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, "max_window_layers": 1, **WINDOW},
    "qwen3": {"tie_word_embeddings": True},
    "glm": {},
    "glm4": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16},
    "phi3": WINDOW,
    "mistral": WINDOW,
    "gemma2": {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 8, **WINDOW},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"], **WINDOW},
    "granite": {"logits_scaling": 4.0},
    "granite_swa": WINDOW,
    "cohere": {},
}


@pytest.mark.parametrize("model_type", REPRODUCED)
def test_packed_losses_and_gradients_are_the_stock_ones(model_type, tmp_path):
    folder = tiny.write_causal(tmp_path, model_type, **REPRODUCED[model_type])
    rows = [torch.randint(3, tiny.VOCAB, (length,)) for length in (31, 4, 18)]
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    wanted = torch.cat([functional.cross_entropy(stock(i[None]).logits[0, :-1], i[1:], reduction="none") for i in rows])
    wanted.mean().backward()

    model = build.tuned(folder, recompute=True)
    losses = accumulate_gradients(model, [causal_example(ids.tolist(), [True] * len(ids)) for ids in rows])

    torch.testing.assert_close(losses, wanted.detach(), atol=1e-4, rtol=0)
    for name, weight in stock.named_parameters():
        torch.testing.assert_close(model.network.module.get_parameter(name).grad, weight.grad, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("family", ["llama", "gpt2", "glm", "qwen3"])
@pytest.mark.filterwarnings("ignore:`past_key_values`")  # Its successor is missing from transformers 5.17.
def test_our_prefix_is_a_stock_key_value_cache_with_unmoved_positions(model_folder, family):
    model = build.tuned(model_folder(family), "ptuning")
    stock = transformers.AutoModelForCausalLM.from_pretrained(model_folder(family))
    cache = transformers.DynamicCache()
    for layer, (keys, values) in enumerate(model.prefix()):
        cache.update(keys[None], values[None], layer)
    ids = torch.arange(20, 31)[None]
    wanted = stock(ids, position_ids=torch.arange(11)[None], past_key_values=cache).logits[0]
    [ours] = build.packed_logits(model, [causal_example(ids[0].tolist(), [True] * 11)])
    torch.testing.assert_close(ours, wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "settings", "named"),
    [
        ("mamba", {}, "recurrent layers"),
        ("lfm2", {"layer_types": ["conv", "full_attention", "conv"]}, "recurrent layers"),
    ],
)
def test_refused_from_the_config_alone(model_type, settings, named, data, tmp_path):
    tiny.causal_config(model_type, **settings).save_pretrained(tmp_path)
    with pytest.raises(glmtune.InputError, match=f"{model_type} model.*{named}"):
        glmtune.train(model=tmp_path, data=data, output=tmp_path / "run")


@pytest.mark.parametrize(
    ("model_type", "settings", "named"),
    [
        ("bloom", {}, "does not let us replace"),
        ("bert", {}, "logits that differ"),
    ],
)
def test_refused_by_the_probe(model_type, settings, named, data, tmp_path):
    folder = tiny.write_causal(tmp_path / "model", model_type, **settings)
    with pytest.raises(glmtune.InputError, match=f"{model_type} model.*{named}"):
        glmtune.train(model=folder, data=data, output=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_probe_catches_a_slight_leak_between_examples(model_folder, monkeypatch, dtype):
    folder = model_folder("granite")  # Like Llama, but it runs its own blocks.
    layer = transformers.models.granite.modeling_granite.GraniteMLP
    forward = layer.forward
    monkeypatch.setattr(layer, "forward", lambda self, x: forward(self, x + 0.002 * x.cumsum(1)))
    with pytest.raises(glmtune.InputError, match="logits that differ"):
        build.tuned(folder, dtype=dtype)


def test_a_sliding_window_that_is_not_passed_to_attention_is_refused(tmp_path, monkeypatch):
    folder = tiny.write_causal(tmp_path, "phi3", sliding_window=200)
    functions = transformers.AttentionInterface._global_mapping
    ours = functions["glmtune"]
    monkeypatch.setitem(functions, "glmtune", lambda *args, sliding_window, **kwargs: ours(*args, **kwargs))
    with pytest.raises(glmtune.InputError, match="sliding window"):
        build.tuned(folder)


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("gpt2", {}, "table of positions"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic rotary"),
    ],
)
def test_no_example_passes_a_hard_limit_on_length(model_type, settings, reason, tmp_path):
    folder = tiny.write_causal(tmp_path / "model", model_type, max_position_embeddings=48, **settings)
    data = tiny.write_jsonl(tmp_path / "long.jsonl", [{"prompt": "the cat " * 50, "response": "a dog"}])
    assert glmtune.evaluate(model=folder, data=data, generate=True, max_new_tokens=100)["truncated"] == 1
    with pytest.raises(glmtune.InputError, match=f"(?s)long.jsonl:1.*{reason}.*--max-length 48"):
        glmtune.evaluate(model=folder, data=data, max_length=500)


def test_missing_weights_are_refused(llama, data, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    weights = load_file(llama / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(glmtune.InputError, match=r"lack model\.layers\.1\.mlp\.up_proj\.weight"):
        glmtune.evaluate(model=folder, data=data)


@pytest.mark.parametrize("kind", ["glm", "glm4"])
def test_the_glm4_template_is_the_tokenizers_for_each_glm_type(kind, data, tmp_path):
    job = {"model": tiny.write_causal(tmp_path, kind), "data": data}
    assert glmtune.inspect(**job, template="glm4") == glmtune.inspect(**job, template="tokenizer")
