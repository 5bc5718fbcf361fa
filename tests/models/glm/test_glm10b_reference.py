"""GLM-10B against the numbers of its two releases."""

import argparse
import functools
import json
import random
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import glmtune
from glmtune.builders.setup import Setup
from glmtune.core.config.options import DecodingOptions, ModelOptions
from glmtune.core.example import Example
from glmtune.engines.gradients import accumulate_gradients
from glmtune.generation.decoding import generate
from glmtune.methods.base_weights import Full
from glmtune.methods.tuned import TunedModel

from support import build, tiny

LAYOUTS = {"model": "hub", "megatron-mp1": "original", "megatron-mp2": "original"}
every_layout = pytest.mark.parametrize(("layout", "release"), LAYOUTS.items())


@pytest.fixture(scope="module")
def folder(shared):
    return shared / "reference" / "glm-10b-chinese"


@pytest.fixture(scope="module")
def expected(folder):
    return json.loads((folder / "expected.json").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def options(folder):
    def of(layout):
        extra = {} if layout == "model" else {"tokenizer": folder / "model", "num_attention_heads": 4}
        return {"model": folder / layout, **extra}

    return of


@pytest.fixture(scope="module")
def open_model(options):
    @functools.cache
    def load(layout, mask_token="[sMASK]"):
        setup = Setup(ModelOptions(**options(layout), mask_token=mask_token))
        return TunedModel(setup.family, Full(), build.plan(chunk=64)).load(), setup.template

    return load


def unpadded(expected):
    return [case for case in expected["seq2seq"] if case["src_seq_length"] == case["context_length"]]


def as_stored(case, release):
    targets = np.where(case["loss_mask"], case["target_ids"], -100)
    return Example(np.array(case[release]["input_ids"]), targets, np.array(case["position_ids"]), case["separator"])


def test_tokenizer(open_model, expected):
    pieces, ids = open_model("model")[1].pieces, expected["special_tokens"]["hub"] | {"[UNK]": 0}
    assert {name: pieces.special(name) for name in ids if name != "[UNK]"} == expected["special_tokens"]["hub"]
    for case in expected["tokenizer"]:
        # The originals turn a special token's name into its id, which glmtune does not do to a user's text.
        parts = re.split(f"({'|'.join(map(re.escape, ids))})", case["text"])
        by_part = [token for n, part in enumerate(parts) for token in ([ids[part]] if n % 2 else pieces.encode(part))]
        assert by_part == case["hub"]["ids"]
        assert all(token < 50000 for token in pieces.encode(case["text"]))
        if len(parts) == 1:
            assert by_part == case["original"]["ids"]
            assert pieces.decode(by_part) == case["original"]["decoded"]


@every_layout
def test_template(open_model, expected, layout, release):
    whole = [case for case in unpadded(expected) if case["name"] != "sMASK_truncated"]
    assert len(whole) == 4
    for case in whole:
        example = open_model(layout, case["mask_token"])[1].encode(build.conversation(case["source"], case["target"]))
        stored = as_stored(case, release)
        # Ours also holds the terminator as an input, with nothing to predict.
        assert example.input_ids[:-1].tolist() == stored.input_ids.tolist(), case["name"]
        assert example.target_ids.tolist() == [*stored.target_ids, -100]
        assert example.positions[:, :-1].tolist() == case["position_ids"]
        assert example.bidirectional == case["separator"]


@every_layout
def test_logits_losses_and_gradients_alone_and_packed(open_model, folder, expected, layout, release):
    model, arrays, tolerance = open_model(layout)[0], load_file(folder / "expected.safetensors"), expected["tolerance"]
    cases = {case["name"]: case for case in unpadded(expected) + expected["infilling"]}
    for order in build.orders(list(cases)):
        examples = [as_stored(cases[name], release) for name in order]
        for name, logits in zip(order, build.packed_logits(model, examples), strict=True):
            ours = {"logits": logits[:, expected["logit_columns"]], "logsumexp": logits.logsumexp(1)}
            wanted = {key: arrays[f"{name}/{release}/{key}"] for key in ours}
            torch.testing.assert_close(ours, wanted, atol=tolerance["logits_abs"], rtol=0)

        wanted = [loss for name in order for loss in cases[name][release]["token_losses"]]
        shares = {name: example.target_count / len(wanted) for name, example in zip(order, examples, strict=True)}
        smoothed = sum(share * cases[name][release]["mean_loss_smoothed_0.1"] for name, share in shares.items())
        losses = accumulate_gradients(model, examples, smoothing=0.1)
        assert losses.mean().item() == pytest.approx(smoothed, abs=tolerance["loss_abs"])
        model.network.module.zero_grad()
        assert accumulate_gradients(model, examples).tolist() == pytest.approx(wanted, abs=tolerance["loss_abs"])
        for parameter in expected["gradient_parameters"]:
            gradient = sum(share * arrays[f"{name}/{release}/grad/{parameter}"] for name, share in shares.items())
            ours = model.network.module.get_parameter(parameter).grad
            torch.testing.assert_close(ours, gradient, atol=tolerance["grad_abs"], rtol=0)


@every_layout
def test_greedy_output(open_model, expected, layout, release):
    for mask_token in ("[MASK]", "[sMASK]", "[gMASK]"):
        model, template = open_model(layout, mask_token)
        cases = [case for case in expected["greedy"] if case["mask_token"] == mask_token and not case["src_seq_length"]]
        prompts = [template.prompt(build.conversation(case["source"])) for case in cases]
        replies = generate(model, template, prompts, DecodingOptions(max_new_tokens=12))
        for case, prompt, reply in zip(cases, prompts, replies, strict=True):
            assert prompt.input_ids[:-1].tolist() == case[release]["prompt_ids"]
            assert reply.ids + [50007] * reply.stopped == case[release]["ids"]
            assert template.reply_text(reply.ids) == case[release]["text"]


def test_beam_search(open_model, expected):
    model, template = open_model("megatron-mp2")
    for case in expected["beam"]:
        settings = {key: case[key] for key in ("max_new_tokens", "num_beams", "length_penalty", "no_repeat_ngram_size")}
        chosen = DecodingOptions(**settings, min_new_tokens=case["min_tgt_length"])
        [reply] = generate(model, template, [template.prompt(build.conversation(case["source"]))], chosen)
        assert reply.ids == case["original"]["ids"]


def test_two_shards_merge_to_the_unsharded_weights(open_model):
    one, two = (open_model(layout)[0].network.module.state_dict() for layout in ("megatron-mp1", "megatron-mp2"))
    torch.testing.assert_close(two, one, atol=0, rtol=0)


@pytest.fixture
def shards(folder, options, tmp_path):
    """A copy of the two-rank checkpoint, and a way to score it."""
    copy = build.copy_of(folder / "megatron-mp2", tmp_path / "copy")

    def score(**changes):
        return glmtune.evaluate(**options("megatron-mp2") | {"model": copy, "data": folder / "customization"} | changes)

    return copy / "1000", score


@pytest.mark.parametrize("numpy_module", [b"numpy._core", b"numpy.core"])
def test_shards_that_carry_the_training_codes_state(shards, numpy_module):
    tagged, score = shards
    before = score()
    for path in tagged.iterdir():
        extra = {
            "np_rng_state": np.random.RandomState(0).get_state(),
            "random_rng_state": random.Random(0).getstate(),
            "torch_rng_state": torch.get_rng_state(),
            "args": argparse.Namespace(lr=np.float64(1)),
            "csr_tensor_module_names": set(),
        }
        torch.save(torch.load(path, weights_only=True) | extra, path, _use_new_zipfile_serialization=False)
        path.write_bytes(path.read_bytes().replace(b"numpy._core", numpy_module))
    assert score() == before == score(model=tagged)


def test_shards_with_code_in_them_are_refused(shards):
    tagged, score = shards
    path = tagged / "mp_rank_01_model_states.pt"
    torch.save(torch.load(path, weights_only=True) | {"extra": tiny.CreatesFile(tagged / "ran")}, path)
    with pytest.raises(glmtune.InputError, match=r"mp_rank_01.*other than tensors"):
        score()
    assert not (tagged / "ran").exists()


@pytest.mark.parametrize("rank", ["00", "01"])
def test_a_missing_or_cut_shard_is_named(shards, rank):
    tagged, score = shards
    path = tagged / f"mp_rank_{rank}_model_states.pt"
    path.write_bytes(path.read_bytes()[:100_000])
    with pytest.raises(glmtune.InputError, match=f"{path.name} is cut off"):
        score()
    path.unlink()
    with pytest.raises(glmtune.InputError, match=f"{path.name} is missing"):
        score()


def test_shards_from_elsewhere_are_named(shards):
    tagged, score = shards
    first, second = sorted(tagged.iterdir())
    stored = torch.load(second, weights_only=True)
    stored["module"]["transformer.final_layernorm.bias"] += 0.01
    torch.save(stored, second)
    with pytest.raises(glmtune.InputError, match=f"{second.name} does not belong"):
        score()
    second.write_bytes(first.read_bytes())
    with pytest.raises(glmtune.InputError, match=f"{second.name} is a copy"):
        score()


def test_what_shards_lack_is_asked_for_and_remembered(shards, options, folder, tmp_path):
    _, score = shards
    with pytest.raises(glmtune.InputError, match="--num-attention-heads"):
        score(num_attention_heads=None)
    with pytest.raises(glmtune.InputError, match=r"(?s)cog-pretrain.model is missing.*--tokenizer"):
        score(tokenizer=None)
    assert score(tokenizer=folder / "model" / "cog-pretrain.model") == score()
    job = {"data": folder / "customization", "mask_token": "gMASK"}
    for method, key in (("lora", "adapter"), ("full", "model")):
        run = {"method": method, "eval_data": folder / "customization" / "train.source", "output": tmp_path / method}
        summary = glmtune.train(**options("megatron-mp2"), **job, **run, max_steps=1, sample_replies=0)
        reloaded = glmtune.evaluate(data=job["data"], **{key: tmp_path / method / "final"})
        assert reloaded["loss"] == pytest.approx(summary["eval_loss"], abs=1e-6)


def test_a_lossy_tokenizer_is_warned_of(cli, folder, tmp_path):
    rows = [{"prompt": "问", "response": text} for text in ("好", "第一行\n第二行", "开心😀")]
    said = cli("inspect", "--model", folder / "model", "--data", tiny.write_jsonl(tmp_path / "d.jsonl", rows)).err
    assert "Warning: The tokenizer alters 2 replies" in said
    assert r"d.jsonl:2, '第一行\n第二行' becomes '第一行 第二行'" in said


def test_each_row_of_positions_has_its_own_limit(folder, tmp_path):
    def inspect(source, target):
        data = tiny.write_jsonl(tmp_path / "d.jsonl", [{"prompt": "猫 " * source, "response": "猫 " * target}])
        return glmtune.inspect(model=folder / "model", data=data, max_length=5000)

    per_word = (inspect(20, 1)["tokens"] - inspect(10, 1)["tokens"]) // 10
    assert inspect(900 // per_word, 900 // per_word)["tokens"] > 1800
    with pytest.raises(glmtune.InputError, match="tables of positions"):
        inspect(1100, 1)
