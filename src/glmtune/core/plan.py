"""How a job is computed. With dropout off, no plan changes the result beyond rounding."""

from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from glmtune.core.parallel_layout import ParallelLayout


@dataclass(frozen=True)
class Plan:
    device: torch.device
    dtype: torch.dtype
    """Of the arithmetic and the frozen weights. Trainable weights are always float32."""
    micro_batch_tokens: int
    loss_chunk_tokens: int
    recomputed_layers: int = 0
    """Counted from the bottom: by the time the backward pass gets there, the layers above have freed their memory."""
    narrow_dtype: torch.dtype | None = None
    """Frozen matrices stay in this, their stored dtype, and are widened a tile at a time as they are used."""
    replies_at_once: int = 1
    layout: ParallelLayout = field(default_factory=ParallelLayout)
    lanes: int = 1
    """With two, a CPU computes two micro-batches of a step side by side, each on half of its threads."""
    reuses_memory: bool = False
    """On a CPU: freed memory is kept for the next tensor, which is faster, and leaves holes."""

    def as_json(self) -> dict[str, Any]:
        named = {
            name: str(value).removeprefix("torch.") for name, value in vars(self).items() if "dtype" in name and value
        }
        return vars(self) | named | {"device": self.device.type, "layout": asdict(self.layout)}

    def summary(self) -> str:
        tokens = self.micro_batch_tokens
        size = "one example at a time" if tokens <= 1 else f"micro-batches of {tokens} tokens"
        parts = [
            size + " in two lanes" * (self.lanes > 1),
            f"loss chunks of {self.loss_chunk_tokens}",
            f"{self.recomputed_layers or 'no'} layer{'s' * (self.recomputed_layers != 1)} recomputed",
        ]
        if self.narrow_dtype:
            parts.append(f"frozen weights kept in {self.as_json()['narrow_dtype']}")
        return ", ".join(filter(None, [self.layout.summary(), *parts]))
