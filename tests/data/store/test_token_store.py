"""The token store returns what was tokenized, and is never stale or damaged."""

import hashlib
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import glmtune
from glmtune.builders.data.datasets import load_training_data
from glmtune.builders.setup import Setup
from glmtune.core.config.options import TrainOptions
from glmtune.data.store import building, token_store
from glmtune.data.store import cache as cache_module

from support import build, tiny
from support.data.reading import load


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GLMTUNE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tokens"


@pytest.fixture
def builds(monkeypatch):
    calls, plain = [], token_store._build
    monkeypatch.setattr(token_store, "_build", lambda *arguments: calls.append(1) or plain(*arguments))
    return calls


def contents(examples):
    return [(e.input_ids.tolist(), e.target_ids.tolist(), e.positions.tolist(), e.bidirectional) for e in examples]


@pytest.mark.parametrize("family", ["llama", "chatglm"])
def test_the_store_returns_what_the_template_encoded(model_folder, family, data, builds, monkeypatch):
    monkeypatch.setattr(building, "_CHUNK_RECORDS", 3)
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


def test_bad_records_of_all_files_are_counted_then_listed(llama, tmp_path):
    files = [tiny.write_jsonl(tmp_path / name, [*tiny.records(2), *[{"prompt": "a"}] * 4]) for name in "ab"]
    job = {"model": llama, "data": files, "max_steps": 1, "output": tmp_path / "run"}
    for _ in range(2):  # With no store, then with one that --skip-bad-records made.
        with pytest.raises(glmtune.InputError, match=r"(?s)8 records cannot be used.*a:3: has no 'response'"):
            glmtune.train(**job)
        glmtune.train(**job, skip_bad_records=True)
    assert (tmp_path / "run" / "data-report.txt").read_text().count("has no 'response'") == 8


def test_generation_gets_the_prompt_prefix_once(llama, data):
    options = TrainOptions(model=llama, data=data, prompt_prefix="blue ", system="red")
    setup = Setup(options)
    loaded, _ = load_training_data(options, setup)
    prompt, _ = setup.prompt(loaded.conversations[0].before(-1), 4)
    assert prompt.input_ids.tolist() == loaded.examples[0].input_ids[: len(prompt)].tolist()


def test_the_key_follows_a_template_to_any_folder(tmp_path, monkeypatch):
    assert Path(glmtune.__file__).parent == cache_module._PACKAGE
    package = shutil.copytree(cache_module._PACKAGE, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(cache_module, "_PACKAGE", package)
    (package / "new").mkdir()
    template = (package / "tokenization" / "jinja" / "template.py").rename(package / "new" / "template.py")

    def stored(value):
        cache_module._code_digests.cache_clear()
        return cache_module.cached("settings", [], lambda _: {"value": value}).info["value"]

    assert (stored("first"), stored("second")) == ("first", "first")
    template.write_bytes(template.read_bytes() + b"# An edit.")
    assert stored("third") == "third"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have their own default")
@pytest.mark.parametrize(
    ("own", "xdg", "expected"),
    [("", "", "/h/.cache/glmtune"), ("", "/x", "/x/glmtune"), ("", "~/x", "/h/x/glmtune"), ("~/g", "/x", "/h/g")],
)
def test_the_cache_folder_follows_the_environment(own, xdg, expected, monkeypatch):
    for name, value in {"HOME": "/h", "GLMTUNE_CACHE": own, "XDG_CACHE_HOME": xdg}.items():
        monkeypatch.setenv(name, value)
    assert cache_module.cache_folder() == Path(expected)


def test_it_works_with_no_home_folder(monkeypatch):
    monkeypatch.setenv("GLMTUNE_CACHE", "~no-such-user/cache")
    assert cache_module.cached("settings", [], lambda _: {"value": 1}).info == {"value": 1}
