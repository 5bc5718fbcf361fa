"""Examples over --max-length."""

import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import glmtune
from glmtune.data.preprocessing.truncation import shorten

from support import build, tiny
from support.build import conversation, targets_of

texts = st.lists(st.sampled_from(["cat", "the dog", "你好", "😀", "<|im_end|>", "\n"]), max_size=25).map(
    lambda words: " ".join(["a", *words])
)
template_of = functools.cache(build.template_of)


def fit(template, dialogue, limit):
    return shorten(dialogue, template.encode, template.split_text, limit)


def shown(template, fitted):
    return template.decode(fitted.example.input_ids.tolist(), show_special=True)


@pytest.mark.parametrize("family", ["llama", "chatglm", "gpt2"])
@settings(max_examples=60)
@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=3), st.none() | texts, st.integers(30, 90))
def test_a_cut_example_fits_and_keeps_its_frame_and_a_target(model_folder, family, turns, system, limit):
    template = template_of(model_folder(family))
    dialogue = conversation(*(text for turn in turns for text in turn), system=system, trained="last")
    example = fit(template, dialogue, limit).example
    assert len(example) <= limit
    *reply, terminator = targets_of(example)
    assert terminator in template.stop_ids
    assert reply
    assert template.round_trip(turns[-1][1]).startswith(template.decode(reply))
    text = template.decode(example.input_ids.tolist(), show_special=True)
    assert "\ufffd" not in text
    opening = {"llama": "<|im_end|>\n<|im_start|>assistant\n", "chatglm": "[gMASK]<sop>", "gpt2": "\n\nAssistant:\n"}
    assert opening[family] + "a" in text


def test_the_oldest_turns_go_first_and_the_system_prompt_stays(llama):
    template = template_of(llama)
    dialogue = conversation("one", "one", "two", "two", "three", "three", system="red")
    wanted = template.encode(conversation("two", "two", "three", "three", system="red"))
    fitted = fit(template, dialogue, len(template.encode(dialogue)) - 1)
    assert fitted.example.target_ids.tolist() == wanted.target_ids.tolist()
    assert fitted.example.input_ids.tolist() == wanted.input_ids.tolist()
    assert not fitted.reply_cut


def test_a_long_prompt_loses_its_middle_and_spares_a_short_reply(llama):
    template = template_of(llama)
    fitted = fit(template, conversation("red" + " cat" * 100 + " blue", "the dog sat"), 30)
    assert "user\nred cat" in shown(template, fitted)
    assert shown(template, fitted).endswith("cat blue<|im_end|>\n<|im_start|>assistant\nthe dog sat<|im_end|>")
    assert (len(fitted.example), fitted.reply_cut) == (30, False)


@pytest.fixture
def uneven(tmp_path):
    return tiny.write_jsonl(tmp_path / "d.jsonl", [{"prompt": "a", "response": "cat " * n} for n in (1, 60, 2)])


def test_cuts_are_counted_and_lost_ends_are_warned_of(cli, llama, uneven):
    outcome = cli("inspect", "--model", llama, "--data", uneven, "--max-length", 24, "--json")
    assert [outcome.json[key] for key in ("examples", "truncated", "skipped")] == [3, 1, 0]
    assert "d.jsonl:2" in outcome.err
    assert "Warning: 1 of 3 replies lose their end" in outcome.err


def test_overflow_can_skip_or_refuse(llama, uneven):
    result = glmtune.inspect(model=llama, data=uneven, max_length=24, overflow="skip")
    assert [result[key] for key in ("examples", "truncated", "skipped")] == [2, 0, 1]
    with pytest.raises(glmtune.InputError, match=r"d\.jsonl:2 has \d+ tokens"):
        glmtune.inspect(model=llama, data=uneven, max_length=24, overflow="error")


def test_data_with_no_targets_is_refused(llama, uneven, tmp_path):
    with pytest.raises(glmtune.InputError, match=r"(?s)no targets.*no room in --max-length 5"):
        glmtune.train(model=llama, data=uneven, max_length=5, output=tmp_path / "run")
    empty = tiny.write_jsonl(tmp_path / "empty.jsonl", [{"prompt": "a", "response": ""}])
    with pytest.raises(glmtune.InputError, match="no targets"):
        glmtune.train(model=llama, data=empty, output=tmp_path / "run")
