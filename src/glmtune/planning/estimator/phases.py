"""The result of a memory estimate: the peak of each phase of a job, and its parts."""

from dataclasses import asdict, astuple, dataclass

from glmtune.core.plan import Plan
from glmtune.core.system.sizes import MIB
from glmtune.models.loading.streamed import StreamingNeeds
from glmtune.planning.workload import MicroBatch

_LARGEST_CHUNK = 64 * MIB


@dataclass(frozen=True)
class Phase:
    """The parts of a phase's peak memory, in bytes."""

    process: int
    """Python, the libraries and the data; on a GPU, the CUDA context."""
    weights: int
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    loss: int = 0

    @property
    def total(self) -> int:
        return sum(astuple(self))

    def chunk(self, plan: Plan) -> int:
        """One micro-batch's chunk of logits. The rest of `loss` is a trained head's gradient."""
        return min(self.loss // plan.concurrency, _LARGEST_CHUNK)

    def as_json(self) -> dict[str, int]:
        return {"peak_bytes": self.total, **asdict(self)}


@dataclass(frozen=True)
class MemoryEstimate:
    plan: Plan
    phases: dict[str, Phase]
    host_bytes: int
    """Resident memory, over all local ranks."""
    worst_batch: MicroBatch | None
    trainable_parameters: int
    result_bytes: int
    checkpoint_bytes: int
    streamed: StreamingNeeds | None = None
    offloaded_bytes: int = 0
    """The most activations that wait off the device, over all local ranks."""
    offloaded_token_bytes: int = 0
    teacher_streamed: StreamingNeeds | None = None

    @property
    def peak_bytes(self) -> int:
        return max(phase.total for phase in self.phases.values())

    @property
    def peak_phase(self) -> str:
        return max(self.phases, key=lambda name: self.phases[name].total)
