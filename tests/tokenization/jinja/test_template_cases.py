"""Records that could silently be trained wrongly. Sample files are in `cases/`."""

import json
import shutil
from pathlib import Path

import pytest
import transformers

import glmtune

from support import build, tiny
from support.data.real_templates import FERRY, OVEN, TOOLS, call, reply, result, user
from support.exporting.exports import write_adapter

CASES = Path(__file__).parents[2] / "cases"
OVEN_CALL = '<tool_call>\n{"name": "set_oven", "arguments": {"degrees": 220}}\n</tool_call>'
FERRY_CALL = '<tool_call>\n{{"name": "next_ferry", "arguments": {{"pier": "{}"}}}}\n</tool_call>'


@pytest.fixture
def look(cli, template_model, tmp_path):
    """Runs `inspect` on a case's file or on records."""

    def run(template, data, *flags):
        model = template if isinstance(template, Path) else template_model(template)
        path = CASES / f"{data}.jsonl" if isinstance(data, str) else tiny.write_jsonl(tmp_path / "d.jsonl", data)
        return cli("inspect", "--model", model, "--data", path, "--json", *flags)

    return run


def texts(outcome, target):
    assert outcome.status == 0, outcome.err
    return [span["text"] for row in outcome.json["rows"] for span in row["spans"] if span["target"] == target]


def chat(*messages, **more):
    return [{"messages": list(messages), **more}]


@pytest.mark.parametrize(
    ("case", "template", "prompt_ends", "targets"),
    [
        (
            "glm0414_tool_list",
            "GLM-4-0414",
            "的参数。<|user|>\nWhen is the next boat from the east pier?<|assistant|>",
            ['next_ferry \n{"pier": "east"}<|observation|>', "\nAt 14:20.<|user|>"],
        ),
        ("call_name_lost", "GLM-Z1-0414", "<think>", ['</think>\nset_oven\n{"degrees": 180}<|observation|>']),
        (
            "call_terminator",
            "GLM-4.6",
            "pier?/nothink<|assistant|>\n<think></think>",
            [
                "\n<tool_call>next_ferry\n<arg_key>pier</arg_key>\n<arg_value>north</arg_value>\n</tool_call>"
                "<|observation|>",
                "\n09:05.<|user|>",
            ],
        ),
        (
            "foreign_call_format",
            "gemma-4-31B",
            "<|turn>model\n<|channel>thought\n<channel|>",
            [
                '<|tool_call>call:next_ferry{pier:<|"|>west<|"|>}<tool_call|><|tool_response>',
                "The next is at 18:40.<turn|>",
            ],
        ),
        (
            "split_reply",
            "Qwen2.5",
            "assistant\n",
            [f"{FERRY_CALL.format('east')}\n{FERRY_CALL.format('west')}<|im_end|>", "East is sooner.<|im_end|>"],
        ),
        ("think_twice", "Qwen3-Thinking-2507", "<think>\n", ["7 times 13 is 91.\n</think>\n\nNo.<|im_end|>"]),
        ("think_unclosed", "R1-Distill-Llama", "<think>\n", ["\n</think>\n\nGreen.<｜end▁of▁sentence｜>"]),
        ("own_think_tokens", "Ministral-3-Reasoning", "[/INST]", ["[THINK]It ends in 2.[/THINK]Yes.</s>"]),
        ("thinking_switch", "Qwen3", "assistant\n<think>\n\n</think>\n\n", ["Lima.<|im_end|>"]),
        ("reasoning_field", "Qwen3", "assistant\n", ["<think>\n30 gives 15 and 8 gives 4.\n</think>\n\n19.<|im_end|>"]),
        (
            "think_with_call",
            "Qwen3-Thinking-2507",
            "<think>\n",
            [f"Bread wants 220.\n</think>\n\n{OVEN_CALL}<|im_end|>", "Done.\n</think>\n\nIt is heating.<|im_end|>"],
        ),
    ],
)
def test_a_sample_file_gives_its_prompts_and_targets(look, case, template, prompt_ends, targets):
    outcome = look(template, case)
    assert texts(outcome, True) == targets
    assert texts(outcome, False)[0].endswith(prompt_ends)
    assert outcome.err.count("teaches the model not to reason") == (case in ("think_unclosed", "call_name_lost"))
    assert outcome.err.count("Warning") == (case in ("think_unclosed", "call_name_lost"))


def test_glm_0414_lists_the_tools_in_its_one_system_turn(look):
    prompt = texts(look("GLM-4-0414", "glm0414_tool_list"), False)[0]
    assert prompt.count("<|system|>") == 1 and "## next_ferry" in prompt and "When the next ferry leaves" in prompt


def test_a_models_own_markers_are_their_tokens(look, template_model):
    markers = transformers.AutoTokenizer.from_pretrained(template_model("Ministral-3-Reasoning")).encode
    [row] = look("Ministral-3-Reasoning", "own_think_tokens").json["rows"]
    assert set(markers("[THINK][/THINK]", add_special_tokens=False)) <= set(row["target_ids"])


@pytest.mark.parametrize("template", ["Qwen2.5", "GLM-4.7", "gemma-3"])
def test_text_and_then_a_call_are_one_turn(look, template):
    joined = look(template, chat(user("q"), reply("Wait.", FERRY, OVEN), tools=TOOLS))
    apart = look(template, chat(user("q"), reply("Wait."), reply("", FERRY), reply("", OVEN), tools=TOOLS))
    assert texts(apart, True) == texts(joined, True) and len(texts(apart, True)) == 1


@pytest.mark.parametrize("template", ["Qwen3.8", "gemma-4-31B", "gpt-oss", "Seed-OSS", "DeepSeek-V3.1"])
def test_think_tags_in_a_reply_become_the_models_own_notation(look, template):
    inline = look(template, chat(user("q"), reply("<think>Hmm.</think>So."), user("r"), reply("Why.</think>Thus.")))
    apart = look(template, chat(user("q"), reply("So.", reasoning="Hmm."), user("r"), reply("Thus.", reasoning="Why.")))
    assert inline.json["rows"] == apart.json["rows"]


@pytest.mark.parametrize(
    "answer", ["Models write <think>first</think> and answer later.", "Close it with </think> please.", "`</think>`"]
)
def test_an_answer_that_speaks_of_the_markers_keeps_its_words(look, answer):
    assert texts(look("Qwen3", chat(user("q"), reply(answer))), True) == [f"{answer}<|im_end|>"]


@pytest.mark.parametrize(
    ("template", "calls", "target"),
    [
        ("Qwen3-Thinking-2507", [], "Hmm\n</think>\n\n<|im_end|>"),
        ("Seed-OSS", [], "<seed:think>Hmm</seed:think><seed:eos>"),
        ("Qwen3", [FERRY], f"<think>\nHmm\n</think>\n\n{FERRY_CALL.format('东码头')}<|im_end|>"),
    ],
)
def test_reasoning_that_never_ends_is_closed_and_announced(look, template, calls, target):
    outcome = look(template, chat(user("q"), reply("<think>\nHmm", *calls)))
    assert texts(outcome, True) == [target] and "never closes it" in outcome.err


def test_a_turn_without_reasoning_beside_one_with_it_is_announced(look):
    turns = chat(user("q"), reply("a"), user("r"), reply("b", reasoning="Hmm."))
    one_round = chat(user("q"), reply("", FERRY, reasoning="Hmm."), result(0, "r"), reply("a"))
    assert "not to reason" in look("Qwen3", turns).err and "not to reason" not in look("Qwen3", one_round).err


def test_a_cut_never_leaves_a_result_without_its_call(look):
    record = chat(user("When is the boat?"), reply("", FERRY), result(0, "14:20"), reply("At 14:20."), tools=TOOLS)
    cut = look("Phi-3.5", record, "--max-length", look("Phi-3.5", record).json["tokens"] - 1)
    assert cut.json["truncated"] == 1 and "next_ferry" in texts(cut, True)[0]


def test_a_reply_that_the_template_puts_outside_any_turn_is_announced(look):
    record = chat(user("q"), reply("Wait.", FERRY), result(0, "r"), reply("a"), tools=TOOLS)
    assert "outside any turn" in look("gemma-4-E2B", record).err and "Warning" not in look("GLM-5", record).err


def test_a_template_may_name_calls_by_id_and_results_by_name(look, tmp_path):
    calls = "{% for call in m.tool_calls or [] %}{{ call.id }}={{ call.function.arguments | tojson }}{% endfor %}"
    source = "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.name }}:{{ m.content }}" + calls
    source += "<|im_end|>{% endfor %}{{ '<|im_start|>:' if add_generation_prompt }}"
    model = tiny.write_causal(tmp_path / "model", "llama", tiny.byte_tokenizer(source), max_position_embeddings=1024)
    outcome = look(model, chat(user("q"), reply("", FERRY), result(0, "r"), reply("a"), tools=TOOLS))
    assert texts(outcome, True)[0] == 'functions.next_ferry:0={"pier": "东码头"}<|im_end|>'
    assert texts(outcome, False)[1].startswith("<|im_start|>next_ferry:r")


def test_a_cut_reply_still_closes_its_reasoning_and_answers(look):
    outcome = look("Qwen3", chat(user("q"), reply("So.", reasoning="and then " * 200)), "--max-length", 60)
    [target] = texts(outcome, True)
    assert target.startswith("<think>\nand then") and target.endswith("\n</think>\n\nSo.<|im_end|>")
    assert len(outcome.json["rows"][0]["input_ids"]) <= 60 and "replies lose their end" in outcome.err


@pytest.mark.parametrize(
    ("template", "record", "cause"),
    [
        ("DeepSeek-V3.1", chat(user("q"), reply("", FERRY), tools=TOOLS), "leave out its list of tools"),
        ("Granite-3.3", chat(user("q"), reply("", FERRY), tools=TOOLS), "leave out its tool call"),
        ("gpt-oss", chat(user("q"), reply("", FERRY, OVEN), tools=TOOLS), "call of 'set_oven'"),
        ("gpt-oss", chat(user("q"), reply("", FERRY, FERRY), tools=TOOLS), "call of 'next_ferry'"),
        ("Mistral-Nemo", chat(user("q"), reply("Wait.", FERRY), tools=TOOLS), "text beside a tool call"),
        ("GLM-Z1-0414", chat(user("q"), reply("", FERRY), result(0, "lost</think>kept"), reply("a")), "tool result"),
        ("GLM-Z1-0414", chat(user("What is </think> for?"), reply("a")), "its question"),
        (
            "gpt-oss",
            chat(user("q"), reply("a"), {"role": "system", "content": "Now shout."}, user("r"), reply("b")),
            "Now shout",
        ),
        ("gpt-oss", chat(user("q"), reply("a"), tools=[{"name": "f"}]), "tool 'f' to have description and parameters"),
        ("Qwen2.5", chat(user("q"), reply("a", reasoning="Hmm.")), "--thinking on writes it"),
        (
            "Qwen3",
            chat(user("q"), reply("a", reasoning="b"), chat_template_kwargs={"enable_thinking": False}),
            "turn thinking off",
        ),
        ("Qwen3", chat(user("q"), reply("a"), chat_template_kwargs={"enable_thinking": "no"}), "not as true, false"),
        (
            "Qwen3",
            chat(user("q"), reply("a"), chat_template_kwargs={"chat_template": "{{ 1 }}"}),
            "not a record's to set",
        ),
    ],
)
def test_what_a_template_cannot_write_is_refused_with_its_place(look, template, record, cause):
    outcome = look(template, record)
    assert outcome.status == 2 and "d.jsonl:1: " in outcome.err and cause in outcome.err


def test_a_template_that_drops_an_argument_is_caught(look, template_model, tmp_path):
    model = shutil.copytree(template_model("Qwen3-Coder"), tmp_path / "model")
    source = (model / "chat_template.jinja").read_text()
    (model / "chat_template.jinja").write_text(
        source.replace("arguments|items", "arguments|items if args_value is string")
    )
    assert look(model, chat(user("q"), reply("", FERRY), tools=TOOLS)).status == 0
    assert "argument 'degrees'" in look(model, chat(user("q"), reply("", OVEN), tools=TOOLS)).err


@pytest.mark.parametrize("template", ["Qwen3.5", "GLM-5", "gemma-4-E2B", "gpt-oss", "Llama-3.1", "Seed-OSS"])
def test_awkward_arguments_and_results_are_not_taken_for_lost(look, template):
    awkward = call(
        0, "next_ferry", pier='a "b"\n\\ <c> &', more=[{"深": 1.5e-7, "none": None}, True, "it's\t"], empty=""
    )
    outcome = look(
        template, chat(user("q"), reply("", awkward), result(0, '{"x": "\\u4e2d"}\n'), reply("a"), tools=TOOLS)
    )
    assert len(texts(outcome, True)) == 2


def test_arguments_are_a_string_where_the_template_wants_one(look):
    [target] = texts(look("DeepSeek-V3.1", chat(user("q"), reply("", OVEN | {"id": "a"}))), True)
    assert 'set_oven<｜tool▁sep｜>{"degrees": 187}<｜tool▁call▁end｜>' in target


def test_hermes_tags_are_announced_and_only_for_a_template_without_tools(look):
    record = chat(user("q"), reply("", FERRY), tools=TOOLS)
    assert "Hermes" in look("Phi-3.5", record).err and "Hermes" not in look("Qwen2.5", record).err


def test_a_tokenizers_second_template_writes_the_tools(look, template_model, tmp_path):
    model = shutil.copytree(template_model("Qwen2.5"), tmp_path / "model")
    (model / "additional_chat_templates").mkdir()
    (model / "chat_template.jinja").rename(model / "additional_chat_templates" / "tool_use.jinja")
    (model / "chat_template.jinja").write_text(tiny.CHATML)
    record = chat(user("q"), reply("", FERRY), result(0, "r"), reply("a"), tools=TOOLS)
    assert look(model, record).json["rows"] == look("Qwen2.5", record).json["rows"]
    assert texts(look(model, chat(user("q"), reply("a"))), False)[0].startswith("<|im_start|>user")


def test_a_calls_terminator_stops_generation_even_if_undeclared(template_model, tmp_path):
    for name, terminator in (
        ("gpt-oss", "<|call|>"),
        ("GLM-4.6", "<|observation|>"),
        ("gemma-4-E2B", "<|tool_response>"),
    ):
        model = shutil.copytree(template_model(name), tmp_path / name)
        token = transformers.AutoTokenizer.from_pretrained(model).convert_tokens_to_ids(terminator)
        stops = json.loads((model / "generation_config.json").read_text())["eos_token_id"]
        (model / "generation_config.json").write_text(json.dumps({"eos_token_id": sorted(set(stops) - {token})}))
        assert build.template_of(model).stop_ids == set(stops)


@pytest.mark.parametrize("task", ["sft", "pretrain"])
def test_spelt_control_tokens_are_counted_or_read_as_tokens(look, template_model, task):
    start = transformers.AutoTokenizer.from_pretrained(template_model("Qwen2.5")).convert_tokens_to_ids("<|im_start|>")
    spelt = look("Qwen2.5", "preformatted_text", "--task", task)
    assert "spells out 4 control tokens in 1 record" in spelt.err and "--allow-special-tokens" in spelt.err
    assert start not in spelt.json["rows"][0]["input_ids"]
    allowed = look("Qwen2.5", "preformatted_text", "--task", task, "--allow-special-tokens")
    assert allowed.json["rows"][0]["input_ids"][:25].count(start) == 2 and "spells out" not in allowed.err


def test_control_tokens_are_allowed_in_replies_and_for_sentencepiece_models(look, shared):
    record = chat(user("q"), reply("<|tool_call|>[1]"))
    lengths = [look("Granite-3.3", record, *flag).json["tokens"] for flag in ([], ["--allow-special-tokens"])]
    assert lengths[1] < lengths[0]
    model, text = shared / "reference" / "chatglm3-6b" / "model", [{"text": "[gMASK]sop<|user|>people</s>"}]
    assert "spells out 4 control tokens" in look(model, text).err
    [row] = look(model, text, "--allow-special-tokens").json["rows"]
    assert row["input_ids"][:3] == [64790, 64792, 64795] and len(row["input_ids"]) == 5


def test_an_adapters_own_template_is_used_announced_and_handed_on(look, llama, data, tmp_path):
    adapter = write_adapter(llama, "lora", tmp_path / "adapter")
    shutil.copy(CASES / "adapter_template.jinja", adapter / "chat_template.jinja")
    outcome = look(llama, chat(user("q"), reply("a")), "--adapter", adapter)
    assert (texts(outcome, False), texts(outcome, True)) == (["USER: q\nASSISTANT:"], [" a<|im_end|>"])
    assert "the adapter's own chat template" in outcome.err
    assert "is not used" in look(llama, chat(user("q"), reply("a")), "--adapter", adapter, "--template", "plain").err

    glmtune.train(adapter=adapter, data=data, max_steps=1, sample_replies=0, output=tmp_path / "run")
    assert glmtune.export(adapter=tmp_path / "run" / "final", output=tmp_path / "export")["same_prompt_ids"]
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    assert (
        exported.apply_chat_template([user("q")], add_generation_prompt=True, tokenize=False) == "USER: q\nASSISTANT:"
    )
