"""Stock transformers and peft with their default kernels, one example at a time. Run as a script: JOB."""

import torch
from job import EXAMPLES, FOLDER, OPTIONS, Log
from peft import PeftModel
from torch.nn import functional
from transformers import AutoModelForCausalLM

base = AutoModelForCausalLM.from_pretrained(FOLDER / "model", dtype=torch.float32)
model, log, size = PeftModel.from_pretrained(base, FOLDER / "start", is_trainable=True), Log(), OPTIONS["batch_size"]
weights = [weight for weight in model.parameters() if weight.requires_grad]
optimizer = torch.optim.AdamW(weights, OPTIONS["learning_rate"], weight_decay=0, fused=True)
for start in range(0, len(EXAMPLES), size):
    log.begin_step()
    examples, total = EXAMPLES[start : start + size], 0.0
    count = sum(token >= 0 for example in examples for token in example["target_ids"])
    for example in examples:
        logits = model(input_ids=torch.tensor([example["input_ids"]]), use_cache=False).logits[0]
        loss = functional.cross_entropy(logits, torch.tensor(example["target_ids"]), reduction="sum") / count
        loss.backward()
        total += loss.item()
    norm = torch.nn.utils.clip_grad_norm_(weights, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    log.end_step(total, norm)
