import os
import runpy

import pytest

from support import tiny
from support.exporting import llama_cpp


@pytest.fixture(scope="session")
def serving():
    """A context manager that runs llama.cpp's server on an export's folder."""
    try:
        program = llama_cpp.install()
    except llama_cpp.Unavailable as reason:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(reason))
    return lambda folder: llama_cpp.serving(program, folder / "model.gguf")


@pytest.fixture(scope="session")
def tiny_model(shared, tmp_path_factory):
    """A function from a model type and settings to a tiny checkpoint, whose norms and biases are not neutral."""
    script = runpy.run_path(str(shared / "reference" / "current" / "tiny_models.py"))
    known = dict(script["SETTINGS"])
    tiny.byte_tokenizer().save_pretrained(tokenizer := tmp_path_factory.mktemp("tokenizer"))

    def make(model_type, vision=None, **settings):
        script["VISION"] |= {model_type: vision} if vision else {}
        script["SETTINGS"][model_type] = known.get(model_type, known["qwen3"]) | settings
        script["build"](model_type, folder := tmp_path_factory.mktemp(model_type.replace("+", "_")), tokenizer)
        return folder

    make.add_mtp_layer = script["add_mtp_layer"]
    return make
