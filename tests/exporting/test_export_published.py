"""Exports of the published models: for stock transformers, and in the layouts of their own code."""

import json
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import glmtune
from glmtune.core.chat.conversation import Conversation, Message
from glmtune.weights.files import find_weight_files, read_tensors

from support import build, tiny
from support.exporting.exports import assert_same_logits, loaded_logits, write_adapter

V1, V2, V3, V4 = "chatglm-6b", "chatglm2-6b", "chatglm3-6b", "glm-4-9b"
STOPS = {V2: 2, V3: [2, 64795, 64797], V4: [151329, 151336, 151338]}


@pytest.fixture(scope="module")
def reference(shared):
    return shared / "reference"


@pytest.fixture(scope="module")
def exported(reference, tmp_path_factory):
    """A folder with an export of each model, its LoRA merged."""
    folder = tmp_path_factory.mktemp("exported")
    for name in STOPS:
        glmtune.export(model=reference / name / "model", adapter=reference / name / "lora", output=folder / name)
    return folder


def in_stock_transformers(jobs, tmp_path):
    (tmp_path / "jobs.json").write_text(json.dumps(jobs, default=str))
    script = Path(__file__).parents[1] / "support" / "stock.py"
    subprocess.run([sys.executable, "-I", script, tmp_path / "jobs.json", tmp_path / "results.pt"], check=True)
    return torch.load(tmp_path / "results.pt", weights_only=True)


def messages_of(case):
    earlier = [text for turn in case.get("history", []) for text in turn]
    return case.get("messages") or tiny.chat_record(*earlier, case["prompt"])["messages"]


def stored(folder, *names):
    return dict(read_tensors(find_weight_files(folder, *([names] if names else []))))


def shapes(tensors):
    return {name: tensor.shape for name, tensor in tensors.items()}


def export_smollm(smollm, folder):
    """Return the job for stock transformers, and the logits that peft gives for its ids."""
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "down_proj"])).eval()
    for weight in (weight for name, weight in adapted.named_parameters() if "lora_B" in name):
        weight.data.normal_(std=0.02)
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)
    glmtune.export(model=smollm, adapter=folder / "adapter", output=folder / "out")
    texts = ("What is the capital of France?", "Paris.", "And of 中国?")
    ids = build.template_of(smollm).prompt(build.conversation(*texts)).input_ids.tolist()
    with torch.no_grad():
        logits = adapted(torch.tensor([ids])).logits[0]
    return {"folder": folder / "out", "chats": [tiny.chat_record(*texts)["messages"]], "ids": ids}, logits


def test_stock_transformers_gives_the_trained_logits_and_ids(reference, exported, smollm, tmp_path):
    """The GLMs are compared with their original code. One process loads all four, since it starts slowly."""
    expected = {name: json.loads((reference / name / "expected.json").read_text(encoding="utf-8")) for name in STOPS}
    jobs = {
        name: {
            "folder": exported / name,
            "chats": [messages_of(case) for case in numbers["chat"]],
            "ids": next(case["input_ids"] for case in numbers["train"] if case["name"] == "short"),
        }
        for name, numbers in expected.items()
    }
    jobs["smollm"], pefts_logits = export_smollm(smollm, tmp_path)
    results = in_stock_transformers(jobs, tmp_path)

    stock = results.pop("smollm")
    assert_same_logits(stock["logits"], pefts_logits)
    assert (stock["prompts"], stock["unmatched"], stock["stops"]) == ([jobs["smollm"]["ids"]], [], 2)
    for name, stock in results.items():
        original = load_file(reference / name / "expected.safetensors")["lora.short.logits"]
        assert_same_logits(stock["logits"][:, expected[name]["logit_columns"]], original)
        assert stock["prompts"] == [case["input_ids"] for case in expected[name]["chat"]]
        assert (stock["unmatched"], stock["stops"]) == ([], STOPS[name])
        result = json.loads((exported / name / "export.json").read_text(encoding="utf-8"))
        assert result["same_prompt_ids"]
        assert any("control token's name" in each for each in result["differences"]) == (name == V4)


@pytest.mark.parametrize("name", [V2, V3])
def test_any_chat_gets_the_ids_of_training(reference, exported, name):
    ours = build.template_of(reference / name / "model")
    stock = transformers.AutoTokenizer.from_pretrained(exported / name)
    words = ["<|user|>", "</s>", "[gMASK]", "<sop>", "sop", "people", "你好", "🙂", "▁"]
    words += ["\n", "\r\n", "\t", " ", "    "]
    texts = st.lists(st.sampled_from(words) | st.text(st.characters(max_codepoint=0x9FFF), max_size=6)).map("".join)

    @settings(max_examples=60)
    @given(
        st.lists(st.builds(Message, st.sampled_from(["system", "user", "assistant"]), texts), min_size=1, max_size=4)
    )
    def check(messages):
        entries = [{"role": message.role, "content": message.content} for message in messages]
        ids = stock.apply_chat_template(entries, add_generation_prompt=True)["input_ids"]
        assert ids == ours.prompt(Conversation(tuple(messages))).input_ids.tolist()

    check()
    # glmtune itself must train on, and answer with, an export as it does with the original.
    again, chat = (
        build.template_of(exported / name),
        build.conversation("你好", "Hi", "a  b", "SELECT 1;", trained="last"),
    )
    assert again.encode(chat).input_ids.tolist() == ours.encode(chat).input_ids.tolist()
    assert build.targets_of(again.encode(chat)) == build.targets_of(ours.encode(chat))
    assert again.reply_text(build.targets_of(ours.encode(chat))[:-1]) == "SELECT 1;"


@pytest.mark.parametrize(("name", "bits"), [(V1, None), (V3, "int4")])
def test_the_original_layout_has_the_published_tensors(reference, name, bits, tmp_path):
    base = build.copy_of(reference / name / "model", tmp_path / "base")
    if bits:
        build.copy_of(reference / name / bits, base)
    trained = {"model": base, "adapter": reference / name / "lora"}
    result = glmtune.export(**trained, layout="original", output=tmp_path / "out")
    ours, published = stored(tmp_path / "out"), stored(reference / name / "model")
    assert shapes(ours) == shapes(published)
    for key in (key for key in published if "inv_freq" in key):
        torch.testing.assert_close(ours[key].half(), published[key].half())
    assert_same_logits(loaded_logits(model=tmp_path / "out"), loaded_logits(**trained))
    assert "auto_map" in json.loads((tmp_path / "out" / "config.json").read_text())
    assert ("bidirectional" if name == V1 else "gives other ids") in result["differences"][0]


def test_model_parallel_shards_become_one_model_with_no_rounding(reference, tmp_path):
    folder = reference / "glm-10b-chinese"
    shards = {"model": folder / "megatron-mp2", "tokenizer": folder / "model", "num_attention_heads": 4}
    result = glmtune.export(**shards, output=tmp_path)
    assert (result["dtype"], result["logit_drift"]) == ("float16", 0)
    assert torch.equal(loaded_logits(model=tmp_path), loaded_logits(**shards))
    assert "[sMASK]" in result["differences"][0]


@pytest.mark.parametrize("name", [V1, V2])
def test_a_published_lora_comes_back_as_it_was(reference, name, tmp_path):
    glmtune.export(model=reference / name / "model", adapter=reference / name / "lora", merge=False, output=tmp_path)
    folders = (tmp_path, reference / name / "lora")
    torch.testing.assert_close(*(stored(folder, "adapter_model.bin") for folder in folders), rtol=0, atol=0)
    ours, published = (json.loads((folder / "adapter_config.json").read_text()) for folder in folders)
    assert ours.keys() <= published.keys()
    assert all(ours[key] == published[key] for key in ("r", "lora_alpha", "target_modules"))


@pytest.mark.parametrize(
    ("method", "targets", "rank"), [("rslora", [], 24), ("dora", ["q_proj", "1.mlp.down_proj"], 8)]
)
def test_separate_projections_are_fused_exactly(reference, method, targets, rank, tmp_path, monkeypatch):
    monkeypatch.setitem(build.METHODS, method, build.METHODS[method] | {"lora_targets": targets})
    base = reference / V3 / "model"
    adapter = write_adapter(base, method, tmp_path / "adapter")
    glmtune.export(adapter=adapter, layout="original", merge=False, output=tmp_path / "out")
    tensors = stored(tmp_path / "out", "adapter_model.bin")
    fused = "base_model.model.transformer.encoder.layers.0.self_attention.query_key_value"
    assert tensors[f"{fused}.lora_B.weight"].shape == (128, rank)
    assert_same_logits(loaded_logits(adapter=tmp_path / "out"), loaded_logits(adapter=adapter))


@pytest.mark.parametrize("name", [V1, V3, V4])
def test_a_prefix_gets_the_official_files(reference, name, tmp_path):
    trained = {"model": reference / name / "model", "adapter": reference / name / "ptuning" / "projection"}
    with pytest.raises(glmtune.InputError, match=r"(?s)can't be merged.*glmtune serve.*--layout original"):
        glmtune.export(**trained, output=tmp_path)
    assert glmtune.export(**trained, layout="original", output=tmp_path)["logit_drift"] < 1e-4

    plain = reference / name / "ptuning" / "plain"
    weights, config = (
        ("adapter_model.safetensors", "adapter_config.json") if name == V4 else ("pytorch_model.bin", "config.json")
    )
    assert shapes(stored(tmp_path, weights)) == shapes(stored(plain, weights))
    ours, official = (json.loads((folder / config).read_text()) for folder in (tmp_path, plain))
    provenance = {"architectures", "base_model_name_or_path", "transformers_version"}
    assert all(ours[key] == official[key] for key in ours.keys() - provenance)
    assert ours["prefix_projection"] is False
    if name != V4:  # GLM-4's tokenizer is slow to load.
        assert_same_logits(loaded_logits(adapter=tmp_path), loaded_logits(**trained))
