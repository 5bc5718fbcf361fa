"""The interface through which the rest of glmtune runs a model's layers and head."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from glmtune.core.batch import Batch
from glmtune.models.splits import Split
from glmtune.ops.attention.segments import SegmentAttention

ROUNDING = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1.5e-1}
"""How far two correct passes through a network may differ: the root of the mean square, over the values' spread.
docs/measurements.md gives what rounding causes in real models."""


class Network(ABC):
    """A loaded model, as the rest of glmtune runs it."""

    module: nn.Module
    layers: Sequence[nn.Module]
    device = torch.device("cpu")
    recomputed_layers = 0
    training_forwards: list[Callable[..., Any]]

    @abstractmethod
    def hidden_states(self, batch: Batch, attention: SegmentAttention) -> Tensor:
        """[tokens, hidden size], ready for `logits`."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor: ...

    @abstractmethod
    def key_value_shapes(self) -> list[tuple[int, int]]:
        """(groups, head size) of layer 0's keys, then its values, then layer 1's keys, and so on."""

    def splits(self) -> Mapping[str, Split]:
        """By path within a layer. Empty if the layers cannot be split."""
        return {}

    def linear_layers(self) -> list[str]:
        """The paths of those inside the layers, which leaves out the head."""
        inside = {module for layer in self.layers for module in layer.modules()}
        return [name for name, module in self.module.named_modules() if module in inside and self.is_linear(module)]

    def take_over_layers(self) -> None:
        """From now on, in training, `recomputed_layers` of the lowest keep only their input, and each is computed by
        its entry in `training_forwards`."""
        self.training_forwards = [layer.forward for layer in self.layers]

        def forward(index: int, plain: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
            if not torch.is_grad_enabled():
                return plain(*arguments, **named)
            if index < self.recomputed_layers:
                return checkpoint(self.training_forwards[index], *arguments, use_reentrant=False, **named)
            return self.training_forwards[index](*arguments, **named)

        for index, layer in enumerate(self.layers):
            layer.forward = partial(forward, index, layer.forward)

    def is_linear(self, module: nn.Module) -> bool:
        return isinstance(module, nn.Linear)
