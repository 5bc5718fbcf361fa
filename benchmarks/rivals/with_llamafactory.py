"""Run as a script: JOB."""

import sys
from types import ModuleType

import trainers
from job import FOLDER
from transformers.utils import is_torchaudio_available

if not is_torchaudio_available():  # LLaMA-Factory imports it even for text. transformers remembers this answer.
    sys.modules["torchaudio"] = ModuleType("torchaudio")

from llamafactory.train.tuner import run_exp

trainers.dataset().save_to_disk(FOLDER / "tokenized")
settings = {
    "model_name_or_path": str(FOLDER / "model"),
    "adapter_name_or_path": str(FOLDER / "start"),
    "stage": "sft",
    "do_train": True,
    "finetuning_type": "lora",
    "template": "smollm2",
    "dataset": "unused",
    "tokenized_path": str(FOLDER / "tokenized"),
    "disable_shuffling": True,
    "disable_gradient_checkpointing": True,
}
run_exp(settings | trainers.arguments(1), [trainers.Logging()])
