"""The slow, obvious computations that the fast paths are held to, here and in the tests."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from glmtune.core.batch import Batch, Segment
from glmtune.core.example import Example
from glmtune.methods.tuned import TunedModel
from glmtune.models.forwards import original_forwards
from glmtune.ops.attention.segments import KeysValues


def visibility(segments: Sequence[Segment]) -> Tensor:
    """[tokens, tokens]: whether the row may see the column."""
    owner = [index for index, segment in enumerate(segments) for _ in range(segment.length)]

    def ancestors(index: int) -> list[int]:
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

    def __init__(self, segments: Sequence[Segment], prefix: Sequence[KeysValues] = ()) -> None:
        self.visible, self.prefix = visibility(segments), prefix

    def __call__(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None = None,
        dropout: float = 0.0,
        window: int | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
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


def stock_layers(model: TunedModel) -> AbstractContextManager[None]:
    """peft's and transformers' own forward passes, around whatever attention they are given."""
    return original_forwards(model.network.module)


def logits_alone(model: TunedModel, example: Example) -> Tensor:
    batch, network = Batch.of([example], model.plan.device), model.network
    attention: Any = DenseAttention(batch.segments, model.prefix())
    with stock_layers(model):
        return network.logits(network.hidden_states(batch, attention))


def gradients_alone(
    model: TunedModel, examples: Sequence[Example], smoothing: float = 0.0
) -> tuple[float, dict[str, Tensor]]:
    """Each example by itself, with all its logits, under ordinary autograd."""
    total: Any = 0
    for example in examples:
        targets = torch.from_numpy(example.target_ids).long().to(model.plan.device)
        logits = logits_alone(model, example)
        total = total + functional.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)
    loss = total / sum(example.target_count for example in examples)
    gradients = torch.autograd.grad(loss, list(model.trainable.values()))
    return loss.item(), dict(zip(model.trainable, gradients, strict=True))
