"""Packed steps, LoRA+ and whole modules beside LoRA, each against stock transformers and peft."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from peft.optimizers import create_loraplus_optimizer

import glmtune
from glmtune.data.batching.order import packs_of

from support import parity, plain, runs, tiny


@pytest.fixture
def job(llama, data):
    return {"model": llama, "data": data, "schedule": "constant", "warmup_steps": 0, "sample_replies": 0}


def test_a_pack_takes_the_longest_example_that_still_fits():
    assert packs_of([3, 7, 2, 5, 10, 4], 10) == [[4], [1, 0], [3, 5], [2]]
    lengths = [1 + number * 37 % 50 for number in range(2500)]
    packs = packs_of(lengths, 64)
    assert sorted(index for pack in packs for index in pack) == list(range(2500))
    assert max(sum(lengths[index] for index in pack) for pack in packs) == 64


def test_a_step_of_packs_has_the_loss_of_its_examples_alone(job, llama, tmp_path):
    job |= {"pack_examples": True, "max_length": 50, "batch_size": 2, "epochs": 1, "learning_rate": 0}
    seen = glmtune.inspect(**job, limit=1000)
    packs = packs_of([len(row["input_ids"]) for row in seen["rows"]], 50)
    assert len(packs) < seen["examples"] == len(seen["rows"])
    summary = glmtune.train(**job, output=tmp_path)
    assert (summary["steps"], summary["tokens"]) == (-(-len(packs) // 2), seen["tokens"])
    rows = glmtune.inspect(**job, step=1)["rows"]
    assert 50 < sum(len(row["input_ids"]) for row in rows) <= 100
    assert runs.losses(tmp_path)[0] == pytest.approx(plain.stock_loss(parity.stock_model(llama), rows), abs=1e-5)


def test_lora_plus_takes_pefts_steps(job, llama, tmp_path):
    job |= {"dora": True, "learning_rate": 0.01, "adam_epsilon": 1e-3, "max_grad_norm": 0, "batch_size": 2}
    glmtune.train(**job, max_steps=1, output=tmp_path / "start")
    job |= {"adapter": tmp_path / "start" / "final", "max_steps": 2, "lora_plus_ratio": 4}
    glmtune.train(**job, output=tmp_path / "plus")
    stock = parity.stock_model(llama, job["adapter"])
    optimizer = create_loraplus_optimizer(stock, torch.optim.AdamW, lr=0.01, loraplus_lr_ratio=4, eps=1e-3)
    take_two_steps(stock, optimizer, job)
    ours = parity.stock_model(llama, tmp_path / "plus" / "final")
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_whole_modules_take_pefts_steps_and_part_a_tied_head(job, model_folder, tmp_path):
    job |= {"model": (model := model_folder("qwen3")), "modules_to_save": "embed_tokens,lm_head,norm"}
    job |= {"learning_rate": 0.01, "adam_epsilon": 1e-3, "max_grad_norm": 0, "batch_size": 2, "lora_targets": "v_proj"}
    glmtune.train(**job | {"learning_rate": 0}, max_steps=1, output=tmp_path / "start")
    stock, base = parity.stock_model(model, tmp_path / "start" / "final"), parity.stock_model(model).state_dict()
    copies = {name: weight for name, weight in stock.base_model.model.state_dict().items() if "to_save" in name}
    assert len(copies) == 2 + sum("norm" in name for name in base)
    assert all(copy.equal(base[name.replace(".modules_to_save.default", "")]) for name, copy in copies.items())

    glmtune.train(**job, max_steps=1, output=tmp_path / "run")
    glmtune.train(**job, max_steps=2, output=tmp_path / "run")  # It resumes.
    take_two_steps(stock, torch.optim.AdamW(stock.parameters(), lr=0.01, eps=1e-3, weight_decay=0), job)
    ours = parity.stock_model(model, result := tmp_path / "run" / "final")
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=1e-5)
    glmtune.export(adapter=result, output=tmp_path / "merged")
    merged = parity.stock_model(tmp_path / "merged").state_dict()
    torch.testing.assert_close(merged, stock.merge_and_unload().state_dict(), rtol=0, atol=1e-5)
    with pytest.raises(glmtune.InputError, match="Leave --modules-to-save out"):
        glmtune.train(**job | {"modules_to_save": "lm_head"}, adapter=result, output=tmp_path / "other")
    with pytest.raises(glmtune.InputError, match="only the embedding, the head and norms"):
        glmtune.train(**job | {"modules_to_save": "o_proj"}, output=tmp_path / "other")


def test_an_older_pefts_norm_means_every_norm(llama, data, tmp_path):
    config = LoraConfig(
        target_modules=["v_proj"], modules_to_save=["norm", "input_layernorm", "post_attention_layernorm"]
    )
    stock = get_peft_model(parity.stock_model(llama), config)
    for weight in filter(lambda each: each.requires_grad, stock.parameters()):
        torch.nn.init.uniform_(weight)
    stock.save_pretrained(tmp_path)
    tiny.edit_json(tmp_path / "adapter_config.json", modules_to_save=["norm"])
    expected = plain.stock_loss(stock, glmtune.inspect(model=llama, data=data, limit=10)["rows"])
    assert glmtune.evaluate(model=llama, adapter=tmp_path, data=data)["loss"] == pytest.approx(expected, abs=1e-5)


def take_two_steps(stock, optimizer, job):
    for step in (1, 2):
        rows = glmtune.inspect(**job, step=step)["rows"]
        logits = torch.cat([stock(input_ids=torch.tensor([row["input_ids"]])).logits[0] for row in rows])
        targets = torch.tensor([target for row in rows for target in row["target_ids"]])
        torch.nn.functional.cross_entropy(logits, targets).backward()
        optimizer.step()
        optimizer.zero_grad()
