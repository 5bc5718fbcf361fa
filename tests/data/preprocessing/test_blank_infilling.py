"""Blank infilling, and pre-training of the bidirectional families."""

import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import glmtune
from glmtune.core.chat.template import Blanks
from glmtune.core.example import Example, joined
from glmtune.data.preprocessing.blank_infilling import continuation, infilling, room_for_text, with_blanks

from support import build, runs, tiny
from support.data.corpora import counting, documents_of, write_corpus

BLANKS = Blanks(start=1, end=2, document_mask=3, token_mask=4, sentence_mask=5)


@pytest.fixture(scope="module")
def folder(shared):
    return shared / "reference" / "glm-10b-chinese"


def restored(example, blanks=BLANKS):
    """Return the original document, and each span's length by its position in the context."""
    spans = {}
    for place, target in zip(example.positions[0].tolist(), example.target_ids.tolist(), strict=True):
        if target not in (-100, blanks.end):
            spans.setdefault(place, []).append(target)
    context = example.input_ids[: example.bidirectional].tolist()
    text = [each for place, token in enumerate(context) for each in spans.get(place, [token])]
    return text, {place: len(span) for place, span in spans.items()}


def infilled(length, max_length, seed):
    ids, random = list(range(10, 10 + length)), np.random.RandomState(seed)
    return ids, infilling(ids, max_length, BLANKS, lambda token: token % 10 == 0, random)


def test_examples_match_the_original_glm_code(folder):
    template = build.template_of(folder / "model")
    form = template.text_format
    for case in json.loads((folder / "expected.json").read_text(encoding="utf-8"))["infilling"]:
        ids = [*form.opening, *template.encode_texts([case["text"]])[0], form.closing]
        assert ids == case["document_ids"]
        if "suffix_start" in case:
            example = continuation(np.array(ids), case["suffix_start"], form.blanks)
        else:
            mask = {"[MASK]": form.blanks.token_mask, "[sMASK]": form.blanks.sentence_mask}[case["mask_token"]]
            example = with_blanks(ids, case["spans_in_generation_order"], mask, form.blanks)
        assert example.input_ids.tolist() == case["hub"]["input_ids"]
        assert example.target_ids.tolist() == np.where(case["loss_mask"], case["target_ids"], -100).tolist()
        assert (example.positions.tolist(), example.bidirectional) == (case["position_ids"], case["separator"])


@settings(max_examples=300)
@given(st.integers(8, 120), st.integers(3, 120), st.integers(0, 10**6))
def test_any_document_fits_and_can_be_restored(max_length, length, seed):
    ids, example = infilled(min(length, room_for_text(max_length)), max_length, seed)
    text, spans = restored(example)
    assert len(example) <= max_length
    assert text == ids
    assert spans and 0 not in spans
    if example.input_ids[min(spans)] == BLANKS.token_mask:
        assert max(spans) < example.bidirectional - 1 and 1 not in np.diff(sorted(spans))


def test_modes_and_spans_follow_the_recipe():
    modes, lengths, in_order = Counter(), [], 0
    for seed in range(1000):
        _, example = infilled(200, 256, seed)
        spans = restored(example)[1]
        mask, masked = example.input_ids[min(spans)], sum(spans.values())
        modes[mask, example.target_ids[-1] == BLANKS.end] += 1
        if mask == BLANKS.document_mask:
            assert len(spans) == 1 and 50 <= masked <= 198
            continue
        assert 30 <= masked < 45
        if mask == BLANKS.token_mask:
            lengths += spans.values()
            in_order += list(spans) == sorted(spans)
        else:
            assert set(spans.values()) <= {10, 8}  # Whole sentences, of which the last is short.
    shares = {(4, True): 500, (5, True): 300, (3, True): 100, (3, False): 100}
    assert modes == pytest.approx(shares, abs=45)
    assert np.mean(lengths) == pytest.approx(3 / (1 - np.exp(-3)), abs=0.1)
    assert in_order < 5


def test_glm10b_learns_to_fill_blanks_in_all_of_a_long_text(folder, tmp_path):
    text = "长江是中国最长的河流。它发源于青藏高原，流经十一个省级行政区。" * 4
    data = tiny.write_jsonl(tmp_path / "d.jsonl", [{"text": text}])
    job = {"model": folder / "model", "data": data, "task": "infill", "max_length": 32}
    template, result = build.template_of(folder / "model"), glmtune.inspect(**job)
    keys = ("input_ids", "target_ids", "position_ids", "two_way_tokens")
    examples = [Example(*(np.array(row[key]) for key in keys)) for row in result["rows"]]
    parts = [restored(example, template.text_format.blanks)[0] for example in examples]
    assert {(part[0], part[-1]) for part in parts} == {(50002, 50000)}
    assert Counter(token for part in parts for token in part[1:-1]) == Counter(template.encode_texts([text])[0])

    summary = glmtune.train(**job, eval_data=data, batch_size=3, max_steps=4, learning_rate=0.02, output=tmp_path / "r")
    assert len(runs.losses(tmp_path / "r")) == 4
    assert summary["eval_loss"] < glmtune.evaluate(**job)["loss"]


@pytest.mark.parametrize("across", [False, True])
def test_a_bidirectional_sample_continues_each_document(model_folder, across, tmp_path):
    folder, documents = model_folder("chatglm"), counting([9, 1, 30, 0, 2, 14], first=100)
    blanks = build.template_of(folder).text_format.blanks
    job = {"model": folder, "data": write_corpus(tmp_path / "c", documents), "task": "pretrain", "max_length": 12}
    places = 56 if across else 61  # With 11 new ones in a sample, so many samples are 11 whole epochs.
    rows = glmtune.inspect(**job, cross_document_attention=across, batch_size=places, step=1)["rows"]
    seen = Counter()
    for row in rows:
        assert len(row["input_ids"]) == 12
        for ids, targets in zip(documents_of(row), documents_of(row, "target_ids"), strict=True):
            start = ids.index(blanks.document_mask)
            text = ids[:start] + targets[start + 1 :]
            assert ids[start + 1 :] == [blanks.start, *text[start:]][:-1]
            assert across or any(set(text) <= set(document) for document in documents)
            seen.update(text)
    assert seen == dict.fromkeys(range(100, 156), 11)
    with pytest.raises(glmtune.InputError, match="is bidirectional"):
        glmtune.inspect(**job, order="megatron")


def test_joined_documents_have_the_logits_that_they_have_alone(model_folder):
    parts = [continuation(np.arange(20, 20 + size), size // 2, BLANKS) for size in (7, 0, 1, 4)]
    model = build.tuned(model_folder("chatglm"), "ptuning")
    [together] = build.packed_logits(model, [joined(parts, "")])
    for part, logits in zip(parts, together.split([len(part) for part in parts]), strict=True):
        assert (logits - build.packed_logits(model, [part])[0]).abs().max() < 1e-5
