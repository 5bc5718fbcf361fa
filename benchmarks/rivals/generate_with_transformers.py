"""Greedy replies from transformers' `generate`, in one batch. Run as a script: MODEL PROMPTS.jsonl NEW_TOKENS."""

import json
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

name, data, new_tokens = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
chats = [[{"role": "user", "content": json.loads(line)["prompt"]}] for line in Path(data).read_text().splitlines()]
inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
model.generate(inputs["input_ids"][:1, -4:], max_new_tokens=2)  # As glmtune's probe does, this warms the kernels up.

started = time.perf_counter()
output = model.generate(**inputs, max_new_tokens=int(new_tokens), do_sample=False)[:, inputs["input_ids"].shape[1] :]
replies = tokenizer.batch_decode(output, skip_special_tokens=True)
seconds = time.perf_counter() - started
tokens = sum([*row[:-1], tokenizer.eos_token_id].index(tokenizer.eos_token_id) + 1 for row in output.tolist())
print(json.dumps({"seconds": seconds, "tokens": tokens, "replies": replies}))
