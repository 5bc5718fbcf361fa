"""Stock transformers and peft, tuned for a GPU. Run as a script: JOB.

It computes in bfloat16 with SDPA and fused AdamW, without gradient checkpointing. A step's examples are sorted by
length and taken a few at a time, so that little is padding, and the host never waits for the GPU within a step.
"""

import torch
from job import EXAMPLES, FOLDER, OPTIONS, Log
from peft import PeftModel
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

PADDED_TOKENS = 2048
DEVICE, DTYPE = OPTIONS["device"], getattr(torch, OPTIONS["dtype"])


def buckets(examples):
    examples = sorted(examples, key=lambda example: -len(example["input_ids"]))
    while examples:
        count = max(PADDED_TOKENS // len(examples[0]["input_ids"]), 1)
        yield examples[:count]
        examples = examples[count:]


def padded(examples, key, filler):
    rows = pad_sequence([torch.tensor(example[key]) for example in examples], batch_first=True, padding_value=filler)
    return rows.pin_memory().cuda(non_blocking=True) if DEVICE == "cuda" else rows


torch.backends.cuda.enable_cudnn_sdp(False)  # It would compile again for every batch's length.
base = AutoModelForCausalLM.from_pretrained(FOLDER / "model", dtype=DTYPE, device_map=DEVICE)
model, log, size = PeftModel.from_pretrained(base, FOLDER / "start", is_trainable=True), Log(), OPTIONS["batch_size"]
weights = [weight for weight in model.parameters() if weight.requires_grad]
optimizer = torch.optim.AdamW(weights, OPTIONS["learning_rate"], weight_decay=0, fused=True)
for start in range(0, len(EXAMPLES), size):
    log.begin_step()
    examples, total = EXAMPLES[start : start + size], 0.0
    count = sum(token >= 0 for example in examples for token in example["target_ids"])
    for bucket in buckets(examples):
        with torch.autocast(DEVICE, enabled=torch.float32 != DTYPE, dtype=torch.bfloat16):
            # Padding on the right is hidden by the causal edge.
            logits = model(input_ids=padded(bucket, "input_ids", 0), use_cache=False).logits.flatten(0, 1)
            loss = functional.cross_entropy(logits, padded(bucket, "target_ids", -100).flatten(), reduction="sum")
        (loss / count).backward()
        total += loss.detach() / count
    norm = torch.nn.utils.clip_grad_norm_(weights, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    log.end_step(total, norm)
