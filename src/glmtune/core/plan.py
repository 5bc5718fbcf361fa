"""How a job is computed. With dropout off, no plan changes the result beyond rounding."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import torch

from glmtune.core.parallel_layout import ParallelLayout

_RESULT_KEYS = {
    "checkpointed_layers": "recomputed_layers",
    "concurrency": "lanes",
    "generation_batch_size": "replies_at_once",
}
"""The released names of fields in results and in run.yaml."""

EVALUATION_PASS_TOKENS = 4096
"""How many tokens are evaluated for one fetch of streamed weights, unless the plan says."""

Tier = Literal["host", "disk"]
"""Where tensors wait outside the device: in host memory beside a GPU, or in files."""
_PLACES = {"host": "host memory", "disk": "disk"}


@dataclass(frozen=True)
class Streaming:
    """Which frozen matrices are not resident, but fetched when they are needed."""

    layers: int
    """How many layers are streamed. They are the lowest: a backward pass follows the highest at once."""
    embeddings: bool = False
    """Whether the embeddings and the head are streamed too."""
    source: Tier = "disk"
    whole_layers: bool = True
    """Whether a layer is fetched whole and ahead of its turn. Otherwise each matmul reads its own tiles."""

    def summary(self) -> str:
        what = f"{self.layers} layer{'s' * (self.layers > 1)}" + " and the embeddings" * self.embeddings
        return f"{what} streamed from {_PLACES[self.source]}" + " in tiles" * (not self.whole_layers)


@dataclass(frozen=True)
class TeacherPlan:
    """How a teacher's weights are held. In all else it follows its student's plan."""

    narrow_dtype: torch.dtype | None = None
    streaming: Streaming | None = None

    def as_json(self) -> dict[str, Any]:
        dtype = self.narrow_dtype and str(self.narrow_dtype).removeprefix("torch.")
        return {"narrow_dtype": dtype, "streaming": self.streaming and asdict(self.streaming)}

    def summary(self) -> str:
        if self.streaming:
            return f"a teacher with {self.streaming.summary()}"
        narrow = self.as_json()["narrow_dtype"]
        return f"a resident teacher with its float weights in {narrow}" if narrow else "a resident teacher"


@dataclass(frozen=True)
class Plan:
    device: torch.device
    dtype: torch.dtype
    """The dtype of the arithmetic and of the frozen weights. Trainable weights are always float32."""
    micro_batch_tokens: int
    loss_chunk_tokens: int
    checkpointed_layers: int = 0
    """How many layers use gradient checkpointing. They are the lowest: the backward pass frees those above first."""
    narrow_dtype: torch.dtype | None = None
    """The checkpoint's half-precision dtype, if frozen matrices stay in it and are upcast a tile at a time."""
    generation_batch_size: int = 1
    layout: ParallelLayout = field(default_factory=ParallelLayout)
    concurrency: int = 1
    """How many micro-batches a CPU computes concurrently: one, or two on half of its threads each."""
    reuses_memory: bool = False
    """Whether the CPU allocator keeps freed memory for the next tensor. That is faster, but fragments it."""
    streaming: Streaming | None = None
    offloaded_activations: Tier | None = None
    """Where all that the layers save waits for the backward pass, if not on the device."""
    pass_tokens: int | None = None
    """With streaming, the most tokens that go through a layer for one fetch of it. By default, a whole step's."""
    feed_forward_tokens: int | None = None
    """The most tokens in a tile of a feed-forward block, if that is tiled along the sequence."""
    teacher: TeacherPlan | None = None

    @property
    def streams(self) -> bool:
        """Whether micro-batches go together in passes, to share a fetch of the model's or its teacher's weights."""
        return bool(self.streaming or (self.teacher and self.teacher.streaming and not self.layout.in_lockstep))

    def for_teacher(self) -> "Plan":
        """The plan of the teacher itself, which is whole in every process and has no backward pass."""
        assert self.teacher
        plain = Plan(self.device, self.dtype, self.micro_batch_tokens, self.loss_chunk_tokens)
        return replace(plain, feed_forward_tokens=self.feed_forward_tokens, **vars(self.teacher))

    def as_json(self) -> dict[str, Any]:
        named = {
            name: str(value).removeprefix("torch.") for name, value in vars(self).items() if "dtype" in name and value
        }
        values = vars(self) | named | {"device": self.device.type, "layout": asdict(self.layout)}
        values["streaming"] = self.streaming and asdict(self.streaming)
        del values["teacher"]
        if self.teacher:
            values["teacher"] = self.teacher.as_json()
        return {_RESULT_KEYS.get(name, name): value for name, value in values.items()}

    def summary(self) -> str:
        tokens, layers = self.micro_batch_tokens, self.checkpointed_layers
        size = "one example at a time" if tokens <= 1 else f"micro-batches of {tokens} tokens"
        if self.concurrency > 1:
            size = "two concurrent micro-batches of " + ("one example" if tokens <= 1 else f"{tokens} tokens")
        parts = [
            size,
            f"logits for {self.loss_chunk_tokens} tokens at a time",
            f"gradient checkpointing in {layers} layer{'s' * (layers > 1)}" if layers else "no gradient checkpointing",
        ]
        if self.narrow_dtype:
            parts.append(f"frozen weights kept in {self.as_json()['narrow_dtype']}")
        if self.feed_forward_tokens:
            parts.append(f"feed-forward blocks in tiles of {self.feed_forward_tokens} tokens")
        if self.offloaded_activations:
            parts.append(f"activations offloaded to {_PLACES[self.offloaded_activations]}")
        if self.streaming:
            parts.append(self.streaming.summary())
        if self.teacher:
            parts.append(self.teacher.summary())
        if self.streams and self.pass_tokens:
            parts.append(
                "fetched for each " + ("micro-batch" if self.pass_tokens == 1 else f"{self.pass_tokens} tokens")
            )
        return ", ".join(filter(None, [self.layout.summary(), *parts]))
