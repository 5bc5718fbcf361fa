"""Fixtures and settings for the whole suite."""

import functools
import gc
import json
import os
import runpy
from pathlib import Path
from typing import NamedTuple

# Before torch is imported. A thread that spins while it waits takes the core that the other needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch
import transformers
from hypothesis import HealthCheck, settings

from glmtune.cli.main import main
from glmtune.core.system.extras import hide_triton_from_a_cpu_build
from glmtune.core.system.garbage_collection import collect_less_often
from glmtune.data.store import memo
from glmtune.devices import memory

from support import kept_tokenizers, tiny, unplanned
from support.data import real_templates

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
transformers.utils.logging.disable_progress_bar()
# Tiny models gain nothing from threads, and threads that wait for a busy core lose much. Child processes do likewise.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
collect_less_often()
hide_triton_from_a_cpu_build()

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONGEST_FILES = (
    *("screens", "failures_on_the_page"),
    *("engines", "planning", "supervisor", "resume", "glm_family", "training", "every_command", "attention_kinds"),
    *("trainable_tokens", "router", "concurrent", "export_published", "plans", "report", "compat", "engine_files"),
    *("engines_with_experts", "chatglm_reference", "real_model", "streaming_plans", "export_layouts", "converters"),
    *("thinking", "quantization", "stored_runs", "serving", "quantized", "damage", "release_1", "streamed_weights"),
)
VARIANTS = {
    "gpt2": lambda folder: tiny.write_causal(folder, "gpt2", tiny.byte_tokenizer(None, "<|endoftext|>")),
    "chatglm": tiny.write_chatglm,
    "glm10b": tiny.write_glm,
    "mistral": lambda folder: tiny.write_causal(folder, "mistral", sliding_window=6),
    "qwen3_moe": lambda folder: tiny.write_causal(folder, "qwen3_moe", num_experts=8, moe_intermediate_size=24),
    "qwen3": lambda folder: tiny.write_causal(folder, "qwen3", tie_word_embeddings=True),
}


def pytest_addoption(parser):
    parser.addoption("--whole-table", action="store_true", help="every engine with every method and family")


def pytest_collection_modifyitems(items):
    """Workers take whole files, in this order. With the longest first, all finish at about the same time."""
    places = {name: place for place, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: places.get(item.path.stem.removeprefix("test_"), len(places)))


@pytest.fixture(autouse=True, scope="module")
def _frozen_libraries():
    """Keep what earlier files imported out of every later `gc.collect()`."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _cpu_unless_marked(request, monkeypatch):
    """Hide any GPU: the tolerances are float32's, and a GPU defaults to half precision."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    os.environ["GLMTUNE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _unplanned_unless_marked(request, monkeypatch):
    if not any(map(request.node.get_closest_marker, ("planned", "gpu"))):
        unplanned.take_all_shortcuts(monkeypatch)


@pytest.fixture(autouse=True)
def _patches_are_part_of_the_code(request, monkeypatch, _cpu_unless_marked, _unplanned_unless_marked):
    """Probes and dry runs are cached by the source files. A test that patches anything more must make its own."""
    patches, code_digests = monkeypatch._setattr, memo.code_digests

    def count():
        return sum(target is not memory for target, *_ in patches)  # Readings of free memory are never cached.

    monkeypatch.setattr(memo, "code_digests", lambda: code_digests() if count() == usual else [name, count()])
    usual, name = count(), request.node.nodeid


def _unavailable(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


@pytest.fixture(scope="session")
def shared():
    folder = (Path(__file__).resolve().parents[2] / "shared").resolve()
    if not (folder / "reference").is_dir():
        _unavailable("needs the reference data in ../shared")
    kept_tokenizers.install()
    return folder


@pytest.fixture(scope="session")
def smollm():
    from glmtune import InputError
    from glmtune.models.loading.folder import ModelFolder

    try:
        assert ModelFolder(SMOLLM).weight_files
    except InputError:
        _unavailable(f"needs to download {SMOLLM}")
    return SMOLLM


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A function from a name to a tiny model's folder. Copy the folder before changing it."""

    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        return VARIANTS[name](folder) if name in VARIANTS else tiny.write_causal(folder, name)

    return make


@pytest.fixture(scope="session")
def llama(model_folder):
    return model_folder("llama")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return tiny.write_jsonl(tmp_path_factory.mktemp("data") / "train.jsonl", tiny.records(10))


@pytest.fixture(scope="session")
def current_model(shared, tmp_path_factory):
    """A function from a recent model type to a tiny checkpoint in its published layout. Copy it to change it."""
    build = runpy.run_path(str(shared / "reference" / "current" / "tiny_models.py"))["build"]
    tiny.byte_tokenizer().save_pretrained(tokenizer := tmp_path_factory.mktemp("tokenizer"))

    @functools.cache
    def make(model_type):
        build(model_type, folder := tmp_path_factory.mktemp(model_type.replace("+", "_")), tokenizer)
        return folder

    return make


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def template_model(shared, tmp_path_factory):
    """A function from a published chat template's name to a tiny model's folder. Copy it before changing it."""
    return real_templates.builder(shared, tmp_path_factory.mktemp)
