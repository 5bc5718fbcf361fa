"""Training, saving and bad input, for every GLM in its published layout."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.utils.sentencepiece_model_pb2_new import ModelProto

import glmtune
from glmtune.builders.setup import Setup
from glmtune.core.config.options import ModelOptions
from glmtune.models.registry import open_family
from glmtune.training import loop
from glmtune.weights.files import read_tensors

from support import build, runs, tiny

V1, V2, V3, V4, GLM = FAMILIES = ["chatglm-6b", "chatglm2-6b", "chatglm3-6b", "glm-4-9b", "glm-10b-chinese"]
TOKENIZERS = {V1: "ice_text.model", GLM: "cog-pretrain.model"} | dict.fromkeys([V2, V3, V4], "tokenizer.model")
ONE_STEP = {"max_steps": 1, "sample_replies": 0}
UNCHANGED = {"method": "full", "learning_rate": 0, **ONE_STEP}


def stored_tensors(folder):
    return list(read_tensors(open_family(folder).folder.weight_files))


@pytest.fixture(scope="module")
def reference(shared):
    return shared / "reference"


@pytest.fixture(scope="module")
def adgen(shared, tmp_path_factory):
    rows = tiny.read_jsonl(shared / "data" / "adgen_dev.json")[:2]
    return {"data": tiny.write_jsonl(tmp_path_factory.mktemp("adgen") / "dev.json", rows), "max_length": 64}


@pytest.mark.parametrize("method", ["lora", "ptuning", "projected", "freeze", "full"])
@pytest.mark.parametrize("family", FAMILIES)
def test_it_trains_saves_and_reloads_to_the_same_logits(reference, adgen, family, method, tmp_path, monkeypatch):
    trained, finish = [], loop.TrainingLoop._finish
    monkeypatch.setattr(loop.TrainingLoop, "_finish", lambda self: trained.append(self) or finish(self))
    job = {"model": reference / family / "model", "learning_rate": {"ptuning": 0.1}.get(method, 5e-3)}
    glmtune.train(**job, **adgen, **build.METHODS[method], max_steps=4, sample_replies=0, output=tmp_path)
    assert runs.losses(tmp_path)[-1] < runs.losses(tmp_path)[0]
    final = {"model" if method in ("full", "freeze") else "adapter": tmp_path / "final"}
    models = trained[0].engine._model, Setup(ModelOptions(**final)).load(build.plan())
    examples = [example for (example,) in trained[0].batches.data]
    torch.testing.assert_close(*(build.packed_logits(m, examples) for m in models), atol=1e-6, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_full_size_network_takes_exactly_the_published_tensors(reference, family):
    published = reference / family / "published"
    if family == GLM:  # No index was published with it: the tiny checkpoint has the names of three layers.
        small = torch.load(reference / family / "model" / "pytorch_model.bin", weights_only=True)
        names = {name.replace("layers.0.", f"layers.{layer}.") for name in small for layer in range(48)}
    elif family == V4:
        names = json.loads((published / "tensor_names.json").read_text())
    else:
        names = json.loads((published / "pytorch_model.bin.index.json").read_text())["weight_map"]
    opened = open_family(str(published))
    weights = dict(opened.build(torch.float32).module.named_parameters())
    fused_rows = torch.empty((32 + 2 * 2) * 128, device="meta")
    renamed = opened.state_dict_adapter.from_files(dict.fromkeys(names, fused_rows))
    assert sorted(name for name, _ in renamed) == sorted(weights)
    assert all(weight.is_meta for weight in weights.values())
    assert family != GLM or sum(weight.numel() for weight in weights.values()) == 9_879_633_920


@pytest.mark.parametrize("family", FAMILIES)
def test_a_full_result_keeps_the_published_names(reference, adgen, family, tmp_path):
    glmtune.train(model=reference / family / "model", **adgen, **UNCHANGED, output=tmp_path)
    stored = stored_tensors(str(reference / family / "model"))
    wanted = {name: tensor.float() for name, tensor in stored if "inv_freq" not in name and name != "lm_head.weight"}
    torch.testing.assert_close(runs.final_weights(tmp_path), wanted, atol=0, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_broken_files_are_named(reference, adgen, family, tmp_path):
    folder = build.copy_of(reference / family / "model", tmp_path / "model")

    def refused(path, content, cause):
        whole = path.read_bytes()
        path.unlink() if content is None else path.write_bytes(content)
        with pytest.raises(glmtune.InputError, match=f"{path.name}.*{cause}|{cause}.*{path.name}"):
            glmtune.evaluate(model=folder, **adgen)
        path.write_bytes(whole)

    shard, tokenizer = open_family(str(folder)).folder.weight_files[-1], folder / TOKENIZERS[family]
    refused(shard, None, "(missing|no weights)")
    refused(shard, shard.read_bytes()[:-2000], "cut off")
    for path in (shard, tokenizer):
        refused(path, tiny.LFS_POINTER.encode(), "Git LFS")
    refused(tokenizer, tokenizer.read_bytes()[:500_000], "(cut off|does not belong)")
    for other in FAMILIES:
        theirs = (reference / other / "model" / TOKENIZERS[other]).read_bytes()
        if theirs != tokenizer.read_bytes():
            refused(tokenizer, theirs, "(is not|does not belong)")


@pytest.mark.parametrize(("family", "template"), [(V2, "chatglm2"), (V3, "chatglm3")])
def test_chatglm2_and_3_are_not_guessed(reference, adgen, family, template, tmp_path):
    folder = build.copy_of(reference / family / "model", tmp_path / family)
    wanted = glmtune.evaluate(model=folder, **adgen)
    tiny.edit_json(folder / "config.json", _name_or_path="output/checkpoint-10")
    assert glmtune.evaluate(model=folder, **adgen) == wanted
    tiny.edit_json(folder / "tokenizer_config.json", name_or_path="", chat_template=None)
    with pytest.raises(glmtune.InputError, match="--template chatglm2 or --template chatglm3"):
        glmtune.evaluate(model=folder, **adgen)
    assert glmtune.evaluate(model=folder, template=template, **adgen) == wanted
    glmtune.train(model=folder, template=template, **adgen, **UNCHANGED, output=tmp_path)
    assert glmtune.evaluate(model=tmp_path / "final", **adgen) == wanted


@pytest.mark.parametrize("setting", [{"rmsnorm": False}, {"add_bias_linear": True}, {"rope_ratio": 16}])
def test_an_unpublished_switch_is_refused(reference, adgen, setting, tmp_path):
    tiny.edit_json(build.copy_of(reference / V2 / "model", tmp_path) / "config.json", **setting)
    with pytest.raises(glmtune.InputError, match=next(iter(setting))):
        glmtune.evaluate(model=tmp_path, **adgen)


@pytest.mark.parametrize("early_tokenizer", [False, True])
def test_the_older_chatglm6b_with_image_ids(reference, early_tokenizer, tmp_path):
    new, data = reference / V1 / "model", reference / V1 / "plain.jsonl"
    weights = dict(stored_tensors(str(new)))
    for name in ("transformer.word_embeddings.weight", "lm_head.weight"):
        weights[name] = torch.cat([torch.zeros(20_000, 32).half(), weights[name]])
    torch.save(weights, tmp_path / "pytorch_model.bin")
    config = {
        key: value for key, value in json.loads((new / "config.json").read_text()).items() if "token_id" not in key
    }
    config |= {"vocab_size": 150528, "bos_token_id": 150004, "eos_token_id": 150005}
    (tmp_path / "config.json").write_text(json.dumps(config))
    pieces = ModelProto.FromString((new / "ice_text.model").read_bytes())
    if early_tokenizer:
        del pieces.pieces[130_000:]
        pieces.trainer_spec.byte_fallback = False
    (tmp_path / "ice_text.model").write_bytes(pieces.SerializeToString())
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')

    for old_row, new_row in zip(*(glmtune.inspect(model=m, data=data)["rows"] for m in (tmp_path, new)), strict=True):
        assert old_row["input_ids"] == [token + 20_000 for token in new_row["input_ids"]]
        assert old_row["spans"] == new_row["spans"]
    assert glmtune.chat(model=tmp_path, prompt="你好", max_new_tokens=8) == glmtune.chat(
        model=new, prompt="你好", max_new_tokens=8
    )
    tiny.edit_json(tmp_path / "tokenizer_config.json", num_image_tokens=0)
    with pytest.raises(glmtune.InputError, match=r"tokenizer_config\.json does not belong"):
        glmtune.inspect(model=tmp_path, data=data)


def test_glm4_in_transformers_layout_is_the_same_model(reference, tmp_path):
    original, data = reference / V4 / "model", reference / V4 / "plain.jsonl"
    setup = Setup(ModelOptions(model=original))
    setup.load(build.plan()).network.module.save_pretrained(tmp_path)
    setup.template.tokenizer.save_pretrained(tmp_path)
    assert isinstance(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), transformers.GlmForCausalLM)
    for adapter in (None, reference / V4 / "lora", reference / V4 / "ptuning" / "plain"):
        converted, published = (
            glmtune.evaluate(model=m, adapter=adapter, data=data, template="glm4") for m in (tmp_path, original)
        )
        assert converted["loss"] == pytest.approx(published["loss"], abs=1e-5)


@pytest.mark.parametrize("adapter", ["lora", "ptuning/plain", "ptuning/projection"])
@pytest.mark.parametrize("family", [V1, V2, V3, V4])
def test_training_continues_from_an_official_adapter(reference, adgen, family, adapter, tmp_path):
    job = {"model": reference / family / "model", **adgen}
    start = reference / family / adapter
    summary = glmtune.train(
        **job,
        adapter=start,
        eval_data=adgen["data"],
        max_steps=2,
        learning_rate=1e-3,
        sample_replies=0,
        output=tmp_path,
    )
    assert runs.losses(tmp_path)[0] == pytest.approx(glmtune.evaluate(**job, adapter=start)["loss"], abs=1e-5)
    assert glmtune.evaluate(**job, adapter=tmp_path / "final")["loss"] == pytest.approx(summary["eval_loss"], abs=1e-6)
    assert summary["eval_loss"] < runs.losses(tmp_path)[0]


@pytest.mark.parametrize("adapter", ["lora", "ptuning/plain"])
@pytest.mark.parametrize(("theirs", "ours"), [(V1, GLM), (V1, V2), (V2, V3), (V3, V4), (V4, V2), (V2, V1)])
def test_another_familys_adapter_is_refused(reference, theirs, ours, adapter):
    with pytest.raises(glmtune.InputError, match="does not match"):
        glmtune.chat(model=reference / ours / "model", adapter=reference / theirs / adapter, prompt="a")


def test_published_names_choose_lora_targets(reference, adgen, tmp_path):
    glmtune.train(
        model=reference / V2 / "model", **adgen, lora_targets="query_key_value,dense", **ONE_STEP, output=tmp_path
    )
    adapted = {name.split(".")[-3] for name in load_file(tmp_path / "final" / "adapter_model.safetensors")}
    assert adapted == {"q_proj", "k_proj", "v_proj", "o_proj"}


def test_tools_keep_their_numbers(reference, tmp_path):
    record = tiny.chat_record("a", "b") | {"tools": [{"name": "<|user|>", "parameters": {"minimum": 1}}]}
    data = tiny.write_jsonl(tmp_path / "d.jsonl", [record])
    for family, user in ((V3, 64795), (V4, 151336)):
        [row] = glmtune.inspect(model=reference / family / "model", data=data)["rows"]
        assert '"minimum": 1\n' in row["spans"][0]["text"]
        assert row["input_ids"][:-1].count(user) == 1


def test_the_plain_template_keeps_glm4s_opening(reference):
    template = build.template_of(reference / V4 / "model", "plain")
    ids = template.encode(build.conversation("a", "b")).input_ids.tolist()
    assert template.decode(ids, show_special=True) == "[gMASK]<sop>User:\na\n\nAssistant:\nb<|endoftext|>"


def test_a_prefix_that_was_saved_with_its_whole_model(cli, reference, adgen, tmp_path):
    model, prefix = reference / V1 / "model", reference / V1 / "ptuning" / "plain"
    weights = build.copy_of(prefix, tmp_path) / "pytorch_model.bin"
    torch.save(torch.load(weights, weights_only=True) | dict(stored_tensors(str(model))), weights)
    whole, alone = (cli("eval", *runs.flags(adgen), "--model", model, "--adapter", each) for each in (tmp_path, prefix))
    assert whole.out == alone.out != ""
    assert "also holds" in whole.err


def test_chatglm2s_adapter_is_refused_by_a_chatglm3_of_the_same_shape(reference, adgen, tmp_path):
    glmtune.train(model=reference / V2 / "model", **adgen, **ONE_STEP, output=tmp_path / "run")
    other = build.copy_of(reference / V2 / "model", tmp_path / "other")
    tiny.edit_json(other / "config.json", _name_or_path="THUDM/chatglm3-6b")
    tiny.edit_json(other / "tokenizer_config.json", name_or_path="THUDM/chatglm3-6b")
    with pytest.raises(glmtune.InputError, match="trained on ChatGLM2, not ChatGLM3"):
        glmtune.chat(model=other, adapter=tmp_path / "run" / "final", prompt="a")


def test_mixed_up_shards_are_named(reference, adgen, tmp_path):
    folder = build.copy_of(reference / V2 / "model", tmp_path)
    first, second, third = open_family(str(folder)).folder.weight_files
    for path, wrong in ((third, first), (second, reference / V2 / "int4" / second.name)):
        path.write_bytes(wrong.read_bytes())
        with pytest.raises(glmtune.InputError, match=path.name):
            glmtune.evaluate(model=folder, **adgen)
    (folder / "pytorch_model.bin.index.json").unlink()
    with pytest.raises(glmtune.InputError, match=r"index\.json is missing"):
        glmtune.evaluate(model=folder, **adgen)


def test_a_call_is_never_cut_or_dropped(reference, tmp_path):
    def inspect(family, arguments, **options):
        call = {"role": "assistant", "metadata": "look_up", "content": arguments}
        record = tiny.chat_record("a", "b")
        record["messages"][1:1] = [call, {"role": "observation", "content": "cat " * 200}]
        data = tiny.write_jsonl(tmp_path / "d.jsonl", [record])
        [row] = glmtune.inspect(model=reference / family / "model", data=data, **options)["rows"]
        return next(span["text"] for span in row["spans"] if span["target"])

    arguments = json.dumps({"note": "dog " * 60})
    assert inspect(V3, arguments, max_length=100).endswith(arguments + "<|observation|>")
    with pytest.raises(glmtune.InputError, match="leaves no room"):
        inspect(V3, arguments, max_length=50)
    assert inspect(V3, "") == "look_up\n<|observation|>"
    with pytest.raises(glmtune.InputError, match="no content"):
        inspect(V4, "")


def test_original_rope_false_is_announced(reference, tmp_path, caplog):
    folder = shutil.copytree(reference / V3 / "model", tmp_path / "model", copy_function=shutil.copyfile)
    open_family(str(folder))
    assert "original_rope" not in caplog.text
    tiny.edit_json(folder / "config.json", original_rope=False)
    open_family(str(folder))
    assert "sets original_rope to false" in caplog.text
