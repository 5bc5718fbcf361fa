"""Folders, globs and hub datasets as `--data`."""

import pytest

import glmtune
from glmtune import InputError

from support import tiny
from support.data.reading import EXPECTED, HEADER, RECORDS, ROWS, Reader, table


@pytest.fixture
def read(tmp_path):
    return Reader(tmp_path)


def test_folders_and_globs(read, tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "README.txt").write_text("About it")
    tiny.write_jsonl(tmp_path / "a.jsonl", RECORDS[:1])
    (tmp_path / "more" / "b.csv").write_text(table([HEADER, *ROWS[1:]]))
    assert read.path(tmp_path) == EXPECTED
    assert read.path(tmp_path / "**" / "*.csv") == EXPECTED[1:]
    with pytest.raises(InputError, match="no such file"):
        read.path(tmp_path / "*.tsv")


def test_a_folders_test_set_is_not_trained_on(llama, tmp_path):
    for name, count in (("train-0", 3), ("train-1", 2), ("dev", 2), ("test", 4)):
        tiny.write_jsonl(tmp_path / f"{name}.jsonl", tiny.records(count))
    result = glmtune.inspect(model=llama, data=tmp_path)
    assert (result["examples"], result["eval_examples"]) == (5, 2)


def test_a_hub_dataset(read, tmp_path, monkeypatch):
    """A local folder replaces the hub, since `datasets` opens both alike."""
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (folder := tmp_path / "set").mkdir()
    tiny.write_jsonl(folder / "train.jsonl", RECORDS[:2])
    tiny.write_jsonl(folder / "test.jsonl", RECORDS[2:])
    assert (read.path(f"hf:{folder}"), read.path(f"hf:{folder}@test")) == (EXPECTED[:2], EXPECTED[2:])
    with pytest.raises(InputError, match="has no split 'dev'"):
        read.path(f"hf:{folder}@dev")
