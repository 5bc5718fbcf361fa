"""Run the real step on tensors that have shapes and no memory, so that the prediction cannot drift from the code."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from glmtune.compat.torch import FakeTensorMode, unset_fake_temporarily
from glmtune.core.parallel_layout import ParallelLayout
from glmtune.core.plan import Plan
from glmtune.distributed.tensor_parallel import key_value_parts, split_layers
from glmtune.engines.gradients import accumulate_gradients, summed_loss
from glmtune.engines.optim.adamw import AdamW
from glmtune.methods.tuned import TunedModel
from glmtune.models.loading.placement import Placement
from glmtune.models.loading.weight_store import FakeWeights
from glmtune.models.network import Network
from glmtune.planning.estimator.layer_stubs import layer_stubs, reusing_outputs, stub_packed_matmuls
from glmtune.planning.estimator.memory_tracker import PARTS, MemoryTracker
from glmtune.planning.job import Job
from glmtune.planning.workload import MicroBatch
from glmtune.weights.quantization.layers import PackedMatrix

_CHUNKS_TRACED = 4

Timeline = NDArray[np.int64]
"""[moments, parts]: the bytes of each of `PARTS`."""


class DryRun:
    """Traces a job's steps on fake tensors. They are always on the CPU: a CPU build of torch cannot fake CUDA ones."""

    def __init__(self, job: Job, plan: Plan) -> None:
        self._job, self._on_gpu = job, plan.device.type == "cuda"
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._scorings: dict[tuple[Plan, MicroBatch], Timeline] = {}
        # Attention dropout makes only the CPU's kernel quadratic.
        dropout = bool(job.training and job.training.model_dropout and not self._on_gpu)
        with torch.random.fork_rng(devices=[]):
            self.model = model = TunedModel(job.family, job.method(), plan, job.quantization, dropout, _placement(plan))
        self.unstreamed_bytes = job.family.unstreamed_bytes(model.network.slots.keys())
        whole, embeddings = model.tensors, model.embeddings  # Before tensor parallelism splits them.
        stub_packed_matmuls(model)
        with self._mode, MemoryTracker(0, []), reusing_outputs(self.model.network):
            model.load(FakeWeights())
        self.trainable = model.trainable if job.training else {}
        whole += model.modules.get_submodule("prefix").parameters() if model.prefix_length else []
        self.whole_weight_bytes = sum(tensor.nbytes for tensor in whole)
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
        assert self._job.training
        smoothing = self._job.training.label_smoothing

        short = batch if every_layer else batch.with_targets(_CHUNKS_TRACED * plan.loss_chunk_tokens)

        def work() -> None:
            for weight in self.trainable.values() if batch.follows_another or plan.concurrency > 1 else ():
                weight.grad = torch.empty_like(weight)
            accumulate_gradients(self.model, short.blank_examples(), smoothing=smoothing)

        timeline = self._traced(work, replace(plan, micro_batch_tokens=batch.tokens), every_layer)
        # Each target has its hidden state, that state's gradient, and a copy where the chunks' gradients are joined.
        timeline[:, PARTS.index("activations")] += 3 * (batch.targets - short.targets) * self._state_bytes(plan)
        return timeline

    def scoring(self, plan: Plan, batch: MicroBatch) -> Timeline:
        plan = replace(plan, micro_batch_tokens=batch.tokens, checkpointed_layers=0, layout=ParallelLayout())
        if (plan, batch) not in self._scorings:
            short = batch.with_targets(_CHUNKS_TRACED * plan.loss_chunk_tokens)
            timeline = self._traced(partial(summed_loss, self.model, [short.blank_examples()]), plan, False)
            scoring = timeline[:, PARTS.index("loss")] > 0
            timeline[scoring, PARTS.index("activations")] += (batch.targets - short.targets) * self._state_bytes(plan)
            self._scorings[plan, batch] = timeline
        return self._scorings[plan, batch]

    def _state_bytes(self, plan: Plan) -> int:
        return self._job.family.architecture.hidden_size * plan.dtype.itemsize

    def _traced(self, work: Callable[[], object], plan: Plan, every_layer: bool) -> Timeline:
        self.model.plan = plan
        tracker = MemoryTracker(self._job.family.architecture.vocab_size, self.model.tensors)
        with self._mode, tracker:
            if every_layer:
                work()
            else:
                with layer_stubs(self.model, tracker):
                    work()
        for weight in self.trainable.values():
            if weight.grad is not None:
                tracker.mark_gradient(weight.grad)
        timeline = tracker.timeline()
        for weight in self.trainable.values():
            weight.grad = None
        return timeline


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
