"""TRL's GRPO without vLLM. Run as a script: JOB REPLIES, the size of a micro-batch. It prints each step's figures."""

import json
import runpy
import sys
import time
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

job, at_once = Path(sys.argv[1]), int(sys.argv[2])
options = json.loads((job / "options.json").read_text())
replies, steps = options["batch_size"] * options["group_size"], []


class Timing(TrainerCallback):
    def on_step_begin(self, *_, **__):
        self._started = time.perf_counter(), time.process_time()

    def on_log(self, *_, logs, **__):
        if "reward" in logs:
            seconds = {"seconds": time.perf_counter() - self._started[0], "cpu": time.process_time() - self._started[1]}
            steps.append(seconds | {"generated": round(logs["completions/mean_length"] * replies)})


config = GRPOConfig(
    output_dir=str(job / "trl"),
    per_device_train_batch_size=at_once,
    gradient_accumulation_steps=replies // at_once,
    num_generations=options["group_size"],
    max_completion_length=options["max_new_tokens"],
    max_steps=options["max_steps"],
    learning_rate=options["learning_rate"],
    shuffle_dataset=False,
    gradient_checkpointing=False,
    use_cpu=True,
    bf16=False,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
)
GRPOTrainer(
    AutoModelForCausalLM.from_pretrained(options["model"], dtype="float32"),
    runpy.run_path(str(job / "reward.py"))["scrambled"],
    config,
    train_dataset=Dataset.from_list(list(map(json.loads, Path(options["data"]).read_text().splitlines()))),
    processing_class=AutoTokenizer.from_pretrained(options["model"]),
    peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    callbacks=[Timing()],
).train()
print("\n" + json.dumps(steps))
