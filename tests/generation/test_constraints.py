"""Constrained decoding, with random logits in a model's place."""

import datetime
import functools
import json
from typing import Literal

import pytest
import torch
from pydantic import BaseModel, Field

from glmtune.core.chat.conversation import Conversation, Message
from glmtune.core.chat.reasoning import split_reasoning
from glmtune.core.config.options import DecodingOptions
from glmtune.core.errors import InputError, RunError
from glmtune.core.example import NO_TARGET
from glmtune.generation.constraints.constraint import Constraint
from glmtune.generation.continuation import Reply
from glmtune.generation.sampling import Sampler, Steering, choose_tokens
from glmtune.generation.vocabulary import Vocabulary

from support.build import template_of

QUESTION = Message("user", "what is red")
LABELS = ["red", "red cat", "你好 世界", 'a "b"']
TINY = ["llama", "gpt2", "chatglm", "glm10b"]
GLMS = ["chatglm3-6b"]


class Stop(BaseModel):
    place: str = Field(min_length=3)
    day: datetime.date
    code: str = Field(pattern=r"^[a-z]+@[a-z]+\.org$")


class Trip(BaseModel):
    title: str
    price: float
    seats: int = Field(ge=17, le=90)
    kind: Literal["船", "bus"]
    stops: list[Stop] = Field(min_length=1)
    back: "Trip | None"


@pytest.fixture(scope="module")
def template(request, model_folder):
    @functools.cache
    def load(name):
        if name in GLMS:
            return template_of(request.getfixturevalue("shared") / "reference" / name / "model")
        return template_of((model_folder if name in TINY else request.getfixturevalue("template_model"))(name))

    return load


def sampler_of(template, constraint, limit, seed=0, thinks=None, **options):
    prompt = template.prompt(Conversation((QUESTION,), thinks=thinks))
    return Sampler(template, DecodingOptions(**options), limit, seed, prompt, Steering(constraint)), prompt


def decode(template, constraint, limit, seed=0, wanted=(), thinks=None, **options):
    """Return the sampler, its reply and the answer's text. The logits are random, but favour the `wanted` tokens."""
    sampler, prompt = sampler_of(template, constraint, limit, seed, thinks, **options)
    random, width = torch.Generator().manual_seed(seed), len(Vocabulary.of(template)) + 9
    outcome = None
    while not isinstance(outcome, Reply):
        logits = torch.randn(1, width, generator=random)
        logits[0, list(wanted[len(sampler.ids) :][:1])] += 100
        [outcome] = choose_tokens([sampler], logits)
        assert not isinstance(outcome, RunError), outcome
    text = template.reply_text(outcome.ids, template.opens_reasoning(prompt))
    return sampler, outcome, split_reasoning(text, template.markers).text


def written(template, reply, thinks=None):
    ids = template.encode(Conversation((QUESTION, reply), thinks=thinks)).target_ids
    return ids[ids != NO_TARGET].tolist()


THINKERS = ["Qwen3", "gpt-oss"]
TEMPLATES = [*TINY, *GLMS, *THINKERS]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_random_model_writes_a_valid_object_and_a_label_within_the_limit(template, name):
    template, seeds = template(name), range(1 + (name == "llama"))
    trip, choice = Constraint.json(template, Trip.model_json_schema()), Constraint.choice(template, LABELS)
    for seed in seeds:
        _, reply, text = decode(template, trip, 220, seed)
        assert reply.stopped and len(reply.ids) < 220
        Trip.model_validate_json(text)
        _, reply, text = decode(template, choice, 60, seed, min_new_tokens=50 * seed)
        assert reply.stopped and choice.label(text) in LABELS


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_valid_reply_is_left_as_the_model_writes_it(template, name):
    template = template(name)
    constraint = Constraint.json(template, None)
    for thinks in (None, True, False) if template.markers else (None,):
        reasoning = "the {cat} </b>\nsat" if template.markers and thinks is not False else ""
        for indent in (None, 4):
            content = json.dumps({"a": [1.5, "你 \n"], "b": {"c": None}}, indent=indent, ensure_ascii=bool(indent))
            ids = written(template, Message("assistant", content, True, reasoning=reasoning), thinks)
            sampler, reply, _ = decode(template, constraint, 200, wanted=ids, thinks=thinks)
            assert reply.ids == ids[:-1] and reply.stopped and not sampler.closed_early


def test_white_space_is_bounded_and_a_long_string_is_closed_at_the_limit(template):
    template = template("llama")
    constraint = Constraint.json(template, None)
    [opening, space, letter] = template.encode_texts(['{"a":', " ", "z"])
    assert "  " not in decode(template, constraint, 30, wanted=opening + space * 30)[2][:8]
    wanted = opening + template.encode_texts(['"'])[0] + letter * 99
    sampler, reply, text = decode(template, constraint, 30, wanted=wanted)
    assert json.loads(text) == {"a": "z" * (27 - len(opening) - 1)} and reply.stopped and sampler.closed_early


def test_a_limit_too_short_for_any_answer_cuts_it_off(template):
    template = template("llama")
    assert not decode(template, Constraint.json(template, Trip.model_json_schema()), 9)[1].stopped


def test_endless_reasoning_leaves_room_for_the_answer(template):
    template = template("Qwen3")
    ids = written(template, Message("assistant", "{}", True, reasoning="q" * 300))
    sampler, reply, text = decode(template, Constraint.json(template, None), 100, wanted=ids[:70])
    assert reply.stopped and sampler.closed_early and isinstance(json.loads(text), dict)
    assert reply.ids[:65] == ids[:65] and "</think>" in template.decode(reply.ids[:80], True)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"$ref": "other.json"}, "nothing outside a schema is read"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
        ({"description": "a" * 100_000}, "the limit is 100000"),
        ({"maximum": float("inf")}, "not plain JSON"),
    ],
)
def test_a_bad_schema_is_refused_with_its_cause(template, schema, cause):
    with pytest.raises(InputError, match=cause):
        Constraint.json(template("llama"), schema)


@pytest.mark.parametrize("name", ["llama", "chatglm", "chatglm3-6b"])
def test_tokens_bytes_add_up_to_the_text(template, name):
    template, text = template(name), "a 猫\n\t🙂    é"
    vocabulary = Vocabulary.of(template)
    assert b"".join(map(vocabulary.bytes_of, template.encode_texts([text])[0])).decode().lstrip() == text
    assert all(vocabulary.bytes_of(token) is None for token in [*template.stop_ids, len(vocabulary)])
