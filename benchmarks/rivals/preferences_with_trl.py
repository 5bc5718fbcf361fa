"""TRL's DPO or KTO on glmtune's token ids. Run as a script: JOB [--whole-batch], which is TRL's own default."""

import sys

import trainers
import trl
from datasets import Dataset
from job import EXAMPLES, FOLDER, OPTIONS
from peft import PeftModel
from torch.utils.data import SequentialSampler
from transformers import AutoModelForCausalLM, AutoTokenizer


def prompt_and_reply(example):
    first = next(place for place, target in enumerate(example["target_ids"]) if target >= 0)
    return example["input_ids"][: first + 1], [target for target in example["target_ids"] if target >= 0]


def row(one, other):
    """A chosen and a rejected reply, or for KTO a labelled and a mismatched one."""
    (prompt, reply), (_, other_reply) = prompt_and_reply(one), prompt_and_reply(other)
    if is_dpo:
        return {"prompt_ids": prompt, "chosen_ids": reply, "rejected_ids": other_reply}
    return {"prompt_ids": prompt, "completion_ids": reply, "KL_completion_ids": other_reply, "label": one["reward"] > 0}


is_dpo, whole = OPTIONS["task"] == "dpo", "--whole-batch" in sys.argv


class Trainer(trl.DPOTrainer if is_dpo else trl.KTOTrainer):
    def _prepare_dataset(self, dataset, *_):
        return dataset

    def _get_train_sampler(self, dataset=None):
        return SequentialSampler(self.train_dataset)


base = AutoModelForCausalLM.from_pretrained(FOLDER / "model", dtype="float32")
settings = trainers.arguments(OPTIONS["batch_size"] if whole else 1)
config = trl.DPOConfig if is_dpo else trl.KTOConfig
Trainer(
    PeftModel.from_pretrained(base, FOLDER / "start", is_trainable=True),
    args=config(**settings, beta=OPTIONS["beta"], max_length=None, gradient_checkpointing=whole),
    train_dataset=Dataset.from_list(list(map(row, EXAMPLES[::2], EXAMPLES[1::2]))),
    processing_class=AutoTokenizer.from_pretrained(FOLDER / "model"),
    callbacks=[trainers.Logging()],
).train()
