"""Whatever stored file is damaged, the outcome is the right result, a fallback or a refusal."""

import json
import random
import shutil
import sys
from pathlib import Path

import pytest

import glmtune
from glmtune.engines.native import NativeEngine
from glmtune.training.checkpoint import saved_folders

from support import runs, tiny


@pytest.fixture(scope="module")
def job(llama, data):
    recipe = {"batch_size": 2, "schedule": "constant", "warmup_steps": 0, "learning_rate": 0.01, "sample_replies": 0}
    return {"model": llama, "data": data, "eval_data": data, "save_steps": 1, "eval_steps": 1, "patience": 3, **recipe}


@pytest.fixture(scope="module")
def trained(job, tmp_path_factory):
    """A function from method and steps to a finished run, which tests share and must not change."""
    root = tmp_path_factory.mktemp("trained")

    def get(method, steps=2):
        if not (run := root / f"{method}-{steps}").exists():
            glmtune.train(**job, method=method, max_steps=steps, output=run)
        return run

    return get


def damage(path, rng):
    """Corrupt a file: swap a digit, which no parser notices, flip a bit, zero a block, or truncate."""
    content = bytearray(path.read_bytes())
    digits = [at for at, byte in enumerate(content) if 48 <= byte <= 57]
    at, kind = rng.randrange(len(content)), rng.choice(["digit", "digit", "bit", "bit", "zeros", "cut"])
    if kind == "digit" and digits:
        content[rng.choice(digits)] ^= 1
    elif kind == "zeros" and any(content[at : at + 4096]):
        content[at : at + 4096] = bytes(len(content[at : at + 4096]))
    elif kind == "cut":
        del content[at:]
    else:
        content[at] ^= 1 << rng.randrange(8)
    path.write_bytes(content)


def zero_the_end(path):
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))


def files_of(folder):
    return sorted(p.relative_to(folder) for p in folder.rglob("*") if p.is_file() and p.stat().st_size)


def loading(method, folder):
    return {"model" if method == "full" else "adapter": folder}


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_run_with_any_file_damaged_resumes_to_the_right_weights(job, trained, method, tmp_path):
    rng, right = random.Random(method), trained(method, 3)
    inside = ("checkpoints/step-000002/*", "best/best.json", "best/*.safetensors")
    names = [
        n for n in files_of(trained(method)) if (len(n.parts) == 1 and method == "lora") or any(map(n.match, inside))
    ]
    assert {"state.json", "glmtune.json", "optimizer.safetensors"} <= {name.name for name in names}
    for number, name in enumerate(names):
        run = shutil.copytree(trained(method), tmp_path / str(number))
        damage(run / name, rng)
        try:
            glmtune.train(**job, method=method, max_steps=3, output=run)
        except glmtune.InputError:
            assert name == Path("run.yaml")
        else:
            runs.assert_same_run(run, right)


@pytest.mark.parametrize("kind", ["lora", "ptuning", "full", "export"])
def test_a_result_with_any_file_damaged_is_right_or_refused(trained, data, kind, tmp_path, caplog):
    rng, method = random.Random(kind), "full" if kind == "export" else kind
    if kind == "export":
        glmtune.export(adapter=trained("lora") / "final", output=(whole := tmp_path / "export"))
    else:
        whole = trained(kind) / ("best" if kind == "ptuning" else "final")
    right = glmtune.evaluate(**loading(method, whole), data=data)
    for number, name in enumerate(files_of(whole) * 4):
        folder = shutil.copytree(whole, tmp_path / str(number))
        damage(folder / name, rng)
        caplog.clear()
        if name.name == "glmtune.json" and b'"base_model": "/' not in (folder / name).read_bytes():
            continue  # It would be taken for a name on the hub.
        try:
            scores = glmtune.evaluate(**loading(method, folder), data=data)
        except glmtune.InputError as error:
            assert name.name in str(error) + caplog.text or "no such folder" in str(error)
        else:  # A chat template may be edited, and cannot be told from a damaged one.
            assert scores == right or (name.suffix == ".jinja" and f"{name} has been changed" in caplog.text)


def test_damaged_tokens_are_made_again_and_a_damaged_corpus_is_not_resumed(llama, job, tmp_path, monkeypatch):
    rng = random.Random(0)
    monkeypatch.setenv("GLMTUNE_CACHE", str(cache := tmp_path / "cache"))
    right = glmtune.inspect(model=llama, data=job["data"], limit=10)
    assert len(files_of(cache)) >= 5
    for name in files_of(cache):
        damage(cache / name, rng)
        assert glmtune.inspect(model=llama, data=job["data"], limit=10) == right

    texts = tiny.write_jsonl(tmp_path / "texts.jsonl", [{"text": f"Document {n} of the corpus."} for n in range(20)])
    glmtune.prepare(model=llama, data=texts, output=tmp_path / "corpus")
    options = {"model": llama, "data": tmp_path / "corpus", "task": "pretrain", "max_length": 16, "sample_replies": 0}
    glmtune.train(**options, max_steps=1, output=tmp_path / "run")
    for path in [tmp_path / "corpus.bin", tmp_path / "corpus.idx"] * 4:
        whole = path.read_bytes()
        damage(path, rng)
        with pytest.raises(glmtune.InputError, match="corpus"):
            glmtune.train(**options, max_steps=2, output=tmp_path / "run")
        path.write_bytes(whole)


def test_resuming_falls_back_and_names_the_file(job, trained, tmp_path, caplog):
    run = shutil.copytree(trained("lora"), tmp_path / "run")
    zero_the_end(weights := run / "checkpoints/step-000002/adapter_model.safetensors")
    with caplog.at_level("INFO"):
        glmtune.train(**job, max_steps=3, output=run)
    assert f"{weights} is damaged" in caplog.text and "Resuming after step 1" in caplog.text
    runs.assert_same_run(run, trained("lora", 3))


@pytest.mark.parametrize("method", ["lora", "full"])
def test_every_command_refuses_a_damaged_result_and_training_repairs_it(job, trained, method, cli, tmp_path):
    run = shutil.copytree(trained(method), tmp_path / "run")
    zero_the_end(weights := next((run / "final").glob("*.safetensors")))
    new = ["--output", tmp_path / "new"]
    commands = {"eval": ["--data", job["data"]], "chat": ["--prompt", "?"], "serve": ["--port", 0], "export": new}
    for command, more in (commands | {"train": ["--data", job["data"], *new]}).items():
        outcome = cli(command, *runs.flags(loading(method, run / "final")), *more)
        assert outcome.status == 2 and f"{weights} is damaged" in outcome.err
    glmtune.train(**job, method=method, max_steps=2, output=run)
    runs.assert_same_run(run, trained(method))

    zero_the_end(weights)
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(glmtune.InputError, match="checkpoints are gone or damaged"):
        glmtune.train(**job, method=method, max_steps=2, output=run)


def test_a_finished_run_reports_its_own_summary_and_a_damaged_best(job, trained, tmp_path, caplog):
    run = shutil.copytree(trained("lora"), tmp_path / "run")
    right = json.loads((run / "summary.json").read_text())
    (run / "summary.json").write_text((run / "summary.json").read_text().replace('"loss": ', '"loss": 1'))
    zero_the_end(run / "best/adapter_model.safetensors")
    assert glmtune.train(**job, max_steps=2, output=run) == right
    assert "summary.json was damaged" in caplog.text and "best cannot be used" in caplog.text


def test_a_record_that_is_its_own_config_may_be_made_longer_but_not_changed(trained, tmp_path):
    run = shutil.copytree(trained("lora"), tmp_path / "run")
    record, text = run / "run.yaml", (run / "run.yaml").read_text()
    record.write_text(text.replace("learning_rate: 0.01", "learning_rate: 0.03"))
    with pytest.raises(glmtune.InputError, match=r"run\.yaml is damaged or edited"):
        glmtune.train(record, output=run, max_steps=3)
    record.write_text(text.replace("max_steps: 2", "max_steps: 3"))
    glmtune.train(record, output=run)
    runs.assert_same_run(run, trained("lora", 3))


def test_what_users_edit_on_purpose_still_loads_and_is_not_undone(job, trained, data, llama, tmp_path, caplog):
    lora, full = (shutil.copytree(trained(method), tmp_path / method) for method in ("lora", "full"))
    right = [glmtune.evaluate(adapter=lora / "final", data=data), glmtune.evaluate(model=full / "final", data=data)]
    moved = str(shutil.copytree(llama, tmp_path / "moved"))
    tiny.edit_json(lora / "final/adapter_config.json", base_model_name_or_path=moved)
    tiny.edit_json(lora / "final/glmtune.json", base_model=moved)
    tiny.edit_json(full / "final/generation_config.json", temperature=0.6, do_sample=True)
    tiny.edit_json(full / "final/tokenizer_config.json", padding_side="left")
    (template := full / "final/chat_template.jinja").write_text("{# mine #}" + template.read_text())
    (lora / "checkpoints/step-000002/optimizer.safetensors").unlink()
    glmtune.train(**job, method="full", max_steps=2, output=full)
    assert template.read_text().startswith("{# mine #}") and f"{template} has been changed" in caplog.text
    assert glmtune.evaluate(model=full / "final", data=data) == right[1]
    for folder in ("final", "checkpoints/step-000002"):
        assert glmtune.evaluate(adapter=lora / folder, data=data) == right[0]

    tiny.edit_json(lora / "final/adapter_config.json", lora_alpha=32)
    with pytest.raises(glmtune.InputError, match=r"(?s)adapter_config.json is damaged.*on purpose, delete its line"):
        glmtune.evaluate(adapter=lora / "final", data=data)
    lines = (lora / "final/glmtune.json").read_text()
    checksums = json.loads(lines)["checksums"]
    del checksums["adapter_config.json"]
    tiny.edit_json(lora / "final/glmtune.json", checksums=checksums)
    assert glmtune.evaluate(adapter=lora / "final", data=data)["loss"] != right[0]["loss"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("method", ["lora", "ptuning", "freeze", "full"])
def test_nothing_stays_mapped_from_a_checkpoint(job, trained, method, tmp_path, monkeypatch):
    run, step, mapped = shutil.copytree(trained(method), tmp_path / "run"), NativeEngine.step, []

    def looking(*arguments):
        mapped.append([line for line in Path("/proc/self/maps").read_text().splitlines() if str(run) in line])
        return step(*arguments)

    monkeypatch.setattr(NativeEngine, "step", looking)
    glmtune.train(**job, method=method, max_steps=3, output=run)
    start = loading("full" if method == "freeze" else method, run / "checkpoints/step-000003")
    glmtune.train(**job | start, method=method, max_steps=1, output=tmp_path / "from-it")
    assert mapped == [[], []]


def test_a_checkpoint_that_another_process_holds_open_on_nfs_does_not_end_the_run(job, trained, tmp_path, monkeypatch):
    def busy(folder, ignore_errors=False):
        if "old" not in folder.name:
            rmtree(folder, ignore_errors)
        elif not ignore_errors:
            raise OSError(39, "Directory not empty")

    rmtree = shutil.rmtree
    monkeypatch.setattr(
        saved_folders.shutil, "rmtree", lambda folder, ignore_errors=False, **_: busy(Path(folder), ignore_errors)
    )
    glmtune.train(**job, max_steps=3, keep_checkpoints=1, output=tmp_path / "run")
    runs.assert_same_run(tmp_path / "run", trained("lora", 3))
