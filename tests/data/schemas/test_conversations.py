"""Reading records into conversations, and refusing or skipping bad ones."""

import json

import pytest

from glmtune import InputError

from support import tiny
from support.data.reading import Reader

ROWS = [{"prompt": "你好\u2028a", "response": "b\nc"}, {"prompt": "d", "response": "e"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
GOOD = LINES[1]


@pytest.fixture
def read(tmp_path):
    return Reader(tmp_path)


@pytest.mark.parametrize(
    ("record", "options", "expected"),
    [
        ({"instruction": "a", "input": "b", "output": "c"}, {}, ["u:a\nb", "a*c"]),
        ({"instruction": "a", "input": "", "output": "c", "system": "s"}, {}, ["s:s", "u:a", "a*c"]),
        ({"instruction": "a", "input": None, "output": "c"}, {}, ["u:a", "a*c"]),
        ({"prompt": "c", "response": "d", "history": [["a", "b"]]}, {}, ["u:a", "a:b", "u:c", "a*d"]),
        ({"content": "a", "summary": "b"}, {}, ["u:a", "a*b"]),
        ({"context": "a", "target": "b"}, {}, ["u:a", "a*b"]),
        (tiny.chat_record("a", "b", "c", "d", "e", system="s"), {}, ["s:s", "u:a", "a*b", "u:c", "a*d"]),
        (
            {"问": "a", "表": "t", "答": "b"},
            {"prompt_column": ["表", "问"], "response_column": "答"},
            ["u:t\na", "a*b"],
        ),
        ({"prompt": "c", "response": "d", "h": [["a", "b"]]}, {"history_column": "h"}, ["u:a", "a:b", "u:c", "a*d"]),
        ({"question": "a", "context": "t", "answer": "b"}, {}, ["u:t\na", "a*b"]),
        ({"问题": "a", "答案": "b"}, {}, ["u:a", "a*b"]),
        ({"Prompt ": "a", "RESPONSE": "b"}, {}, ["u:a", "a*b"]),
        ({"Prompt": "x", "prompt": "a", "response": "b"}, {}, ["u:a", "a*b"]),
        ({"prompt": "c", "response": "d", "history": "[['a', 'b']]"}, {}, ["u:a", "a:b", "u:c", "a*d"]),
        ({"paragraph": [{"q": "a", "a": ["b", "c"]}, {"q": "d", "a": "e"}]}, {}, ["u:a", "a*b\nc", "u:d", "a*e"]),
        (
            {"system": "s", "conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": ["b", "c"]}]},
            {},
            ["s:s", "u:a", "a*b\nc"],
        ),
        ({"text": "a", "id": 1}, {}, "a"),
        ({"text": "a", "label": "b"}, {"task": "pretrain"}, "a"),
        ({"text": "a", "body": "b"}, {"text_column": "body"}, "b"),
        ({"prompt": "a", "response": "b", "better": "c"}, {"response_column": "better"}, ["u:a", "a*c"]),
    ],
)
def test_layouts(read, record, options, expected):
    assert read([record], **options) == [expected]


def test_openai_text_parts_and_weights(read):
    record = tiny.chat_record([{"type": "text", "text": "a"}], "b", "c", "d")
    record["messages"][1]["weight"] = 0
    assert read([record]) == [["u:a", "a:b", "u:c", "a*d"]]


def test_unused_columns_and_message_fields_are_announced(read):
    record = tiny.chat_record("a", "b") | {"id": 1}
    record["messages"][1]["loss_mask"] = 0
    read([record])
    assert "not used: id, messages.loss_mask" in read.notes


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "a", "response": "b', "not valid JSON"),
        ('"text"', "not a JSON object"),
        ('{"prompt": "a"}', "has no 'response'"),
        ('{"prompt": "a", "response": null}', "'response' is null"),
        ('{"prompt": "a", "response": NaN}', "'response' is null"),
        ('{"text": {"a": 1}}', "'text' is an object"),
        ('{"prompt": "a", "response": "b", "response": "c"}', "'response' twice"),
        ('{"prompt": "a", "response": "\\ud83d"}', "half of a character"),
        ('{"prompt": "a", "response": "b", "history": [["a"]]}', "pairs"),
        ('{"prompt": "a", "response": "b", "tools": "[{"}', "tools is not valid JSON"),
        ('{"messages": [{"role": "robot", "content": "a"}]}', "role 'robot'"),
        ('{"messages": [{"role": "assistant", "tool_calls": [1]}]}', "calls a tool without naming it"),
        ('{"messages": [{"role": "assistant", "function_call": {"name": "f", "arguments": "{"}}]}', "not valid JSON"),
        ('{"conversations": [{"from": "function_call", "value": "[]"}]}', "without naming"),
        ('{"paragraph": [{"q": "a"}]}', "turn 1's 'a' is null"),
        ('{"question": null, "context": "a", "answer": "b"}', "'question' is null"),
        ("// a remark", "JSON has no comments"),
        ('{"prompt": "a", "response": "b", "x": ' + "[" * 65 + "]" * 65 + "}", "limit is 64 levels"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_record_is_named_or_skipped(read, line, cause):
    content = f"{GOOD}\n{line}\n{GOOD}"
    with pytest.raises(InputError, match=f"(?s)d.json:2: .*{cause}.*--skip-bad-records"):
        read(content)
    assert len(read(content, skip_bad_records=True)) == 2
    assert read.report.skipped_count == 1


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "no records"),
        ("[]", {}, "no records"),
        (json.dumps(ROWS, indent=2)[:-2], {}, r"d.json:9: not valid JSON"),
        (f"[{GOOD},\n", {}, "d.json:1: not valid JSON"),
        (f"[{GOOD}\n{GOOD}]", {}, "d.json:2: not valid JSON"),
        ("a,b\n1,2", {}, "d.json:1: not valid JSON"),
        ([{"x": "a", "y": "b"}], {}, "(?s)'x', 'y'.*--prompt-column"),
        ([{"question": "a"}], {"prompt_column": "qestion"}, "Did you mean 'question'"),
        ([{"prompt": "a", "chosen": "b", "rejected": "c"}], {}, "preference data"),
        ([tiny.chat_record("a", "b") | {"label": False}], {}, "preference data"),
        ([{"prompt": "a", "completion": "b", "label": True}], {}, "preference data"),
        ([{"text": "a", "sentiment": "good"}], {}, "(?s)'text', 'sentiment'.*--text-column"),
        ([{"prompt": "a", "response": "b"}], {"task": "pretrain"}, "(?s)'prompt', 'response'.*--text-column"),
        (f"[\n{GOOD[:-1]},}}]", {}, "d.json:2: .*a comma after the last item"),
    ],
)
def test_a_bad_file_is_refused(read, content, options, message):
    with pytest.raises(InputError, match=message):
        read(content, skip_bad_records=True, **options)


def test_records_with_no_reply_are_counted(read):
    assert len(read([tiny.chat_record("a"), tiny.chat_record("a", " "), tiny.chat_record("a", "b")])) == 1
    assert read.report.skipped_count == 2
