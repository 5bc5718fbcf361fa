"""Methods, the optimizer and precision, through the Python API."""

import json
import shutil

import peft
import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file
from torch.nn import functional

import glmtune
from glmtune.core.config.options import TrainOptions
from glmtune.training.schedule import Schedule

from support import build, plain, runs, tiny

FAMILIES = ["llama", "qwen2", "qwen3", "glm", "gpt2", "chatglm"]


def result_of(run, method):
    return {"model" if method in ("full", "freeze") else "adapter": run / "final"}


@pytest.mark.parametrize("method", build.DENSE_METHODS)
@pytest.mark.parametrize("family", FAMILIES)
def test_it_learns_and_the_result_reloads_to_the_same_loss(model_folder, data, family, method, tmp_path):
    job = {"model": model_folder(family), "data": data}
    rate = {"ptuning": 0.1}.get(method, 1e-2)
    summary = glmtune.train(
        **job, **build.METHODS[method], learning_rate=rate, max_steps=15, eval_data=data, output=tmp_path
    )
    assert summary["eval_loss"] < glmtune.evaluate(**job)["loss"] - 0.05
    assert glmtune.evaluate(**job | result_of(tmp_path, method))["loss"] == pytest.approx(
        summary["eval_loss"], abs=1e-5
    )


def test_full_training_is_a_plain_adamw_loop(llama, data, tmp_path):
    job = {"model": llama, "data": data, "batch_size": 4, "max_steps": 5, "seed": 3}
    recipe = {
        "learning_rate": 1e-3,
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "label_smoothing": 0.1,
        "warmup_steps": 2,
    }
    glmtune.train(**job, **recipe, method="full", micro_batch_tokens=40, output=tmp_path)

    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    decayed = [weight for weight in model.parameters() if weight.ndim > 1]
    others = [weight for weight in model.parameters() if weight.ndim == 1]
    optimizer = torch.optim.AdamW([{"params": decayed}, {"params": others, "weight_decay": 0}], weight_decay=0.1)
    for row, share in zip(runs.logged(tmp_path), [1 / 2, 1, 1, 2 / 3, 1 / 3], strict=True):
        rows = glmtune.inspect(**job, step=row["step"])["rows"]
        logits = torch.cat([model(torch.tensor([each["input_ids"]])).logits[0] for each in rows])
        targets = torch.tensor([target for each in rows for target in each["target_ids"]])
        loss = functional.cross_entropy(logits, targets, label_smoothing=0.1)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * share
        optimizer.step()
        optimizer.zero_grad()
        wanted = {"loss": loss.item(), "grad_norm": norm.item(), "learning_rate": 1e-3 * share, "tokens": len(targets)}
        assert row == pytest.approx(wanted | {"step": row["step"]}, rel=1e-4)
    torch.testing.assert_close(runs.final_weights(tmp_path), dict(model.state_dict()), atol=2e-5, rtol=0)


@pytest.mark.parametrize("method", ["lora", "dora", "rslora"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "glm"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_stock_peft_loads_our_adapter_and_we_load_its(model_folder, data, family, method, tmp_path):
    job = {"model": model_folder(family), "data": data}
    glmtune.train(**job, **build.METHODS[method], learning_rate=1e-2, max_steps=3, output=tmp_path)
    base = transformers.AutoModelForCausalLM.from_pretrained(job["model"])
    stock = peft.PeftModel.from_pretrained(base, tmp_path / "final")
    stock.save_pretrained(tmp_path / "theirs")
    wanted = plain.stock_loss(stock, glmtune.inspect(**job, limit=99)["rows"])
    for adapter in ("final", "theirs"):
        assert glmtune.evaluate(**job, adapter=tmp_path / adapter)["loss"] == pytest.approx(wanted, abs=1e-5)


def test_stock_transformers_loads_a_full_result_with_its_template(model_folder, data, tmp_path):
    base = shutil.copytree(model_folder("gpt2"), tmp_path / "base")
    tiny.edit_json(base / "generation_config.json", temperature=0.7)  # transformers would refuse to save this.
    summary = glmtune.train(model=base, data=data, eval_data=data, method="full", max_steps=2, output=tmp_path / "run")
    final, rows = tmp_path / "run" / "final", glmtune.inspect(model=base, data=data, limit=99)["rows"]
    stock = transformers.AutoModelForCausalLM.from_pretrained(final)
    assert plain.stock_loss(stock, rows) == pytest.approx(summary["eval_loss"], abs=1e-5)
    messages = [{"role": "user", "content": tiny.records(1)[0]["prompt"]}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(final)
    assert (
        tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        == rows[0]["spans"][0]["text"]
    )
    assert tokenizer.eos_token_id in stock.generation_config.eos_token_id


@pytest.mark.parametrize(("family", "head_moves"), [("llama", True), ("qwen3", False)])
def test_freeze_changes_the_upper_layers_only(model_folder, data, family, head_moves, tmp_path):
    glmtune.train(model=model_folder(family), data=data, method="freeze", freeze_layers=2, max_steps=2, output=tmp_path)
    before = load_file(model_folder(family) / "model.safetensors")
    moved = {name for name, weight in runs.final_weights(tmp_path).items() if not torch.equal(weight, before[name])}
    upper = {name for name in before if name.startswith(("model.layers.2.", "model.norm."))}
    assert moved == upper | ({"lm_head.weight"} if head_moves else set())


def test_lora_targets(llama, data, tmp_path):
    job = {"model": llama, "data": data, "max_steps": 1}
    for name, targets in (("all", []), ("some", "q_proj, v_proj")):
        glmtune.train(**job, lora_targets=targets, output=tmp_path / name)
    adapted = [{name.split(".")[-3] for name in runs.final_weights(tmp_path / run)} for run in ("all", "some")]
    assert adapted[0] == {f"{part}_proj" for part in ("q", "k", "v", "o", "gate", "up", "down")}
    assert adapted[1] == {"q_proj", "v_proj"}
    with pytest.raises(glmtune.InputError, match="Did you mean v_proj"):
        glmtune.train(**job, lora_targets="q_proj,v_prj", output=tmp_path / "typo")


def check_half_precision(folder, data, method, dtype, device, run):
    job = {
        "model": folder,
        "data": data,
        "max_steps": 3,
        "learning_rate": 1e-3,
        "device": device,
        **build.METHODS[method],
    }
    glmtune.train(**job, dtype="float32", output=run / "exact")
    glmtune.train(**job, dtype=dtype, recompute=True, output=run / "half")
    for half, exact in zip(runs.logged(run / "half"), runs.logged(run / "exact"), strict=True):
        assert half["loss"] == pytest.approx(exact["loss"], rel=0.02)
        assert half["grad_norm"] == pytest.approx(exact["grad_norm"], rel=0.15)
    state = load_file(run / "half" / "checkpoints" / "step-000003" / "optimizer.safetensors")
    assert {tensor.dtype for tensor in state.values()} == {torch.float32}
    assert method == "freeze" or {tensor.dtype for tensor in runs.final_weights(run / "half").values()} == {
        torch.float32
    }


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("method", ["lora", "dora", "projected", "freeze", "full"])
@pytest.mark.parametrize("family", ["llama", "chatglm", "gpt2"])
def test_half_precision_follows_float32(model_folder, data, family, method, dtype, device, tmp_path):
    check_half_precision(model_folder(family), data, method, dtype, device, tmp_path)


def test_an_overflowing_float16_step_is_redone_at_a_lower_scale_not_skipped(llama, data, tmp_path):
    job = {"model": llama, "data": data, "max_steps": 2, "batch_size": 1, "method": "full", "learning_rate": 1e-3}
    glmtune.train(**job, dtype="float16", output=tmp_path / "half")
    glmtune.train(**job, output=tmp_path / "exact")
    scale = json.loads((tmp_path / "half" / "checkpoints" / "step-000002" / "loss_scale.json").read_text())
    assert scale["value"] < 2**16
    assert runs.losses(tmp_path / "half") == pytest.approx(runs.losses(tmp_path / "exact"), rel=0.01)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_non_finite_loss_names_its_step_and_record_and_keeps_the_checkpoint(cli, llama, dtype, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    weights = load_file(llama / "model.safetensors")
    weights["model.embed_tokens.weight"][tiny.byte_tokenizer().convert_tokens_to_ids("~")] = torch.inf
    save_file(weights, model / "model.safetensors")
    rows = tiny.records(10)
    poisoned = Schedule(TrainOptions(data="-", batch_size=2), 10).indices(3)[1]
    rows[poisoned]["prompt"] = "~"
    job = {"model": model, "data": tiny.write_jsonl(tmp_path / "d.jsonl", rows), "batch-size": 2, "dtype": dtype}

    outcome = cli("train", *runs.flags(job), "--save-steps", 1, "--keep-checkpoints", 1, "--output", tmp_path / "run")

    assert outcome.status == 1
    assert "At step 3 the loss is not finite" in outcome.err
    assert f"It comes from {tmp_path}/d.jsonl:{poisoned + 1}." in outcome.err
    assert runs.checkpoints(tmp_path / "run") == ["step-000001", "step-000002"]  # The second has given no finite loss.
    assert not (tmp_path / "run" / "final").exists()


def test_weights_that_overflow_are_never_saved(llama, data, tmp_path):
    with pytest.raises(glmtune.RunError, match="After step 1 the weights are not finite"):
        glmtune.train(model=llama, data=data, learning_rate=1e39, max_steps=1, output=tmp_path)
    assert not list(tmp_path.glob("**/*.safetensors"))


def test_a_result_that_cannot_compute_a_loss_is_no_success(llama, data, tmp_path):
    with pytest.raises(glmtune.RunError, match="After step 1 the loss is not finite"):
        glmtune.train(model=llama, data=data, dtype="float16", learning_rate=1e3, max_steps=1, output=tmp_path)
    assert not (tmp_path / "final").exists()


def test_stock_transformers_does_not_round_what_freeze_trained(llama, data, tmp_path):
    glmtune.train(model=llama, data=data, method="freeze", dtype="bfloat16", max_steps=2, output=tmp_path)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    assert torch.equal(stock.model.norm.weight, runs.final_weights(tmp_path)["model.norm.weight"])


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_a_peft_adapter_on_the_head_and_the_embedding(llama, data, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj", "lm_head", "embed_tokens"], init_lora_weights=False)
    stock = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(llama), config)
    stock.peft_config["default"].init_lora_weights = True
    stock.save_pretrained(tmp_path)
    wanted = plain.stock_loss(stock, glmtune.inspect(model=llama, data=data, limit=99)["rows"])
    assert glmtune.evaluate(model=llama, data=data, adapter=tmp_path)["loss"] == pytest.approx(wanted, abs=1e-5)


def test_the_run_folder(llama, data, tmp_path):
    job = {"model": llama, "data": data, "eval_fraction": 0.2, "batch_size": 3, "epochs": 2}
    summary = glmtune.train(**job, eval_steps=4, save_steps=2, output=tmp_path)
    rows = tiny.read_jsonl(tmp_path / "metrics.jsonl")
    steps = [row for row in rows if "loss" in row]
    assert [row["step"] for row in steps] == [1, 2, 3, 4, 5, 6]
    assert set(steps[0]) == {"step", "loss", "grad_norm", "learning_rate", "tokens", "seconds"}
    assert [row["step"] for row in rows if "eval_loss" in row] == [4, 6]
    assert summary == json.loads((tmp_path / "summary.json").read_text())
    assert summary["tokens"] == sum(row["tokens"] for row in steps) == 2 * glmtune.inspect(**job)["tokens"]
    assert summary["train_seconds"] >= sum(row["seconds"] for row in steps)
    assert summary["peak_bytes"] > 2**26
    assert runs.checkpoints(tmp_path) == ["step-000004", "step-000006"]
    record = yaml.safe_load((tmp_path / "run.yaml").read_text())
    assert (record["format_version"], record["learning_rate"], record["dtype"]) == (1, 2e-4, "float32")
    assert record["versions"]["torch"] == torch.__version__

    glmtune.train(tmp_path / "run.yaml", output=tmp_path / "again")
    runs.assert_same_run(tmp_path / "again", tmp_path)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.8536, 0.5, 0.1464])],
)
def test_schedules(schedule, rates):
    made = Schedule(TrainOptions(data="-", learning_rate=1, max_steps=6, warmup_steps=2, schedule=schedule), 10)
    assert [made.learning_rate(step) for step in range(1, 7)] == pytest.approx([0.5, 1, *rates], abs=1e-4)


def test_a_models_own_dropout_is_off_unless_asked_for(cli, model_folder, data, tmp_path):
    model = shutil.copytree(model_folder("gpt2"), tmp_path / "model")
    tiny.edit_json(model / "config.json", resid_pdrop=0.5)
    job = {"model": model, "data": data, "batch-size": 10, "max-steps": 2, "learning-rate": 0.01}
    assert "--model-dropout turns it on" in cli("train", *runs.flags(job), "--output", tmp_path / "off").err
    glmtune.train(**job, model_dropout=True, output=tmp_path / "model's")
    glmtune.train(**job, lora_dropout=0.5, output=tmp_path / "lora's")
    off, models, loras = (runs.losses(tmp_path / name) for name in ("off", "model's", "lora's"))
    assert off[0] == pytest.approx(glmtune.evaluate(model=model, data=data)["loss"]) == loras[0] != models[0]
    assert off[1] != loras[1]


def test_running_out_of_memory_gets_a_remedy(llama, data, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "glmtune.ops.chunked_head.ChunkedHead.backward", lambda *_: torch.empty(2**60, dtype=torch.uint8)
    )
    with pytest.raises(glmtune.RunError, match=r"(?s)Out of memory.*--memory-limit"):
        glmtune.train(model=llama, data=data, output=tmp_path)
