"""What a job holds whatever its data: the process, the weights and the optimizer, and the dry runs that show them."""

from dataclasses import replace
from functools import cached_property

import torch

from glmtune.compat.torch import FakeTensorMode
from glmtune.core.plan import Plan
from glmtune.core.system.sizes import MIB
from glmtune.devices import allocator, memory
from glmtune.models.loading.streamed import StreamingNeeds, streaming_needs
from glmtune.planning.estimator.cached_traces import CachedDryRun
from glmtune.planning.estimator.dry_run import DryRun, Timeline
from glmtune.planning.estimator.memory_tracker import PARTS
from glmtune.planning.estimator.phases import Phase
from glmtune.planning.estimator.sharding import RankMemory, rank_memory
from glmtune.planning.job import Job
from glmtune.planning.workload import MicroBatch

# What a first real pass adds outside any tensor: the kernels' code, their threads and their scratch space.
# docs/memory.md says how it was measured.
_FIRST_USE = {torch.float32: 12 * MIB, torch.bfloat16: 32 * MIB, torch.float16: 32 * MIB}
_MOST_SCRATCH = {torch.float32: 24 * MIB, torch.bfloat16: 40 * MIB, torch.float16: 40 * MIB}
_CUBLAS_WORKSPACES = 64 * MIB
"""In torch's allocator, for the thread of each pass: 32 MiB on Hopper and later, and less before."""
_LOADING_TILES = 24 * MIB
_PROBE = 16 * MIB
"""The model probe's logits and temporaries, and a tile of a weight in float32."""
_CUDA_ON_THE_HOST = 1536 * MIB


class Footprint:
    """The memory at rest of one job's plans, which must share a device and a dtype."""

    def __init__(self, job: Job, mode: FakeTensorMode, teacher: "Footprint | None") -> None:
        self.job, self.mode, self.teacher = job, mode, teacher
        self.dry_runs: dict[object, DryRun] = {}
        self._needs: dict[object, StreamingNeeds] = {}

    def dry_run(self, plan: Plan) -> DryRun:
        form = plan.streaming and (plan.streaming.embeddings, plan.streaming.whole_layers)
        kind = plan.narrow_dtype, plan.layout.tensor_parallel, form
        if kind not in self.dry_runs:
            self.dry_runs[kind] = CachedDryRun(self.job, plan, self.mode, self.teachers_dry_run)
        return self.dry_runs[kind]

    def teachers_dry_run(self, plan: Plan) -> DryRun | None:
        return self.teacher.dry_run(plan.for_teacher()) if self.teacher else None

    def streamed(self, plan: Plan) -> StreamingNeeds:
        if (key := (plan.streaming, plan.narrow_dtype)) not in self._needs:
            self._needs[key] = streaming_needs(self.dry_run(plan).model.network, self.job.family, plan)
        return self._needs[key]

    def share(self, plan: Plan) -> RankMemory:
        return rank_memory(self.dry_run(plan), plan.layout, plan.device.type == "cuda")

    def at_rest(self, plan: Plan) -> Phase:
        first_use = _FIRST_USE[plan.dtype] + min(_MOST_SCRATCH[plan.dtype], self._model_bytes(plan) // 4)
        on_gpu = plan.device.type == "cuda"
        process = memory.CUDA_CONTEXT + _CUBLAS_WORKSPACES if on_gpu else self._resident + first_use
        return Phase(process, self._weight_bytes(plan), optimizer=self.share(plan).optimizer)

    def at_peak(self, plan: Plan, timeline: Timeline) -> Phase:
        rest, gathered = self.at_rest(plan), self.share(plan).gathered_in_a_pass.along(timeline)
        peak = (timeline.sum(axis=1) + gathered).argmax()
        parts = dict(zip(PARTS, timeline[peak].tolist(), strict=True))
        return replace(rest, weights=rest.weights + int(gathered[peak]), **parts)

    def loading(self, plan: Plan) -> Phase:
        """The load phase: the larger of reading the files and probing the model."""
        rest, tiles = self.at_rest(plan), min(_LOADING_TILES, self._model_bytes(plan))
        reading = Phase(rest.process, rest.weights, activations=tiles)
        if plan.device.type == "cpu":  # No matmul has taken its scratch space yet.
            process = self._resident + _FIRST_USE[plan.dtype]
            reading = Phase(process, rest.weights, activations=tiles + self._unstreamed_bytes(plan))
        held = min(_PROBE, self._model_bytes(plan)) + max(each.unpacked_bytes for each in self._both(plan))
        probing = Phase(rest.process, rest.weights + self.share(plan).gathered, activations=held)
        return max(reading, probing, key=lambda phase: phase.total)

    def beside_a_gpu(self, plan: Plan) -> int:
        """Host memory, without what is streamed from there and the activations that wait there."""
        reading = min(_LOADING_TILES, self._model_bytes(plan)) + self._unstreamed_bytes(plan)
        return self._resident + _CUDA_ON_THE_HOST + reading + self.share(plan).on_host

    def teachers_states(self, plan: Plan, traced: MicroBatch, tokens: int, targets: int) -> int:
        """What the teacher holds for the other micro-batches of a pass of that many tokens and targets."""
        if not (teacher := self.teachers_dry_run(plan)):
            return 0
        in_layers = max(tokens - traced.tokens, 0) if plan.for_teacher().streaming else 0
        return max(in_layers, targets - traced.targets, 0) * teacher.state_bytes

    def _weight_bytes(self, plan: Plan) -> int:
        """One rank's weights on the device, with its teacher's, and the buffers that streamed ones arrive in."""
        weights, streamed_bytes = self.share(plan).weights, self.dry_run(plan).streamed_bytes
        if plan.streaming:
            staying = range(plan.streaming.layers, self.job.frozen_layers)
            weights += sum(streamed_bytes[layer] for layer in staying) + self.streamed(plan).device_buffers
        return weights + (self.teacher._weight_bytes(plan.for_teacher()) if self.teacher else 0)

    def _both(self, plan: Plan) -> list[DryRun]:
        """The dry run of the model, and that of any teacher."""
        return list(filter(None, [self.dry_run(plan), self.teachers_dry_run(plan)]))

    def _model_bytes(self, plan: Plan) -> int:
        return max(each.weight_bytes + each.streamed_bytes.total() for each in self._both(plan))

    def _unstreamed_bytes(self, plan: Plan) -> int:
        return max(each.unstreamed_bytes for each in self._both(plan))

    @cached_property
    def _resident(self) -> int:
        """Resident memory, read once the first dry run has made the job's imports."""
        allocator.give_back_free_memory()
        return memory.resident_bytes()


def with_fuller_chunks(timeline: Timeline, plan: Plan, traced: MicroBatch, targets: int) -> Timeline:
    """The targets of a whole pass go through the head together, so they may fill a chunk that `traced` does not."""
    scaled, chunk, column = timeline.copy(), plan.loss_chunk_tokens, PARTS.index("loss")
    scaled[:, column] = timeline[:, column] * max(min(targets, chunk) / max(min(traced.targets, chunk), 1), 1)
    return scaled
