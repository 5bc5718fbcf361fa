"""Merging adapters, checking an export's logits, and protecting the output folder."""

import json
import shutil
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import glmtune
from glmtune.exporting.checks import logits
from glmtune.exporting.formats import model as model_formats
from glmtune.methods.lora.merging import Update

from support import tiny
from support.exporting.exports import assert_same_logits, loaded_logits, write_adapter

IDS = torch.arange(3, 40)[None]
SYSTEM, PREFIX = 'Say "hi" {{ 7*7 }} %} \\n\n你好', "Q: "


@pytest.fixture(scope="module")
def lora(llama, tmp_path_factory):
    return write_adapter(llama, "lora", tmp_path_factory.mktemp("export") / "lora")


@pytest.fixture(scope="module")
def run(llama, data, tmp_path_factory):
    """An adapter trained on a quantized base, with a system prompt and a prompt prefix."""
    folder = tmp_path_factory.mktemp("run")
    options = {"system": SYSTEM, "prompt_prefix": PREFIX, "sample_replies": 0}
    glmtune.train(model=llama, data=data, output=folder, max_steps=2, learning_rate=0.02, quantize="int4", **options)
    return folder / "final"


def stock_logits(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(IDS).logits


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"q_proj": 2}}),
        ("llama", {"target_modules": ["v_proj", "down_proj"], "use_dora": True, "modules_to_save": ["norm"]}),
        ("gpt2", {"target_modules": ["c_attn"], "use_dora": True, "fan_in_fan_out": True, "bias": "all"}),
        ("qwen3", {"target_modules": ["k_proj"]}),
        ("qwen3", {"target_modules": ["embed_tokens", "o_proj"]}),
        ("qwen3", {"target_modules": ["o_proj"], "modules_to_save": ["lm_head"]}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_merge_gives_the_logits_of_peft(model_folder, family, settings, tmp_path, monkeypatch):
    monkeypatch.setattr("glmtune.weights.mapped._TILE_ELEMENTS", 200)
    monkeypatch.setattr("glmtune.weights.writing._SHARD_BYTES", 60_000)
    base = model_folder(family)
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), peft.LoraConfig(**settings))
    torch.manual_seed(0)
    for weight in (weight for weight in adapted.parameters() if weight.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    adapted.eval().save_pretrained(tmp_path / "adapter")

    result = glmtune.export(adapter=tmp_path / "adapter", output=tmp_path / "out")
    assert result["logit_drift"] < 1e-4 and result["same_prompt_ids"]
    assert len(list((tmp_path / "out").glob("model-*.safetensors"))) > 1
    assert_same_logits(stock_logits(tmp_path / "out"), adapted(IDS).logits)
    assert (stock_logits(base) - adapted(IDS).logits).abs().max() > 0.1
    stays_tied = family == "gpt2" or settings["target_modules"] == ["k_proj"]
    assert json.loads((tmp_path / "out" / "config.json").read_text())["tie_word_embeddings"] == stays_tied


def test_quantisation_system_prompt_and_prefix_are_built_in(run, llama, tmp_path):
    result = glmtune.export(adapter=run, output=tmp_path)
    trained = loaded_logits(adapter=run, quantize="int4")
    assert_same_logits(loaded_logits(model=tmp_path), trained)
    assert (loaded_logits(adapter=run) - trained).abs().max() > 0.1
    assert result["same_prompt_ids"]

    exported, base = map(transformers.AutoTokenizer.from_pretrained, (tmp_path, llama))
    for own_system in (None, "Mine"):
        bare = tiny.chat_record("a", "b", "c", system=own_system)["messages"]
        framed = tiny.chat_record(PREFIX + "a", "b", "c", system=own_system or SYSTEM)["messages"]
        assert exported.apply_chat_template(bare)["input_ids"] == base.apply_chat_template(framed)["input_ids"]
    card = (tmp_path / "README.md").read_text(encoding="utf-8")
    assert f"{result['logit_drift']:.1e}" in card and str(llama.parent) not in card


@pytest.mark.parametrize(("family", "quantize"), [("gpt2", "int8"), ("llama", "nf4")])
def test_another_tools_adapter_merges_into_the_base_that_is_named(model_folder, family, quantize, tmp_path):
    trained = {"adapter": write_adapter(model_folder(family), "dora", tmp_path / "dora"), "quantize": quantize}
    glmtune.export(**trained, output=tmp_path / "out")
    assert_same_logits(loaded_logits(model=tmp_path / "out"), loaded_logits(**trained))


def test_half_precision_reports_its_drift_and_can_fail(lora, tmp_path, cli):
    result = cli("export", "--adapter", lora, "--output", tmp_path / "half", "--dtype", "bfloat16", "--json").json
    assert 1e-3 < result["logit_drift"] < result["tolerance"]
    assert {tensor.dtype for tensor in load_file(tmp_path / "half" / "model.safetensors").values()} == {torch.bfloat16}
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "half").dtype == torch.bfloat16

    strict = cli("export", "--adapter", lora, "--output", tmp_path / "no", "--dtype", "bfloat16", "--tolerance", 1e-3)
    assert strict.status == 1 and "--dtype float32" in strict.err
    assert not (tmp_path / "no").exists()


@pytest.mark.parametrize(("family", "method"), [("qwen3", "dora"), ("qwen3_moe", "experts")])
def test_drift_that_is_all_rounding_is_a_warning(model_folder, family, method, tmp_path, monkeypatch):
    monkeypatch.setitem(logits._RELATIVE_TOLERANCE, "bfloat16", 1e-4)  # As a deep model exceeds the real one.
    job = {"adapter": write_adapter(model_folder(family), method, tmp_path / "lora"), "dtype": "bfloat16"}
    result = glmtune.export(**job, output=tmp_path / "right")
    assert result["logit_drift"] > result["tolerance"] and "Rounding to bfloat16" in result["differences"][-1]
    added_to, write = Update.added_to, model_formats.write_tensors

    def write_badly(tensors, *where):
        name = "model.layers.0.self_attn.o_proj.weight"
        write(tensors | {name: replace(tensors[name], pieces=lambda: [tensors[name].whole() * 1.01])}, *where)

    for fault in (
        (Update, "added_to", lambda update, weight: added_to(replace(update, scale=update.scale * 1.01), weight)),
        (model_formats, "write_tensors", write_badly),
    ):
        with monkeypatch.context() as patch, pytest.raises(glmtune.RunError, match="logits differ"):
            patch.setattr(*fault)
            glmtune.export(**job, output=tmp_path / "wrong")


@pytest.mark.gpu
def test_the_check_runs_on_a_gpu(lora, tmp_path):
    assert glmtune.export(adapter=lora, output=tmp_path, device="cuda")["logit_drift"] < 1e-4
    assert_same_logits(loaded_logits(model=tmp_path), loaded_logits(adapter=lora))


def test_a_wrong_merge_is_caught_and_the_earlier_export_stays(lora, tmp_path, monkeypatch):
    glmtune.export(adapter=lora, output=tmp_path)
    before, added_to = files(tmp_path), Update.added_to
    monkeypatch.setattr(Update, "added_to", lambda u, weight: added_to(Update(u.down, u.up, u.scale * 1.01), weight))
    with pytest.raises(glmtune.RunError, match="logits differ"):
        glmtune.export(adapter=lora, output=tmp_path, overwrite=True)
    assert files(tmp_path) == before


def test_a_template_that_gives_other_ids_is_reported(lora, tmp_path, monkeypatch):
    def spoil(folder, *_):
        (folder / "chat_template.jinja").write_text(tiny.CHATML.replace("m.content", "m.content | trim"))

    monkeypatch.setattr("glmtune.commands.export.write_chat_template", spoil)
    result = glmtune.export(adapter=lora, output=tmp_path)
    [difference] = result["differences"]
    assert result["same_prompt_ids"] is False
    assert "For white space" in difference and "where training has" in difference and "\\n if x" in difference


def test_nothing_but_an_export_is_replaced(run, lora, tmp_path):
    result = shutil.copytree(run, tmp_path / "final")
    for output, message in (
        (lora, "is being exported"),
        (result, "and no export"),
        (result / "glmtune.json", "a file"),
    ):
        with pytest.raises(glmtune.InputError, match=message):
            glmtune.export(adapter=lora, output=output, overwrite=True)
    assert files(result) == files(run)

    out = tmp_path / "out"
    (out / ".glmtune-export" / "work" / "left-by-a-killed-export").mkdir(parents=True)
    glmtune.export(adapter=lora, output=out, merge=False)
    assert_same_logits(loaded_logits(adapter=out), loaded_logits(adapter=lora))
    (out / "config.json").write_text("mine")
    with pytest.raises(glmtune.InputError, match="Add --overwrite"):
        glmtune.export(adapter=lora, output=out)
    with pytest.raises(glmtune.InputError, match=r"did not write its config\.json"):
        glmtune.export(adapter=lora, output=out, overwrite=True)
    (out / "config.json").rename(out / "notes.txt")
    glmtune.export(adapter=lora, output=out, overwrite=True)
    assert (out / "notes.txt").read_text() == "mine"
    assert not any(path.name.startswith(("adapter_", ".")) for path in out.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--adapter PREFIX", "a prefix can't be merged"),
        ("--adapter PREFIX --layout original", "glmtune serve --adapter"),
        ("--adapter LORA --no-merge --dtype float16", "always written in float32"),
        ("--adapter LORA --memory-limit 10MiB", "The export needs about"),
        ("--model LLAMA --no-merge", "--adapter is missing"),
        ("--model LLAMA --quantize int8", "export writes floats"),
        ("--model CHATGLM --layout transformers", "no network for ChatGLM-6B"),
        ("--model GLM --layout original", "as they were first published"),
    ],
)
def test_a_refusal_says_what_to_do_and_writes_nothing(cli, model_folder, lora, tmp_path, arguments, message):
    names = {name.upper(): model_folder(name) for name in ("llama", "chatglm", "glm")} | {"LORA": lora}
    names["PREFIX"] = write_adapter(names["LLAMA"], "ptuning", tmp_path / "prefix")
    manifest = {"method": "ptuning", "template": "tokenizer", "base_model": str(names["LLAMA"]), "base_shape": {}}
    (names["PREFIX"] / "glmtune.json").write_text(json.dumps(manifest | {"format_version": 1, "base_fingerprint": ""}))
    outcome = cli("export", *(names.get(word, word) for word in arguments.split()), "--output", tmp_path / "out")
    assert outcome.status == 2 and message in outcome.err
    assert not (tmp_path / "out").exists()


def test_a_full_disk_is_refused_first(lora, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(glmtune.InputError, match="its disk has"):
        glmtune.export(adapter=lora, output=tmp_path / "out")
