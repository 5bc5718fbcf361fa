"""Assemble the parts below the commands."""

import itertools
import random
import shutil
from datetime import date

import torch

from glmtune.core.batch import Batch
from glmtune.core.chat.conversation import Conversation, Message
from glmtune.core.config.options import MethodOptions
from glmtune.core.example import causal_example
from glmtune.core.plan import Plan
from glmtune.methods.registry import make_method
from glmtune.methods.tuned import TunedModel
from glmtune.models.family import TemplateChoice
from glmtune.models.registry import open_family

METHODS = {
    "lora": {"method": "lora"},
    "experts": {"method": "lora", "lora_experts": True},
    "dora": {"method": "lora", "dora": True},
    "rslora": {"method": "lora", "rslora": True},
    "ptuning": {"method": "ptuning", "prefix_length": 5},
    "projected": {"method": "ptuning", "prefix_length": 5, "prefix_projection": True},
    "freeze": {"method": "freeze", "freeze_layers": 1},
    "full": {"method": "full"},
}
DENSE_METHODS = [name for name in METHODS if name != "experts"]


def plan(device="cpu", dtype=torch.float32, tokens=4096, chunk=16, recompute=False, narrow=None):
    return Plan(torch.device(device), dtype, tokens, chunk, 1000 * recompute, narrow)


def tuned(folder, method="full", quantization=None, compiled=False, **plan_settings):
    family = open_family(str(folder))
    method = make_method(MethodOptions(**METHODS[method]), family, None)
    model = TunedModel(family, method, plan(**plan_settings), quantization, compiled=compiled).load()
    generator = torch.Generator().manual_seed(1)
    for name, weight in model.trainable.items():
        if "lora_B" in name:  # It starts at zero, which would make A's gradient zero too.
            weight.data.copy_(torch.randn(weight.shape, generator=generator) * 0.1)
    return model


def template_of(folder, name="auto", today=date(2026, 1, 2), mask_token=None):
    return open_family(str(folder)).template(TemplateChoice(name, today, mask_token))


def conversation(*texts, system=None, trained="all"):
    messages = [Message("system", system)] if system else []
    for number, text in enumerate(texts):
        is_reply = number % 2 == 1
        learnt = is_reply and (trained == "all" or number == len(texts) - 1)
        messages.append(Message("assistant" if is_reply else "user", text, learnt))
    return Conversation(tuple(messages), "test:1")


def packed_logits(model, examples):
    """One tensor for each example."""
    logits = model.logits(model.hidden_states(Batch.of(examples, model.plan.device)))
    return logits.split([len(example) for example in examples])


def targets_of(example):
    return [token for token in example.target_ids.tolist() if token >= 0]


def orders(names, pairs=False):
    """Each alone, all together in shuffled orders, and perhaps every pair both ways round."""
    shuffled = [random.Random(seed).sample(names, len(names)) for seed in range(3)]
    return [*([name] for name in names), *shuffled, *(itertools.permutations(names, 2) if pairs else [])]


def copy_of(folder, to):
    """Writable, which the reference data is not."""
    shutil.copytree(folder, to, copy_function=shutil.copyfile, dirs_exist_ok=True)
    for path in (to, *to.rglob("*")):
        path.chmod(0o700)
    return to


def example_of(ids):
    return causal_example(ids, [False] * len(ids))
