"""Run the real step on tensors that have shapes and no memory, so that the prediction cannot drift from the code."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from glmtune.compat.torch import FakeTensorMode, unset_fake_temporarily
from glmtune.core.batch import Batch
from glmtune.core.config.options import DistillationOptions
from glmtune.core.example import Example
from glmtune.core.parallel_layout import ParallelLayout
from glmtune.core.plan import Plan, TeacherPlan
from glmtune.distributed.tensor_parallel import key_value_parts, split_layers
from glmtune.engines.gradients import add_gradients, summed_loss
from glmtune.engines.optim.adamw import AdamW
from glmtune.engines.teacher import Teacher
from glmtune.methods.tuned import TunedModel
from glmtune.models.loading.placement import Placement
from glmtune.models.loading.weight_store import FakeWeights
from glmtune.models.network import Network
from glmtune.objectives.base import StepLoss
from glmtune.objectives.cross_entropy import CrossEntropyLoss
from glmtune.objectives.distillation import Distillation
from glmtune.ops.tiled_head import TiledHead
from glmtune.planning.estimator.layer_stubs import layer_stubs, reusing_outputs, stub_packed_matmuls, traced_layers
from glmtune.planning.estimator.matrices import bytes_if_resident
from glmtune.planning.estimator.memory_tracker import PARTS, MemoryTracker
from glmtune.planning.job import Job
from glmtune.planning.workload import MicroBatch
from glmtune.weights.quantization.layers import PackedMatrix

_CHUNKS_TRACED = 4

Timeline = NDArray[np.int64]
"""[moments, parts]: the bytes of each of `PARTS`."""


@dataclass(frozen=True)
class Trace:
    """One micro-batch's memory, in bytes."""

    timeline: Timeline
    kept: int
    """What its forward pass leaves on the device for the backward pass."""
    offloaded: int


class DryRun:
    """Traces a job's steps on fake tensors. They are always on the CPU: a CPU build of torch cannot fake CUDA ones.

    With streaming, every frozen layer is streamed, so that one dry run serves for any number of them.
    """

    def __init__(
        self,
        job: Job,
        plan: Plan,
        mode: FakeTensorMode | None = None,
        teacher: Callable[[Plan], "DryRun | None"] = lambda _: None,
    ) -> None:
        """`teacher` gives the dry run of a plan's teacher, which must have been made in the same `mode`."""
        self._job, self._on_gpu, self._teacher = job, plan.device.type == "cuda", teacher
        self._mode = mode or FakeTensorMode(allow_non_fake_inputs=True)
        self._trainings: dict[tuple[Plan, MicroBatch, bool], Trace] = {}
        self._scorings: dict[tuple[Plan, MicroBatch], Timeline] = {}
        # Attention dropout makes only the CPU's kernel quadratic.
        dropout = bool(job.training and job.training.model_dropout and not self._on_gpu)
        self._streaming = plan.streaming and replace(plan.streaming, layers=job.frozen_layers, source="disk")
        plan = replace(plan, streaming=self._streaming)
        with torch.random.fork_rng(devices=[]):
            self.model = model = TunedModel(job.family, job.method(), plan, job.quantization, dropout, _placement(plan))
        self.unstreamed_bytes = job.family.unstreamed_bytes(model.network.slots.keys())
        whole, embeddings = model.tensors, model.embeddings  # Before tensor parallelism splits them.
        stub_packed_matmuls(model)
        with self._mode, MemoryTracker(0, []), reusing_outputs(self.model.network):
            model.load(FakeWeights())
        self.trainable = model.trainable if job.training else {}
        whole += model.modules.get_submodule("prefix").parameters() if model.prefix_length else []
        self.streamed_bytes = bytes_if_resident(model.network, plan)
        self.whole_weight_bytes = sum(tensor.nbytes for tensor in whole) + self.streamed_bytes.total()
        self.whole_trained = [tensor for tensor in whole if tensor.requires_grad and job.training]
        self.weight_bytes = sum(tensor.nbytes for tensor in model.tensors)
        embeddings |= model.embeddings
        self.optimizer_bytes, self.whole_optimizer_bytes = (
            AdamW.state_bytes(weights, job.training, embeddings) if job.training else 0
            for weights in (self.trainable.values(), self.whole_trained)
        )
        packed = (module for module in model.modules.modules() if isinstance(module, PackedMatrix))
        self.unpacked_bytes = max((matrix.tile_bytes for matrix in packed), default=0)
        if self._on_gpu and plan.dtype != torch.float32:
            _widen_layer_norms(model.network.module)

    @cached_property
    def key_value_width(self) -> int:
        with self._mode, MemoryTracker(0, []), reusing_outputs(self.model.network):
            return sum(groups * size for groups, size in self.model.network.key_value_shapes())

    def training(self, plan: Plan, batch: MicroBatch, every_layer: bool = False) -> Timeline:
        return self.trace(plan, batch, every_layer).timeline

    def trace(self, plan: Plan, batch: MicroBatch, every_layer: bool = False) -> Trace:
        plan = replace(self._as_traced(plan, batch), generation_batch_size=1)
        if (plan, batch, every_layer) not in self._trainings:
            self._trainings[plan, batch, every_layer] = self._trace_training(plan, batch, every_layer)
        return self._trainings[plan, batch, every_layer]

    def _as_traced(self, plan: Plan, batch: MicroBatch) -> Plan:
        """The plan without what makes no difference to one micro-batch, so that equal traces are made once."""
        tile, teacher = plan.feed_forward_tokens, self._teacher(plan)
        return replace(
            plan,
            micro_batch_tokens=batch.tokens,
            loss_chunk_tokens=min(plan.loss_chunk_tokens, max(batch.targets, 1)),
            layout=ParallelLayout(),
            streaming=self._streaming,
            offloaded_activations=plan.offloaded_activations and "disk",
            pass_tokens=None,
            feed_forward_tokens=tile if tile and tile < batch.tokens else None,
            teacher=TeacherPlan(teacher.model.plan.narrow_dtype, teacher.model.plan.streaming) if teacher else None,
        )

    def _trace_training(self, plan: Plan, batch: MicroBatch, every_layer: bool) -> Trace:
        short = batch if every_layer else self._with_few_chunks(plan, batch)

        def work() -> None:
            for weight in self.trainable.values() if batch.follows_another or plan.concurrency > 1 else ():
                weight.grad = torch.empty_like(weight)
            examples = short.blank_examples()
            loss = self._loss(plan, examples)
            add_gradients(self.model, [examples], loss, 1 / max(loss.normalizer, 1))

        trace = self._traced(work, plan, every_layer)
        # Each target has its hidden state, that state's gradient, and a copy where the chunks' gradients are joined.
        a_target = 3 * self.state_bytes + self._teachers_state_bytes(plan)
        trace.timeline[:, PARTS.index("activations")] += (batch.targets - short.targets) * a_target
        return replace(trace, kept=max(trace.kept - short.targets * self.state_bytes, 0))

    def scoring(self, plan: Plan, batch: MicroBatch) -> Timeline:
        plan = replace(self._as_traced(plan, batch), checkpointed_layers=0, offloaded_activations=None)
        if (plan, batch) not in self._scorings:
            short = self._with_few_chunks(plan, batch)

            def work() -> None:
                distillation = self._distillation(plan)
                loss = distillation.scoring_loss() if distillation else None
                summed_loss(self.model, [short.blank_examples()], loss=loss)

            timeline, untraced = self._traced(work, plan, False).timeline, batch.targets - short.targets
            scoring = timeline[:, PARTS.index("loss")] > 0
            timeline[scoring, PARTS.index("activations")] += untraced * self.state_bytes
            timeline[:, PARTS.index("activations")] += untraced * self._teachers_state_bytes(plan)
            self._scorings[plan, batch] = timeline
        return self._scorings[plan, batch]

    def _loss(self, plan: Plan, examples: list[Example]) -> StepLoss:
        """The losses of preferences and rewards add only a few numbers for each target to the cross-entropy's."""
        assert self._job.training
        distillation = self._distillation(plan)
        return (
            distillation.trial_loss(examples)
            if distillation
            else CrossEntropyLoss(examples, self._job.training.label_smoothing)
        )

    def _distillation(self, plan: Plan) -> Distillation | None:
        if not (teacher := self._teacher(plan)):
            return None
        recipe = self._job.training or DistillationOptions()
        return Distillation(teacher.as_teacher, recipe.distill_temperature, recipe.cross_entropy_share)

    @cached_property
    def as_teacher(self) -> Teacher:
        with self._mode:
            return Teacher(self.model)

    def _teachers_state_bytes(self, plan: Plan) -> int:
        return teacher.state_bytes if (teacher := self._teacher(plan)) else 0

    def _with_few_chunks(self, plan: Plan, batch: MicroBatch) -> MicroBatch:
        """A streamed head takes all the targets at once, and shortens its own trace."""
        is_tiled = plan.streaming and not plan.teacher and isinstance(self.model.head(1), TiledHead)
        return batch if is_tiled else batch.with_targets(_CHUNKS_TRACED * plan.loss_chunk_tokens)

    @property
    def state_bytes(self) -> int:
        """One token's hidden state."""
        return self._job.family.architecture.hidden_size * self.model.plan.dtype.itemsize

    def _traced(self, work: Callable[[], object], plan: Plan, every_layer: bool) -> Trace:
        self.model.plan = plan
        teacher = self._teacher(plan)
        models = [self.model, *([teacher.as_teacher.model] if teacher else [])]
        sizes = [each._job.family.architecture.vocab_size for each in (self, teacher or self)]
        tracker = MemoryTracker(sizes[0], (tensor for model in models for tensor in model.tensors), sizes[1])
        kept = 0

        def target_states(batch: Batch) -> torch.Tensor:
            nonlocal kept
            before, states = tracker.live, TunedModel.target_states(self.model, batch)
            kept = tracker.live - before
            return states

        vars(self.model)["target_states"] = target_states
        with self._mode, tracker, ExitStack() as stubs:
            for model in () if every_layer else models:
                stubs.enter_context(layer_stubs(model, tracker))
            work()
        for weight in self.trainable.values():
            if weight.grad is not None:
                tracker.mark_gradient(weight.grad)
        timeline = tracker.timeline()
        for weight in self.trainable.values():
            weight.grad = None
        sent = self.model.network.offloaded_bytes if plan.offloaded_activations else {}
        return Trace(
            timeline,
            kept,
            sum(
                sent.get(index if every_layer else traced, 0) for index, traced in enumerate(traced_layers(self.model))
            ),
        )


class _SplitOnly(Placement):
    """Gives each layer the shapes of one tensor-parallel rank, without any communication."""

    def __init__(self, ways: int) -> None:
        self._ways = ways

    def allocate(self, network: Network, device: torch.device) -> None:
        with unset_fake_temporarily():
            split_layers(network, self._ways, None)
        self._parts = key_value_parts(network, self._ways)
        super().allocate(network, device)

    def own_groups(self, keys_or_values: torch.Tensor) -> torch.Tensor:
        return keys_or_values.chunk(self._parts)[0]


def _placement(plan: Plan) -> Placement:
    return _SplitOnly(plan.layout.tensor_parallel) if plan.layout.tensor_parallel > 1 else Placement()


def _widen_layer_norms(network: nn.Module) -> None:
    """Run LayerNorm in float32, as CUDA's autocast does and the CPU's does not."""

    def widened(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return (inputs[0].float(),)

    for module in network.modules():
        if isinstance(module, nn.LayerNorm):
            module.register_forward_pre_hook(widened)
