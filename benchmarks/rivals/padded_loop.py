"""The loop that most scripts have: pad to the longest, one mask, every logit, peft's layers. Run as a script: JOB.

The original ChatGLM code does not load on current transformers, so the weights are loaded by glmtune.
"""

import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from job import EXAMPLES, FOLDER, OPTIONS, Log
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from glmtune.models.forwards import original_forwards
from glmtune.models.hf.network import CausalNetwork

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from workload import opened, starting_model


def padded(rows, filler=0):
    return pad_sequence(rows, batch_first=True, padding_value=filler).to(OPTIONS["device"])


def attend(mask, prefix, layer, *heads):
    """Each of `heads` is [heads, examples x length, head size]."""
    query, key, value = (each.unflatten(1, (len(mask), -1)).transpose(0, 1) for each in heads)
    if prefix:
        key, value = (
            torch.cat([learnt.to(own.dtype).expand(len(mask), -1, -1, -1), own], dim=2)
            for learnt, own in zip(prefix[layer], (key, value), strict=True)
        )
    return functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(0, 1)


def logits_of(model, examples):
    network, ids = model.network, padded([torch.tensor(example["input_ids"]) for example in examples])
    if isinstance(network, CausalNetwork):  # Padding on the right is hidden by the causal edge.
        return network.module(input_ids=ids, use_cache=False).logits.flatten(0, 1)
    positions = padded([torch.tensor(example["positions"]).T for example in examples])
    bidirectional = torch.tensor([example["bidirectional"] for example in examples], device=ids.device)
    columns = torch.arange(-model.prefix_length, ids.shape[1], device=ids.device)
    mask = (columns <= columns[model.prefix_length :, None]) | (columns < bidirectional[:, None, None, None])
    batch = SimpleNamespace(input_ids=ids.flatten(), positions=positions.flatten(0, 1).T)
    prefix = model.modules["prefix"]() if model.prefix_length else None
    return network.logits(network.hidden_states(batch, partial(attend, mask, prefix)))


def train(model, size):
    weights, log, dtype = list(model.trainable.values()), Log(), model.plan.dtype
    optimizer = torch.optim.AdamW(weights, OPTIONS["learning_rate"], weight_decay=0, fused=True)
    for start in range(0, len(EXAMPLES), size):
        log.begin_step()
        examples = EXAMPLES[start : start + size]
        targets = padded([torch.tensor(example["target_ids"]) for example in examples], -100).flatten()
        with torch.autocast(OPTIONS["device"], torch.bfloat16, enabled=dtype == torch.bfloat16):
            loss = functional.cross_entropy(logits_of(model, examples).float(), targets)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        log.end_step(loss.detach(), norm)


if __name__ == "__main__":
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would compile again for every batch's length.
    loaded = starting_model(*opened(FOLDER))
    if isinstance(loaded.network, CausalNetwork):
        loaded.network.module.set_attn_implementation("sdpa")
    with original_forwards(loaded.modules):
        train(loaded, OPTIONS["batch_size"])
