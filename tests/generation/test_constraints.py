"""Constrained decoding, with random logits in a model's place."""

import datetime
import functools
import json
from typing import Literal

import pytest
import torch
from pydantic import BaseModel, Field

from glmtune.core.chat.conversation import Call, Conversation, Message
from glmtune.core.config.options import DecodingOptions
from glmtune.core.errors import InputError, RunError
from glmtune.core.example import NO_TARGET
from glmtune.generation.constraints.calls import call_constraint
from glmtune.generation.constraints.constraint import Constraint
from glmtune.generation.continuation import Reply
from glmtune.generation.sampling import Sampler, Steering, choose_tokens
from glmtune.generation.vocabulary import Vocabulary
from glmtune.tokenization.replies import parse_reply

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


def decode(template, constraint, limit, seed=0, wanted=(), thinks=None, tools="", **options):
    """Return the sampler, its reply and that reply parsed. The logits are random, but favour the `wanted` tokens."""
    sampler, prompt = sampler_of(template, constraint, limit, seed, thinks, **options)
    random, width = torch.Generator().manual_seed(seed), len(Vocabulary.of(template)) + 9
    outcome = None
    while not isinstance(outcome, Reply):
        logits = torch.randn(1, width, generator=random)
        logits[0, list(wanted[len(sampler.ids) :][:1])] += 100
        [outcome] = choose_tokens([sampler], logits)
        assert not isinstance(outcome, RunError), outcome
    return sampler, outcome, parse_reply(template, prompt, outcome.ids, outcome.stopped, tools)


def written(template, reply, thinks=None):
    ids = template.encode(template.with_tools(Conversation((QUESTION, reply), thinks=thinks))).target_ids
    return ids[ids != NO_TARGET].tolist()


THINKERS = ["Qwen3", "gpt-oss"]
TEMPLATES = [*TINY, *GLMS, *THINKERS]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_random_model_writes_a_valid_object_and_a_label_within_the_limit(template, name):
    template, seeds = template(name), range(1 + (name == "llama"))
    trip, choice = Constraint.json(template, Trip.model_json_schema()), Constraint.choice(template, LABELS)
    for seed in seeds:
        _, reply, parsed = decode(template, trip, 220, seed)
        assert reply.stopped and len(reply.ids) < 220
        Trip.model_validate_json(parsed.text)
        _, reply, parsed = decode(template, choice, 60, seed, min_new_tokens=50 * seed)
        assert reply.stopped and choice.label(parsed.text) in LABELS


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_valid_reply_is_left_as_the_model_writes_it(template, name):
    template = template(name)
    constraint = Constraint.json(template, None)
    for thinks in (None, True, False) if template.markers else (None,):
        reasoning = "the {cat} </b>\nsat" if template.markers and thinks else ""
        for indent in (None, 4):
            content = json.dumps({"a": [1.5, "你 \n"], "b": {"c": None}}, indent=indent, ensure_ascii=bool(indent))
            ids = written(template, Message("assistant", content, True, reasoning=reasoning), thinks)
            sampler, reply, _ = decode(template, constraint, 200, wanted=ids, thinks=thinks)
            assert reply.ids == ids[:-1] and reply.stopped and not sampler.closed_early


def test_white_space_is_bounded_and_a_long_string_is_closed_at_the_limit(template):
    template = template("llama")
    constraint = Constraint.json(template, None)
    [opening, space, letter] = template.encode_texts(['{"a":', " ", "z"])
    assert "  " not in decode(template, constraint, 30, wanted=opening + space * 30)[2].text[:8]
    wanted = opening + template.encode_texts(['"'])[0] + letter * 99
    sampler, reply, parsed = decode(template, constraint, 30, wanted=wanted)
    assert json.loads(parsed.text) == {"a": "z" * (27 - len(opening) - 1)} and reply.stopped and sampler.closed_early


@pytest.mark.parametrize("kind", ["email", "uri", "uuid", "date-time", "ipv6", "duration", "hostname"])
def test_a_string_of_any_format_can_be_closed(template, kind):
    template = template("llama")
    constraint = Constraint.json(template, {"type": "string", "format": kind})
    assert decode(template, constraint, 42, min_new_tokens=42)[1].stopped


def test_a_limit_too_short_for_any_answer_cuts_it_off(template):
    template = template("llama")
    assert not decode(template, Constraint.json(template, Trip.model_json_schema()), 9)[1].stopped


def test_endless_reasoning_leaves_room_for_the_answer(template):
    template = template("Qwen3")
    ids = written(template, Message("assistant", "{}", True, reasoning="q" * 300))
    sampler, reply, parsed = decode(template, Constraint.json(template, None), 100, wanted=ids[:70])
    assert reply.stopped and sampler.closed_early and isinstance(json.loads(parsed.text), dict)
    assert reply.ids[:65] == ids[:65] and "</think>" in template.decode(reply.ids[:80], True)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"$ref": "other.json"}, "nothing outside a schema is read"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
        ({"$defs": {"a": {"$ref": "#/$defs/a"}}, "$ref": "#/$defs/a"}, "nothing satisfies it"),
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


class Booking(BaseModel):
    note: str
    kind: Literal["船", "bus"]
    seats: int = Field(1, ge=1, le=9)
    paid: bool | None
    extras: list["Booking"] = Field(max_length=2)


FUNCTIONS = [{"name": "book", "parameters": {"type": "object", **Booking.model_json_schema()}}, {"name": "book_all"}]
FUNCTIONS[0]["parameters"] |= FUNCTIONS[0]["parameters"]["$defs"]["Booking"]
del FUNCTIONS[0]["parameters"]["$ref"]
TOOLS = json.dumps(FUNCTIONS)
INNER = {"note": "", "kind": "bus", "paid": None, "extras": []}
BOOKED = {"note": 'it\'s "x"\n<b>', "kind": "船", "seats": 2, "paid": True, "extras": [INNER]}
CALLS = (Call("book", json.dumps(BOOKED, ensure_ascii=False)), Call("book_all", "{}"))
NOTATIONS = ["llama", "chatglm3-6b", "GLM-4-0414", "GLM-4.5", "Qwen3-Coder", "gemma-4-E2B", "gpt-oss", "Llama-3.1"]


@pytest.mark.parametrize("name", NOTATIONS)
def test_a_random_model_makes_valid_calls_when_one_is_required(template, name):
    template = template(name)
    constraint = call_constraint(template, FUNCTIONS[:1], "required", parallel=False)
    _, reply, parsed = decode(template, constraint, 250, tools=TOOLS)
    [call] = parsed.calls
    assert reply.stopped and not parsed.text and call.name == "book"
    Booking.model_validate_json(call.arguments, strict=True)


@pytest.mark.parametrize("name", NOTATIONS)
def test_the_calls_and_answers_that_a_model_has_learnt_pass_only_where_they_are_allowed(template, name):
    template = template(name)
    calls = CALLS[: 2 if template.reply_format.calls[0].between else 1]
    calling, answering = (
        written(template, Message("assistant", text, True, calls=made)) for text, made in [("", calls), ("a < cat", ())]
    )
    for choice in ("required", "auto", "none"):
        constraint = call_constraint(template, FUNCTIONS, choice, parallel=True)
        _, reply, parsed = decode(template, constraint, len(calling) + 99, wanted=calling, tools=TOOLS)
        assert not parsed.calls if choice == "none" else (reply.ids == calling[:-1] and len(parsed.calls) == len(calls))
        parsed = decode(template, constraint, 150, wanted=answering, tools=TOOLS)[2]
        assert parsed.calls if choice == "required" else parsed.text.strip() == "a < cat"


@pytest.mark.parametrize("name", ["GLM-4.5", "Qwen3-Coder"])
def test_an_endless_number_between_tags_is_closed(template, name):
    template, function = template(name), {"name": "f", "parameters": {"properties": {"a": {"type": "number"}}}}
    wanted = written(template, Message("assistant", "", True, calls=(Call("f", f'{{"a": {"7" * 400}}}'),)))
    constraint = call_constraint(template, [function], "required", parallel=False)
    [call] = decode(template, constraint, 60, wanted=wanted, tools=json.dumps([function]))[2].calls
    assert set(str(json.loads(call.arguments)["a"])) == {"7"}


def test_a_schema_that_cannot_be_enforced_is_refused_only_if_strict(template):
    template = template("Qwen3-Coder")
    for inner, cause in [({"type": "str"}, "Invalid type"), ({"type": "string", "pattern": "a"}, "pattern cannot")]:
        function = {"name": "f", "parameters": {"properties": {"a": inner}}}
        assert decode(template, call_constraint(template, [function], "required", False), 99, tools=TOOLS)[2].calls
        with pytest.raises(InputError, match=cause):
            call_constraint(template, [function | {"strict": True}], "auto", False)
