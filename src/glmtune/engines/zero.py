"""DeepSpeed ZeRO, stages 0 to 3. It sees float32 weights and torch's AdamW: precision and loss scale stay ours."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from glmtune.compat.deepspeed import link_optimizer_states, state_partition
from glmtune.core.batch import Batch
from glmtune.core.config.options import TrainOptions
from glmtune.core.example import Example
from glmtune.distributed.context import DistributedContext, Poll
from glmtune.distributed.fsdp import Root
from glmtune.distributed.zero3 import Zero3Placement, deepspeed
from glmtune.engines.base import BaseEngine
from glmtune.engines.gradients import MicroBatches
from glmtune.engines.optim.adamw import MOMENTS, stored_states, weight_groups
from glmtune.engines.routing import StepRouting
from glmtune.methods.tuned import TunedModel
from glmtune.objectives.base import Objective, StepLoss
from glmtune.objectives.cross_entropy import CrossEntropyLoss
from glmtune.ops.chunked_head import weights_for
from glmtune.weights.writing import DeferredTensor

BUCKET_ELEMENTS = 2**24
_SIZES = ("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size")


class ZeroEngine(BaseEngine):
    def __init__(
        self,
        model: TunedModel,
        objective: Objective,
        recipe: TrainOptions,
        world: DistributedContext,
        tuning: Mapping[str, Any],
        like: Example,
    ) -> None:
        """`tuning` is the user's `zero_optimization` section. `like` is any example, to make a dummy from."""
        super().__init__(model, objective, recipe, world)
        self._stage, self._placement = model.plan.layout.zero_stage, model.placement
        self._library = deepspeed(model.plan.device.type)
        self._steps = 0
        self._engine = self._library.initialize(
            model=Root(model.modules), optimizer=self._new_optimizer(), config=self._config(tuning)
        )[0]
        if isinstance(self._placement, Zero3Placement):
            self._placement.hand_over(model.modules)
        dummy = self._micro_batches([], lambda: None, like)
        self._add_gradients(dummy, CrossEntropyLoss(), 0.0, StepRouting(model), lambda: None)
        self._blank_update()  # It allocates the optimizer's state.
        if self._stage in (1, 2):
            link_optimizer_states(self._engine.optimizer)

    def trial_step(self, examples: Sequence[Example], follows_another: bool) -> None:
        super().trial_step(examples, follows_another)
        self._blank_update()

    def _add_gradients(
        self, packs: MicroBatches, loss: StepLoss, scale: float, routing: StepRouting, poll: Poll
    ) -> Tensor:
        model, logprobs = self._model, []
        scale *= model.plan.layout.replicas  # DeepSpeed averages over them.
        whole_scale = scale * self._scale_value
        if self._stage:  # DeepSpeed scales the loss that it is given, of which the router loss is no part.
            self._engine.optimizer.override_loss_scale(self._scale_value)
        else:
            scale = whole_scale

        def forward(batch: Batch) -> Tensor:
            head = loss.head(model, [batch])
            with routing.observing(batch, whole_scale):
                states = model.target_states(batch)
            return head.checkpointed_logprobs(states, batch.target_ids)

        for pack in packs:
            batch = Batch.of(pack, model.device)
            loss.before_pass(model, [batch], self._world.tick)
            own = self._engine(partial(forward, batch))
            self._engine.backward((own * weights_for(loss.target_weights(pack, model.device), own)).sum() * scale)
            logprobs.append(own.detach())
        return torch.cat(logprobs)

    def _update(self, learning_rate: float) -> float:
        for group in self._engine.optimizer.param_groups:
            group["lr"] = learning_rate * group["rate_ratio"]
        self._norm = math.inf
        self._engine.step()
        if self._stage and not self._engine.optimizer.overflow:
            self._norm = float(self._engine.get_global_grad_norm())
        self._steps += math.isfinite(self._norm)
        return self._norm

    def _drop_gradients(self) -> None:
        """Nothing to do: DeepSpeed drops the gradients in every update."""

    def _save_optimizer(self, folder: Path) -> None:
        tensors = {}
        for name, weight in self._weights.items():
            tensors[f"{name}/step"] = DeferredTensor.of(torch.tensor(float(self._steps)))
            for key in MOMENTS:
                pieces = partial(self._moment, weight, key)
                tensors[f"{name}/{key}"] = DeferredTensor(self._placement.whole_shape(weight), torch.float32, pieces)
        self._placement.write(tensors, folder, "optimizer")

    def _load_optimizer(self, folder: Path) -> None:
        for name, key, tensor in stored_states(folder, self._weights, self._placement):
            if key == "step":
                self._set_steps(max(self._steps, int(tensor)))
            elif self._stage in (1, 2):
                self._library.utils.safe_set_full_optimizer_state(self._weights[name], tensor, key)
            else:
                self._placement.put(self._weights[name], tensor, self._own_moment(self._weights[name], key))

    def _moment(self, weight: Tensor, key: str) -> Iterator[Tensor]:
        if self._stage in (1, 2):
            return iter([self._library.utils.safe_get_full_optimizer_state(weight, key)])
        return self._placement.deferred(weight, self._own_moment(weight, key)).pieces()

    def _own_moment(self, weight: Tensor, key: str) -> Tensor:
        if self._stage == 3:
            return state_partition(self._engine.optimizer, weight, key)
        return self._optimizer.state[weight].setdefault(key, torch.zeros_like(weight))

    def _blank_update(self) -> None:
        """Step with zero gradients and a zero rate, which leaves a fresh optimizer as it was."""
        self._update(0.0)
        self._set_steps(0)

    def _set_steps(self, steps: int) -> None:
        if steps != self._steps:
            self._steps = steps
            for state in self._optimizer.state.values():
                state["step"].fill_(steps)

    def _new_optimizer(self) -> torch.optim.AdamW:
        recipe = self._recipe
        groups = [
            {"params": list(weights.values()), "weight_decay": decay, "rate_ratio": ratio}
            for weights, decay, ratio in weight_groups(self._weights, recipe, self._placement)
        ]
        betas = recipe.adam_beta1, recipe.adam_beta2
        self._optimizer = torch.optim.AdamW(groups, 0.0, betas, recipe.adam_epsilon, fused=True)
        if self._stage == 0:
            self._optimizer.register_step_pre_hook(lambda *_: self._clip_or_drop())
        return self._optimizer

    def _clip_or_drop(self) -> None:
        """Clip the gradients, or drop them if they are not finite. Only stage 0 leaves this to us."""
        gradients = [weight.grad for weight in self._weights.values() if weight.grad is not None]
        self._norm = float(torch.nn.utils.get_total_norm(gradients)) / self._scale_value
        if math.isfinite(self._norm):
            self._unscale_and_clip(gradients, self._norm)
        else:
            self._optimizer.zero_grad()

    def _config(self, tuning: Mapping[str, Any]) -> dict[str, Any]:
        layout, on_gpu = self._model.plan.layout, self._model.plan.device.type == "cuda"
        trained = sum(math.prod(self._placement.whole_shape(weight)) for weight in self._weights.values())
        zero = {"sub_group_size": BUCKET_ELEMENTS, **tuning, "stage": self._stage}
        # The plan allows for buckets of this size, and a file's are often 2 GB each.
        zero |= {
            name: int(min(zero.get(name, BUCKET_ELEMENTS), BUCKET_ELEMENTS, max(trained, 2**16))) for name in _SIZES
        }
        zero |= {"stage3_max_live_parameters": BUCKET_ELEMENTS, "stage3_max_reuse_distance": 0}
        for part in ("offload_optimizer", "offload_param")[: 1 + (self._stage == 3)] if layout.offload else ():
            zero[part] = {"device": "cpu", "pin_memory": on_gpu}
        return {
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,
            "gradient_clipping": self._recipe.max_grad_norm if self._stage else 0.0,
            "zero_optimization": zero,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }
