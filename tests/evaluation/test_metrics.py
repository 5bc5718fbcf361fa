"""Text metrics, and `eval` with them."""

import itertools
import random
import weakref
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch

import glmtune
from glmtune.builders.setup import Setup
from glmtune.core.chat.parsing.reply import ParsedReply
from glmtune.evaluation.cases import cases_of
from glmtune.evaluation.metrics import repetition, text_scores
from glmtune.evaluation.summary import Summary
from glmtune.generation import generator

from support import build, runs, tiny

UNCHANGED = SimpleNamespace(round_trip=lambda text: text, markers=None)
OVERLAPS = ("rouge-1", "rouge-2", "rouge-l", "bleu-4", "bleu-4-words")


def scores(prediction, reference, template=UNCHANGED):
    return text_scores(prediction, reference, True, template)


def test_100_adgen_pairs_score_as_with_the_libraries_themselves(shared, tmp_path, monkeypatch):
    import jieba
    from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu
    from rouge_chinese import Rouge

    monkeypatch.setattr(jieba.dt, "tmp_dir", str(tmp_path))
    texts = [row["summary"] for row in tiny.read_jsonl(shared / "data" / "adgen_dev.json")[:101]]
    rng = random.Random(0)
    # The predictions range from another product's text to the reference itself.
    references = texts[:100]
    predictions = [own[: rng.randrange(len(own))] + other[20:] for own, other in itertools.pairwise(texts)]
    predictions[:2] = texts[0], "好"
    wanted = []
    for prediction, reference in zip(predictions, references, strict=True):
        [rouge] = Rouge().get_scores(" ".join(jieba.cut(prediction)), " ".join(jieba.cut(reference)))
        bleu = sentence_bleu([list(reference)], list(prediction), smoothing_function=SmoothingFunction().method3)
        wanted.append({name: 100 * each["f"] for name, each in rouge.items()} | {"bleu-4": 100 * bleu})
    cases = cases_of([build.conversation("?", reference) for reference in references], UNCHANGED, ())
    replies = [ParsedReply(text=prediction) for prediction in predictions]
    found = Summary(cases, replies, [True] * 75 + [False] * 25, UNCHANGED).as_json()["metrics"]
    assert len(wanted) == 100
    for name in wanted[0]:
        assert 20 < found[name] == pytest.approx(fmean(row[name] for row in wanted), abs=1e-9)
    assert (found["exact_match"], found["stopped"]) == (0.01, 0.75)


def test_english_is_counted_in_words():
    found = scores("a cat sat on the red mat", "a cat sat on the blue mat")
    assert [found[name] for name in OVERLAPS[:3]] == pytest.approx([600 / 7, 400 / 6, 600 / 7])
    assert found["bleu-4-words"] == pytest.approx(100 * (6 / 7 * 4 / 6 * 3 / 5 * 2 / 4) ** 0.25)
    same_letters = scores("stations nations", "station nation")
    assert same_letters["rouge-1"] == same_letters["bleu-4-words"] == 0 < same_letters["bleu-4"]


@pytest.mark.parametrize("texts", [("", "a cat"), (" \n", "猫"), ("a cat", " "), ("。", "?"), ("\0", "\n\nx")])
def test_nothing_in_common_scores_0(texts):
    assert [scores(*texts)[name] for name in OVERLAPS] == [0] * 5


def test_what_the_tokenizer_normalises_costs_nothing(model_folder):
    template, reference = build.template_of(model_folder("chatglm")), "你好，世界！这是ＡＢＣ牌的上衣。"
    reachable = template.round_trip(reference)
    assert reachable != reference
    for prediction in (reachable, reference, f" {reachable}\n"):
        found = scores(prediction, reference, template)
        assert [found[name] for name in ("exact_match", *OVERLAPS)] == pytest.approx([1, *[100] * 5])
    assert scores(reachable[:-2], reference, template) == scores(reachable[:-2], reachable)


def test_repetition():
    assert repetition("one two three four one two three four") == pytest.approx(1 / 5)
    assert repetition("很好看" * 4) == pytest.approx(6 / 9)
    assert repetition("ha" * 200) > 0.9
    assert repetition("") == repetition("no no no") == repetition("the cat and the dog, 简约而不简单") == 0


@pytest.mark.planned
@pytest.mark.parametrize("method", ["lora", "ptuning"])
def test_the_base_is_scored_beside_the_adapter(cli, llama, data, method, tmp_path, monkeypatch):
    job = {"model": llama, "data": data, "system": "why", "learning_rate": 0.05, "max_steps": 2, "sample_replies": 0}
    glmtune.train(**job, **build.METHODS[method], output=tmp_path)
    job = {"data": data, "max_new_tokens": 4, "predictions": tmp_path / "p.jsonl"}
    base = glmtune.evaluate(**job, model=llama, system="why")
    base_rows = tiny.read_jsonl(job["predictions"])
    load, loaded = Setup.load, weakref.WeakSet()

    def load_alone(*arguments):
        assert not loaded, "the plan has room for one model"
        loaded.update((model := load(*arguments)).network.layers)
        return model

    monkeypatch.setattr(Setup, "load", load_alone)
    both = glmtune.evaluate(**job, adapter=tmp_path / "final", compare_base=True)
    rows = tiny.read_jsonl(job["predictions"])
    assert {"loss", "metrics", "kinds"} <= both["base"].keys() and both["base"].items() <= base.items()
    assert both["loss"] != base["loss"]
    assert [row["base_prediction"] for row in rows] == [row["prediction"] for row in base_rows]
    assert any(row["base_prediction"] != row["prediction"] for row in rows)
    shown = cli("eval", "--data", data, "--adapter", tmp_path / "final", "--compare-base").out
    assert f"loss: {both['loss']:.4f}  (base model: {base['loss']:.4f})" in shown


def test_comparing_needs_an_adapter(llama, data):
    with pytest.raises(glmtune.InputError, match="--compare-base needs an --adapter"):
        glmtune.evaluate(model=llama, data=data, compare_base=True)


def test_a_prompt_gets_its_prefix_once(llama, tmp_path):
    data = tiny.write_jsonl(tmp_path / "d.jsonl", [{"prompt": "a cat", "response": "sat"}])
    job = {"model": llama, "prompt_prefix": "why the ", "max_new_tokens": 8}
    glmtune.evaluate(**job, data=data, predictions=tmp_path / "p.jsonl")
    assert tiny.read_jsonl(tmp_path / "p.jsonl")[0]["prediction"] == glmtune.chat(**job, prompt="a cat")["reply"]


@pytest.mark.parametrize("decoding", [{"temperature": 1}, {"num_beams": 2}], ids=["sampling", "beams"])
def test_generation_is_retried_smaller_with_the_same_replies(cli, llama, data, decoding, tmp_path, monkeypatch):
    job = {"model": llama, "data": data, "max_new_tokens": 4, **decoding}
    glmtune.evaluate(**job, predictions=tmp_path / "plain.jsonl")
    real, capacity = generator.next_logits, 2

    def failing(model, sequences):
        if len(sequences) > capacity * decoding.get("num_beams", 1) and (sequences[0].ids or not capacity):
            torch.empty(2**60, dtype=torch.uint8)
        return real(model, sequences)

    monkeypatch.setattr(generator, "next_logits", failing)
    assert cli("eval", *runs.flags(job), "--predictions", tmp_path / "p.jsonl").err.count("ran out in generation") == 2
    assert tiny.read_jsonl(tmp_path / "p.jsonl") == tiny.read_jsonl(tmp_path / "plain.jsonl")
    capacity = 0
    with pytest.raises(glmtune.RunError, match="Out of memory"):
        glmtune.evaluate(**job, generate=True)


def test_options_without_effect_get_a_warning(cli, llama, data):
    job = {"model": llama, "data": data, "top_k": 5, "length_penalty": 2, "min_new_tokens": 3, "max_new_tokens": 1}
    said = cli("eval", *runs.flags(job), "--generate").err
    assert all(text in said for text in ("--top-k has no", "--length-penalty has no", "short of --min-new-tokens"))
    assert "--top-p" not in said
