"""`--thinking` in training, and what a result remembers of it and of its tools."""

import json

import pytest
import transformers

import glmtune
from glmtune.commands.chat import Chat
from glmtune.commands.serve import _open_models
from glmtune.core.config.options import ChatOptions, ServeOptions
from glmtune.generation.continuation import Reply

from support import build, tiny
from support.data.real_templates import FERRY, OVEN, TOOLS, reply, result, user

PLAIN = {"messages": [user("q"), reply("So.")]}
REASONED = {"messages": [user("q"), reply("So.", reasoning="Hmm.")]}
EMPTY_BLOCK = "<think>\n\n</think>\n\n"


@pytest.fixture
def train(tmp_path):
    def run(model, records, **options):
        data = tiny.write_jsonl(tmp_path / "train.jsonl", records)
        glmtune.train(model=model, data=data, max_steps=1, sample_replies=0, output=tmp_path / "run", **options)
        return tmp_path / "run" / "final"

    return run


def targets(model, records, tmp_path, **options):
    rows = glmtune.inspect(model=model, data=tiny.write_jsonl(tmp_path / "d.jsonl", records), **options)["rows"]
    return [span["text"].removesuffix("<|im_end|>") for row in rows for span in row["spans"] if span["target"]]


def stock_prompt(folder, messages=None, **arguments):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages or [user("q")], add_generation_prompt=True, **arguments).input_ids


@pytest.mark.parametrize(
    ("template", "mode", "expected", "warning"),
    [
        ("Qwen3", "auto", ["So.", "<think>\nHmm.\n</think>\n\nSo."], None),
        ("Qwen3", "on", [f"{EMPTY_BLOCK}So.", "<think>\nHmm.\n</think>\n\nSo."], "teaches the model not to reason"),
        ("Qwen3", "off", ["So.", "So."], "Reasoning is left out"),
        ("Qwen2.5", "on", ["So.", "<think>\nHmm.\n</think>\n\nSo."], "no notation for reasoning"),
        ("Qwen2.5", "off", ["So.", "So."], "Reasoning is left out"),
    ],
)
def test_each_thinking_mode(template_model, template, mode, expected, warning, tmp_path, caplog):
    assert targets(template_model(template), [PLAIN, REASONED], tmp_path, thinking=mode) == expected
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)


def test_a_record_wins_over_the_mode_and_yaml_may_leave_it_unquoted(template_model, tmp_path):
    (tmp_path / "job.yaml").write_text("thinking: on\n")
    records = [PLAIN, PLAIN | {"chat_template_kwargs": {"enable_thinking": False}}]
    assert targets(template_model("Qwen3"), records, tmp_path, config=tmp_path / "job.yaml") == [
        f"{EMPTY_BLOCK}So.",
        "So.",
    ]


def test_an_argument_that_the_template_does_not_read_is_announced(template_model, tmp_path, caplog):
    targets(template_model("Qwen3"), [PLAIN | {"chat_template_kwargs": {"reasoning_effort": "low"}}], tmp_path)
    assert "does not read reasoning_effort" in caplog.text


@pytest.mark.parametrize(
    ("template", "records", "mode", "arguments"),
    [
        ("Qwen3", [PLAIN], "auto", {"enable_thinking": False}),
        ("Qwen3", [PLAIN], "on", {"enable_thinking": True}),
        ("Qwen3", [PLAIN, REASONED], "auto", {}),
        ("Seed-OSS", [REASONED | {"chat_template_kwargs": {"thinking_budget": 512}}], "auto", {"thinking_budget": 512}),
        ("gemma-4-31B", [REASONED], "auto", {"enable_thinking": True}),
        (
            "gpt-oss",
            [REASONED | {"chat_template_kwargs": {"reasoning_effort": "low"}}],
            "auto",
            {"reasoning_effort": "low"},
        ),
    ],
)
def test_generation_prompts_match_training(template_model, train, template, records, mode, arguments, tmp_path):
    model = template_model(template)
    final, expected = train(model, records, thinking=mode), stock_prompt(model, **arguments)
    setups = [Chat(ChatOptions(adapter=final))._setup, _open_models(ServeOptions(adapter=final))["run"]]
    for setup in setups:
        assert setup.prompt(build.conversation("q"), 1)[0].input_ids.tolist() == expected
    assert glmtune.export(adapter=final, output=tmp_path / "export")["same_prompt_ids"]
    assert stock_prompt(tmp_path / "export") == expected
    for switch in (True, False):
        wanted = arguments | {"enable_thinking": switch}
        assert stock_prompt(tmp_path / "export", enable_thinking=switch) == stock_prompt(model, **wanted)


def test_the_option_wins_over_the_training_and_an_unmerged_export_says_what_to_pass(template_model, train, tmp_path):
    model = template_model("Qwen3")
    final = train(model, [PLAIN])
    setup = Chat(ChatOptions(adapter=final, thinking="on"))._setup
    assert setup.prompt(build.conversation("q"), 1)[0].input_ids.tolist() == stock_prompt(model)
    [difference] = glmtune.export(adapter=final, merge=False, output=tmp_path / "export")["differences"]
    assert "enable_thinking=False" in difference


def test_resuming_in_another_mode_is_refused(template_model, train):
    train(template_model("Qwen3"), [PLAIN])
    with pytest.raises(glmtune.InputError, match=r"--thinking .* was 'auto', and is now 'on'"):
        train(template_model("Qwen3"), [PLAIN], thinking="on")


@pytest.mark.parametrize(
    ("template", "generated", "stopped", "row"),
    [
        ("Qwen3", "<think>\nOther words.\n</think>\n\nSo.", True, ("So.", "Other words.")),
        ("Qwen3-Thinking-2507", "Other words.\n</think>\n\nSo.", True, ("So.", "Other words.")),
        ("Ministral-3-Reasoning", "[THINK]Other words.[/THINK]So.", True, ("So.", "Other words.")),
        ("Qwen2.5", "<think>Other words.</think>So.", True, ("So.", "Other words.")),
        ("Qwen3-Thinking-2507", "So.", False, ("", "So.")),
        ("Qwen3-Thinking-2507", "So.", True, ("So.", None)),
    ],
)
def test_metrics_score_the_answer(template_model, template, generated, stopped, row, tmp_path, monkeypatch, caplog):
    model = template_model(template)
    ids = transformers.AutoTokenizer.from_pretrained(model).encode(generated, add_special_tokens=False)
    monkeypatch.setattr("glmtune.generation.decoding.generate", lambda *_: [Reply(ids, stopped)])
    data = tiny.write_jsonl(tmp_path / "d.jsonl", [{"prompt": "q", "response": "<think>\nHmm.\n</think>\n\nSo."}])
    metrics = glmtune.evaluate(model=model, data=data, predictions=tmp_path / "p.jsonl")["metrics"]
    [written] = tiny.read_jsonl(tmp_path / "p.jsonl")
    assert (written["prediction"], written.get("reasoning"), written["reference"]) == (*row, "So.")
    assert metrics["exact_match"] == (row[0] == "So.")
    assert ("cut off while reasoning" in caplog.text) == (not stopped)


def check_export_gives_the_trained_prompts(final, record, tmp_path, **options):
    """This holds for either form of the client's tools, and after training on the export."""
    data = tiny.write_jsonl(tmp_path / "d.jsonl", [record])
    rows = glmtune.inspect(adapter=final, data=data)["rows"]
    assert glmtune.export(adapter=final, output=tmp_path / "export", **options)["same_prompt_ids"]
    ids, learnt = rows[-1]["input_ids"], [target != -100 for target in rows[-1]["target_ids"]]
    last_reply = max(at for at in range(1, len(ids)) if learnt[at] and not learnt[at - 1])
    for tools in (TOOLS, [tool["function"] for tool in TOOLS]):
        assert stock_prompt(tmp_path / "export", record["messages"][:-1], tools=tools) == ids[: last_reply + 1]
    return rows, glmtune.inspect(model=tmp_path / "export", data=data)["rows"]


@pytest.mark.parametrize("form", ["bare", "typed"])
@pytest.mark.parametrize(
    "template",
    [tiny.CHATML, tiny.CHATML.replace("in messages", "in messages if m.role != 'system'")],
    ids=["system", "none"],
)
def test_hermes_tags_are_built_into_the_export(train, template, form, tmp_path):
    model = tiny.write_causal(tmp_path / "model", "llama", tiny.byte_tokenizer(template), max_position_embeddings=2048)
    messages = [user("q"), reply("Wait.", FERRY, OVEN), result(0, "a"), result(1, "b"), user("r"), reply("So.")]
    record = {"messages": messages, "tools": TOOLS if form == "typed" else [tool["function"] for tool in TOOLS]}
    rows, again = check_export_gives_the_trained_prompts(
        train(model, [record], prompt_prefix="Say: "), record, tmp_path
    )
    assert again == rows


def test_bare_tools_are_wrapped_by_the_export_as_in_training(template_model, train, tmp_path):
    messages = [user("q"), reply("", FERRY), result(0, "a"), reply("So.")]
    record = {"messages": messages, "tools": [tool["function"] for tool in TOOLS]}
    final = train(template_model("Qwen2.5"), [record, {"messages": messages}])
    rows, again = check_export_gives_the_trained_prompts(final, record, tmp_path)
    assert again == rows


@pytest.mark.parametrize("family", ["glm-4-9b", "chatglm3-6b"])
def test_glms_export_takes_openais_tools(train, shared, family, tmp_path):
    record = {"messages": [user("q"), reply("Wait.", FERRY), result(0, "a"), reply("So.")], "tools": TOOLS}
    final = train(shared / "reference" / family / "model", [record], max_length=1024)
    rows, again = check_export_gives_the_trained_prompts(final, record, tmp_path)
    assert again[-1]["input_ids"] == rows[-1]["input_ids"]


def test_the_check_notices_an_export_without_the_tools_or_the_mode(template_model, train, tmp_path, monkeypatch):
    monkeypatch.setattr("glmtune.commands.export.write_chat_template", lambda *_: None)
    final = train(template_model("Phi-3.5"), [{"messages": [user("q"), reply("", FERRY)], "tools": TOOLS}])
    exported = glmtune.export(adapter=final, output=tmp_path / "tools")
    assert exported["same_prompt_ids"] is False and exported["differences"][0].startswith("For tools, ")
    final = train(template_model("Qwen3"), [PLAIN], overwrite=True)
    assert glmtune.export(adapter=final, output=tmp_path / "mode")["same_prompt_ids"] is False
    assert json.loads((final / "glmtune.json").read_text())["usage"]["thinks"] is False
