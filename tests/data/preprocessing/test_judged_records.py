"""Preference data as tokens: one prompt for both replies, and a pair that is never parted."""

import functools
import logging

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import glmtune
from glmtune.builders.data.datasets import training_manifest
from glmtune.builders.setup import Setup
from glmtune.core.chat.conversation import Judged
from glmtune.core.config.options import TrainOptions
from glmtune.data.preprocessing.judged_records import encode_judged
from glmtune.data.preprocessing.record_tokenizer import RecordTokenizer
from glmtune.data.report import Omission
from glmtune.data.store import building

from support import build, tiny
from support.build import conversation, targets_of
from support.data.reading import load
from support.data.real_templates import FERRY, TOOLS, reply, result, user

RELEASED = ("chatglm-6b", "chatglm2-6b", "chatglm3-6b")
texts = st.lists(st.sampled_from(["cat", "the dog", "你好", "😀", "\n"]), max_size=40).map(
    lambda words: " ".join(["a", *words, "z"])
)
template_of = functools.cache(build.template_of)


def pairs(count, word="cat"):
    return [{"prompt": f"{word} {n}", "chosen": f"red {n}", "rejected": f"blue {n} one"} for n in range(count)]


def prompt_of(example):
    end = np.argmax(example.target_ids >= 0) + 1
    return example.input_ids[:end].tolist(), example.positions[:, :end].tolist(), example.bidirectional


def assert_paired(groups):
    for chosen, rejected in groups:
        assert (chosen.reward, rejected.reward, chosen.origin) == (1, 0, rejected.origin)
        assert prompt_of(chosen) == prompt_of(rejected)


@pytest.fixture
def write(tmp_path):
    return lambda records, name="d.jsonl": tiny.write_jsonl(tmp_path / name, records)


@pytest.mark.parametrize("family", ["llama", "chatglm", "gpt2", "glm10b", *RELEASED])
@settings(max_examples=20)
@given(st.lists(st.tuples(texts, texts), max_size=2), st.tuples(texts, texts, texts), st.integers(50, 120))
def test_a_pair_fits_and_has_one_prompt_and_only_its_replies_as_targets(
    model_folder, shared, family, history, last, limit
):
    folder = shared / "reference" / family / "model" if family in RELEASED else model_folder(family)
    template, (question, *replies) = template_of(folder), last
    asked = [*(text for turn in history for text in turn), question]
    record = Judged(tuple(conversation(*asked, text, trained="last") for text in replies), (True, False))
    encoded = encode_judged(RecordTokenizer(template, limit, "truncate", None, None, None), record)
    if isinstance(encoded, Omission):
        assert "equal" in encoded.cause
        assert replies[0][:3] == replies[1][:3]
        return
    assert_paired([[each.example for each in encoded]])
    wholes = list(map(template.encode, record.conversations))
    for (example, _, is_cut), whole in zip(encoded, wholes, strict=True):
        assert len(example) <= limit
        *ids, terminator = targets_of(example)
        assert terminator == targets_of(whole)[-1]
        assert template.decode(targets_of(whole)[:-1]).startswith(template.decode(ids).rstrip())
        assert is_cut or targets_of(example) == targets_of(whole)
        if max(map(len, wholes)) <= limit:
            assert example.input_ids.tolist() == whole.input_ids.tolist()


@pytest.mark.parametrize("name", ["Qwen3", "GLM-4.5"])
def test_replies_that_reason_or_call_tools_share_their_prompt_with_those_that_do_not(template_model, write, name):
    asked = [user("one"), reply("earlier", reasoning="old"), user("two")]
    steps = [reply("", FERRY, reasoning="first"), result(0, "9"), reply("so", reasoning="then")]
    sides = [[reply("good", reasoning="thought")], [reply("", FERRY)], steps]
    records = [{"prompt": asked, "tools": TOOLS, "chosen": side, "rejected": "bad"} for side in sides]
    records.append(records[0] | {"chosen": "bad", "rejected": sides[0]})
    data, _ = load(model=template_model(name), data=write(records), task="dpo", max_length=2000)
    assert len(data.groups) == 4
    assert_paired(data.groups)
    learnt = [template_of(template_model(name)).decode(targets_of(each), True) for each in data.examples]
    assert all(word in text for word, text in zip(["thought", "bad", "next_ferry", "bad"], learnt, strict=False))
    assert "thought" in learnt[-1]
    assert not any("earlier" in text or "9" in text for text in learnt)


def test_pairs_that_become_equal_or_do_not_fit_are_skipped_whole(llama, write):
    long = " cat" * 80
    records = [
        *pairs(1),
        {"prompt": "a", "chosen": long + " red", "rejected": long + " blue"},
        {"prompt": "a", "chosen": "red", "rejected": long},
        {"prompt": "a" + " cat" * 40_000, "chosen": "red", "rejected": "dog" + " cat" * 40_000},
    ]
    job = {"model": llama, "data": write(records), "task": "dpo", "max_length": 50}
    data, _ = load(**job)
    assert_paired(data.groups)
    assert list(data.report.skipped) == ["its replies are equal once cut to --max-length 50"]
    assert [origin[-1] for origin in data.report.truncated] == ["3", "4"]
    data, _ = load(**job, overflow="skip")
    assert (len(data.examples), data.report.skipped_count) == (2, 3)
    with pytest.raises(glmtune.InputError, match=r"d\.jsonl:2 has \d+ tokens"):
        load(**job, overflow="error")


def test_a_reply_that_the_template_drops_is_written_as_it_is(tmp_path, write):
    dropping = tiny.CHATML.replace("{% for m in messages %}", "{% for m in messages if m.content != 'blue 0 one' %}")
    assert dropping != tiny.CHATML
    model = tiny.write_causal(tmp_path / "model", "llama", tiny.byte_tokenizer(dropping))
    data, _ = load(model=model, data=write(pairs(2)), task="dpo")
    assert_paired(data.groups)
    assert [template_of(model).decode(targets_of(each)) for _, each in data.groups] == ["blue 0 one", "blue 1 one"]


def test_holding_out_and_mixing_take_whole_pairs(llama, write, monkeypatch):
    monkeypatch.setattr(building, "_CHUNK_RECORDS", 3)
    files = [write([*pairs(9), {"prompt": "a", "chosen": "b", "rejected": "b"}]), write(pairs(5, "dog"), "e.jsonl")]
    data, held = load(model=llama, data=files, task="dpo", eval_fraction=0.3)
    assert_paired([*data.groups, *held.groups])
    assert len({group[0].origin for group in [*data.groups, *held.groups]}) == len(data.groups) + len(held.groups) == 14
    assert [each.origin for each in held.conversations] == [group[0].origin for group in held.groups]
    assert all(each.messages[-1].content.startswith("red") for each in held.conversations)
    mixed, _ = load(model=llama, data=files, task="dpo", data_weights=[3, 1])
    drawn = [mixed.groups[index] for index in range(36)]
    assert_paired(drawn)
    assert (len(mixed.groups), sum("e.jsonl" in group[0].origin for group in drawn)) == (12, 9)
    assert len({group[0].origin for group in drawn[:12]}) == 12


def test_the_fingerprint_and_the_cache_tell_labels_and_tasks_apart(llama, write):
    records = [{"prompt": "a", "completion": "b", "label": label, "other": not label} for label in (True, False)]
    job = {"model": llama, "data": write(records), "task": "kto"}
    one, other = load(**job)[0], load(**job, label_column="other")[0]
    assert [[each.reward for each in data.examples] for data in (one, other)] == [[1, 0], [0, 1]]
    assert one.fingerprint() != other.fingerprint()
    job["data"] = write(pairs(3), "e.jsonl")
    unpaired, paired = load(**job)[0], load(**job | {"task": "dpo"})[0]
    assert (len(unpaired.groups), len(paired.groups), len(unpaired.conversations)) == (6, 3, 3)


@pytest.mark.parametrize(
    ("labels", "weights", "warning"),
    [
        ([1, 1], {}, "Every reply of the training data is desirable"),
        ([0, 0], {}, "Every reply of the training data is undesirable"),
        ([1, 1, 1, 1, 0], {}, "--undesirable-weight 4 balances"),
        ([1, 0, 0, 0], {"undesirable_weight": 2}, "--desirable-weight 6 balances"),
        ([1, 1, 1, 1, 0], {"undesirable_weight": 4}, None),
    ],
)
def test_unbalanced_labels_get_the_weight_that_balances_them(llama, write, caplog, labels, weights, warning):
    records = [{"prompt": "a", "completion": "b", "label": label} for label in labels]
    with caplog.at_level(logging.WARNING, "glmtune"):
        load(model=llama, data=write(records), task="kto", **weights)
    assert warning in caplog.text if warning else not caplog.text


def test_a_result_remembers_the_columns_of_its_pairs(llama, write):
    named = {"chosen_column": "rejected", "rejected_column": "chosen"}
    options = TrainOptions(model=llama, data=write(pairs(2)), task="dpo", **named)
    data, _ = load(**options.model_dump(exclude_unset=True))
    assert data.conversations[0].messages[-1].content == "blue 0 one"
    assert training_manifest(options, Setup(options), data).columns.options == named


def test_inspect_shows_both_replies_of_a_step_and_a_label(llama, write, cli, tmp_path):
    (tmp_path / "c.py").write_text("def f(r):\n    return {'prompt': r['prompt'], 'output': [r['chosen'], 'dog']}\n")
    shown = glmtune.inspect(
        model=llama, data=pairs(5), task="dpo", batch_size=2, step=3, converter=f"{tmp_path}/c.py:f"
    )
    assert (shown["examples"], shown["duplicates"]) == (5, 0)
    assert [row["reply"] for row in shown["rows"]] == ["chosen", "rejected"]
    assert [span["text"] for span in shown["rows"][1]["spans"] if span["target"]] == ["dog<|im_end|>"]
    printed = cli("inspect", "--model", llama, "--data", write(pairs(2)), "--task", "kto").out
    assert "d.jsonl:1, desirable: " in printed
    assert "d.jsonl:2, undesirable: " in printed


@pytest.mark.parametrize(("name", "task"), [("dpo_en_demo", "dpo"), ("dpo_zh_demo", "orpo"), ("kto_en_demo", "kto")])
def test_llama_factorys_files_are_read_whole(llama, shared, name, task):
    data, _ = load(model=llama, data=shared / "data" / f"{name}.json", task=task, max_samples=20, max_length=256)
    assert len(data.groups) + data.report.skipped_count == 20
    assert len(data.groups) >= 18
    assert {each.reward for each in data.examples} == {0, 1}
