"""Models with a gated delta net or Kimi delta attention train and decode as stock transformers' do."""

import random
from importlib import import_module

import pytest
import torch

from glmtune.compat.transformers import torch_recurrences
from glmtune.core.batch import Batch
from glmtune.core.config.options import DecodingOptions
from glmtune.core.example import causal_example
from glmtune.data.batching.shared_prefix import with_shared_prefixes
from glmtune.engines.gradients import accumulate_gradients
from glmtune.generation.decoding import generate
from glmtune.ops.attention.kv_cache import KVCache
from glmtune.ops.recurrent import chunked

from support import build, parity

TYPES = ["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"]
ONE_OF_EACH_BLOCK = ["qwen3_next", "qwen3_5_text"]
STEPS = [
    (kind, method, recompute)
    for number, kind in enumerate(TYPES)
    for method, recompute in [("lora", number % 2 == 0), ("experts", number % 2 == 1), ("full", number % 2 == 1)]
    if method != "experts" or kind != "qwen3_5_text"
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
        model.hidden_states(Batch.of(examples[:1], model.device), {0: (cache := KVCache())})
    held = sum(tensor.nbytes for entry in cache.recurrent.values() for tensor in entry)
    assert held == model.network.recurrent_state_bytes(torch.bfloat16)


@pytest.mark.parametrize("model_type", ["glm5_next", "qwen3_next"])
def test_the_probe_s_reference_is_transformers_own_torch_code(model_type):
    source = import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    before = dict(vars(source))
    with torch_recurrences([getattr(source, name)(4) for name in before if name.endswith("RMSNormGated")]):
        changed = {name: each for name, each in vars(source).items() if each is not before[name]}
    assert len(changed) == 4 and all(each.__code__.co_filename == source.__file__ for each in changed.values())
    assert vars(source) == before
