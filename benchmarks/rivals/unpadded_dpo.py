"""DPO with stock transformers and peft, one sequence at a time. Run as a script: JOB."""

import torch
from job import EXAMPLES, FOLDER, OPTIONS, Log
from peft import PeftModel
from torch.nn import functional
from transformers import AutoModelForCausalLM

base = AutoModelForCausalLM.from_pretrained(FOLDER / "model", dtype=torch.float32)
model, log, size = PeftModel.from_pretrained(base, FOLDER / "start", is_trainable=True), Log(), OPTIONS["batch_size"]
weights = [weight for weight in model.parameters() if weight.requires_grad]
optimizer = torch.optim.AdamW(weights, OPTIONS["learning_rate"], weight_decay=0, fused=True)
pairs = list(zip(EXAMPLES[::2], EXAMPLES[1::2], strict=True))


def logprob(example):
    logits = model(input_ids=torch.tensor([example["input_ids"]]), use_cache=False).logits[0]
    return -functional.cross_entropy(logits, torch.tensor(example["target_ids"]), reduction="sum")


for start in range(0, len(pairs), size):
    log.begin_step()
    step, total = pairs[start : start + size], 0.0
    for chosen, rejected in step:
        with torch.no_grad(), model.disable_adapter():
            reference = logprob(chosen) - logprob(rejected)
        loss = -functional.logsigmoid(OPTIONS["beta"] * (logprob(chosen) - logprob(rejected) - reference)) / len(step)
        loss.backward()
        total += loss.item()
    norm = torch.nn.utils.clip_grad_norm_(weights, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    log.end_step(total, norm)
