"""Tools, structured output, reasoning, `n` and log-probabilities, through OpenAI's client."""

import json
from typing import Literal

import openai
import pytest
import torch
import transformers
from pydantic import BaseModel

from glmtune.core.chat.conversation import Call, Conversation, Message
from glmtune.core.errors import RunError
from glmtune.data.preprocessing.template_input import adapt
from glmtune.generation import generator
from glmtune.generation.constraints.guide import Guide
from glmtune.generation.generator import Generator

from support import build, tiny
from support.data.real_templates import TOOLS
from support.processes.server import HELLO, answer, running, send, until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # The client's `completions`.

FERRY = '<tool_call>\n{"name": "next_ferry", "arguments": {"pier": "东码头"}}\n</tool_call>'
OVEN = '<tool_call>\n{"name": "set_oven", "arguments": {"degrees": 187}}\n</tool_call>'


class Address(BaseModel):
    street: str
    floor: int | None


class Person(BaseModel):
    name: str
    height: float
    mood: Literal["good", "bad"]
    homes: list[Address]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_causal(
        tmp_path_factory.mktemp("long"), "llama", max_position_embeddings=2048, num_hidden_layers=1
    )


@pytest.fixture(scope="module")
def server(folder):
    with running(model=folder, max_length=1500, max_new_tokens=12) as server:
        yield server


@pytest.fixture
def says(folder, monkeypatch):
    """A function that makes the model favour a text, and then stop."""
    tokenizer, next_logits = transformers.AutoTokenizer.from_pretrained(folder), generator.next_logits

    def script(text):
        ids = [*tokenizer.encode(text), tokenizer.eos_token_id]

        def scripted(model, continuations):
            logits = next_logits(model, continuations)
            for row, each in zip(logits, continuations, strict=True):
                row[ids[min(len(each.ids), len(ids) - 1)]] += 100
            return logits

        monkeypatch.setattr(generator, "next_logits", scripted)

    return script


def chat(server, **settings):
    """Ask for a reply whole and streamed, check that they agree, and return the whole one."""

    def comparable(choice):
        calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
        reasoning = getattr(choice.message, "reasoning_content", None)
        return choice.message.content or "", reasoning, calls, choice.logprobs and len(choice.logprobs.content)

    asked = {"model": server.names[0], "seed": 3} | HELLO | settings
    whole, state = server.client.chat.completions.create(**asked), openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot
    assert [(comparable(each), each.finish_reason) for each in streamed.choices] == [
        (comparable(each), each.finish_reason) for each in whole.choices
    ]
    assert streamed.usage == whole.usage
    return whole


def test_a_tool_loop_sends_the_prompts_that_training_would(server, folder, says, monkeypatch):
    prompts, add = [], Generator.add
    monkeypatch.setattr(
        Generator, "add", lambda self, request, model: prompts.append(request.prompt) or add(self, request, model)
    )
    messages = [{"role": "user", "content": [{"type": "text", "text": "when"}], "name": "ann"}]
    says(f"<think>\nthe pier\n</think>\n\nI look.\n{FERRY}\n{OVEN}")
    [choice] = chat(server, messages=messages, tools=TOOLS, max_tokens=300).choices
    reply = choice.message
    assert (choice.finish_reason, reply.reasoning_content, reply.content) == ("tool_calls", "the pier", "I look.")
    ferry, oven = reply.tool_calls
    assert (json.loads(oven.function.arguments), ferry.function.name) == ({"degrees": 187}, "next_ferry")

    # The results come in another order than the calls.
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text} for call, text in [(oven, "hot"), (ferry, "9")]
    ]
    says("At 9.")
    [choice] = chat(server, messages=[*messages, reply, *results], tools=TOOLS).choices
    assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == ("stop", "At 9.", None)

    calls = (Call("next_ferry", '{"pier": "东码头"}'), Call("set_oven", '{"degrees": 187}'))
    record = (
        Message("system", "", tools=json.dumps(TOOLS)),
        Message("user", "when"),
        Message("assistant", "I look.", calls=calls),
        *(Message("observation", text) for text in ("9", "hot")),
        Message("assistant", "At 9.", trained=True),
    )
    template = build.template_of(folder)
    trained = template.encode(adapt(Conversation(record), template, "auto").conversation)
    assert trained.input_ids.tolist()[: -trained.target_count] == prompts[-1].input_ids.tolist()


def test_tool_choice_is_enforced(server, says):
    def called(**settings):
        [choice] = chat(server, **{"tools": TOOLS, "max_tokens": 150} | settings).choices
        assert "<tool_call>" not in (choice.message.content or "")
        assert (choice.finish_reason == "tool_calls") == bool(choice.message.tool_calls)
        return [(call.function.name, *json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]

    ferry, oven = ("next_ferry", "pier"), ("set_oven", "degrees")
    assert called(tool_choice="required", parallel_tool_calls=False) in ([ferry], [oven])
    says(f"{FERRY}\n{OVEN}")
    assert called(parallel_tool_calls=False) == [ferry]
    assert called(tool_choice={"type": "function", "function": {"name": "set_oven"}}) == [oven]
    assert called(tool_choice="none", max_tokens=30) == []
    assert called(response_format={"type": "json_object"}, max_tokens=300) == [ferry, oven]


def test_the_clients_helper_gets_valid_objects_from_a_random_model(server):
    parse = server.client.chat.completions.parse
    whole = parse(model=server.names[0], **HELLO, response_format=Person, max_tokens=80, n=3, temperature=1, seed=1)
    assert len({choice.message.parsed.model_dump_json() for choice in whole.choices}) == 3
    assert any(getattr(choice, "closed_early", False) for choice in whole.choices)
    again = [*HELLO["messages"], whole.choices[0].message, *HELLO["messages"]]
    assert parse(model=server.names[0], messages=again, response_format=Person, max_tokens=60).choices[0].message.parsed
    with pytest.raises(openai.LengthFinishReasonError):
        parse(model=server.names[0], **HELLO, response_format=Person, max_tokens=9)
    [choice] = chat(server, response_format={"type": "json_object"}).choices
    assert isinstance(json.loads(choice.message.content), dict)


def test_several_choices_and_the_settings_of_sampling(server):
    def texts(**settings):
        return [choice.message.content for choice in chat(server, **settings).choices]

    several = chat(server, n=3, temperature=1, extra_body={"min_tokens": 12})
    assert several.usage.completion_tokens == 36 and len({each.message.content for each in several.choices}) == 3
    assert texts(temperature=1, extra_body={"min_tokens": 12}) == [several.choices[0].message.content]
    assert texts(temperature=2, top_p=0) == texts()
    assert texts(logit_bias={"70": 100}) == ["a" * 12]
    nudged = {"logit_bias": {"70": 9}}
    assert texts(**nudged, frequency_penalty=2)[0].count("a") < texts(**nudged)[0].count("a")


def test_log_probabilities_are_the_models_own(server, folder, says):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([tokenizer.encode("the cat")])
    output = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(
        ids, max_new_tokens=12, output_logits=True, return_dict_in_generate=True
    )
    wanted = torch.cat(output.logits).log_softmax(1).topk(2).values
    asked = {"model": server.names[0], "prompt": "the cat", "logprobs": 2}
    found = server.client.completions.create(**asked).choices[0].logprobs
    torch.testing.assert_close(torch.tensor([[*top.values()] for top in found.top_logprobs]), wanted)
    assert found.token_logprobs == [top[token] for top, token in zip(found.top_logprobs, found.tokens, strict=True)]
    chunks = [chunk.choices[0].logprobs for chunk in server.client.completions.create(**asked, stream=True)]
    assert [offset for each in chunks for offset in each.text_offset] == found.text_offset

    says("a 🙂 cat")
    entries = chat(server, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "a 🙂 cat"
    assert all(len(each.top_logprobs) == 3 and each.top_logprobs[0].token == each.token for each in entries)


@pytest.mark.parametrize(
    ("stop", "text"), [(["t sa", "zz"], "the ca"), (["mat!", "the dog"], "the cat sat on the mat")]
)
def test_no_part_of_a_stop_string_is_sent(server, says, stop, text):
    says("the cat sat on the mat")
    [choice] = chat(server, stop=stop, max_tokens=40).choices
    assert (choice.message.content, choice.finish_reason) == (text, "stop")


def test_a_completion_keeps_its_first_space(shared):
    with running(model=shared / "reference" / "chatglm3-6b" / "model", max_new_tokens=2) as server:
        the = build.template_of(shared / "reference" / "chatglm3-6b" / "model").encode_texts(["the"])[0][0]
        reply = server.client.completions.create(model=server.names[0], prompt="你", logit_bias={str(the): 100})
        assert reply.choices[0].text == " the the"


def test_a_thinking_model_takes_its_switch_and_earlier_reasoning(template_model, monkeypatch):
    folder, prompts, add = template_model("Qwen3"), [], Generator.add
    monkeypatch.setattr(
        Generator, "add", lambda self, request, model: prompts.append(request.prompt) or add(self, request, model)
    )
    call = {"id": "1", "type": "function", "function": {"name": "set_oven", "arguments": '{"degrees": 5}'}}
    reply = {"role": "assistant", "content": None, "reasoning_content": "why not", "tool_calls": [call]}
    messages = [*HELLO["messages"], reply, {"role": "tool", "tool_call_id": "1", "content": "ok"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with running(model=folder, max_length=900, max_new_tokens=1) as server:
        chat(server, messages=messages, tools=TOOLS, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    wanted = tokenizer.apply_chat_template(
        [messages[0], reply | {"content": ""}, messages[2]],
        tools=TOOLS,
        add_generation_prompt=True,
        enable_thinking=False,
    )
    assert prompts[0].input_ids.tolist() == wanted["input_ids"]


def test_a_grammars_failure_leaves_its_neighbour_alone(server, monkeypatch):
    def fail(*_):
        raise RunError("too complex")

    wanted = answer(send(server, HELLO))[1]["choices"]
    monkeypatch.setattr(Guide, "mask", fail)
    step = Generator.step
    with monkeypatch.context() as patch:
        patch.setattr(Generator, "step", lambda self: [] if len(self.requests) < 3 else step(self))
        plain, bound = send(server, HELLO), send(server, HELLO | {"response_format": {"type": "json_object"}, "n": 2})
        status, failure = answer(bound)
    assert status == 500 and "too complex" in failure["error"]["message"]
    assert answer(plain)[1]["choices"] == wanted
    until(lambda: not server.worker._generator.requests)


def test_what_cannot_be_honoured_is_refused(server):
    def schema(definition):
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": definition}}}

    def tool(name, **more):
        return {"type": "function", "function": {"name": name, **more}}

    def after_a_call(result, arguments="{}"):
        call = {"id": "1", "function": {"name": "f", "arguments": arguments}}
        return {"messages": [*HELLO["messages"], {"role": "assistant", "tool_calls": [call]}, result]}

    result = {"role": "tool", "content": "ok", "tool_call_id": "1"}
    for param, words, body in [
        ("response_format", "uniqueItems", schema({"type": "array", "uniqueItems": True})),
        ("response_format", "nothing outside", schema({"$ref": "other.json"})),
        ("response_format", "the limit is", schema({"title": "a" * 200_000})),
        ("response_format", "a schema goes in", {"response_format": {"type": "json_object", "schema": {"a": 1}}}),
        ("tools", "two are called f", {"tools": [tool("f")] * 2}),
        ("tools", "at most 128", {"tools": [tool(f"f{n}") for n in range(129)]}),
        ("tools", "the limit is", {"tools": [tool("f", description="a" * 200_000)]}),
        ("tools", "f: The schema", {"tools": [tool("f", strict=True, parameters={"not": {}})]}),
        ("tools.0.type", "function", {"tools": [{"type": "web_search"}]}),
        ("tool_choice", "not among", {"tool_choice": "required"}),
        ("tool_choice", "not among", {"tools": [tool("f")], "tool_choice": tool("g")}),
        ("tool_choice", "'required'", {"tools": [tool("f")], "tool_choice": "any"}),
        ("functions", "Use tools", {"functions": [{"name": "f"}]}),
        ("messages.1", "must follow", {"messages": [*HELLO["messages"], result]}),
        ("messages.2.tool_call_id", "none of the calls", after_a_call(result | {"tool_call_id": "2"})),
        ("messages", "not valid JSON", after_a_call(result, "{")),
        ("top_logprobs", "needs logprobs", {"top_logprobs": 2}),
        ("top_logprobs", "20", {"logprobs": True, "top_logprobs": 21}),
        ("logit_bias", "the last is 383", {"logit_bias": {"384": 1}}),
        ("logit_bias", "at most 1024", {"logit_bias": {str(n): 1 for n in range(1025)}}),
        ("logit_bias.7", "100", {"logit_bias": {"7": 101}}),
        ("presence_penalty", "2", {"presence_penalty": 3}),
        ("chat_template_kwargs", "does not read colour", {"chat_template_kwargs": {"colour": "red"}}),
        ("reasoning_effort", "does not read", {"reasoning_effort": "high"}),
    ]:
        status, reply = answer(send(server, HELLO | body))
        assert (status, reply["error"]["param"]) == (400, param) and words in reply["error"]["message"], reply
    assert answer(send(server, after_a_call(result) | {"reasoning_effort": "none"}))[0] == 200
