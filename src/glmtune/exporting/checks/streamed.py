"""A model that runs straight from its files, so that checking an export takes little more memory than writing it."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from glmtune.core.batch import Batch
from glmtune.core.config.options import MethodOptions
from glmtune.core.example import Example
from glmtune.core.plan import Plan
from glmtune.core.system.sizes import MIB
from glmtune.methods.adapter import Adapter
from glmtune.methods.base import Method
from glmtune.methods.registry import make_method
from glmtune.methods.shared_base import load_with_shared_base
from glmtune.methods.tuned import TunedModel
from glmtune.models.family import Family
from glmtune.models.loading.unloaded import unloaded_weights
from glmtune.ops.precision import without_tf32
from glmtune.weights.lazy import LazyTensor

_POSITIONS_COMPARED = 16
_TILES = 64 * MIB


class StreamedModel:
    """In float32, with its adapter beside the weights, as in training."""

    def __init__(
        self, family: Family, adapter: Adapter | None, quantization: str | None, device: torch.device, scratch: Path
    ) -> None:
        self.family, self.adapter = family, adapter
        self.base_weights = weights = unloaded_weights(family, quantization, scratch)
        method = make_method(MethodOptions.model_construct(**adapter.options), family, adapter) if adapter else Method()
        empty = TunedModel(family, method, Plan(device, torch.float32, 1, 1))
        self.model = load_with_shared_base(empty, lambda name, _: LazyTensor(weights[name], device))

    def working_bytes(self, prompts: int) -> int:
        """The most that writing and checking hold at once: a whole weight, or tiles and both models' logits."""
        sizes = [4 * torch.Size(weight.shape).numel() for weight in self.base_weights.values()]
        logits = 4 * prompts * _POSITIONS_COMPARED * self.family.architecture.vocab_size
        return max(*sizes, min(_TILES, sum(sizes)) + 3 * logits)

    def logits(self, prompts: Sequence[Example]) -> Tensor:
        """At the last positions of each. They share one pass through the files."""
        model = self.model
        with model.evaluating(), without_tf32():
            hidden = model.hidden_states(Batch.of(prompts, model.device)).split([len(prompt) for prompt in prompts])
            return model.logits(torch.cat([states[-_POSITIONS_COMPARED:] for states in hidden])).cpu()
