"""Add up a step's routing over its micro-batches and replicas: the experts' load, and the router loss."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

import numpy as np
import torch
from torch import Tensor

from glmtune.core.batch import Batch, send
from glmtune.core.expert_load import Counts, load_metrics
from glmtune.distributed.context import DistributedContext
from glmtune.methods.tuned import TunedModel
from glmtune.models.routing import Scoring, observed_by
from glmtune.objectives.router_loss import RouterLoss


class StepRouting:
    """One attempt at a step, on one rank. Concurrent micro-batches share it. For a dense model it does nothing."""

    def __init__(self, model: TunedModel, loss_weight: float = 0.0) -> None:
        """`loss_weight` is that of one example's router loss, beside the objective's summed loss."""
        self._model, self._loss_weight, self._lock = model, loss_weight, Lock()
        self._losses: list[Tensor] = []
        self._counts: Tensor | None = None
        if mixtures := model.network.mixtures:
            shape = len(mixtures), max(mixture.count for mixture in mixtures)
            self._counts = torch.zeros(shape, dtype=torch.int64, device=model.device)

    @contextmanager
    def observing(self, batch: Batch, scale: float) -> Iterator[None]:
        """Wrap a forward pass. Its backward pass then adds the router loss's gradient, times `scale`."""
        with observed_by(observer := self.observer(batch)):
            yield
        self.finish(observer, scale)

    def observer(self, batch: Batch) -> "MicroBatchRouting | None":
        """What to show a micro-batch's forward pass to. Pass it to `finish` before the backward pass."""
        return None if self._counts is None else MicroBatchRouting(batch, self._counts, self._loss_weight > 0)

    def finish(self, observer: "MicroBatchRouting | None", scale: float) -> None:
        if observer is None or self._counts is None:
            return
        with self._lock:
            self._counts += observer.counts
            if observer.loss:
                self._losses.append(observer.loss.finish(scale * self._loss_weight))

    def summed(self, world: DistributedContext, examples: int) -> tuple[dict[str, float], Counts | None]:
        """The whole step's metrics and counts. Every rank must call it. Only this waits for a GPU."""
        if self._counts is None:
            return {}, None
        copies, metrics = self._model.plan.layout.tensor_parallel, {}
        if self._loss_weight:
            own = math.fsum(torch.cat(self._losses).tolist())  # Exact, so the threads' order does not matter.
            metrics["router_loss"] = sum(world.numbers("the router loss", own)[::copies]) / examples
        counts = world.summed("the experts' load", self._counts.cpu()).numpy() // copies
        return metrics | load_metrics(counts), counts


class MicroBatchRouting:
    """The `RoutingObserver` of one micro-batch."""

    def __init__(self, batch: Batch, like: Tensor, with_loss: bool) -> None:
        self.counts, tokens = torch.zeros_like(like), len(batch.input_ids)
        # A dummy micro-batch is one token without a target, and counts for nothing.
        examples = batch.example_tokens if tokens > 1 or len(batch.target_ids) else ()
        repeats = np.zeros(tokens, dtype=np.int64)
        members = np.zeros((len(examples) if with_loss else 0, tokens), dtype=np.bool_)
        for number, places in enumerate(examples):
            repeats[places] += 1
            if with_loss:
                members[number, places] = True
        self._repeats = send(repeats, like.device)
        self.loss = RouterLoss(send(members, like.device), like.shape[1]) if with_loss else None

    @property
    def wants_scores(self) -> bool:
        return self.loss is not None

    def on_choices(self, layer: int, choices: Tensor) -> None:
        # Not bincount, which waits for a GPU to learn the size of its result.
        self.counts[layer].index_add_(0, choices.flatten(), self._repeats[:, None].expand_as(choices).flatten())
        if self.loss:
            self.loss.add_choices(layer, choices)

    def on_scores(self, layer: int, scores: Tensor, scoring: Scoring) -> None:
        assert self.loss
        self.loss.add_scores(layer, scores, scoring)

    def score_gradient(self, layer: int, scores: Tensor) -> Tensor:
        assert self.loss
        return self.loss.score_gradient(layer, scores)
