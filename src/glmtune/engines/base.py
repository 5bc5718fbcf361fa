"""The optimizer step that all engines share: the same loss, the same checks and the same gradient clipping."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict
from itertools import chain
from pathlib import Path

import torch

from glmtune.compat.torch import foreach_mul_
from glmtune.core.config.options import TrainOptions
from glmtune.core.example import Example, Group
from glmtune.core.expert_load import Counts
from glmtune.core.storage.files import json_text, read_json_object
from glmtune.data.batching.packing import computed_tokens, divided_ties, micro_batches, split_concurrent, split_evenly
from glmtune.data.batching.shared_prefix import with_shared_prefixes
from glmtune.devices import memory
from glmtune.devices.out_of_memory import retry_step_on_oom
from glmtune.distributed.context import DistributedContext
from glmtune.engines.concurrent import is_concurrent, set_gradients
from glmtune.engines.gradients import MicroBatches, dummy_example, scheduled_micro_batches
from glmtune.engines.optim.loss_scale import LossScale
from glmtune.engines.protocol import NotFinite, Poll, StepResult
from glmtune.engines.routing import StepRouting
from glmtune.engines.scoring import ModelScorer, distributed_mean_loss, sum_over_replicas
from glmtune.methods.tuned import TunedModel
from glmtune.objectives.base import Objective, StepLoss
from glmtune.objectives.cross_entropy import CrossEntropyLoss

_LOSS_SCALE_FILE = "loss_scale.json"


class BaseEngine(ABC):
    """Base class of the engines. Every rank gets the whole step, computes its share, and returns the same numbers."""

    def __init__(
        self, model: TunedModel, objective: Objective, recipe: TrainOptions, world: DistributedContext
    ) -> None:
        self._model, self._objective, self._recipe, self._world = model, objective, recipe, world
        self._weights = model.trainable
        self._scale = LossScale() if model.plan.dtype == torch.float16 else None

    def trial_step(self, examples: Sequence[Example], follows_another: bool) -> None:
        """Run the largest micro-batch once and discard its gradients, so that memory runs out now if at all."""
        self._world.begin("trying the largest micro-batch")

        def work() -> None:
            self._drop_gradients()
            routing = StepRouting(self._model, self._recipe.router_loss)
            # A later micro-batch finds the gradients allocated, unless the whole step is one pass.
            is_one_pass = self._model.plan.streaming and not self._model.plan.pass_tokens
            for own in ((), examples) if follows_another and not is_one_pass else (examples,):
                packs = self._micro_batches(own, lambda: None, examples[0])
                loss = self._objective.trial_loss(own) or CrossEntropyLoss(own, self._recipe.label_smoothing)
                self._add_gradients(packs, loss, 0.0, routing, lambda: None)

        retry_step_on_oom(work, "the trial of the largest micro-batch", self._model, examples, training=True)
        self._drop_gradients()

    def step(self, groups: Sequence[Group], learning_rate: float, seed: int, poll: Poll) -> StepResult:
        self._world.step += 1
        self._world.begin("training")
        self._world.agree_to_go_on(poll)
        loss = self._objective.loss(groups, self._scorer(poll))
        plan, examples = self._model.plan, loss.examples
        arranged = with_shared_prefixes(examples) if self._recipe.shares_prefixes else examples
        parts = (
            split_concurrent(arranged, plan.concurrency)
            if plan.concurrency > 1
            else split_evenly(arranged, plan.layout.replicas)
        )
        try:
            while True:
                metrics, expert_counts = self._gradients(loss, parts, seed, poll)
                if math.isfinite(norm := self._update(learning_rate)):
                    break
                if self._scale is None or not self._scale.lower():
                    raise NotFinite("gradient")
        finally:
            self._drop_gradients()
        if self._scale:
            self._scale.step_succeeded()
        packs = (pack for own in parts for pack in micro_batches(own, self._model.plan.micro_batch_tokens))
        tokens = sum(map(len, examples))
        return StepResult(metrics, norm, tokens, tokens - sum(map(computed_tokens, packs)), expert_counts)

    def evaluate(self, examples: Sequence[Example], poll: Poll) -> float:
        return distributed_mean_loss(self._model, self._world, examples, poll)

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
    def _add_gradients(
        self, packs: MicroBatches, loss: StepLoss, scale: float, routing: StepRouting, poll: Poll
    ) -> torch.Tensor:
        """Add the gradient of `scale` times the summed loss, times the loss scale. Returns each target's logprob."""

    @abstractmethod
    def _update(self, learning_rate: float) -> float:
        """All-reduce, clip and apply the gradients, and return their norm. If that is not finite, change nothing."""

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
            foreach_mul_(gradients, factor)

    def _micro_batches(self, own: Sequence[Example], poll: Poll, like: Example) -> MicroBatches:
        return scheduled_micro_batches(own or [dummy_example(like)], self._model, self._world, poll, like)

    def _scorer(self, poll: Poll) -> ModelScorer:
        return ModelScorer(self._model, self._world, poll, self._recipe.share_starts)

    def _gradients(
        self, loss: StepLoss, parts: list[list[Example]], seed: int, poll: Poll
    ) -> tuple[dict[str, float], Counts | None]:
        """Compute a step's gradients and metrics. `parts` has one share for each replica or concurrent thread."""
        world, examples, normalizer = self._world, loss.examples, loss.normalizer
        replica = world.rank // self._model.plan.layout.tensor_parallel
        own_parts = [parts[replica]] if world.size > 1 else parts
        own = list(chain(*own_parts))

        def work(routing: StepRouting) -> torch.Tensor:
            self._drop_gradients()
            budget = self._model.plan.micro_batch_tokens
            if any(example.tied for example in examples):
                divided = [example for part in own_parts for example in divided_ties(part, budget)]
                loss.look_ahead(divided, self._scorer(poll).alone(divided, examples[0]))
            torch.manual_seed(seed + replica)  # So a checkpoint needs no generator state.
            first = self._micro_batches(own_parts[0], poll, examples[0])
            if len(own_parts) == 1:
                return self._add_gradients(first, loss, 1 / normalizer, routing, poll)
            second = micro_batches(parts[1], budget)
            # Memory may have run out since the step was divided.
            if not is_concurrent(self._model):
                return self._add_gradients(chain(first, second), loss, 1 / normalizer, routing, poll)
            return set_gradients(self._model, first, second, loss, self._scale_value / normalizer, routing)

        def attempt() -> tuple[torch.Tensor, StepRouting]:
            # The router loss is a mean over examples, whatever the objective's is over.
            routing = StepRouting(self._model, self._recipe.router_loss * normalizer / len(examples))
            return work(routing), routing

        logprobs, routing = retry_step_on_oom(attempt, "a step", self._model, own, training=True)
        metrics = {
            name: sum_over_replicas(world, self._model, f"the {name}", float(each.sum(dtype=torch.float64)))
            / normalizer
            for name, each in loss.metrics(own, logprobs).items()
        }
        if not math.isfinite(metrics["loss"]):
            counts = [example.target_count for example in own]
            by_example = zip(own, logprobs.split(counts) if own else (), strict=True)
            places = [example.index for example, each in by_example if not each.isfinite().all()]
            blamed = {place for each in world.gather("the records at fault", places) for place in each}
            raise NotFinite("loss", [examples[place] for place in sorted(blamed)])
        routing_metrics, expert_counts = routing.summed(world, len(examples))
        return metrics | routing_metrics, expert_counts
