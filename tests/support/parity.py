"""Compare a packed step with stock transformers and peft, which see each example alone."""

import json

import peft
import torch
import transformers
from torch.nn import functional

from glmtune.core.example import causal_example
from glmtune.data.batching.shared_prefix import with_shared_prefixes
from glmtune.engines.gradients import accumulate_gradients

from support import build, plain

MIXTURES = ["glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "glm5_next", "qwen3_moe", "qwen3_next", "qwen3_5_moe"]
MIXTURES += ["deepseek_v3", "gpt_oss", "gemma4", "mixtral", "granitemoe"]
TYPES = [*MIXTURES, "qwen3_5"]


def stock_model(folder, adapter=None):
    has_tower = "vision_config" in json.loads((folder / "config.json").read_text(encoding="utf-8"))
    kind = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    model, found = kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not found["missing_keys"] and not found["mismatched_keys"]
    return peft.PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model


def tree_of_examples():
    """Two levels of shared prefix, with forks at odd places, a branch of two tokens, and an unrelated example."""
    generator = torch.Generator().manual_seed(0)
    start, middle, *ends, alone = (
        torch.randint(8, 300, (n,), generator=generator).tolist() for n in (19, 18, 14, 2, 9, 23)
    )
    rows = [start + middle + ends[0], alone, start + ends[2], start + middle + ends[1]]
    examples = with_shared_prefixes([causal_example(ids, [True] * len(ids)) for ids in rows])
    assert sorted(example.shared for example in examples) == [0, 0, 19, 37]
    return examples


def stock_mean_loss(stock, examples):
    total = 0
    for example in examples:
        ids, targets = (torch.from_numpy(each).long() for each in (example.input_ids, example.target_ids))
        logits = stock(input_ids=ids[None], use_cache=False).logits[0]
        total = total + functional.cross_entropy(logits, targets, reduction="sum")
    return total / sum(example.target_count for example in examples)


def check_step(folder, method, scratch, **plan):
    """The loss and every gradient are within 1e-4 of stock. An adapter gets there through its saved file."""
    model, examples = build.tuned(folder, method, **plan), tree_of_examples()
    loss = accumulate_gradients(model, examples).mean()
    if method == "full":
        stock = stock_model(folder)
        ours = {name.removeprefix("model."): weight for name, weight in model.trainable.items()}
    else:
        model.save(None, scratch)
        stock, ours = stock_model(folder, scratch), model._method.adapter_tensors(model.network)
    (wanted := stock_mean_loss(stock, examples)).backward()
    torch.testing.assert_close(loss, wanted.detach(), rtol=0, atol=1e-4)
    theirs = {name.replace(".default", ""): w.grad for name, w in stock.named_parameters() if w.grad is not None}
    assert ours.keys() == theirs.keys()
    plain.assert_gradients_of(ours, theirs)
    return model
