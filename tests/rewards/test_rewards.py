"""Each reward, and what happens to a function or to data that is wrong."""

import json
import sys
from fractions import Fraction

import pytest

import glmtune
from glmtune.builders.data.datasets import load_training_data
from glmtune.builders.setup import Setup
from glmtune.core.chat.conversation import Call, Conversation
from glmtune.core.chat.parsing.reply import ParsedReply
from glmtune.core.config.command_options import command_options
from glmtune.core.config.options import EvalOptions, PredictOptions, TrainOptions
from glmtune.rewards.built_in import final_number
from glmtune.rewards.records import Completion, Prompt
from glmtune.rewards.total import Rewards
from glmtune.rewards.user_reward import RewardError

from support import tiny
from support.data.real_templates import OVEN, TOOLS, reply, result, user

CALL = Call("add", '{"a": 1, "b": 2}')


def completion(text, answer=None, calls=(), line=1, **columns):
    wanted = ParsedReply(text=answer) if isinstance(answer, str) else answer
    prompt = Prompt(None, Conversation((), f"data:{line}"), "?", columns, wanted, "[]")
    return Completion(prompt, [1], True, text, ParsedReply("thinking of 99", text, calls))


def totals(rewards, completions, weights=()):
    return [score.total for score in Rewards(rewards, weights)(completions)]


def own_reward(tmp_path, source):
    (tmp_path / "mine.py").write_text(source)
    return f"{tmp_path / 'mine.py'}:mine"


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 + 4 = 7.", 7),
        ("It costs $1,250.50", Fraction(2501, 2)),
        ("10-3", 3),
        ("x = -.5", Fraction(-1, 2)),
        ("答案是-１２。", -12),
        ("so 5\n#### 18\nin 2 days", 18),
        (r"\boxed{-\frac{3}{4}} of 9", Fraction(-3, 4)),
        ("1,2,3 or 2/8", Fraction(1, 4)),
        ("1e3", 1000),
        (r"\boxed{1{,}234,\!567}", 1234567),
        (r"\frac{-1}{2}", Fraction(-1, 2)),
        ("#### **18** in 2 days", 18),
        ("#### 1. Add them\n3 + 4 = 7", 7),
        ("1/0", None),
        ("9" * 5000, None),
        ("none", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_final_number(text, number):
    assert final_number(text) == number


def test_the_built_in_rewards(tmp_path):
    replies = [completion(" 7\n", "7"), completion("It is 7.0", "#### 7"), completion("8", "7"), completion("7")]
    assert totals(["exact_match"], replies) == [1, 0, 0, None]
    assert totals(["number"], replies) == [1, 1, 0, None]
    assert totals([r"pattern=^\d$", "number"], replies, [0.5, 2]) == [2.5, 2, 0.5, 0.5]
    schema = {"properties": {"a": {"$ref": "#/$defs/n"}}, "required": ["a"], "$defs": {"n": {"type": "integer"}}}
    (file := tmp_path / "schema.json").write_text(json.dumps(schema))
    replies = [completion(text) for text in ('{"b": 0, "a": 1}', '{"a": "1"}', '{"a": NaN}', "[" * 9999)]
    assert totals([f"json={file}"], replies) == [1, 0, 0, 0]
    assert totals(["json"], replies) == [1, 1, 0, 0]
    wanted, calls = ParsedReply(calls=(CALL,)), [(Call("add", '{"b": 2, "a": 1}'),), (Call("add", "{}"),), ()]
    replies = [completion("", answer, each) for answer in (wanted, "No tool helps.") for each in calls]
    assert totals(["tool_call"], replies) == [1, 0, 0, 0, 0, 1]


def test_a_pattern_sees_the_reasoning_only_if_it_names_the_marker():
    replies = [completion("7")._replace(text="<think>99</think>7"), completion("7")]
    assert totals([r"pattern=^<think>.+</think>\d$"], replies) == [1, 0]
    assert totals(["pattern=99"], replies) == [0, 0]


def test_the_call_is_found_in_a_column_and_in_a_whole_tool_loop(template_model, tmp_path, caplog):
    call = {"name": "set_oven", "arguments": {"degrees": 187}}
    rows = [
        {"prompt": "q", "answer": call},
        {"prompt": "q", "ground_truth": json.dumps([{"type": "function", "function": call}])},
        {"prompt": [user("q")], "reward_model": {"ground_truth": [call]}},
        {"messages": [user("q"), reply("", OVEN), result(1, "hot"), reply("Done."), user("Thanks"), reply("Bye")]},
        {"prompt": "q", "answer": {"name": "Ada"}},
    ]

    def prompts(rows):
        data = tiny.write_jsonl(tmp_path / "rows.jsonl", [row | {"tools": TOOLS} for row in rows])
        options = TrainOptions(model=model, data=data, task="grpo", reward="tool_call")
        return load_training_data(options, Setup(options))[0].prompts

    model, made = template_model("Qwen2.5"), (Call("set_oven", '{"degrees": 187}'),)
    found = prompts(rows)
    assert len({each.example.input_ids.tobytes() for each in found}) == 1 and found[3].prompt[-1] == user("q")
    assert totals(["tool_call"], [completion("", calls=made)._replace(prompt=each) for each in found]) == [
        1,
        1,
        1,
        1,
        0,
    ]
    assert "rewards only not calling" not in caplog.text
    [asked_later] = prompts([{"messages": rows[3]["messages"][:-1], "answer": "Bye"}])
    assert asked_later.prompt[-1] == user("Thanks")
    assert "rewards only not calling" in caplog.text


@pytest.mark.parametrize("schema", [{"type": "whole"}, {"items": {"$ref": "other.json"}}])
def test_a_schema_that_cannot_be_used_is_refused(tmp_path, schema):
    (file := tmp_path / "schema.json").write_text(json.dumps(schema))
    with pytest.raises(glmtune.InputError, match="the schema cannot be used"):
        Rewards([f"json={file}"], ())


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("[0, float('nan')]", "returned nan for data:2, whose completion is 'b'"),
        ("[0, '1']", "returned '1' for data:2"),
        ("columns['completion_ids']", "a parameter called completion_ids"),
        ("[1]", "returned 1 rewards for 2 completions, those of data:1, data:2"),
        ("0.5", "returned 0.5 for data:1, data:2"),
        ("[1 / (text == 'a') for text in completions]", r"(?s)failed on data:2:.*line 2, in mine.*ZeroDivisionError"),
    ],
)
def test_a_wrong_result_names_its_record(tmp_path, result, message):
    reward = own_reward(tmp_path, f"def mine(completions, **columns):\n    return {result}")
    with pytest.raises(RewardError, match=message):
        totals([reward], [completion("a"), completion("b", line=2)])


def test_a_function_may_be_async_and_return_an_array(tmp_path):
    reward = own_reward(tmp_path, "import numpy\nasync def mine(completions): return numpy.array([[True], [False]])")
    assert totals([reward], [completion("a"), completion("b")]) == [1, 0]


JUDGE = """
import asyncio

class Judge:
    limit = asyncio.Semaphore(1)

    async def ask(self, text):
        async with self.limit:
            return await asyncio.sleep(0, len(text))

    async def __call__(self, completions):
        return map(float, await asyncio.gather(*map(self.ask, completions)))

mine = Judge()
"""


def test_an_async_object_keeps_its_event_loop_from_step_to_step(tmp_path):
    rewards = Rewards([own_reward(tmp_path, JUDGE)], ())
    for _ in range(2):
        assert [score.total for score in rewards([completion("a"), completion("bc")])] == [1, 2]


def test_a_function_from_a_module_beside_the_file_has_its_traceback(tmp_path):
    source = "def mine(completions):\n    for each in completions:\n        yield len(each[0]['content'])"
    (tmp_path / "rewards_for_trl.py").write_text(source)
    with pytest.raises(RewardError, match=r"(?s)last\):\n[^\n]*rewards_for_trl.py., line 3.*Each completion is text"):
        totals([own_reward(tmp_path, "from rewards_for_trl import mine")], [completion("a")])
    assert str(tmp_path) not in sys.path


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": None}, "needs a --reward"),
        ({"reward": "exact"}, "exact_match is the closest"),
        ({"reward": "pattern=("}, "no valid regular expression"),
        ({"reward": "exact_match"}, "needs an answer, and no record .* The columns are prompt, topics"),
        ({"reward": "number", "data": [{"prompt": "a", "answer": 1}, {"prompt": "b"}]}, "no --reward applies"),
        ({"reward": "tool_call"}, "needs tools and a reply"),
        ({"reward": "def mine(completions, topic): ..."}, "Did you mean topics"),
        ({"reward": "def mine(text): ..."}, "no parameter called completions"),
        ({"reward_weights": [1, 2]}, "2 weights for 1 --reward"),
        ({"group_size": 1}, "give 2 or more"),
        ({"temperature": 0}, "makes all replies equal"),
        ({"max_length": 5}, "(?s)has no prompts.*what cannot be cut is over the 5 tokens"),
        ({"task": "sft"}, "is for --task grpo"),
        ({"max_length": 25, "overflow": "error", "data": [{"prompt": "z" * 30}]}, "longer than the 25 tokens"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_refused_before_loading(llama, tmp_path, monkeypatch, options, message):
    monkeypatch.setattr("glmtune.methods.tuned.TunedModel.load", None)
    if str(options.get("reward")).startswith("def"):
        options = {"reward": own_reward(tmp_path, options["reward"])}
    usual = {"task": "grpo", "reward": "json", "data": [{"prompt": "Say something.", "topics": "x"}]}
    with pytest.raises(glmtune.InputError, match=message):
        glmtune.train(model=llama, output=tmp_path / "run", **usual | options)
    assert not (tmp_path / "run" / "run.yaml").exists()


def test_equal_rewards_and_cut_replies_are_warned_of(llama, data, tmp_path, caplog):
    glmtune.train(model=llama, data=data, task="grpo", reward="json", max_new_tokens=1, max_steps=1, output=tmp_path)
    assert "In 8 of the last 8 groups all replies have equal rewards, so nothing is being learnt" in caplog.text
    assert "cut off at --max-new-tokens 1" in caplog.text


def test_the_largest_rewards_overflow_no_figure(llama, data, tmp_path):
    reward = own_reward(tmp_path, "def mine(completions): return [1e308, -1e308] * (len(completions) // 2)")
    job = {"model": llama, "data": data, "task": "grpo", "reward": reward, "group_size": 2, "max_new_tokens": 1}
    assert glmtune.train(**job, max_steps=1, output=tmp_path / "run")["reward"] == 0


def test_answers_are_found_in_any_layout(llama, tmp_path):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": CALL.arguments}}]}
    rows = [
        {"instruction": "a", "output": "1"},
        tiny.chat_record("b", "2"),
        {"problem": "c", "solution": "Think.", "answer": 3},
        {"messages": [{"role": "user", "content": "d"}], "ground_truth": "4"},
        {"messages": [{"role": "user", "content": "e"}, call], "tools": [{"name": "add"}]},
    ]
    file = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    options = TrainOptions(model=llama, data=file, task="grpo", reward="exact_match")
    prompts = load_training_data(options, Setup(options))[0].prompts
    assert [each.answer.text for each in prompts] == ["1", "2", "3", "4", ""]
    assert prompts[4].answer.calls == (CALL,) and prompts[4].tools


def test_inspect_shows_mixed_held_out_and_cut_prompts(llama, tmp_path):
    files = [
        tiny.write_jsonl(tmp_path / f"{word}.jsonl", [{"prompt": word * size} for size in (1, 2, 3, 99)])
        for word in "ab"
    ]
    common = {"model": llama, "data": files, "task": "grpo", "max_length": 40}
    result = glmtune.inspect(**common, eval_size=2, overflow="skip")
    assert (result["examples"], result["eval_examples"], result["skipped"], result["target_tokens"]) == (4, 2, 2, 0)
    result = glmtune.inspect(**common, data_weights=[3, 1], step=2)
    assert result["truncated"] == 2 and max(len(row["input_ids"]) for row in result["rows"]) <= 40
    assert sum("a.jsonl" in row["record"] for row in result["rows"]) == 6


def test_a_reward_runs_only_when_the_user_names_it(llama, data, tmp_path):
    reward = own_reward(tmp_path, "def mine(completions): return [1] * len(completions)")
    (config := tmp_path / "train.yaml").write_text(f"model: {llama}\ndata: {data}\noutput: {tmp_path / 'run'}\n")
    glmtune.train(config, task="grpo", reward=reward, max_new_tokens=1, max_steps=1, temperature=0.5)
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    for arguments in ({"config": config}, {"adapter": tmp_path / "run" / "final", "data": data, "task": "grpo"}):
        with pytest.raises(glmtune.InputError, match="needs a --reward"):
            glmtune.evaluate(**arguments)
    assert not (tmp_path / "ran").exists()
    later = command_options(PredictOptions, tmp_path / "run" / "run.yaml", {"data": data})
    assert (later.temperature, later.max_new_tokens) == (0, 1)


def test_decoding_keys_in_a_supervised_file_are_still_for_other_commands(tmp_path):
    (config := tmp_path / "train.yaml").write_text("model: m\ndata: d\nepochs: 1\ntemperature: 0.7\n")
    assert command_options(TrainOptions, config, {}).temperature is None
    assert command_options(EvalOptions, config, {}).temperature == 0.7
