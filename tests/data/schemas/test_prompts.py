"""Records are read as prompts, with or without their replies, and keep their rows."""

import json

import pytest

from glmtune import InputError
from glmtune.builders.data.settings import read_settings
from glmtune.core.chat.columns import PromptColumns, TrainedColumns
from glmtune.core.config.options import PredictOptions
from glmtune.data.formats.records import DataFile, Record
from glmtune.data.schemas.prompts import PromptReader

from support.data.workbooks import workbook

USER, REPLY = {"role": "user", "content": "q"}, {"role": "assistant", "content": "SECRET"}
EARLIER = [{"role": "user", "content": "p"}, {"role": "assistant", "content": "r"}]
CALL = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"x": "SECRET"}}]}
TICKETS = TrainedColumns(prompt_column=("body",), response_column="team")


def reader(trained=None, **options):
    return PromptReader(read_settings(PredictOptions(data="unused", **options), trained))


def texts(record):
    return [message.content for message in record.conversation.messages] if record.conversation else record.problem


def read_fields(*records, **settings):
    numbered = [Record(f"data:{number}", fields) for number, fields in enumerate(records, 1)]
    return list(reader(**settings).read_records(numbered, "data"))


def read_file(path, content, **settings):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(reader(**settings).read_file(DataFile(path.name, path)))


@pytest.mark.parametrize(
    ("prompt", "reply", "expected"),
    [
        ({"instruction": "i", "input": "q"}, {"output": "SECRET"}, ["i\nq"]),
        ({"context": "c", "question": "q", "source": "wiki"}, {"answer": "SECRET"}, ["c\nq"]),
        ({"prompt": "q", "history": [["p", "r"]], "system": "s"}, {"response": "SECRET"}, ["s", "p", "r", "q"]),
        ({"问题": "q", "编号": "1"}, {"答案": "SECRET", "reasoning": "SECRET"}, ["q"]),
        ({"content": "q"}, {"summary": None}, ["q"]),
        ({"context": "q"}, {"target": ""}, ["q"]),
        ({"text": "q", "source": "wiki"}, {"label": "SECRET"}, ["q"]),
        ({"prompt": [*EARLIER, USER]}, {"completion": [CALL, {"role": "tool", "content": "SECRET"}, REPLY]}, [*"prq"]),
        ({"prompt": json.dumps([*EARLIER, USER])}, {"completion": json.dumps([REPLY])}, [*"prq"]),
        ({"prompt": "q"}, {"chosen": "SECRET", "rejected": "SECRET"}, ["q"]),
        ({"messages": [*EARLIER, USER]}, {"messages": [*EARLIER, USER, REPLY, CALL], "thinking": "SECRET"}, [*"prq"]),
        ({"messages": [USER]}, {"messages": [USER, {"role": "assistant", "content": None}]}, ["q"]),
        ({"conversations": [{"human": "q"}]}, {"conversations": [{"human": "q", "gpt": "SECRET"}]}, ["q"]),
    ],
)
def test_a_prompt_is_the_same_with_and_without_its_reply(prompt, reply, expected):
    [bare], [answered] = read_fields(prompt), read_fields(prompt | reply)
    assert texts(bare) == expected
    assert answered.conversation == bare.conversation
    assert answered.row == prompt | reply


def test_the_trained_columns_come_first_and_options_win():
    record = {"body": "b", "question": "q", "answer": "a", "title": "t"}
    assert texts(*read_fields(record, trained=TICKETS)) == ["b"]
    assert texts(*read_fields(record, trained=TICKETS, prompt_column=["title", "body"])) == ["t\nb"]
    assert texts(*read_fields({"messages": [USER]}, trained=TICKETS)) == ["q"]
    detected = TrainedColumns(layouts=[PromptColumns(prompt=["content"], response="summary")])
    assert texts(*read_fields({"question": "q", "content": "c"}, trained=detected)) == ["c"]
    with pytest.raises(InputError, match="no column 'body', which was the prompt in training"):
        read_fields({"note": "n"}, trained=TICKETS)
    with pytest.raises(InputError, match="no column 'titel'"):
        read_fields(record, trained=TICKETS, prompt_column="titel")


def test_a_reply_is_never_taken_for_the_prompt():
    trained = TrainedColumns(prompt_column=("body",), response_column="question")
    with pytest.raises(InputError, match="no column 'body'"):
        read_fields({"question": "SECRET"}, trained=trained)
    trained = TrainedColumns(response_column="input")
    assert texts(*read_fields({"instruction": "i", "input": "SECRET"}, trained=trained)) == ["i"]


def test_a_missing_part_of_the_trained_prompt_is_warned_of():
    prompts = reader(
        TrainedColumns(layouts=[PromptColumns(prompt=["question"], response="answer", joined=["context"])])
    )
    list(prompts.read_records([Record("data:1", {"问题": "q"})], "data"))
    assert "also had 'context'" in prompts.notes.lines()[-1][1]


def test_a_record_without_a_prompt_keeps_its_row():
    records = [{"id": "0"}, {"question": "q", "source": "wiki"}, {"source": "wiki"}, {"question": None}]
    found = read_fields(*records, {"question": " "}, {"messages": [REPLY]}, {"prompt": "p"})
    assert [each.row for each in found[:4]] == records
    assert list(map(texts, found)) == [
        *("has no 'question' (it has 'id')", ["q"], "has no 'question' (it has 'source')"),
        *("'question' is null, not text", "an empty prompt", "an empty prompt", ["p"]),
    ]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "one.csv",
            'question\nquestion time, now\n""\ninput\n',
            [["question time, now"], "an empty prompt", ["input"]],
        ),
        ("title.csv", "问题\n\nid;问题\n1;a\n2;text\n", [["a"], ["text"]]),
        ("lines.txt", "a\nb\n", [["a"], ["b"]]),
        ("test.source", "a\nb\n", [["a"], ["b"]]),
        ("title.xlsx", workbook(notes=[["x", "y"]] * 9, new=[["Title"], ["question"], ["a"]]), [["a"]]),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_file_needs_no_reply_column(name, content, expected, tmp_path):
    assert list(map(texts, read_file(tmp_path / name, content))) == expected


def test_a_cell_is_not_taken_for_a_header(tmp_path):
    with pytest.raises(InputError, match="none of its columns, 'note', 'kind'"):
        read_file(tmp_path / "data.csv", "note,kind\na,praise\nb,question\nc,praise\n")


def test_a_converter_shapes_the_prompt_and_not_the_row(tmp_path):
    (tmp_path / "c.py").write_text("def f(r):\n    return [{'prompt': word} for word in r['words'].split()]\n")
    found = read_fields({"words": "a b"}, {"words": ""}, {"other": "x"}, converter=f"{tmp_path}/c.py:f")
    assert [each.row for each in found] == [{"words": "a b"}, {"words": "a b"}, {"words": ""}, {"other": "x"}]
    assert list(map(texts, found[:3])) == [["a"], ["b"], "the converter returned nothing"]
    assert "KeyError" in found[3].problem
