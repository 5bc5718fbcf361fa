"""A broken model folder is refused with the name of the bad file, and no code in a folder is run."""

import shutil

import pytest
import sentencepiece
import torch

import glmtune
from glmtune.builders.setup import Setup
from glmtune.core.config.options import ModelOptions

from support import tiny


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def index_of(shard):
    def write(path):
        path.with_name(path.name.removesuffix(".index.json")).unlink()
        path.write_text(f'{{"weight_map": {{"a": "{shard}"}}}}')

    return write


def without_a_tensor(path):
    torch.save(dict(list(torch.load(path, weights_only=True).items())[1:]), path)


@pytest.mark.parametrize(
    ("family", "file", "damage", "message"),
    [
        ("llama", "model.safetensors", cut, "model.safetensors is cut off"),
        (
            "llama",
            "model.safetensors",
            lambda path: path.write_text(tiny.LFS_POINTER),
            "model.safetensors is a Git LFS",
        ),
        ("llama", "model.safetensors", lambda path: path.unlink(), "has no weights"),
        ("llama", "model.safetensors.index.json", index_of("two.safetensors"), "two.safetensors is missing"),
        ("llama", "model.safetensors.index.json", index_of("../x"), "outside its folder"),
        ("llama", "config.json", cut, r"config.json:\d+: not valid JSON"),
        ("llama", "config.json", lambda path: path.unlink(), "has no config.json"),
        (
            "llama",
            "config.json",
            lambda path: tiny.edit_json(path, intermediate_size=64),
            "config.json implies floats of shape",
        ),
        ("llama", "config.json", lambda path: tiny.edit_json(path, vocab_size=100), "has only 100 ids"),
        ("llama", "config.json", lambda path: tiny.edit_json(path, model_type="t5"), "not a causal model"),
        ("llama", "tokenizer.json", lambda path: path.unlink(), "tokenizer"),
        ("chatglm", "pytorch_model.bin", cut, "pytorch_model.bin is cut off"),
        ("chatglm", "pytorch_model.bin", without_a_tensor, "the weights lack"),
        ("chatglm", "ice_text.model", lambda path: path.unlink(), "ice_text.model is missing"),
        ("chatglm", "ice_text.model", lambda path: path.write_text(tiny.LFS_POINTER), "ice_text.model is a Git LFS"),
        ("chatglm", "config.json", lambda path: tiny.edit_json(path, num_layers=2), "has no place for"),
        ("chatglm", "config.json", lambda path: tiny.edit_json(path, vocab_size=50), "does not belong"),
    ],
)
def test_damage_is_named(model_folder, data, family, file, damage, message, tmp_path):
    folder = shutil.copytree(model_folder(family), tmp_path / "model")
    damage(folder / file)
    with pytest.raises(glmtune.InputError, match=message):
        glmtune.evaluate(model=folder, data=data)


@pytest.mark.parametrize("family", ["llama", "chatglm"])
def test_code_in_a_model_folder_is_never_run(model_folder, data, family, tmp_path):
    folder = shutil.copytree(model_folder(family), tmp_path / "model")
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    tiny.edit_json(
        folder / "config.json", auto_map=dict.fromkeys(["AutoConfig", "AutoModelForCausalLM"], "custom.Model")
    )
    if family == "llama":
        tiny.edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.Words", None]})
    assert glmtune.evaluate(model=folder, data=data) == glmtune.evaluate(model=model_folder(family), data=data)
    tiny.edit_json(folder / "config.json", model_type="custom")
    with pytest.raises(glmtune.InputError, match="runs no code"):
        glmtune.evaluate(model=folder, data=data)
    assert not (tmp_path / "ran").exists()


def test_inspect_needs_no_weights(llama, data, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    assert glmtune.inspect(model=folder, data=data)["examples"] == 10


def test_a_tokenizer_that_is_only_a_sentencepiece_model(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*", "*.jinja"))
    settings = {"model_type": "bpe", "vocab_size": 320, "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.CORPUS), model_prefix=folder / "tokenizer", **settings
    )
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    ids = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode("the cat sat")
    assert Setup(ModelOptions(model=folder)).template.encode_texts(["the cat sat"]) == [ids]
