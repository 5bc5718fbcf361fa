"""What a step is, on any engine: the same loss, the same checks and the same clipping."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict
from itertools import chain
from pathlib import Path

import torch

from glmtune.core.config.options import TrainOptions
from glmtune.core.example import Example
from glmtune.core.storage.files import json_text, read_json_object
from glmtune.data.batching.packing import computed_tokens, in_lanes, micro_batches, shares
from glmtune.data.batching.shared_prefix import with_shared_prefixes
from glmtune.devices import memory
from glmtune.devices.out_of_memory import within_memory
from glmtune.distributed.context import DistributedContext
from glmtune.engines.concurrent import ConcurrentMicroBatches
from glmtune.engines.eval_loss import over_replicas, packs_of, shared_mean_loss
from glmtune.engines.gradients import Packs, filler
from glmtune.engines.optim.loss_scale import LossScale
from glmtune.engines.protocol import NotFinite, Poll, StepResult
from glmtune.methods.tuned import TunedModel

_LOSS_SCALE_FILE = "loss_scale.json"


class BaseEngine(ABC):
    """Every process is given the whole step, takes its own share, and returns the same numbers."""

    def __init__(self, model: TunedModel, recipe: TrainOptions, world: DistributedContext) -> None:
        self._model, self._recipe, self._world = model, recipe, world
        self._weights = model.trainable
        self._scale = LossScale() if model.plan.dtype == torch.float16 else None
        self._lanes = ConcurrentMicroBatches(model)

    def try_out(self, examples: Sequence[Example], follows_another: bool) -> None:
        self._world.begin("trying the largest micro-batch")

        def work() -> None:
            self._drop_gradients()
            if follows_another:  # Then the gradients are there already.
                self._add_gradients(self._packs([], lambda: None, examples[0]), 0.0)
            self._add_gradients(self._packs(examples, lambda: None, examples[0]), 0.0)

        within_memory(work, "the trial of the largest micro-batch", self._model, examples, training=True)
        self._drop_gradients()

    def step(self, examples: Sequence[Example], learning_rate: float, seed: int, poll: Poll) -> StepResult:
        self._world.step += 1
        self._world.begin("training")
        self._world.agree_to_go_on(poll)
        plan, arranged = self._model.plan, with_shared_prefixes(examples) if self._recipe.shares_prefixes else examples
        parts = in_lanes(arranged, plan.lanes) if plan.lanes > 1 else shares(arranged, plan.layout.replicas)
        try:
            while True:
                loss = self._gradients(parts, seed, poll)
                if math.isfinite(norm := self._update(learning_rate)):
                    break
                if self._scale is None or not self._scale.lower():
                    raise NotFinite("gradient")
        finally:
            self._drop_gradients()
        if self._scale:
            self._scale.step_succeeded()
        packs = (pack for own in parts for pack in micro_batches(own, self._model.plan.micro_batch_tokens))
        return StepResult(loss, norm, sum(map(len, examples)) - sum(map(computed_tokens, packs)))

    def evaluate(self, examples: Sequence[Example], poll: Poll) -> float:
        return shared_mean_loss(self._model, self._world, examples, poll)

    @torch.no_grad()
    def weights_are_finite(self) -> bool:
        parts = [part for part in map(self._model.placement.local, self._weights.values()) if part.numel()]
        own = not parts or bool(torch.stack([end for part in parts for end in part.aminmax()]).isfinite().all())
        return all(self._world.numbers("whether the weights are finite", own))

    def save_state(self, folder: Path) -> None:
        self._save_optimizer(folder)
        if self._scale:
            (folder / _LOSS_SCALE_FILE).write_text(json_text(asdict(self._scale)), encoding="utf-8")

    def load_state(self, folder: Path) -> None:
        self._load_optimizer(folder)
        if self._scale and (folder / _LOSS_SCALE_FILE).is_file():
            self._scale = LossScale(**read_json_object(folder / _LOSS_SCALE_FILE))

    def peak_bytes(self) -> int:
        return int(max(self._world.numbers("the peak", memory.peak_bytes(self._model.plan.device))))

    @abstractmethod
    def _add_gradients(self, packs: Packs, weight: float) -> torch.Tensor:
        """Of `weight` times the summed loss, at the present scale. Returns each target's loss."""

    @abstractmethod
    def _update(self, learning_rate: float) -> float:
        """Sum the gradients over the processes, clip and apply them. Returns their norm, and if that is not finite
        changes nothing."""

    @abstractmethod
    def _drop_gradients(self) -> None: ...

    @abstractmethod
    def _save_optimizer(self, folder: Path) -> None: ...

    @abstractmethod
    def _load_optimizer(self, folder: Path) -> None: ...

    @property
    def _scale_value(self) -> float:
        return self._scale.value if self._scale else 1.0

    def _unscale_and_clip(self, gradients: list[torch.Tensor], norm: float) -> None:
        limit = self._recipe.max_grad_norm
        factor = (limit / (norm + 1e-6) if 0 < limit < norm else 1.0) / self._scale_value
        if factor != 1:
            torch._foreach_mul_(gradients, factor)

    def _packs(self, own: Sequence[Example], poll: Poll, like: Example) -> Packs:
        return packs_of(own or [filler(like)], self._model, self._world, poll, like)

    def _gradients(self, parts: list[list[Example]], seed: int, poll: Poll) -> float:
        """Returns the mean loss. There is a part for each replica, or in a single process for each lane."""
        world, examples = self._world, [example for part in parts for example in part]
        replica = world.rank // self._model.plan.layout.tensor_parallel
        own = parts[replica] if world.size > 1 else examples
        # Counted over the whole step first: a mean of micro-batch means would depend on the split.
        targets = sum(example.target_count for example in examples)

        def work() -> torch.Tensor:
            self._drop_gradients()
            torch.manual_seed(seed + replica)  # So a checkpoint needs no generator state.
            if world.size > 1 or len(parts) == 1:
                return self._add_gradients(self._packs(own, poll, examples[0]), 1 / targets)
            first = self._packs(parts[0], poll, examples[0])
            second = micro_batches(parts[1], self._model.plan.micro_batch_tokens)
            if self._model.plan.lanes == 1:  # Memory has run out since the step was divided.
                return self._add_gradients(chain(first, second), 1 / targets)
            return self._lanes.set_gradients(first, second, self._scale_value / targets, self._recipe.label_smoothing)

        losses = within_memory(work, "a step", self._model, own, training=True)
        loss = over_replicas(world, self._model, "the loss", float(losses.sum(dtype=torch.float64))) / targets
        if not math.isfinite(loss):
            by_example = zip(own, losses.split([example.target_count for example in own]) if own else (), strict=True)
            places = [examples.index(example) for example, each in by_example if not each.isfinite().all()]
            blamed = {place for each in world.gather("the culprits", places) for place in each}
            raise NotFinite("loss", [examples[place] for place in sorted(blamed)])
        return loss
