"""Greedy decoding, sampling and beam search, against uncached and stock generation."""

import itertools
from types import SimpleNamespace

import pytest
import torch
import transformers

import glmtune
from glmtune.core.config.options import DecodingOptions
from glmtune.core.example import blank_filling_example, causal_example
from glmtune.generation.decoding import generate

from support import build, plain, tiny

QUESTIONS = ["a", "the cat sat on the mat under a tree", "你好 why"]


def prompts_for(template):
    return [template.prompt(build.conversation(text)) for text in QUESTIONS]


def extended(prompt, ids):
    if not prompt.bidirectional:
        return causal_example([*prompt.input_ids, *ids], [False] * (len(prompt) + len(ids)))
    context = prompt.input_ids[: prompt.bidirectional]
    return blank_filling_example(context, [prompt.input_ids[-1], *ids], len(context) - 1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("method", ["lora", "projected"])
@pytest.mark.parametrize("family", ["llama", "chatglm", "gpt2", "mistral"])
@torch.no_grad()
def test_a_cached_batch_equals_recomputing_each_prompt(model_folder, family, method, device):
    model, template = (
        build.tuned(model_folder(family), method, tokens=30, device=device),
        build.template_of(model_folder(family)),
    )
    prompts = prompts_for(template)
    for prompt, reply in zip(
        prompts, generate(model, template, prompts, DecodingOptions(max_new_tokens=10)), strict=True
    ):
        ids = []
        while (
            len(ids) < 10
            and (token := int(plain.logits_alone(model, extended(prompt, ids))[-1].argmax())) not in template.stop_ids
        ):
            ids.append(token)
        assert (reply.ids, reply.stopped) == (ids, len(ids) < 10)


@pytest.mark.parametrize("family", ["llama", "qwen3", "glm"])
def test_chat_equals_stock_generation(model_folder, family):
    folder = model_folder(family)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "a cat"}], add_generation_prompt=True, return_tensors="pt"
    )
    output = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(**inputs, max_new_tokens=12)
    wanted = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    assert glmtune.chat(model=folder, prompt="a cat", max_new_tokens=12) == {"reply": wanted}


@pytest.mark.parametrize("method", ["lora", "projected"])
@pytest.mark.parametrize("family", ["llama", "chatglm"])
def test_beams_in_a_batch_equal_each_prompt_alone(model_folder, family, method):
    model, template = build.tuned(model_folder(family), method, tokens=30), build.template_of(model_folder(family))
    # So many stop tokens that the searches end at different times.
    template.stop_ids = frozenset(range(0, 300, 4))
    options = DecodingOptions(num_beams=3, max_new_tokens=7, min_new_tokens=2, no_repeat_ngram_size=1)
    together = generate(model, template, prompts_for(template), options)
    assert together == [generate(model, template, [prompt], options)[0] for prompt in prompts_for(template)]
    assert all(2 <= len(reply.ids) == len(set(reply.ids)) for reply in together)


@pytest.mark.parametrize("penalty", [0, 0.7, 3])
@torch.no_grad()
def test_wide_beams_find_the_best_of_all_replies(llama, penalty, monkeypatch):
    # A vocabulary of three tokens, of which 0 stops.
    model, template = build.tuned(llama), SimpleNamespace(stop_ids={0}, position_step=(1,))
    prompt, logits = causal_example([5, 9, 7], [False] * 3), model.network.logits
    monkeypatch.setattr(model.network, "logits", lambda hidden: logits(hidden)[..., :3])

    def score(ids):
        tokens = [*ids, 0][:3]
        logprobs = plain.logits_alone(model, extended(prompt, ids))[len(prompt) - 1 :].log_softmax(1)
        return float(logprobs[range(len(tokens)), tokens].sum()) / max(len(ids), 1) ** penalty

    best = max((ids for length in range(4) for ids in itertools.product([1, 2], repeat=length)), key=score)
    options = DecodingOptions(num_beams=16, max_new_tokens=3, length_penalty=penalty)
    assert generate(model, template, [prompt], options)[0].ids == list(best)


def test_sampling_follows_the_seed_not_the_batch(llama):
    model, template = build.tuned(llama), build.template_of(llama)
    prompts = prompts_for(template)

    def sample(group, first=0, **options):
        chosen = DecodingOptions(**{"max_new_tokens": 20, "temperature": 1.0} | options)
        return [reply.ids for reply in generate(model, template, group, chosen, first_number=first)]

    assert sample(prompts) == [sample([prompt], number)[0] for number, prompt in enumerate(prompts)]
    assert sample(prompts) != sample(prompts, seed=1)
    assert sample(prompts, temperature=1e-50) == sample(prompts, temperature=0)
    assert sample(prompts, top_k=1) == sample(prompts, top_p=1e-6) == sample(prompts, temperature=0) != sample(prompts)
    assert all(len(set(ids)) == len(ids) for ids in sample(prompts, temperature=0, repetition_penalty=100))


@pytest.mark.parametrize("family", ["llama", "chatglm", "gpt2"])
def test_a_model_says_what_it_was_taught_and_stops(model_folder, family, tmp_path):
    rows = [{"prompt": "one", "response": "red cat"}, {"prompt": "two three", "response": "你好，世界"}]
    data = tiny.write_jsonl(tmp_path / "d.jsonl", rows)
    glmtune.train(
        model=model_folder(family),
        data=data,
        method="full",
        learning_rate=2e-2,
        max_steps=60,
        system="why",
        output=tmp_path,
    )
    result = glmtune.evaluate(model=tmp_path / "final", data=data, predictions=tmp_path / "new" / "p.jsonl")
    wanted = {"exact_match": 1, "stopped": 1, "repetition": 0, "rouge-1": 100, "rouge-l": 100, "bleu-4": 100}
    assert {name: result["metrics"][name] for name in wanted} == pytest.approx(wanted)
    written = tiny.read_jsonl(tmp_path / "new" / "p.jsonl")
    assert [row["reference"] for row in written] == ["red cat", "你好，世界"]
    assert glmtune.chat(model=tmp_path / "final", prompt="one")["reply"] == written[0]["prediction"] == "red cat"


def test_predictions_never_replace_the_data(llama, data):
    with pytest.raises(glmtune.InputError, match="would replace the data"):
        glmtune.evaluate(model=llama, data=data, predictions=data)
