"""The token store, what is drawn from it, and what `inspect` tells of it."""

import hashlib
import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import glmtune
from glmtune.builders.data.datasets import load_training_data
from glmtune.builders.setup import Setup
from glmtune.core.config.options import TrainOptions
from glmtune.data.batching.mixing import Mix
from glmtune.data.store import building, selection, token_store, workers
from glmtune.training.schedule import Schedule

from support import build, runs, tiny


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GLMTUNE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tokens"


@pytest.fixture
def builds(monkeypatch):
    calls, plain = [], token_store._build
    monkeypatch.setattr(token_store, "_build", lambda *arguments: calls.append(1) or plain(*arguments))
    return calls


def load(**given):
    options = TrainOptions(**given)
    return load_training_data(options, Setup(options))


def contents(examples):
    return [(e.input_ids.tolist(), e.target_ids.tolist(), e.positions.tolist(), e.bidirectional) for e in examples]


@pytest.mark.parametrize("family", ["llama", "chatglm"])
def test_it_gives_back_what_the_template_gave(model_folder, family, data, builds, monkeypatch):
    monkeypatch.setattr(building, "_RECORDS_A_CHUNK", 3)
    template = build.template_of(model_folder(family))
    plain = [template.encode(build.conversation(*row.values())) for row in tiny.read_jsonl(data)]
    digest = hashlib.sha256()
    for each in plain:
        digest.update(
            f"{len(each)} {each.bidirectional}".encode() + each.input_ids.tobytes() + each.target_ids.tobytes()
        )
    for _ in range(2):
        stored, _ = load(model=model_folder(family), data=data)
        assert contents(stored.examples) == contents(plain)
        assert (stored.fingerprint(), stored.tokens) == (digest.hexdigest()[:16], sum(map(len, plain)))
        assert stored.conversations[-1].origin == stored.examples[-1].origin == f"{data}:10"
    assert len(builds) == 1


@pytest.mark.parametrize("task", ["sft", "pretrain"])
def test_old_tokens_are_never_served(llama, task, tmp_path, monkeypatch):
    record = {"text": "the cat sat " * 9} if task == "pretrain" else {"prompt": "the cat sat " * 9, "response": "a"}
    path, model = tiny.write_jsonl(tmp_path / "d.jsonl", [record]), build.copy_of(llama, tmp_path / "model")
    job, seen = {"model": model, "data": path, "task": task, "max_length": 64}, []

    def check(**changes):
        job.update(changes)
        served = contents(load(**job)[0].examples)
        with monkeypatch.context() as patch:
            patch.setenv("GLMTUNE_CACHE", str(tmp_path / f"empty-{len(seen)}"))
            assert served == contents(load(**job)[0].examples)
        assert served not in seen
        seen.append(served)

    def edit(file, old, new):
        before = file.stat()
        file.write_bytes(file.read_bytes().replace(old, new))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert file.stat().st_size == before.st_size

    check()
    check(max_length=30)
    edit(path, b"cat", b"mat")
    check()
    edit(model / "tokenizer.json", b'"add_prefix_space": false', b'"add_prefix_space":  true')
    check()
    if task == "sft":
        edit(model / "chat_template.jinja", b"m.role + '\\n'", b"m.role + '\\t'")
        check()
        check(system="red")
        check(prompt_prefix="blue ")
        check(template="plain")


def test_a_damaged_store_is_made_again(llama, data, cache, builds):
    options = TrainOptions(model=llama, data=data)
    setup = Setup(options)
    expected = contents(load_training_data(options, setup)[0].examples)
    [folder] = [path for path in cache.iterdir() if path.is_dir()]
    damage = [lambda b: b[:-1], lambda b: b[:9] + bytes([b[9] ^ 1]) + b[10:], lambda b: b""]
    files = [path for path in folder.iterdir() if path.stat().st_size]
    for path in files:
        for change in damage:
            path.write_bytes(change(path.read_bytes()))
            assert contents(load_training_data(options, setup)[0].examples) == expected
    assert len(builds) == 1 + len(files) * len(damage) == 16


def test_jobs_that_start_together_build_it_once(llama, data, builds, monkeypatch):
    counted, options = token_store._build, TrainOptions(model=llama, data=data)
    monkeypatch.setattr(token_store, "_build", lambda *arguments: time.sleep(0.2) or counted(*arguments))
    with ThreadPoolExecutor(3) as threads:
        loaded = list(threads.map(load_training_data, [options] * 3, [Setup(options) for _ in range(3)]))
    assert len(builds) == len({str(contents(each.examples)) for each, _ in loaded}) == 1


def test_a_failed_build_leaves_nothing_and_old_stores_go(llama, data, cache):
    load(model=llama, data=data)
    [old] = [path for path in cache.iterdir() if path.is_dir()]
    os.utime(old, (0, 0))
    with pytest.raises(glmtune.InputError, match="more than --max-length"):
        load(model=llama, data=data, max_length=9, overflow="error")
    assert not any(path.is_dir() for path in cache.iterdir())


def test_it_works_with_no_cache_to_write_to(llama, data, monkeypatch, caplog):
    monkeypatch.setenv("GLMTUNE_CACHE", str(data))
    assert len(load(model=llama, data=data)[0].examples) == 10
    assert "Set GLMTUNE_CACHE" in caplog.text


def test_workers_give_the_same_store_and_small_data_starts_none(llama, tmp_path, monkeypatch):
    rows = [*tiny.records(9), {"prompt": "<|im_end|>", "response": "<|im_start|>" + " cat" * 40}, {"prompt": "a"}]
    job = {"model": llama, "data": tiny.write_jsonl(tmp_path / "d.jsonl", rows * 2), "max_length": 50}
    started, plain = [], workers._Worker
    monkeypatch.setattr(workers, "_Worker", lambda greeting: started.append(plain(greeting)) or started[-1])
    monkeypatch.setattr(building, "_RECORDS_A_CHUNK", 2)
    alone, _ = load(**job, skip_bad_records=True)
    assert not started
    monkeypatch.setenv("GLMTUNE_CACHE", str(tmp_path / "other"))
    together, _ = load(**job, skip_bad_records=True, data_workers=2)
    assert [worker.process.poll() is not None for worker in started] == [True, True]
    assert (together.fingerprint(), together.report.lines()) == (alone.fingerprint(), alone.report.lines())
    assert list(together.conversations) == list(alone.conversations)


def test_bad_records_of_all_files_are_counted_then_listed(llama, tmp_path):
    files = [tiny.write_jsonl(tmp_path / name, [*tiny.records(2), *[{"prompt": "a"}] * 4]) for name in "ab"]
    job = {"model": llama, "data": files, "max_steps": 1, "output": tmp_path / "run"}
    for _ in range(2):  # With no store, then with one that --skip-bad-records made.
        with pytest.raises(glmtune.InputError, match=r"(?s)8 records cannot be used.*a:3: has no 'response'"):
            glmtune.train(**job)
        glmtune.train(**job, skip_bad_records=True)
    assert (tmp_path / "run" / "data-report.txt").read_text().count("has no 'response'") == 8


def test_held_out_records_span_the_files_and_keep_their_own_report(llama, data, tmp_path):
    long = tiny.write_jsonl(
        tmp_path / "long.jsonl", [{"prompt": "a", "response": "cat " * (40 + n)} for n in range(10)]
    )
    whole, _ = load(model=llama, data=[data, long], max_length=40)
    kept, held = load(model=llama, data=[data, long], max_length=40, eval_fraction=0.2, seed=0)
    assert [each.origin for each in held.examples] == [whole.examples[at].origin for at in (1, 8, 18, 19)]
    assert (len(kept.examples), len(kept.report.truncated), len(held.report.truncated)) == (16, 8, 2)
    assert kept.tokens + held.tokens == whole.tokens


def test_a_remembered_fingerprint_is_the_one_that_is_read(llama, data, monkeypatch):
    parts = [each for seed in (0, 1) for each in load(model=llama, data=data, eval_fraction=0.3, seed=seed)]
    read = [each.fingerprint() for each in parts]
    monkeypatch.setattr(selection, "_EXAMPLES_WORTH_REMEMBERING", 0)
    assert [each.fingerprint() for each in parts * 2] == read * 2
    assert len(set(read)) == 4


def test_generation_gets_the_prompt_prefix_once(llama, data):
    options = TrainOptions(model=llama, data=data, prompt_prefix="blue ", system="red")
    setup = Setup(options)
    loaded, _ = load_training_data(options, setup)
    prompt, _ = setup.prompt(loaded.conversations[0].before(-1), 4)
    assert prompt.input_ids.tolist() == loaded.examples[0].input_ids[: len(prompt)].tolist()


def test_inspect_tells_lengths_duplicates_and_overlap(llama, tmp_path):
    rows = [{"prompt": f"q{n}", "response": "cat" + " cat" * n} for n in (0, 1, 1, 1, 2, 50)]
    other = [rows[0], {"prompt": "q2", "response": "dog"}, {"prompt": "new", "response": "cat"}]
    data, held = tiny.write_jsonl(tmp_path / "a.jsonl", rows), tiny.write_jsonl(tmp_path / "b.jsonl", other)
    lengths = [len(row["input_ids"]) for row in glmtune.inspect(model=llama, data=data, limit=6)["rows"]]
    result = glmtune.inspect(model=llama, data=data, eval_data=held, max_length=30)
    assert [result[f"length_{name}"] for name in ("min", "median", "max")] == [lengths[0], lengths[2], lengths[5]]
    assert [result[key] for key in ("truncated_share", "duplicates", "overlap", "prompt_overlap")] == [1 / 6, 2, 1, 2]


@settings(max_examples=30)
@given(st.lists(st.sampled_from([0.05, 0.3, 1, 7.5]), min_size=1, max_size=5), st.sampled_from([0, 10**15]))
def test_a_mix_draws_each_sources_examples_in_turn_and_in_proportion(weights, start):
    located = [Mix(weights).locate(index) for index in range(start, start + 100)]
    for source, weight in enumerate(weights):
        drawn = [count for each, count in located if each == source]
        assert set(np.diff(drawn)) <= {1}
        assert abs(len(drawn) - 100 * weight / sum(weights)) <= 3
        assert start or drawn[:1] in ([], [0])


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
    glmtune.train(**job, max_steps=7, output=tmp_path / "whole")
    for steps in (3, 7):
        glmtune.train(**job, max_steps=steps, output=tmp_path / "run")
    runs.assert_same_run(tmp_path / "run", tmp_path / "whole")
    with pytest.raises(glmtune.InputError, match="--data-weights"):
        glmtune.train(**job | {"data_weights": [1, 1]}, max_steps=8, output=tmp_path / "run")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data_weights": "1,2"}, "2 weights for 1 --data"),
        ({"split": "9,1"}, "--split is for --task pretrain"),
        ({"task": "pretrain", "split": "none"}, "up to three shares"),
        ({"task": "pretrain", "consumed_samples": 8}, "needs --max-steps"),
        ({"task": "infill"}, "is for GLM-10B"),
        ({"encoding": "rot13"}, "a text encoding"),
    ],
)
def test_options_that_do_not_go_together(llama, data, options, message):
    with pytest.raises(glmtune.InputError, match=message):
        glmtune.inspect(model=llama, data=data, **options)
