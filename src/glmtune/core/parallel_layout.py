"""How a job is divided among processes."""

from dataclasses import dataclass
from typing import Literal

EngineName = Literal["ddp", "fsdp", "deepspeed"]


@dataclass(frozen=True)
class ParallelLayout:
    processes: int = 1
    engine: EngineName = "ddp"
    tensor_parallel: int = 1
    zero_stage: int = 0
    offload: bool = False
    """Whether the optimizer's state lives in host memory, and with it any weights that are sharded."""

    @property
    def replicas(self) -> int:
        """The data-parallel size: how many ways a step's examples are divided."""
        return self.processes // self.tensor_parallel

    @property
    def shards_weights(self) -> bool:
        """Whether the weights are sharded among the data-parallel replicas."""
        return self.engine == "fsdp" or self.zero_stage == 3

    @property
    def holds_whole_layers(self) -> bool:
        return not self.shards_weights and self.tensor_parallel == 1

    @property
    def in_lockstep(self) -> bool:
        """Whether a pass through the model communicates with other ranks."""
        return self.engine != "ddp" or self.tensor_parallel > 1

    def summary(self) -> str:
        name = {"ddp": "DDP", "fsdp": "FSDP2", "deepspeed": f"DeepSpeed ZeRO {self.zero_stage}"}[self.engine]
        parts = [name + " with offload" * self.offload] if self.replicas > 1 or self.engine != "ddp" else []
        parts += [f"tensor parallel {self.tensor_parallel}"] if self.tensor_parallel > 1 else []
        return f"{' and '.join(parts)} on {self.processes} process{'es' * (self.processes > 1)}" if parts else ""
