"""Data sets named in `dataset_info.json`, and the options that sample, order and mask records."""

import csv
import json
from collections import Counter

import pytest

import glmtune
from glmtune import InputError
from glmtune.data.dataset_info.entries import find_entry

from support import tiny

TURNS = "what is one", "a cat", "why red", "the tree"


@pytest.fixture
def listed(tmp_path):
    def write(records, **entry):
        tiny.write_jsonl(tmp_path / "records.jsonl", records)
        (tmp_path / "dataset_info.json").write_text(json.dumps({"mine": {"file_name": "records.jsonl"} | entry}))
        return f"{tmp_path / 'dataset_info.json'}:mine"

    return write


@pytest.fixture
def seen(llama):
    return lambda data, **options: glmtune.inspect(model=llama, data=data, limit=100, **options)


def tokens(result):
    return [(row["input_ids"], row["target_ids"]) for row in result["rows"]]


def lines(result):
    return [int(row["record"].rpartition(":")[2]) for row in result["rows"]]


def numbered(count):
    return [{"instruction": f"what is {number}", "output": "a cat"} for number in range(count)]


def dialogue(*roles):
    return {"talk": [{"who": role, "says": text} for role, text in zip(roles, TURNS * 2, strict=False)]}


SHAREGPT = {
    "formatting": "sharegpt",
    "columns": {"messages": "talk", "system": "rules"},
    "tags": {"role_tag": "who", "content_tag": "says", "user_tag": "bot", "assistant_tag": "me"},
}


@pytest.mark.parametrize(
    ("record", "entry"),
    [
        (
            {"q": "why", "more": "red", "a": TURNS[3], "past": [TURNS[:2]], "rules": "be blue", "output": "no"},
            {"columns": {"prompt": "q", "query": "more", "response": "a", "history": "past", "system": "rules"}},
        ),
        (dialogue("bot", "me", "bot", "me") | {"rules": "be blue"}, SHAREGPT),
    ],
)
def test_columns_and_tags_give_a_dialogue_whose_every_reply_is_learnt(listed, seen, record, entry):
    asked = "why\nred" if "q" in record else TURNS[2]
    plain = tiny.chat_record(*TURNS[:2], asked, TURNS[3], system="be blue")
    assert tokens(seen(listed([record], **entry))) == tokens(seen([plain]))


def test_a_column_without_a_part_is_not_read_and_that_is_said(listed, seen, caplog):
    record = {"instruction": "what", "input": "is one", "output": "a cat", "system": "be blue"}
    assert tokens(seen(listed([record]))) == tokens(seen([tiny.chat_record("what\nis one", "a cat")]))
    assert "'system' is not read" in caplog.text
    named = listed([record], columns={"prompt": "instruction", "response": "output"})
    assert tokens(seen(named)) == tokens(seen([tiny.chat_record("what", "a cat")]))


def test_abnormal_dialogues_are_skipped_and_counted(listed, seen):
    records = [dialogue(*roles) for roles in (["bot", "me"], ["bot"], ["me", "bot"], ["bot", "other"])]
    result = seen(listed(records, **SHAREGPT))
    assert (lines(result), result["skipped"]) == ([1], 3)


def test_a_folder_of_tables_is_one_data_set(listed, seen, tmp_path):
    (tmp_path / "parts").mkdir()
    for name in ("test.csv", "train.csv"):
        with (tmp_path / "parts" / name).open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file).writerows([("问", "答"), TURNS[:2], TURNS[2:]])
    data = listed([], file_name="parts", columns={"prompt": "问", "response": "答"})
    assert [seen(data, max_samples=limit)["examples"] for limit in (None, 1, 2, 3)] == [4, 1, 2, 3]


@pytest.mark.parametrize("encoding", ["gbk", "utf-8-sig", "utf-16"])
def test_the_list_may_be_saved_in_any_encoding(tmp_path, encoding):
    entry = {"file_name": "客服对话记录.json", "columns": {"prompt": "用户的问题", "response": "客服的回答"}}
    (path := tmp_path / "dataset_info.json").write_text(json.dumps({"客服": entry}, ensure_ascii=False), encoding)
    assert find_entry(f"{path}:客服")[1].columns.prompt == "用户的问题"


def test_max_samples_takes_the_first_records_of_each_data_set(listed, seen, data):
    assert lines(seen([listed([*numbered(3), "never read"]), data], max_samples=3)) == [1, 2, 3, 1, 2, 3]


@pytest.mark.parametrize(("wanted", "limit"), [(4, None), (25, None), (25, 6)])
def test_num_samples_draws_every_record_before_it_repeats_one(listed, seen, wanted, limit):
    drawn = Counter(lines(seen(listed(numbered(10), num_samples=wanted), max_samples=limit)))
    assert (drawn.total(), len(drawn)) == (limit or wanted, min(limit or wanted, 10))


def test_pre_training_learns_the_prompt_column(listed, seen):
    data = listed([{"body": "the cat sat", "text": "no"}], columns={"prompt": "body"})
    assert tokens(seen(data, task="pretrain")) == tokens(seen([{"text": "the cat sat"}], task="pretrain"))
    with pytest.raises(InputError, match="no response column"):
        seen(data)


def test_predict_reads_the_named_columns(listed, llama):
    data = listed([{"q": "what is one", "prompt": "no"}], columns={"prompt": "q", "response": "a"})
    answers = [glmtune.predict(model=llama, data=each, max_new_tokens=4) for each in (data, [{"q": "what is one"}])]
    assert answers[0]["predictions"] == answers[1]["predictions"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"columns": {"prompt": "instruction", "response": "outptu"}}, "Did you mean 'output'"),
        ({"file_name": "record.jsonl"}, "Did you mean .*records.jsonl"),
        ({"script_url": "make"}, "runs no code"),
        ({"formatting": "chat", "num_samples": 0}, "num_samples.*formatting"),
        ({"split": "train[:10]"}, "not the name of a split"),
        ({"file_name": None}, "does not say where"),
    ],
)
def test_a_wrong_entry_is_refused(listed, seen, entry, message):
    with pytest.raises(InputError, match=message):
        seen(listed(numbered(2), **entry))


def test_an_unknown_name_gets_the_nearest(listed):
    with pytest.raises(InputError, match="Did you mean mine"):
        find_entry(listed([]) + "s")


def test_a_hub_entry_keeps_its_subset_folder_and_split(listed):
    _, entry = find_entry(listed([], hf_hub_url="a/b", ms_hub_url="c/d", subset="en", folder="py", split="full"))
    assert [entry.hub_name(each) for each in (False, True)] == ["hf://datasets/a/b/py:en@full", "ms:c/d/py:en@full"]


def test_history_can_be_masked_and_prompts_learnt(seen):
    records = [tiny.chat_record(*TURNS)]
    last = {"prompt": TURNS[2], "response": TURNS[3], "history": [TURNS[:2]]}
    assert tokens(seen(records, mask_history=True)) == tokens(seen([last]))
    [(ids, targets)] = tokens(seen(records, train_on_prompt=True))
    assert targets == [*ids[1:], -100]


def test_the_line_break_after_each_stop_token_can_be_learnt(seen):
    [row] = seen([tiny.chat_record(*TURNS)], train_on_turn_end=True)["rows"]
    assert [span["text"] for span in row["spans"] if span["target"]] == [f"{each}<|im_end|>\n" for each in TURNS[1::2]]


def test_eval_size_holds_out_that_many(seen, data):
    result = seen(data, eval_size=3)
    assert (result["examples"], result["eval_examples"]) == (7, 3)


def test_without_shuffling_each_epoch_has_the_files_order(seen, data):
    steps = [lines(seen(data, shuffle=False, batch_size=4, step=step)) for step in (1, 3, 4)]
    assert steps == [[1, 2, 3, 4], [9, 10], [1, 2, 3, 4]]


@pytest.mark.parametrize(("until", "examples"), [("any", 8), ("all", 20)])
def test_a_mix_can_end_with_any_source_or_with_all(listed, seen, data, until, examples):
    assert seen([listed(numbered(4)), data], data_weights=[1, 1], mix_epoch=until)["examples"] == examples
