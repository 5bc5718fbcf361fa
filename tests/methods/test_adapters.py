"""An adapter matches its model, or it is an error."""

import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import glmtune

from support import runs, tiny


@pytest.fixture(scope="module")
def adapters(llama, data, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    job = {"model": llama, "data": data, "max_steps": 2, "learning_rate": 1e-2, "system": "red", "template": "plain"}
    glmtune.train(**job, lora_rank=4, output=root / "lora")
    glmtune.train(**job, method="ptuning", prefix_length=4, output=root / "ptuning")
    foreign = shutil.copytree(root / "lora" / "final", root / "foreign" / "final")
    (foreign / "glmtune.json").unlink()
    return {name: root / name / "final" for name in ("lora", "ptuning", "foreign")}


@pytest.mark.parametrize("adapter", ["lora", "ptuning", "foreign"])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gpt2", {}),
        ("llama", {"num_hidden_layers": 2}),
        ("llama", {"num_hidden_layers": 4}),
        ("llama", {"num_key_value_heads": 4}),
    ],
)
def test_another_model_is_refused(adapters, adapter, model_type, settings, tmp_path):
    other = tiny.write_causal(tmp_path, model_type, **settings)
    with pytest.raises(glmtune.InputError, match="does not match the model"):
        glmtune.chat(model=other, adapter=adapters[adapter], prompt="a")


def test_other_weights_of_the_same_shape_are_warned_of(cli, adapters, data, tmp_path):
    outcome = cli(
        "eval", "--model", tiny.write_causal(tmp_path, "llama", seed=1), "--adapter", adapters["lora"], "--data", data
    )
    assert outcome.status == 0
    assert "Warning:" in outcome.err and "differ from the ones it had" in outcome.err


def test_an_adapter_brings_its_model_template_and_system_prompt(adapters, data):
    def first_text(**options):
        return glmtune.inspect(adapter=adapters["lora"], data=data, **options)["rows"][0]["spans"][0]["text"]

    assert first_text().startswith("System:\nred\n\nUser:")
    assert first_text(system="").startswith("User:")


@pytest.mark.parametrize("method", ["lora", "ptuning"])
def test_training_goes_on_from_an_adapter(adapters, data, method, tmp_path):
    job = {"adapter": adapters[method], "data": data}
    glmtune.train(**job, batch_size=10, max_steps=1, output=tmp_path)
    assert runs.losses(tmp_path) == pytest.approx([glmtune.evaluate(**job)["loss"]])
    with pytest.raises(glmtune.InputError, match="--method is full, but the adapter"):
        glmtune.train(**job, method="full", output=tmp_path / "other")


def test_an_untrained_adapter_is_warned_of(cli, llama, data, tmp_path):
    glmtune.train(model=llama, data=data, learning_rate=0, max_steps=1, output=tmp_path)
    assert "is untrained" in cli("eval", "--adapter", tmp_path / "final", "--data", data).err


def test_a_checkpoint_is_an_adapter_too(adapters, data):
    checkpoint = adapters["lora"].parent / "checkpoints" / "step-000002"
    assert glmtune.evaluate(adapter=checkpoint, data=data) == glmtune.evaluate(adapter=adapters["lora"], data=data)


def drop_a_tensor(folder):
    save_file(
        dict(list(load_file(folder / "adapter_model.safetensors").items())[1:]), folder / "adapter_model.safetensors"
    )


def pickle_code(folder):
    (folder / "adapter_model.safetensors").unlink()
    torch.save({"weight": tiny.CreatesFile(folder / "ran")}, folder / "adapter_model.bin", pickle_module=pickle)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (drop_a_tensor, "it lacks"),
        (pickle_code, "runs no code"),
        (lambda folder: (folder / "adapter_model.safetensors").write_bytes(b"12345678"), "cut off or damaged"),
        (lambda folder: (folder / "adapter_model.safetensors").unlink(), "has no weights"),
        (lambda folder: tiny.edit_json(folder / "adapter_config.json", target_modules="(("), "does not match"),
        (lambda folder: tiny.edit_json(folder / "adapter_config.json", target_modules=[1]), "missing or wrong"),
        (lambda folder: tiny.edit_json(folder / "adapter_config.json", r=8), "the model needs"),
        (lambda folder: tiny.edit_json(folder / "adapter_config.json", megatron_config={"a": 1}), "cannot honour"),
        (lambda folder: tiny.edit_json(folder / "glmtune.json", format_version=99), "format version 99"),
    ],
)
def test_a_damaged_adapter_is_refused(adapters, damage, message, tmp_path):
    folder = shutil.copytree(adapters["lora"], tmp_path / "adapter")
    damage(folder)
    with pytest.raises(glmtune.InputError, match=message):
        glmtune.chat(adapter=folder, prompt="a")
    assert not (folder / "ran").exists()


def test_mixing_up_model_and_adapter_gets_the_right_option(adapters, llama):
    for name in ("lora", "ptuning"):
        with pytest.raises(glmtune.InputError, match="--model BASE --adapter"):
            glmtune.chat(model=adapters[name], prompt="a")
    with pytest.raises(glmtune.InputError, match="is a whole model"):
        glmtune.chat(model=llama, adapter=llama, prompt="a")
    with pytest.raises(glmtune.InputError, match=r"result is in .*final"):
        glmtune.chat(model=llama, adapter=adapters["lora"].parent, prompt="a")
