"""Every kind of reply in 38 published chat templates, against stock transformers and facts read from the templates."""

import json
import re
from dataclasses import dataclass, field
from datetime import date

import pytest
import transformers

import glmtune
from glmtune.core.chat.reasoning import split_reasoning
from glmtune.core.chat.usage import PromptSettings
from glmtune.exporting.chat_template import PromptDefaults, write_chat_template
from glmtune.exporting.checks.prompts import compare_prompts
from glmtune.tokenization.replies import ReplyStream

from support import build, tiny
from support.data.real_templates import FERRY, OVEN, TOOLS, reply, result, user

ASK = user("When is the boat?")
CHATS = {
    "plain": [ASK, reply("At noon.")],
    "system": [{"role": "system", "content": "You mind the harbour."}, ASK, reply("At noon.")],
    "several turns": [ASK, reply("At noon."), user("And tomorrow?"), reply("Not at all.")],
    "reasoning": [ASK, reply("At noon.", reasoning="The tide is low.")],
    "thinking off": [ASK, reply("At noon.")],
    "one call": [ASK, reply("", FERRY)],
    "parallel calls": [ASK, reply("", FERRY, OVEN), result(0, "14:20"), result(1, "warming"), reply("Both done.")],
    "text and a call": [ASK, reply("Let me look.", FERRY)],
    "reasoning and a call": [
        *(ASK, reply("", FERRY, reasoning="The timetable knows."), result(0, "14:20")),
        reply("Twenty past two.", reasoning="It says so."),
    ],
    "a result": [ASK, reply("", FERRY), result(0, "14:20"), reply("Twenty past two.")],
}
REASONING = {"reasoning", "reasoning and a call"}
CALLS = {name for name, messages in CHATS.items() if any("tool_calls" in message for message in messages)}
THINK = ("<think>", "</think>")


@dataclass
class Facts:
    ends_answer: str
    ends_call: str | None = None
    markers: tuple[str, str] | None = None
    switch: str | None = None
    tools: str = "openai"
    refused: set[str] = field(default_factory=set)
    """What a template cannot express, apart from reasoning without markers."""


GLM, IM, DEEPSEEK = ("<|user|>", "<|observation|>"), ("<|im_end|>", None), ("<｜end▁of▁sentence｜>", None)
SWITCH = "enable_thinking"
TEMPLATES = {
    name: facts
    for names, facts in {
        "GLM-4-0414": Facts(*GLM, tools="metadata"),
        "GLM-Z1-0414": Facts(*GLM, THINK, tools="metadata"),
        "glm-edge": Facts("<|user|>", tools="hermes"),
        "GLM-4.5 GLM-4.6 GLM-4.7 GLM-5 GLM-5.1 GLM-5.2": Facts(*GLM, THINK, SWITCH),
        "GLM-5.3 GLM-5.3-Flash": Facts(*GLM, THINK),
        "Qwen2.5 Qwen3-Coder Qwen3-Instruct-2507 Qwen3-Next-Instruct": Facts(*IM),
        "Qwen3 Qwen3.5 Qwen3.5-nothink Qwen3.6 Qwen3.8 Nemotron-3-Nano": Facts(*IM, THINK, SWITCH),
        "Qwen3-Thinking-2507": Facts(*IM, THINK),
        # These three write no list of tools.
        "DeepSeek-V3": Facts(*DEEPSEEK, refused=CALLS),
        "DeepSeek-V3.1": Facts(*DEEPSEEK, THINK, "thinking", refused=CALLS),
        "R1-Distill-Llama": Facts(*DEEPSEEK, THINK, refused=CALLS),
        # It lists the tools and leaves out the calls.
        "Granite-3.3": Facts("<|end_of_text|>", switch="thinking", refused=CALLS),
        "Llama-3.1": Facts("<|eot_id|>", refused={"parallel calls", "text and a call"}),
        "Mistral-Nemo": Facts("</s>", refused={"text and a call"}),
        "Ministral-3-Reasoning": Facts("</s>", None, ("[THINK]", "[/THINK]")),
        "Mixtral-8x7B-Instruct": Facts("</s>", tools="hermes"),
        "Phi-3.5": Facts("<|end|>", tools="hermes"),
        "gemma-3": Facts("<end_of_turn>", tools="hermes"),
        "gemma-4-31B gemma-4-E2B": Facts("<turn|>", "<|tool_response>", ("<|channel>", "<channel|>"), SWITCH),
        "gpt-oss": Facts("<|return|>", "<|call|>", ("<|channel|>analysis", "<|end|>"), refused={"parallel calls"}),
        "EXAONE-4": Facts("[|endofturn|]", None, THINK, SWITCH),
        "Seed-OSS": Facts("<seed:eos>", None, ("<seed:think>", "</seed:think>"), "thinking_budget"),
        "Command-R7B": Facts(
            "<|END_OF_TURN_TOKEN|>",
            None,
            ("<|START_THINKING|>", "<|END_THINKING|>"),
            SWITCH,
            refused={"text and a call"},
        ),
    }.items()
    for name in names.split()
}


def record(kind):
    off = {"chat_template_kwargs": {"enable_thinking": False}} if kind == "thinking off" else {}
    return {"messages": CHATS[kind]} | ({"tools": TOOLS} if kind in CALLS else {}) | off


def stock_arguments(facts, kind, messages):
    """Build the arguments that this template expects in `apply_chat_template`."""
    arguments = {"tools": TOOLS if kind in CALLS else None}
    if facts.switch == "thinking_budget":
        arguments |= {"thinking_budget": 0} if kind == "thinking off" else {}
    elif facts.switch:
        arguments[facts.switch] = kind in REASONING
    if facts.markers == ("[THINK]", "[/THINK]"):
        messages = [with_typed_parts(message) for message in messages]
    if kind in CALLS and facts.tools != "openai":
        messages = as_glm_turns(messages) if facts.tools == "metadata" else as_hermes_text(messages)
        arguments["tools"] = TOOLS if facts.tools == "metadata" else None
    return {"conversation": messages, **arguments}


def with_typed_parts(message):
    thinking = {"type": "thinking", "thinking": message.get("reasoning_content")}
    return message | {"content": [thinking]} if "reasoning_content" in message else message


def as_glm_turns(messages):
    turns = []
    for message in messages:
        for called in (each["function"] for each in message.get("tool_calls", ())):
            turns.append({"role": "assistant", "metadata": called["name"], "content": as_json(called["arguments"])})
        if message["content"]:
            turns.append(message | {"role": message["role"].replace("tool", "observation")})
    return turns


def as_hermes_text(messages):
    offer = "You may call these tools:\n<tools>\n{}\n</tools>\n".format("\n".join(map(as_json, TOOLS)))
    offer += 'Write each call as <tool_call>\n{"name": NAME, "arguments": OBJECT}\n</tool_call>'
    turns = [{"role": "system", "content": offer}, messages[0]]
    if messages[1:]:
        calls = (f"<tool_call>\n{as_json(each['function'])}\n</tool_call>" for each in messages[1]["tool_calls"])
        results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in messages[2:])
        turns += [reply("\n".join(calls)), user("\n".join(results))]
    return turns


def as_json(value):
    return json.dumps(value, ensure_ascii=False)


def trained_replies(rows):
    """Return the prompt ids and target ids of each trained reply."""
    for row in rows:
        marks = "".join("t" if target != -100 else "." for target in row["target_ids"])
        for run in re.finditer("t+", marks):
            yield row["input_ids"][: run.start() + 1], row["target_ids"][run.start() : run.end()]


def parts_of(message):
    called = [each["function"] for each in message.get("tool_calls", ())]
    words = [str(word) for each in called for pair in each["arguments"].items() for word in (each["name"], *pair)]
    return [message["content"], *words]


def test_the_table_has_every_template(shared):
    assert {path.stem for path in (shared / "reference" / "current" / "templates").iterdir()} == TEMPLATES.keys()
    assert len(TEMPLATES) == 38


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_kind_of_reply_is_trained_as_it_will_be_asked_for(template_model, name, tmp_path):
    folder, facts = template_model(name), TEMPLATES[name]
    data = tiny.write_jsonl(tmp_path / "d.jsonl", map(record, CHATS))
    rows = glmtune.inspect(model=folder, data=data, skip_bad_records=True, limit=99, max_length=8192)["rows"]
    by_kind = {kind: [row for row in rows if row["record"].endswith(f":{at}")] for at, kind in enumerate(CHATS, 1)}
    assert {kind for kind in CHATS if not by_kind[kind]} == facts.refused | (set() if facts.markers else REASONING)

    tokenizer, gaps = transformers.AutoTokenizer.from_pretrained(folder), set()
    for kind, messages in (each for each in CHATS.items() if by_kind[each[0]]):
        replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        for at, (prompt_ids, ids) in zip(replies, trained_replies(by_kind[kind]), strict=True):
            arguments, message = stock_arguments(facts, kind, messages[:at]), messages[at]
            assert prompt_ids == tokenizer.apply_chat_template(**arguments, add_generation_prompt=True).input_ids, kind

            prompt, target = tokenizer.decode(prompt_ids), tokenizer.decode(ids)
            assert all(part in target for part in parts_of(message)), (kind, target)
            # Mistral Nemo gives the tools and the system prompt with the last question, so they are there too.
            assert all(part in prompt for earlier in messages[:at] for part in parts_of(earlier)), (kind, prompt)
            assert kind not in CALLS or all(each["function"]["description"] in prompt for each in TOOLS), kind

            terminator = facts.ends_call if facts.ends_call and "tool_calls" in message else facts.ends_answer
            assert ids[-1] == tokenizer.convert_tokens_to_ids(terminator), (kind, target)
            assert not {facts.ends_answer, facts.ends_call} & set(tokenizer.convert_ids_to_tokens(ids[:-1])), kind
            if facts.markers:
                check_block(facts.markers, prompt, target, message, name)
            if "reasoning_content" in message and message["content"]:
                gaps.add(target.partition(message["reasoning_content"])[2].partition(message["content"])[0])
    assert len(gaps) <= 1, "What leads from reasoning to the answer must not depend on what came before."


def check_block(markers, prompt, target, message, name):
    opening, closing = markers
    is_open = prompt.rstrip().removesuffix("thought").endswith(opening)
    assert target.count(opening) + is_open == target.count(closing) <= (not prompt.rstrip().endswith(closing)), target
    inside, _, outside = target.rpartition(closing)
    assert message.get("reasoning_content", "") in inside, target
    # gpt-oss's own template puts the text beside a call in the channel for analysis.
    words = parts_of(message)[name == "gpt-oss" and "tool_calls" in message :]
    assert all(word in outside for word in words), target


@pytest.mark.parametrize("name", [name for name, facts in TEMPLATES.items() if facts.markers])
def test_a_generated_reply_reads_back_into_its_parts_and_streams_without_retracting(template_model, name, tmp_path):
    folder = template_model(name)
    data = tiny.write_jsonl(tmp_path / "d.jsonl", map(record, ("reasoning", "plain", "thinking off")))
    rows = glmtune.inspect(model=folder, data=data, max_length=8192)["rows"]
    template = build.template_of(folder)
    for (prompt_ids, (*ids, _)), reasoning in zip(trained_replies(rows), ("The tide is low.", "", ""), strict=True):
        prompt = build.example_of(prompt_ids)
        whole, stream = (
            template.reply_text(ids, template.opens_reasoning(prompt)),
            ReplyStream(template, prompt, inline=True),
        )
        assert split_reasoning(whole, template.markers) == (reasoning, "At noon.")
        assert reasoning or whole == "At noon."
        assert "".join(stream.push([token]).text for token in ids) + stream.finish(True).text == whole


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_exported_template_gives_the_prompts_of_training(template_model, name, tmp_path):
    template = build.template_of(template_model(name), today=date.today())
    framing = PromptDefaults("Mind the harbour.", "Say: ", PromptSettings(thinks=False, tools="bare"))
    template.tokenizer.save_pretrained(tmp_path)
    write_chat_template(tmp_path, template, framing)
    same, found = compare_prompts(tmp_path, template, framing)
    assert same, found
