"""Held-out splits and weighted mixes of token stores."""

from collections import Counter

import pytest

import glmtune
from glmtune.core.config.options import TrainOptions
from glmtune.data.store import selection
from glmtune.training.schedule import Schedule

from support import runs, tiny
from support.data.reading import load


def test_held_out_records_span_the_files_and_keep_their_own_report(llama, data, tmp_path):
    long = tiny.write_jsonl(
        tmp_path / "long.jsonl", [{"prompt": "a", "response": "cat " * (40 + n)} for n in range(10)]
    )
    whole, _ = load(model=llama, data=[data, long], max_length=40)
    kept, held = load(model=llama, data=[data, long], max_length=40, eval_fraction=0.2, seed=0)
    assert [each.origin for each in held.examples] == [whole.examples[at].origin for at in (1, 8, 18, 19)]
    assert (len(kept.examples), len(kept.report.truncated), len(held.report.truncated)) == (16, 8, 2)
    assert kept.tokens + held.tokens == whole.tokens


def test_a_cached_fingerprint_equals_the_computed_one(llama, data, monkeypatch):
    parts = [each for seed in (0, 1) for each in load(model=llama, data=data, eval_fraction=0.3, seed=seed)]
    read = [each.fingerprint() for each in parts]
    monkeypatch.setattr(selection, "_MIN_CACHED_EXAMPLES", 0)
    assert [each.fingerprint() for each in parts * 2] == read * 2
    assert len(set(read)) == 4


def test_replayed_data_takes_its_share_and_is_fresh_each_epoch(llama, data, tmp_path):
    general = tiny.write_jsonl(tmp_path / "general.jsonl", [{"text": f"the cat {n}"} for n in range(40)])
    job = {"model": llama, "data": [data, general], "data_weights": "2,1", "batch_size": 3}
    mixed, _ = load(**job)
    schedule = Schedule(TrainOptions(**job, epochs=4), len(mixed.examples))
    steps = [[mixed.examples[at].origin for at in schedule.indices(step)] for step in range(1, schedule.total + 1)]
    assert {sum("general" in origin for origin in step) for step in steps} == {1}
    times = Counter(origin for step in steps for origin in step)
    assert Counter(times.values()) == {4: 10, 1: 20}

    job |= {"schedule": "constant", "warmup_steps": 0}
    glmtune.train(**job, sample_replies=0, max_steps=7, output=tmp_path / "whole")
    for steps in (3, 7):
        glmtune.train(**job, sample_replies=0, max_steps=steps, output=tmp_path / "run")
    runs.assert_same_run(tmp_path / "run", tmp_path / "whole")
    with pytest.raises(glmtune.InputError, match="--data-weights"):
        glmtune.train(**job | {"data_weights": [1, 1]}, max_steps=8, output=tmp_path / "run")
