"""The slow, obvious computations that the packed path is held to."""

import torch
from torch.nn import functional

from glmtune.commands.check.plain import (  # noqa: F401
    DenseAttention,
    gradients_alone,
    logits_alone,
    stock_layers,
    visibility,
)


@torch.no_grad()
def stock_loss(model, rows):
    """A transformers or peft model's mean loss on rows of `inspect`."""
    total = count = 0
    for row in rows:
        targets = torch.tensor(row["target_ids"])
        logits = model(input_ids=torch.tensor([row["input_ids"]])).logits[0]
        total += functional.cross_entropy(logits, targets, reduction="sum").item()
        count += int((targets >= 0).sum())
    return total / count


def assert_gradients(model, expected, tolerance=1e-4):
    assert_gradients_of(model.trainable, expected, tolerance)


def assert_gradients_of(weights, expected, tolerance=1e-4):
    largest = max(float(gradient.abs().max()) for gradient in expected.values())
    assert largest > 0
    for name, weight in weights.items():
        assert weight.dtype == weight.grad.dtype == torch.float32
        # The floor is for gradients that are zero but for rounding, such as a key's bias.
        scale = max(float(expected[name].abs().max()), 1e-2 * largest)
        assert float((weight.grad - expected[name]).abs().max()) <= tolerance * scale, name


def real_peak(work):
    """The peak of torch's allocations, including the kernels' scratch space."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted((e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"), key=_start)
    return int(torch.tensor([event.nbytes() for event in events]).cumsum(0).max())


def _start(event):
    return event.start_ns()
