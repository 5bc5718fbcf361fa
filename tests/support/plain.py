"""The slow, obvious computations that the packed path is held to."""

import torch
from torch.nn import functional

from glmtune.core.batch import Batch
from glmtune.models.forwards import original_forwards


def visibility(segments):
    """[tokens, tokens]: whether the row may see the column."""
    owner = [index for index, segment in enumerate(segments) for _ in range(segment.length)]

    def ancestors(index):
        parent = segments[index].parent
        return [] if parent is None else [parent, *ancestors(parent)]

    return torch.tensor(
        [
            [
                theirs in ancestors(mine) or (theirs == mine and (column <= row or not segments[mine].causal))
                for column, theirs in enumerate(owner)
            ]
            for row, mine in enumerate(owner)
        ]
    )


class DenseAttention:
    """One mask over every token, and the softmax written out."""

    def __init__(self, segments, prefix=()):
        self.visible, self.prefix = visibility(segments), prefix

    def __call__(self, layer, query, key, value, scale=None, dropout=0.0, window=None, softcap=None, sinks=None):
        visible = self.visible.to(query.device)
        if window:
            later_than_each = visible.flip(1).cumsum(1).flip(1)
            visible = visible & (later_than_each <= window)
        if self.prefix:
            key, value = (torch.cat(pair, dim=1) for pair in zip(self.prefix[layer], (key, value), strict=True))
            visible = functional.pad(visible, (key.shape[1] - len(visible), 0), value=True)
        key, value = (tensor.repeat_interleave(len(query) // len(tensor), dim=0) for tensor in (key, value))
        scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        scores = scores.masked_fill(~visible, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, scores.shape[1], 1)], dim=-1)
        return (scores.softmax(-1)[..., : key.shape[1]] @ value).transpose(0, 1)


def stock_layers(model):
    """peft's and transformers' own forward passes, around whatever attention they are given."""
    return original_forwards(model.network.module)


def logits_alone(model, example):
    batch, network = Batch.of([example], model.plan.device), model.network
    with stock_layers(model):
        return network.logits(network.hidden_states(batch, DenseAttention(batch.segments, model._prefix())))


def gradients_alone(model, examples, smoothing=0.0):
    """Each example by itself, with all its logits, under ordinary autograd."""
    total = 0
    for example in examples:
        targets = torch.from_numpy(example.target_ids).long().to(model.plan.device)
        logits = logits_alone(model, example)
        total = total + functional.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)
    loss = total / sum(example.target_count for example in examples)
    gradients = torch.autograd.grad(loss, list(model.trainable.values()))
    return loss.item(), dict(zip(model.trainable, gradients, strict=True))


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
