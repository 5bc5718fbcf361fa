"""Each of today's model types goes through train, eval, chat and serve. test_export_layouts.py has export."""

import shutil

import pytest
import torch
import transformers
from serving.test_serving import running

import glmtune

from support import parity, plain

PROMPT = "why is the red cat under the tree"


def stock_reply(stock, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(
        [{"role": "user", "content": PROMPT}], add_generation_prompt=True, return_tensors="pt"
    )["input_ids"]
    with torch.no_grad():
        output = stock.generate(input_ids=ids, max_new_tokens=8, do_sample=False, eos_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize("model_type", parity.TYPES)
def test_every_command(current_model, model_type, data, tmp_path):
    folder, adapter = current_model(model_type), tmp_path / "run" / "final"
    job = {"max_steps": 2, "batch_size": 2, "learning_rate": 0.02, "sample_replies": 0}
    summary = glmtune.train(model=folder, data=data, output=adapter.parent, lora_experts=model_type != "qwen3_5", **job)
    assert summary["steps"] == 2

    stock, rows = parity.stock_model(folder, adapter), glmtune.inspect(model=folder, data=data, limit=100)["rows"]
    loss = glmtune.evaluate(adapter=adapter, data=data)["loss"]
    assert loss == pytest.approx(plain.stock_loss(stock, rows), abs=1e-4)

    reply = glmtune.chat(adapter=adapter, prompt=PROMPT, max_new_tokens=8)["reply"]
    assert reply.strip() == stock_reply(stock, folder).rstrip("\ufffd").strip()  # We leave out a cut-off character.
    with running(adapter=[adapter]) as server:
        served = server.client.chat.completions.create(
            model="run", messages=[{"role": "user", "content": PROMPT}], temperature=0
        )
    assert served.choices[0].message.content == reply


@pytest.mark.planned
@pytest.mark.parametrize(
    ("name", "limit", "billions"), [("GLM-4.7-Flash", "24GiB", 29.9), ("GLM-4.5-Air", "80GiB", 106.9)]
)
def test_qlora_is_planned_from_the_published_config(shared, name, limit, billions, tmp_path):
    shutil.copyfile(shared / "reference" / "current" / "configs" / f"{name}.json", tmp_path / "config.json")
    answer = glmtune.plan(model=tmp_path, device="cuda", quantize="nf4", max_length=2048, memory_limit=limit)
    assert answer["fits"]
    # 4.5 bits for each weight, but 16 in the embedding and the head.
    assert 4.5 < 8 * answer["phases"]["train"]["weights"] / (billions * 1e9) < 4.8
