"""Samples from a pre-training corpus, and training on them."""

from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import glmtune
from glmtune.builders.data.datasets import load_training_data
from glmtune.builders.setup import Setup
from glmtune.core.config.options import TrainOptions
from glmtune.data.batching.order import seeded
from glmtune.data.pretraining import corpus as corpus_module
from glmtune.data.pretraining.indexed import IndexedDataset
from glmtune.data.pretraining.streams import Documents, Stream
from glmtune.planning.workload import ExampleSize, steps_of
from glmtune.training.schedule import Schedule

from support import plain, runs, tiny
from support.data.corpora import counting, documents_of, write_corpus, write_index

pytestmark = pytest.mark.planned

DOCUMENTS = counting([5, 1, 30, 0, 7, 12, 2, 9, 21, 4])


@pytest.fixture
def job(llama, tmp_path):
    return {"model": llama, "data": write_corpus(tmp_path / "c", DOCUMENTS), "task": "pretrain", "max_length": 16}


@settings(max_examples=40)
@given(st.lists(st.lists(st.integers(0, 6), max_size=3), max_size=6), st.integers(1, 25), st.integers(0, 9))
def test_windows_are_the_shuffled_documents_end_to_end(tmp_path_factory, sentences, stride, seed):
    sentences = [[2], *sentences]
    sequences = counting([length for document in sentences for length in document])
    bounds = np.cumsum([0, *map(len, sentences)])
    indexed = IndexedDataset.open(str(write_corpus(tmp_path_factory.mktemp("c") / "c", sequences, bounds)))
    documents = Documents(indexed, range(len(sequences)))
    whole = [documents.read(at, 0, length).tolist() for at, length in enumerate(documents.lengths)]
    joined = [[t for each in sequences[a:b] for t in each] for a, b in pairwise(bounds)]
    assert list(filter(None, whole)) == list(filter(None, joined))

    tokens = [t for epoch in range(20) for at in seeded(seed, 0, epoch, 0).permutation(len(whole)) for t in whole[at]]
    count, stream = -(-3 * documents.tokens // stride), Stream(documents, stride, seed)
    windows = [stream.window(at) for at in range(count)]
    plainly = [tokens[at * stride : (at + 1) * stride + 1] for at in range(count)]
    assert sorted(np.concatenate(pieces).tolist() for pieces in windows) == sorted(plainly)
    assert {piece[0] for pieces in windows for piece in pieces[1:]} <= {each[0] for each in whole if each}


def test_a_step_of_a_trillion_token_schedule(job):
    steps = 10**12 // (16 * 4)
    rows = glmtune.inspect(**job, batch_size=4, max_steps=steps, step=steps)["rows"]
    assert [len(row["input_ids"]) for row in rows] == [16] * 4
    for row in rows:
        parts = zip(*(documents_of(row, key) for key in ("input_ids", "target_ids", "position_ids")), strict=True)
        for at, (ids, targets, [positions]) in enumerate(parts):
            [document] = [each for each in DOCUMENTS if ids[0] in each]
            start = document.index(ids[0]) if at == 0 else 0
            assert (ids, positions) == (document[start : start + len(ids)], list(range(len(ids))))
            assert targets == [*document, -100][start + 1 : start + 1 + len(ids)]


def test_offsets_past_32_bits(job, monkeypatch):
    prefix, far = job["data"], 2**33 + 2**32 + 6
    with prefix.with_suffix(".bin").open("r+b") as file:
        file.seek(far)
        file.write(np.arange(200, 240, dtype="<u2").tobytes())
    write_index(prefix, [5, 40], [0, far])
    rows = glmtune.inspect(**job, step=1)["rows"]
    assert {token for row in rows for token in row["input_ids"]} == {*DOCUMENTS[0], *range(200, 240)}

    with monkeypatch.context() as patch:  # So large a file is scanned once, until it changes.
        patch.delattr(corpus_module, "_blocks")
        assert glmtune.inspect(**job, step=1)["rows"] == rows
    with prefix.with_suffix(".bin").open("r+b") as file:
        file.seek(far)
        file.write(b"\xff\xff")
    with pytest.raises(glmtune.InputError, match=f"at byte {far}, the id 65535, outside the model's vocabulary"):
        glmtune.inspect(**job)


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        (".bin", lambda data: data[:-2], "c.bin is cut off"),
        (".bin", lambda data: data[:-2] + tiny.VOCAB.to_bytes(2, "little"), "the id 384, outside"),
        (".idx", lambda data: data[:-8], "c.idx is cut off"),
        (".idx", lambda data: data[:20], "c.idx is cut off"),
        (".idx", lambda data: b"TNTIDX" + data, "not a Megatron index"),
        (".idx", lambda data: data[:34] + b"\xff" * 4 + data[38:], "impossible"),
        (".idx", lambda data: data[:-8] + bytes(8), "do not cover"),
    ],
)
def test_a_damaged_corpus_is_refused(job, suffix, change, message):
    path = job["data"].with_suffix(suffix)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(glmtune.InputError, match=message):
        glmtune.inspect(**job)


def test_documents_do_not_see_each_other_unless_asked(job, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    job |= {"batch_size": 3, "max_steps": 1}
    rows = glmtune.inspect(**job, step=1)["rows"]
    alone = [
        {"input_ids": ids, "target_ids": targets}
        for row in rows
        for ids, targets in zip(documents_of(row), documents_of(row, "target_ids"), strict=True)
    ]
    assert len(alone) > len(rows)
    assert glmtune.train(**job, output=tmp_path / "a")["loss"] == pytest.approx(
        plain.stock_loss(model, alone), abs=1e-5
    )

    job["cross_document_attention"] = True
    rows = glmtune.inspect(**job, step=1)["rows"]
    assert all(row["target_ids"][:-1] == row["input_ids"][1:] for row in rows)
    assert glmtune.train(**job, output=tmp_path / "b")["loss"] == pytest.approx(plain.stock_loss(model, rows), abs=1e-5)


def test_a_run_resumes_evaluates_and_refuses_changed_data(job, tmp_path):
    job["split"] = "70,30"
    recipe = {"batch_size": 2, "schedule": "constant", "warmup_steps": 0, "eval_steps": 2}
    summary = glmtune.train(**job, **recipe, max_steps=4, output=tmp_path / "whole")
    glmtune.train(**job, **recipe, max_steps=2, output=tmp_path / "run")
    glmtune.train(tmp_path / "run" / "run.yaml", max_steps=4)
    runs.assert_same_run(tmp_path / "run", tmp_path / "whole")
    scored = glmtune.evaluate(**job, adapter=tmp_path / "run" / "final")
    assert scored["loss"] == pytest.approx(summary["eval_loss"], abs=1e-6)
    assert scored["target_tokens"] == sum(len(document) - 1 for document in DOCUMENTS[7:])
    trained = {token for row in glmtune.inspect(**job, step=1, batch_size=20)["rows"] for token in row["input_ids"]}
    assert trained == {token for document in DOCUMENTS[:7] for token in document}

    write_corpus(job["data"], [[99, *DOCUMENTS[0][1:]], *DOCUMENTS[1:]])
    with pytest.raises(glmtune.InputError, match="its tokens have changed"):
        glmtune.train(**job, **recipe, max_steps=5, output=tmp_path / "run")
    with pytest.raises(glmtune.InputError, match="validation share gets none"):
        glmtune.inspect(**job | {"split": "99,1"})


def test_a_blend_has_its_weights(job, tmp_path):
    other = write_corpus(tmp_path / "other", counting([40], first=300))
    rows = glmtune.inspect(**job | {"data": f"3 {job['data']} 1 {other}"}, batch_size=8, step=10**9)["rows"]
    assert sum(row["input_ids"][0] >= 300 for row in rows) == 2


def test_the_planner_sees_the_longest_document_and_the_most_documents(job):
    options = TrainOptions(**job, batch_size=10**6, max_steps=10**6)
    examples = load_training_data(options, Setup(options))[0].examples
    shapes = [step[0] for step in steps_of(examples, Schedule(options, len(examples)))]
    assert (shapes[0].tokens, shapes[0].targets, shapes[0].segments) == (16, 16, 1)
    assert shapes[1].segments >= max(ExampleSize.of(examples[at]).segments for at in range(100)) > 3
    assert shapes[1].blank_example().parts == shapes[1].parts
    assert sum(length for length, _ in shapes[1].cut_to(9).parts) == 9
