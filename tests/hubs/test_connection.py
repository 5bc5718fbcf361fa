"""A hub that does not answer is reported at once, and the cache still serves."""

import socket

import pytest
from huggingface_hub import constants

import glmtune
from glmtune.data.sources import find_source
from glmtune.models.loading.folder import ModelFolder

from support import tiny
from support.hubs import hub as huggingface

ROWS = tiny.records(3)
REMEDIES = r"(?s)(?=.*ModelScope)(?=.*HF_ENDPOINT)(?=.*local folder).*cannot be reached"


@pytest.fixture(params=["refused", "no answer"])
def dead(request, ms, monkeypatch, tmp_path):
    """Point both hubs at a port that refuses connections, or one that stays silent. Gives that cause."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if request.param == "no answer":
            port.listen()
            monkeypatch.setenv("GLMTUNE_HUB_TIMEOUT", "0.1")
        endpoint = f"http://127.0.0.1:{port.getsockname()[1]}"
        monkeypatch.setenv("MODELSCOPE_ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf"))
        yield request.param


@pytest.mark.parametrize("hub", ["huggingface", "modelscope"])
def test_it_is_reported_with_the_alternatives(dead, hub):
    with pytest.raises(glmtune.InputError, match=f"{REMEDIES}.*{dead}"):
        ModelFolder("someone/tiny", hub=hub)
    with pytest.raises(glmtune.InputError, match=f"{REMEDIES}.*{dead}"):
        find_source("hf:someone/chats", ["train"], hub)


def test_a_cached_model_loads_after_one_wait(dead, llama, monkeypatch, tmp_path, caplog):
    with huggingface.standing_in(monkeypatch, tmp_path / "hf") as hub:
        hub.push("someone/tiny", llama)
        files = ModelFolder("someone/tiny").weight_files
    with caplog.at_level("INFO", "glmtune"):
        assert ModelFolder("someone/tiny").weight_files == files
    assert caplog.text.count("cannot be reached") == 1


def test_a_cached_data_set_is_read(dead, monkeypatch, tmp_path):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    files = datasets.data_files.DataFilesDict.from_patterns({"train": [str(tiny.write_jsonl(tmp_path / "a", ROWS))]})
    named = {"repo_id": "someone/chats", "dataset_name": "chats", "config_name": "default", "hash": "0" * 40}
    builder = pytest.importorskip("datasets.packaged_modules.json.json").Json(**named)
    builder.config.data_files = files
    builder.download_and_prepare()  # The cache is now as a download leaves it.
    [file] = find_source("hf:someone/chats", ["train"]).files
    assert datasets.Dataset.from_file(str(file.path)).to_list() == ROWS
    assert constants.HF_HUB_OFFLINE is False
