"""The layouts of preference data, and data that is given to the wrong task."""

import json

import pytest

from glmtune import InputError
from glmtune.builders.data.settings import read_settings
from glmtune.core.chat.columns import TrainedColumns
from glmtune.core.config.options import PredictOptions
from glmtune.data.formats.records import Record
from glmtune.data.schemas.prompts import PromptReader

from support.data.reading import Reader, table
from support.data.real_templates import FERRY, TOOLS, reply, result, user
from support.data.workbooks import workbook

ASKED = [user("p"), reply("r"), user("q")]
GOOD, BAD = reply("good"), reply("bad")
SHAREGPT = [{"from": "human", "value": "p"}, {"from": "gpt", "value": "r"}, {"from": "human", "value": "q"}]
TRANSCRIPT = "\n\nHuman: p\n\nAssistant: r\n\nHuman: q\n\nAssistant:"
TEXTS, LISTS = {"chosen": "good", "rejected": "bad"}, {"chosen": [GOOD], "rejected": [BAD]}
WHOLE = {"chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]}
SYSTEM = {"role": "system", "content": "s"}
TURNS = ["u:p", "a:r", "u:q"]
PAIRS = [
    ({"prompt": "q", **TEXTS}, ["u:q"]),
    ({"instruction": "i", "input": "q", **TEXTS}, ["u:i\nq"]),
    ({"instruction": "q", "input": "", "output": ["good", "bad"], "history": [["p", "r"]]}, TURNS),
    ({"conversations": SHAREGPT, "chosen": {"from": "gpt", "value": "good"}, "rejected": BAD}, TURNS),
    ({"prompt": ASKED, **LISTS}, TURNS),
    ({"prompt": "q", **LISTS}, ["u:q"]),
    ({"prompt": ASKED, "chosen": "good", "rejected": [*ASKED, BAD]}, TURNS),
    (WHOLE, TURNS),
    ({"system": "s", **{side: [SYSTEM, *turns] for side, turns in WHOLE.items()}}, ["s:s", *TURNS]),
    ({"prompt": "p", "prompt_id": "7", **WHOLE, "messages": WHOLE["chosen"], "score_chosen": 8.5}, TURNS),
    ({"prompt": "q", **WHOLE}, TURNS),
    ({"chosen": TRANSCRIPT + " good", "rejected": TRANSCRIPT + " bad"}, TURNS),
    ({"source": "base", "chosen": TRANSCRIPT + " good", "rejected": TRANSCRIPT + " bad"}, TURNS),
    ({"prompt": TRANSCRIPT, **TEXTS}, TURNS),
    ({"chosen": "It is good", "rejected": "It is bad", "id": "a"}, ["u:It is"]),
    ({"input": {"messages": ASKED, "tools": []}, "preferred_output": [GOOD], "non_preferred_output": [BAD]}, TURNS),
    ({"messages": [*ASKED, GOOD], "rejected_response": "bad"}, TURNS),
    ({"messages": [*ASKED, GOOD], "rejected_messages": [*ASKED, BAD]}, TURNS),
    ({"messages": [*ASKED, GOOD], **TEXTS}, TURNS),
    ({"query": "q", "response": "good", "rejected_response": "bad"}, ["u:q"]),
    (
        {
            "system": "s",
            "history": [["p", "r"]],
            "question": "q",
            "response_chosen": "good",
            "response_rejected": "bad",
        },
        ["s:s", *TURNS],
    ),
    ({"问题": "q", "好的回答": "good", "差的回答": "bad"}, ["u:q"]),
    ({"Prompt ": "q", "Chosen Response": "good", "REJECTED response": "bad"}, ["u:q"]),
]


@pytest.fixture
def read(tmp_path):
    return Reader(tmp_path)


def pair(prompt):
    return [[*prompt, "a*good", True], [*prompt, "a*bad", False]]


def prompts(record, trained=None):
    reader = PromptReader(read_settings(PredictOptions(data="unused"), trained))
    [found] = reader.read_records([Record("data:1", record)], "data")
    return [f"{each.role[0]}:{each.content}" for each in found.conversation.messages]


@pytest.mark.parametrize(("record", "prompt"), PAIRS)
def test_a_pair_reads_alike_from_json_and_a_table_and_as_a_prompt(read, record, prompt):
    assert read([record], task="dpo") == [pair(prompt)]
    assert not read.warnings
    cells = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
    assert read(table([["Ratings"], list(record), cells]), "d.csv", task="orpo") == [pair(prompt)]
    assert read([record], task="kto") == [pair(prompt)]
    assert "A pair is read as a desirable and an undesirable example" in read.notes
    assert prompts(record) == prompt


@pytest.mark.parametrize(
    ("chosen", "rejected", "expected"),
    [
        ("It is blue", "It is black", ("It is", "blue", "black")),
        ("天空是蓝的", "天空是绿的", ("天空是", "蓝的", "绿的")),
    ],
)
def test_an_implicit_prompt_ends_between_words(read, chosen, rejected, expected):
    [[one, other]] = read([{"chosen": chosen, "rejected": rejected}], task="dpo")
    assert (one[0][2:], one[1][2:], other[1][2:]) == expected


def test_a_dialogue_that_was_asked_for_is_a_reply(read):
    one, other = "Human: a\n\nAssistant: b", "Human: a\n\nAssistant: c"
    [sides] = read([{"prompt": "Write a play", "chosen": one, "rejected": other}], task="dpo")
    assert sides == [["u:Write a play", f"a*{one}", True], ["u:Write a play", f"a*{other}", False]]


def test_a_reply_may_call_tools_and_go_on(read):
    record = {"input": {"messages": [user("q")], "tools": TOOLS}, "non_preferred_output": [BAD]}
    [[chosen, _]] = read([record | {"preferred_output": [reply("", FERRY), result(0, "9"), GOOD]}], task="dpo")
    assert [each[:2] for each in chosen[:-1]] == ["s:", "u:", "a*", "o:", "a*"]
    assert all("next_ferry" in side.messages[0].tools for side in read.found[0].conversations)


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [*ASKED, GOOD], "label": False},
        {"conversations": [*SHAREGPT, {"from": "gpt", "value": "good"}], "kto_tag": "false"},
        {"instruction": "q", "output": "good", "history": [["p", "r"]], "kto_tag": False},
        {"prompt": ASKED, "completion": [GOOD], "label": 0},
        {"prompt": TRANSCRIPT, "completion": "good", "label": -1},
    ],
)
def test_a_label_is_of_the_last_reply_alone(read, record):
    assert read([record], task="kto") == [[[*TURNS, "a*good", False]]]


def test_labels_as_spreadsheets_save_them(read):
    yes, no = ["TRUE", "1", "1.0", " Yes", "是", "WAHR", "１"], ["FALSE", "0", "no", "否", "FAUX"]
    rows = [["问题", "回答", "标签"], *(["q", "r", label] for label in yes + no)]
    assert [each[0][-1] for each in read(table(rows), "d.csv", task="kto")] == [True] * len(yes) + [False] * len(no)
    book = workbook(Sheet=[["ask", "say", "ok"], ["q", "r", True], ["q", "r", False], ["q", "r", 1]])
    found = read(book, "d.xlsx", task="kto", prompt_column="ask", response_column="say", label_column="ok")
    assert [each[0][-1] for each in found] == [True, False, True]


def test_named_columns_are_read_and_remembered(read):
    record, named = {"ask": "q", "A": "bad", "B": "good"}, {"chosen_column": "B", "rejected_column": "A"}
    assert read([record], task="dpo", prompt_column="ask", **named) == [pair(["u:q"])]
    assert prompts(record, TrainedColumns(prompt_column=("ask",), **named)) == ["u:q"]
    assert read([{"prompt": "q", "output": "good", "A": "bad"}], task="dpo", rejected_column="A") == [pair(["u:q"])]
    with pytest.raises(InputError, match=r"no column 'rejectd'(.|\n)*Did you mean 'rejected'"):
        read([{"prompt": "q", **TEXTS}], task="dpo", rejected_column="rejectd")


@pytest.mark.parametrize(
    ("task", "record", "cause"),
    [
        ("dpo", {"prompt": "q", "chosen": "good"}, "has no 'rejected'"),
        ("dpo", {"prompt": "q", "chosen": "good", "rejected": None}, "'rejected' is null"),
        ("dpo", {"chosen": "It is good", "rejected": "It is bad"}, "has no 'prompt'"),
        ("dpo", {"prompt": None, "chosen": "It is good", "rejected": "It is bad"}, "'prompt' is null"),
        ("dpo", {"chosen": [user("p"), GOOD], "rejected": [user("q"), BAD]}, "different prompts"),
        ("dpo", {"prompt": "p", "chosen": "good", "rejected": [user("q"), BAD]}, "another prompt"),
        ("dpo", {"prompt": [user("p"), reply("r")], **TEXTS}, "ends with a reply"),
        ("dpo", {"prompt": [{"content": "q"}], **LISTS}, "'prompt' has a message whose role"),
        ("kto", {"prompt": ASKED, "completion": [{"role": "llm", "content": "r"}], "label": 1}, "whose role"),
        ("dpo", {"prompt": [SYSTEM], **TEXTS}, "no question"),
        ("dpo", {"prompt": "q", "output": ["a", "b", "c"]}, "lists 3 replies"),
        ("dpo", {"prompt": "q", "chosen": "good", "rejected": ["a", "b"]}, "'rejected' lists 2 replies"),
        ("dpo", {"messages": [user("q"), GOOD], "rejected_response": ["a", "b"]}, "lists 2 replies"),
        ("kto", {"prompt": "q", "completion": "r", "label": 4}, "'label' is '4', not true or false"),
        ("kto", {"prompt": "q", "completion": "r", "label": None}, "'label' is empty"),
    ],
)
def test_a_bad_record_is_named_with_its_cause(read, task, record, cause):
    records = [{"prompt": "q", **TEXTS}, record]
    with pytest.raises(InputError, match=rf"d.json:2: .*({cause})"):
        read(records, task=task)
    assert read(records, task=task, skip_bad_records=True) == [pair(["u:q"])]


def test_an_unknown_prompt_column_is_not_taken_for_an_implicit_prompt(read):
    with pytest.raises(InputError, match=r"'ask'.*--prompt-column"):
        read([{"ask": "q", "chosen": "It is good", "rejected": "It is bad"}], task="dpo")


def test_equal_and_empty_replies_are_counted_and_skipped(read):
    sides = [("a", "a"), ([*ASKED, GOOD], [*ASKED, GOOD]), ("a", " "), ([], "a"), ([*ASKED, GOOD], ASKED)]
    assert read([{"prompt": "q", "chosen": one, "rejected": other} for one, other in sides], task="dpo") == []
    counts = {cause: len(places) for cause, places in read.report.skipped.items()}
    assert counts == {"its replies are equal": 2, "no reply, or an empty one": 3}


@pytest.mark.parametrize(
    ("task", "record", "advice"),
    [
        ("sft", {"prompt": "q", **TEXTS}, "--task dpo.*--response-column 'chosen'"),
        ("sft", WHOLE, "--task dpo"),
        ("sft", {"问题": "q", "好回答": "a", "差回答": "b"}, "--task dpo"),
        ("distill", {"prompt": "q", **TEXTS}, "--task dpo"),
        ("sft", {"prompt": "q", "completion": "r", "label": True}, "--task kto"),
        ("simpo", {"messages": [user("q"), GOOD], "label": True}, "--task kto"),
        ("dpo", {"instruction": "q", "output": "r"}, "--task sft.*--chosen-column"),
        ("kto", {"messages": [user("q"), GOOD]}, "--task sft.*--label-column"),
        ("dpo", {"question": "q", "answer": "a", "rejected": "b"}, "(?s)no 'chosen'.*--chosen-column"),
        ("dpo", {"text": "a"}, "--task pretrain"),
        ("dpo", {"x": "q", "y": "a", "z": "b"}, "--chosen-column and --rejected-column"),
    ],
)
def test_data_for_another_task_names_that_task(read, task, record, advice):
    with pytest.raises(InputError, match=advice):
        read([record], task=task)
    cells = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
    with pytest.raises(InputError, match=advice):
        read(table([list(record), cells]), "d.csv", task=task)


def test_what_supervised_training_can_read_is_read_with_a_warning(read):
    assert read([{"prompt": "q", **TEXTS}], response_column="chosen") == [["u:q", "a*good"]]
    assert read([{"messages": [user("q"), GOOD], "rejected_response": "bad"}]) == [["u:q", "a*good"]]
    assert "--task dpo" in read.warnings
    assert read([{"prompt": "q", "completion": "good", "label": 0}]) == [["u:q", "a*good"]]
    assert "--task kto" in read.warnings
    lists = [{"prompt": "q", "output": ["a", "b"]}, {"prompt": "q", "output": ["a"]}]
    assert read(lists[:1]) == [["u:q", 'a*["a", "b"]']]
    assert "--task dpo" in read.warnings
    assert len(read(lists)) == 2
    assert not read.warnings
