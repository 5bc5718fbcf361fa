"""Clipping a huge record saves work and changes no token."""

import json
import random
from pathlib import Path

import pytest

import glmtune
from glmtune.builders.setup import Setup
from glmtune.core.config.options import DecodingOptions, ModelOptions
from glmtune.data.preprocessing import long_records, record_tokenizer
from glmtune.serving.errors import ApiError
from glmtune.serving.requests import ChatRequest, CompletionRequest
from glmtune.serving.served_model import ServedModel
from glmtune.tokenization.jinja.encoder import ChatEncoder

from support import build, tiny
from support.data.real_templates import call, reply, result, user

LIMIT = 200


def words(count, seed=0):
    return "".join(
        random.Random(seed).choices([*(f" {word}" for word in tiny.WORDS), "\n", "你好", ", ", "123"], k=count)
    )


HUGE = words(50_000)
TURNS = [each for number in range(70) for each in (user(words(4, number)), reply(words(3, -number) + "."))]
RECORDS = {
    "question": {"messages": [user(HUGE), reply("So.")]},
    "reply": {"messages": [user("Why?"), reply(HUGE)]},
    "reasoning": {"messages": [user("Why?"), reply("So.", reasoning=HUGE)]},
    "padding": {"messages": [user(" " * 70_000 + "Why?" + "\n" * 70_000), reply("So.")]},
    "old turn": {"messages": [user(HUGE), reply("Well."), user("Why?"), reply("So.")]},
    "result": {"messages": [user("Why?"), reply("", call(0, "f", a=1)), result(0, HUGE), reply("So.")]},
    "old call": {
        "messages": [user("a"), reply("", call(0, "f", a=HUGE)), result(0, "r"), reply("b"), user("c"), reply("d")]
    },
    "many turns": {"messages": [{"role": "system", "content": "Be red."}, *TURNS]},
    "text": {"text": HUGE},
}


@pytest.fixture
def longest_tokenized(monkeypatch):
    """Return a function that gives the longest text tokenized so far, in characters."""
    lengths, encode, encode_texts = [0], ChatEncoder._encode, ChatEncoder.encode_texts
    monkeypatch.setattr(ChatEncoder, "_encode", lambda self, text: lengths.append(len(text)) or encode(self, text))
    monkeypatch.setattr(
        ChatEncoder, "encode_texts", lambda self, texts: lengths.extend(map(len, texts)) or encode_texts(self, texts)
    )
    return lambda: max(lengths)


def without_clipping(monkeypatch, tmp_path):
    monkeypatch.setenv("GLMTUNE_CACHE", str(tmp_path / "other-cache"))
    for module in (long_records, record_tokenizer):
        monkeypatch.setattr(module, "OVERSIZED_CHARACTERS", 10**9)
    monkeypatch.setattr(long_records, "_OVERSIZED_MESSAGES", 10**9)


@pytest.mark.parametrize("family", ["llama", "chatglm", "Qwen3.5"])
def test_clipping_first_changes_no_token(family, request, longest_tokenized, tmp_path, monkeypatch):
    model = request.getfixturevalue("template_model" if family == "Qwen3.5" else "model_folder")(family)
    data = tiny.write_jsonl(tmp_path / "d.jsonl", RECORDS.values())
    options = {"model": model, "data": data, "max_length": LIMIT, "limit": 999, "thinking": "on"}
    clipped = glmtune.inspect(**options)
    assert longest_tokenized() < 40_000
    without_clipping(monkeypatch, tmp_path)
    whole = glmtune.inspect(**options)
    assert clipped["rows"] == whole["rows"] and len(whole["rows"]) >= len(RECORDS)
    assert (clipped["skipped"], clipped["truncated"]) == (whole["skipped"], whole["truncated"])


def test_a_record_of_15_megabytes_is_cut_without_being_tokenized_whole(llama, longest_tokenized, tmp_path):
    job = {"model": llama, "data": Path(__file__).parents[2] / "cases" / "line15.jsonl.gz", "max_length": LIMIT}
    seen = glmtune.inspect(**job)
    assert (seen["truncated"], seen["tokens"]) == (1, LIMIT) and seen["length_max"] > 10**6
    with pytest.raises(glmtune.InputError, match=r"has about \d{7} tokens"):
        glmtune.inspect(**job, overflow="error")
    glmtune.train(**job, max_steps=1, output=tmp_path / "run")
    glmtune.evaluate(**job, generate=True, max_new_tokens=2)
    assert longest_tokenized() < 10_000


@pytest.mark.parametrize("template", ["Qwen2.5", "Phi-3.5"])
def test_an_endless_turn_of_calls_is_skipped_at_once(template_model, template, longest_tokenized, tmp_path):
    steps = [reply("", call(0, "f", a=1)), result(0, "r")] * 5000
    data = tiny.write_jsonl(
        tmp_path / "d.jsonl", [{"messages": [user("q"), *steps, reply("a")]}, tiny.chat_record("a", "b")]
    )
    seen = glmtune.inspect(model=template_model(template), data=data, max_length=LIMIT)
    assert seen["skipped"] == 1 and longest_tokenized() < 10_000


@pytest.mark.parametrize("family", ["llama", "chatglm", "glm10b"])
@pytest.mark.parametrize(
    "text", [words(9000), "a" * 9000, "1234567" * 2000, words(2000).replace(" ", "") + " \n" * 3000], ids=range(4)
)
def test_a_document_in_parts_has_the_ids_of_the_whole(model_folder, family, text, monkeypatch):
    template = build.template_of(model_folder(family))
    monkeypatch.setattr(long_records, "OVERSIZED_CHARACTERS", 1000)
    assert long_records.encode_documents(template, ["a cat", text, "b"]) == template.encode_texts(["a cat", text, "b"])


def test_a_corpus_tokenizes_a_huge_document_in_parts(llama, longest_tokenized, tmp_path):
    (tmp_path / "d.txt").write_text((HUGE * 3).replace("\n", " "), encoding="utf-8")
    glmtune.prepare(model=llama, data=tmp_path / "d.txt", output=tmp_path / "corpus")
    assert longest_tokenized() < 1.1 * long_records.OVERSIZED_CHARACTERS < len(HUGE) * 3


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (ChatRequest, {"messages": [user(HUGE)]}),
        (ChatRequest, {"messages": [*TURNS * 50, user("q")]}),
        (CompletionRequest, {"prompt": HUGE}),
    ],
    ids=["text", "turns", "completion"],
)
def test_the_server_refuses_a_huge_prompt_without_tokenizing_it(llama, kind, body, longest_tokenized):
    setup = Setup(ModelOptions(model=llama))
    served = ServedModel(None, setup.template, setup.frame, "unknown", setup.check_examples, LIMIT, None, 384)
    with pytest.raises(ApiError, match=rf"has over \d+ tokens, and the limit is {LIMIT}"):
        served.start(kind.parse(json.dumps(body).encode()), DecodingOptions())
    assert longest_tokenized() < 10_000
