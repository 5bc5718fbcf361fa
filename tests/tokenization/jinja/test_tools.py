"""Tool calls from each layout, in each kind of template."""

import json

import pytest
import transformers

import glmtune

from support import tiny

TOOL = {"name": "weather", "description": "Of a city", "parameters": {"type": "object"}}
ARGUMENTS = {"city": "北京", "days": 2}
OPENAI = {
    "tools": [TOOL],
    "messages": [
        {"role": "user", "content": "how"},
        {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": json.dumps(ARGUMENTS)}}]},
        {"role": "tool", "content": "21"},
        {"role": "assistant", "content": "warm"},
    ],
}
SHAREGPT = {
    "tools": json.dumps([TOOL]),
    "conversations": [
        {"from": "human", "value": "how"},
        {"from": "function_call", "value": json.dumps({"name": "weather", "arguments": ARGUMENTS})},
        {"from": "observation", "value": "21"},
        {"from": "gpt", "value": "warm"},
    ],
}
CHATGLM3 = {
    "tools": [TOOL],
    "conversations": [
        {"role": "user", "content": "how"},
        {"role": "tool", "name": "weather", "parameters": ARGUMENTS, "observation": "21"},
        {"role": "assistant", "content": "warm"},
    ],
}
WITH_TOOLS = tiny.CHATML.replace(
    "m.content", "m.content + (m.tool_calls | map(attribute='function') | list | tojson if m.tool_calls else '')"
).replace("{% for m", "{{ tools | tojson if tools else '' }}{% for m")
NO_SYSTEM = tiny.CHATML.replace("in messages", "in messages if m.role != 'system'")
HERMES = '<tool_call>\n{"name": "weather", "arguments": {"city": "北京", "days": 2}}\n</tool_call>'


@pytest.fixture
def rows(tmp_path):
    def of(model, *records, **options):
        return glmtune.inspect(model=model, data=tiny.write_jsonl(tmp_path / "d.jsonl", records), **options)["rows"]

    return of


def texts(row, target):
    return [span["text"] for span in row["spans"] if span["target"] == target]


def with_template(folder, template):
    return tiny.write_causal(folder, "llama", tiny.byte_tokenizer(template), max_position_embeddings=1024)


@pytest.mark.parametrize(
    ("family", "call"),
    [
        ("chatglm3-6b", "weather\n ```python\ntool_call(city='北京', days=2)\n```<|observation|>"),
        ("glm-4-9b", 'weather\n{"city": "北京", "days": 2}<|observation|>'),
    ],
)
def test_glm_takes_every_layouts_calls_in_its_own_form(rows, shared, family, call):
    first, *others = rows(shared / "reference" / family / "model", OPENAI, SHAREGPT, CHATGLM3)
    assert [row["input_ids"] for row in others] == [first["input_ids"]] * 2
    assert texts(first, True)[0] == call
    assert "Of a city" in texts(first, False)[0] and "21" in texts(first, False)[1]


def test_a_template_that_knows_tools_writes_them_itself(rows, tmp_path):
    model = with_template(tmp_path / "model", WITH_TOOLS)
    call = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": "weather", "arguments": ARGUMENTS}}],
    }
    expected = transformers.AutoTokenizer.from_pretrained(model).apply_chat_template(
        [OPENAI["messages"][0], call, *OPENAI["messages"][2:]],
        tools=[{"type": "function", "function": TOOL}],
        tokenize=False,
    )
    [row] = rows(model, SHAREGPT)
    assert "".join(span["text"] for span in row["spans"]) + "\n" == expected
    assert texts(row, True) == [f"[{HERMES.splitlines()[1]}]<|im_end|>", "warm<|im_end|>"]


@pytest.mark.parametrize("key", ["tool_call_id", "name"])
def test_results_follow_the_order_of_their_calls(rows, key, tmp_path):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "ab"]
    results = [{"role": "tool", key: name, "content": f"of {name}"} for name in "ba"]
    asked, *_, last = OPENAI["messages"]
    record = {"messages": [asked, {"role": "assistant", "tool_calls": calls}, *results, last]}
    [row] = rows(with_template(tmp_path / "model", tiny.CHATML), record)
    assert "user\n<tool_response>\nof a\n</tool_response>\n<tool_response>\nof b\n" in texts(row, False)[1]


@pytest.mark.parametrize(("template", "role"), [(tiny.CHATML, "system"), (NO_SYSTEM, "user")], ids=["system", "none"])
def test_any_other_template_gets_them_as_text(rows, template, role, tmp_path):
    [row] = rows(with_template(tmp_path / "model", template), OPENAI)
    assert texts(row, False)[0].startswith(
        f"<|im_start|>{role}\nYou may call these tools:\n<tools>\n{json.dumps(TOOL)}"
    )
    assert texts(row, False)[0].count("<|im_start|>user") == 1
    assert texts(row, True) == [HERMES + "<|im_end|>", "warm<|im_end|>"]


def test_a_call_is_never_cut(rows, llama):
    record = {"messages": [{"role": "user", "content": "cat " * 99}, OPENAI["messages"][1]]}
    [row] = rows(llama, record, max_length=100)
    assert (len(row["input_ids"]), texts(row, True)) == (100, [HERMES + "<|im_end|>"])
