"""A run stays on its commit of a hub model, and a local job makes no request."""

import json
import shutil
import subprocess
import sys

import pytest
import yaml
from safetensors.torch import load_file, save_file

import glmtune
from glmtune.commands import serve
from glmtune.core.config.options import ServeOptions

from support import many, runs
from support.hubs import hub as mock_hub

NAME = "someone/tiny"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with mock_hub.standing_in(monkeypatch, tmp_path / "hub-cache") as hub:
        yield hub


@pytest.fixture(scope="module")
def newer(llama, tmp_path_factory):
    """A later version of the model, with other weights and another chat template."""
    folder = shutil.copytree(llama, tmp_path_factory.mktemp("newer") / "model")
    save_file({name: 2 * t for name, t in load_file(llama / "model.safetensors").items()}, folder / "model.safetensors")
    (folder / "chat_template.jinja").write_text("Now " + (llama / "chat_template.jinja").read_text())
    return folder


@pytest.fixture
def job(data):
    return {"data": data, "batch_size": 2, "schedule": "constant", "learning_rate": 0.01, "sample_replies": 0}


@pytest.mark.parametrize("asked", [{}, {"revision": "main", "tokenizer": "someone/words"}], ids=["plain", "named"])
def test_a_run_keeps_its_commit_after_main_has_moved(hub, llama, newer, job, data, asked, tmp_path):
    commit, run = hub.push(NAME, llama, LICENSE=b"Be kind."), tmp_path / "run"
    hub.push("someone/words", llama)
    glmtune.train(model=NAME, **asked, **job, max_steps=1, output=run)
    assert yaml.safe_load((run / "run.yaml").read_text())["revision"] == commit
    assert json.loads((run / "final/glmtune.json").read_text())["base_revision"] == commit
    for name in (NAME, "someone/words"):
        hub.push(name, newer)

    for steps in (2, 3):
        glmtune.train(model=NAME, **asked, **job, max_steps=steps, output=run)
    glmtune.train(model=llama, **job, max_steps=3, output=tmp_path / "local")
    runs.assert_same_run(run, tmp_path / "local")
    right = glmtune.evaluate(adapter=tmp_path / "local/final", data=data)["loss"]
    assert glmtune.evaluate(adapter=run / "final", data=data)["loss"] == right
    assert glmtune.evaluate(model=NAME, adapter=run / "final", data=data)["loss"] == right
    assert glmtune.evaluate(run / "run.yaml", data=data)["loss"] == right
    assert glmtune.evaluate(adapter=run / "final", revision="main", data=data)["loss"] != right
    served = serve._open_models(ServeOptions(adapter=[run / "final"]))
    assert {setup.family.folder.commit for setup in served.values()} == {commit}
    glmtune.export(adapter=run / "final", output=tmp_path / "export")
    assert glmtune.evaluate(model=tmp_path / "export", data=data)["loss"] == pytest.approx(right, abs=1e-4)
    assert (tmp_path / "export/LICENSE").read_text() == "Be kind."


def test_revision_chooses_and_belongs_to_its_model(hub, llama, newer, job, data, tmp_path):
    hub.push(NAME, llama, "v1")
    hub.push(NAME, newer, "v2")
    hub.push("someone/else", llama)
    assert glmtune.evaluate(model=NAME, revision="v1", data=data) == glmtune.evaluate(model=llama, data=data)
    with pytest.raises(glmtune.InputError, match=r"(?s)no revision v3.*--revision"):
        glmtune.evaluate(model=NAME, revision="v3", data=data)
    for tag in ("v1", "v2"):
        glmtune.train(model=NAME, revision=tag, **job, max_steps=1, output=tmp_path / tag)
    with pytest.raises(glmtune.InputError, match="its weights have changed"):
        glmtune.train(model=NAME, revision="v2", **job, max_steps=2, output=tmp_path / "v1")
    with pytest.raises(glmtune.InputError, match="trained on different models"):
        serve._open_models(ServeOptions(adapter=[tmp_path / "v1/final", tmp_path / "v2/final"]))
    assert glmtune.inspect(tmp_path / "v1/run.yaml", model="someone/else")["examples"] == 10


def test_the_index_says_which_shards_to_fetch(hub, llama, data, tmp_path):
    folder, tensors = shutil.copytree(llama, tmp_path / "model"), load_file(llama / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {name: "layers-0.safetensors" if ".layers." in name else "outside.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    hub.push("someone/sharded", folder, **{"consolidated.safetensors": b"the same weights for another program"})
    assert (
        glmtune.evaluate(model="someone/sharded", data=data)["loss"] == glmtune.evaluate(model=llama, data=data)["loss"]
    )
    assert not any("consolidated" in path for path in hub.requests)


def test_a_gated_or_private_model_gets_advice_on_logging_in(hub, llama, data, monkeypatch):
    hub.push(NAME, llama)
    hub.gated.add(NAME)
    with pytest.raises(glmtune.InputError, match=rf"(?s)is gated.*/{NAME}.*hf auth login.*HF_TOKEN"):
        glmtune.evaluate(model=NAME, data=data)
    with pytest.raises(glmtune.InputError, match=r"private or gated.*hf auth login"):
        glmtune.evaluate(model="someone/private", data=data)
    monkeypatch.setenv("HF_TOKEN", mock_hub.TOKEN)
    assert glmtune.evaluate(model=NAME, data=data)["examples"] == 10


def test_a_whole_result_carries_the_licence_and_its_export_needs_no_hub(hub, llama, job, tmp_path):
    hub.push(NAME, llama, **{"LICENSE.txt": b"Be kind.", "USE_POLICY.md": b"Do no harm.", "license.py": b"1 / 0"})
    glmtune.train(model=NAME, **job, method="full", max_steps=1, output=tmp_path / "run")
    assert not any(path.endswith(".py") for path in hub.requests)
    hub.requests.clear()
    glmtune.export(tmp_path / "run/run.yaml", output=tmp_path / "export")
    for name in ("LICENSE.txt", "USE_POLICY.md"):  # As in a result of release 1.
        (tmp_path / "run/final" / name).unlink()
    glmtune.export(model=tmp_path / "run/final", output=tmp_path / "older")
    for export in ("export", "older"):
        assert (tmp_path / export / "LICENSE.txt").read_text() == "Be kind."
        assert (tmp_path / export / "USE_POLICY.md").is_file()
    assert not hub.requests


_LOCAL_JOBS = """
import sys, pytest, glmtune
from support.hubs import hub
from support import unplanned

class Imports:  # On some processors, bitsandbytes asks the hub for code as it is imported, if it finds `kernels`.
    could_ask = []

    def find_spec(self, name, *_):
        if name == "bitsandbytes.backends.cpu.ops":
            self.could_ask.append(sys.modules.get("kernels", "found") is not None)

sys.meta_path.insert(0, Imports())
assert "bitsandbytes" not in sys.modules
model, data, out = sys.argv[1:]
patch = pytest.MonkeyPatch()
unplanned.take_the_fastest_plan(patch)
with hub.standing_in(patch, f"{out}/cache") as mock:
    job = dict(model=model, data=data, max_steps=1, batch_size=1, sample_replies=0)
    glmtune.train(**job, dora=True, output=f"{out}/plain")
    glmtune.evaluate(adapter=f"{out}/plain/final", data=data)
    glmtune.train(**job, quantize="nf4", optimizer="adamw-8bit", output=f"{out}/small")
    glmtune.export(adapter=f"{out}/small/final", output=f"{out}/export")
assert Imports.could_ask == [False], Imports.could_ask
assert not mock.requests, mock.requests
"""


def test_a_local_job_makes_no_request_from_its_first_import_on(llama, data, tmp_path):
    command = [sys.executable, "-c", _LOCAL_JOBS, llama, data, tmp_path]
    done = subprocess.run(command, env=many.environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
