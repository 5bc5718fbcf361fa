"""Models with a gated delta net or Kimi delta attention train and decode as stock transformers' do."""

import json
import random
from importlib import import_module

import pytest
import torch

import glmtune
from glmtune.compat.transformers import torch_recurrences
from glmtune.core.batch import Batch
from glmtune.core.config.options import DecodingOptions
from glmtune.core.example import causal_example
from glmtune.data.batching.shared_prefix import with_shared_prefixes
from glmtune.engines.gradients import accumulate_gradients
from glmtune.generation.decoding import generate
from glmtune.ops.attention.kv_cache import CachePath, KVCache
from glmtune.ops.recurrent import chunked

from support import build, parity, tiny

ONE_OF_EACH_BLOCK = ["qwen3_next", "qwen3_5", "glm5_next"]
LAYER_TYPES = ["linear_attention", "full_attention", "linear_attention"]
STEPS = [
    *[("qwen3_next", "lora", True), ("qwen3_next", "experts", False), ("qwen3_next", "full", False)],
    *[("qwen3_5", "lora", False), ("qwen3_5_text", "full", True)],
    *[("qwen3_5_moe", "experts", True), ("qwen3_5_moe_text", "lora", False)],
    *[("glm5_next", "lora", False), ("glm5_next", "experts", True), ("glm5_next", "full", True)],
]


@pytest.mark.parametrize(("model_type", "method", "recompute"), STEPS)
def test_a_packed_step_is_the_stock_one(current_model, model_type, method, recompute, tmp_path):
    parity.check_step(current_model(model_type), method, tmp_path, recompute=recompute)


@pytest.mark.parametrize("model_type", ONE_OF_EACH_BLOCK)
@torch.no_grad()
def test_random_forests_have_each_example_s_own_loss(current_model, model_type, monkeypatch):
    monkeypatch.setattr(chunked, "CHUNK_SIZE", 4)
    monkeypatch.setattr(chunked, "SPAN_VALUES", 3000)
    model, stock = build.tuned(current_model(model_type)), parity.stock_model(current_model(model_type))
    for seed in range(3):
        rng, rows = random.Random(seed), [[]]
        for _ in range(4):  # Forks a token or two apart, so that a convolution reaches through several ancestors.
            stem = rng.choice(rows)
            rows.append(stem[: len(stem) - rng.randint(1, 3)] + rng.choices(range(8, 300), k=rng.choice([2, 3, 17])))
        examples = with_shared_prefixes([causal_example(ids, [True] * len(ids)) for ids in rows[1:]])
        batch = Batch.of(examples, model.device)
        wanted = [stock(input_ids=torch.from_numpy(each.input_ids).long()[None]).logits[0] for each in examples]
        wanted = [logits[each.target_ids >= 0] for logits, each in zip(wanted, examples, strict=True)]
        torch.testing.assert_close(model.logits(model.target_states(batch)), torch.cat(wanted), rtol=0, atol=1e-4)


@pytest.mark.parametrize("model_type", ONE_OF_EACH_BLOCK)
def test_greedy_and_beam_replies_are_the_stock_ones(current_model, model_type):
    folder = current_model(model_type)
    model, template, stock = build.tuned(folder, tokens=30), build.template_of(folder), parity.stock_model(folder)
    template.stop_ids = frozenset()
    prompts = [build.example_of(list(range(start, end))) for start, end in ((10, 11), (20, 43), (50, 52), (60, 69))]
    for beams in (1, 3):
        replies = generate(model, template, prompts, DecodingOptions(num_beams=beams, max_new_tokens=6))
        for prompt, reply in zip(prompts, replies, strict=True):
            ids = torch.from_numpy(prompt.input_ids).long()[None]
            settings = {"num_beams": beams, "max_new_tokens": 6, "eos_token_id": None, "do_sample": False}
            assert reply.ids == stock.generate(input_ids=ids, **settings)[0, len(prompt) :].tolist()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("model_type", ONE_OF_EACH_BLOCK)
def test_bfloat16_steps_and_caches_what_the_planner_counts(current_model, model_type, device):
    folder, examples = current_model(model_type), parity.tree_of_examples()
    model = build.tuned(folder, "full", dtype=torch.bfloat16, recompute=True, device=device)
    loss = accumulate_gradients(model, examples).mean()
    assert float(loss) == pytest.approx(parity.stock_mean_loss(parity.stock_model(folder), examples).item(), rel=0.01)
    assert all(weight.grad.isfinite().all() for weight in model.trainable.values())
    with model.evaluating():
        path = CachePath(KVCache(len(examples[0])), torch.arange(len(examples[0])).numpy())
        model.hidden_states(Batch.of(examples[:1], model.device), [path])
    held = sum(tensor.nbytes for entry in path.states.values() for tensor in entry)
    assert held == model.network.recurrent_state_bytes(torch.bfloat16)


@pytest.mark.parametrize("model_type", ["glm5_next", "qwen3_next"])
def test_the_probe_s_reference_is_transformers_own_torch_code(model_type):
    source = import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    before = dict(vars(source))
    with torch_recurrences([getattr(source, name)(4) for name in before if name.endswith("RMSNormGated")]):
        changed = {name: each for name, each in vars(source).items() if each is not before[name]}
    assert len(changed) == 4 and all(each.__code__.co_filename == source.__file__ for each in changed.values())
    assert vars(source) == before


def test_other_arrangements_of_the_projections(tmp_path):
    settings = {"linear_key_head_dim": 8, "linear_value_head_dim": 4, "linear_allow_neg_eigval": True}
    folder = tiny.write_causal(tmp_path, "olmo_hybrid", layer_types=LAYER_TYPES, **settings)
    parity.check_step(folder, "full", tmp_path)


@pytest.mark.planned
@pytest.mark.parametrize(
    ("model_type", "changes", "named"),
    [("qwen3_next", {"hidden_act": "gelu"}, "ends in gelu"), ("granitemoehybrid", {}, "recurrent layers of a kind")],
)
def test_other_recurrent_layers_are_refused_before_loading(current_model, model_type, changes, named, tmp_path):
    config = json.loads((current_model(model_type) / "config.json").read_text(encoding="utf-8"))
    (tmp_path / "config.json").write_text(json.dumps(config | changes), encoding="utf-8")
    with pytest.raises(glmtune.InputError, match=named):
        glmtune.plan(model=tmp_path)


@pytest.mark.planned
@pytest.mark.parametrize("model_type", ["qwen3_5", "glm5_next"])
def test_a_plan_needs_only_the_config(current_model, model_type, tmp_path):
    (tmp_path / "config.json").write_bytes((current_model(model_type) / "config.json").read_bytes())
    assert glmtune.plan(model=tmp_path, max_length=2048, device="cuda", memory_limit="24GiB")["fits"]
