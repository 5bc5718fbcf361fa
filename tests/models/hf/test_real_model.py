"""SmolLM2-135M-Instruct against stock transformers and peft."""

import json

import peft
import pytest
import torch
import transformers

import glmtune

from support import plain, tiny

pytestmark = pytest.mark.planned


def test_eval_equals_stock_before_and_after_training(smollm, shared, tmp_path):
    records = json.loads((shared / "data" / "alpaca_en_demo.json").read_text(encoding="utf-8"))[1:5]
    job = {"model": smollm, "data": tiny.write_jsonl(tmp_path / "alpaca.jsonl", records)}
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    rows = []
    for record in records:
        question = "\n".join(filter(None, [record["instruction"], record["input"]]))
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)[
            "input_ids"
        ]
        reply = [*tokenizer(record["output"])["input_ids"], tokenizer.eos_token_id]
        rows.append({"input_ids": prompt + reply, "target_ids": [-100] * (len(prompt) - 1) + reply + [-100]})
    assert [{key: row[key] for key in rows[0]} for row in glmtune.inspect(**job, limit=6)["rows"]] == rows

    stock = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    before = plain.stock_loss(stock, rows)
    assert glmtune.evaluate(**job)["loss"] == pytest.approx(before, abs=1e-4)

    glmtune.train(**job, max_steps=2, batch_size=2, learning_rate=1e-3, sample_tokens=2, output=tmp_path / "run")
    after = plain.stock_loss(peft.PeftModel.from_pretrained(stock, tmp_path / "run" / "final"), rows)
    assert glmtune.evaluate(**job, adapter=tmp_path / "run" / "final")["loss"] == pytest.approx(after, abs=1e-4)
    assert after < before - 0.01


def test_chat_equals_stock_generation(smollm):
    question = "What is the capital of France?"
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    stock = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    output = stock.generate(**inputs, max_new_tokens=16)[0, inputs["input_ids"].shape[1] :]
    reply = glmtune.chat(model=smollm, prompt=question, max_new_tokens=16)["reply"]
    assert reply == tokenizer.decode(output, skip_special_tokens=True)
    assert "Paris" in reply
