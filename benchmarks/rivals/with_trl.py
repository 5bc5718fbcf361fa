"""Run as a script: JOB [--whole-batch]. That is TRL's own default: one padded batch, with recomputation."""

import sys

import trainers
from job import FOLDER, OPTIONS
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

whole = "--whole-batch" in sys.argv
base = AutoModelForCausalLM.from_pretrained(FOLDER / "model", dtype=OPTIONS.get("dtype", "float32"))
settings = trainers.arguments(OPTIONS["batch_size"] if whole else 1)
SFTTrainer(
    PeftModel.from_pretrained(base, FOLDER / "start", is_trainable=True),
    SFTConfig(**settings, gradient_checkpointing=whole, train_sampling_strategy="sequential"),
    train_dataset=trainers.dataset(),
    processing_class=AutoTokenizer.from_pretrained(FOLDER / "model"),
    callbacks=[trainers.Logging()],
).train()
