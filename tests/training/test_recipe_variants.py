"""Packed steps and LoRA+, each against stock transformers and peft."""

import pytest
import torch
from peft.optimizers import create_loraplus_optimizer

import glmtune
from glmtune.data.batching.order import packs_of

from support import parity, plain, runs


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
    for step in (1, 2):
        rows = glmtune.inspect(**job, step=step)["rows"]
        logits = torch.cat([stock(input_ids=torch.tensor([row["input_ids"]])).logits[0] for row in rows])
        targets = torch.tensor([target for row in rows for target in row["target_ids"]])
        torch.nn.functional.cross_entropy(logits, targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    ours = parity.stock_model(llama, tmp_path / "plus" / "final")
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=1e-5)
