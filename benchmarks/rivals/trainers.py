"""What TRL and LLaMA-Factory have in common: both are built on transformers' Trainer."""

from datasets import Dataset
from job import EXAMPLES, OPTIONS, OUTPUT, Log
from transformers import TrainerCallback


def arguments(at_once):
    return {
        "output_dir": str(OUTPUT),
        "per_device_train_batch_size": at_once,
        "gradient_accumulation_steps": OPTIONS["batch_size"] // at_once,
        "num_train_epochs": OPTIONS["epochs"],
        "learning_rate": OPTIONS["learning_rate"],
        "lr_scheduler_type": OPTIONS["schedule"],
        "use_cpu": OPTIONS["device"] == "cpu",
        "bf16": OPTIONS.get("dtype") == "bfloat16",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }


def dataset():
    """In glmtune's order. A label stands at its own token, one place later than a target."""
    return Dataset.from_list(
        [
            {
                "input_ids": example["input_ids"],
                "attention_mask": [1] * len(example["input_ids"]),
                "labels": [-100, *example["target_ids"][:-1]],
            }
            for example in EXAMPLES
        ]
    )


class Logging(TrainerCallback):
    def __init__(self):
        self._log = Log()

    def on_step_begin(self, *_, **__):
        self._log.begin_step()

    def on_log(self, *_, logs, **__):
        if "loss" in logs:
            self._log.end_step(logs["loss"], logs["grad_norm"])
