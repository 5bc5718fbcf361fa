"""Training with torch alone: in one process, or with DDP, FSDP2 and tensor parallelism."""

import math
from pathlib import Path

import torch

from glmtune.core.config.options import TrainOptions
from glmtune.distributed.context import DistributedContext, Poll
from glmtune.engines.base import BaseEngine
from glmtune.engines.gradients import MicroBatches, add_gradients, own_poll
from glmtune.engines.optim.adamw import AdamW
from glmtune.engines.routing import StepRouting
from glmtune.methods.tuned import TunedModel
from glmtune.objectives.base import Objective, StepLoss


class NativeEngine(BaseEngine):
    def __init__(
        self, model: TunedModel, objective: Objective, recipe: TrainOptions, world: DistributedContext
    ) -> None:
        super().__init__(model, objective, recipe, world)
        self._placement = model.placement
        self._optimizer = AdamW(self._weights, recipe, model.placement, model.embeddings)

    def _add_gradients(
        self, packs: MicroBatches, loss: StepLoss, scale: float, routing: StepRouting, poll: Poll
    ) -> torch.Tensor:
        scale *= self._scale_value * self._placement.gradient_factor
        return add_gradients(self._model, packs, loss, scale, routing, poll=own_poll(self._world, poll))

    def _update(self, learning_rate: float) -> float:
        placement = self._placement
        placement.sum_gradients(self._weights.values())
        gradients = {w: placement.local(w.grad) for w in self._weights.values() if w.grad is not None}
        counted = [
            own for weight, own in gradients.items() if own.numel() and placement.counts_towards_the_norm(weight)
        ]
        norms = self._world.numbers("the gradient's norm", float(torch.nn.utils.get_total_norm(counted)))
        if math.isfinite(norm := math.hypot(*norms) / self._scale_value):
            self._unscale_and_clip(list(gradients.values()), norm)
            self._optimizer.step(learning_rate)
        return norm

    def _drop_gradients(self) -> None:
        for weight in self._weights.values():
            weight.grad = None

    def _save_optimizer(self, folder: Path) -> None:
        self._optimizer.save(folder)

    def _load_optimizer(self, folder: Path) -> None:
        self._optimizer.load(folder)
