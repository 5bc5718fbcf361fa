"""The interface through which the rest of glmtune runs a model's layers and head."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from glmtune.core.batch import Batch
from glmtune.models.splits import Split
from glmtune.ops.attention.segments import SegmentAttention
from glmtune.ops.kernels import Sizes
from glmtune.weights.quantization.small_floats import SmallFloats

ROUNDING = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1.5e-1}
"""The tolerance, by dtype, for the relative RMS error between two implementations of a forward pass.
docs/measurements.md gives what rounding causes in real models."""


@dataclass(frozen=True)
class Slot:
    """The place of a weight: a module and an attribute. Unlike a name, it still holds after peft wraps the module."""

    owner: nn.Module
    attribute: str
    transposed: bool = False

    @property
    def tensor(self) -> Tensor:
        return getattr(self.owner, self.attribute)


EXPERT_PROJECTIONS = ("gate_up_proj", "down_proj")
_FEED_FORWARD_NAMES = ("MLP", "Mlp", "FeedForward", "FFN")


@dataclass(frozen=True, eq=False)
class Mixture:
    """One layer's routed experts, with the router that chooses among them."""

    path: str
    experts: nn.Module
    """It has a stacked weight for each of `EXPERT_PROJECTIONS`."""
    router: nn.Module
    count: int
    shapes: Mapping[str, tuple[int, int]]
    """One expert's (outputs, inputs), by projection."""
    transposed: bool
    """Whether the weights are [experts, inputs, outputs]."""


class LayerWeights:
    """Makes a layer's frozen weights ready for several uses. This base class is for weights that are always ready."""

    def holding(self, layer: int, following: int | None) -> AbstractContextManager[None]:
        """Keep `layer`'s weights on the device, and begin to fetch those of the layer that will be held next."""
        return nullcontext()


class Network(ABC):
    """A model's modules, and how to run them on a packed micro-batch."""

    module: nn.Module
    layers: Sequence[nn.Module]
    device = torch.device("cpu")
    mixtures: Sequence[Mixture] = ()
    recurrent: Mapping[int, nn.Module] = {}
    """By the number of each layer that does not attend, the recurrent block that it has instead."""
    indexers: Sequence[nn.Module] = ()
    """The modules that choose the keys for sparse attention."""
    logit_scale = 1.0
    logit_cap: float | None = None
    checkpointed_layers = 0
    feed_forward_tokens: int | None = None
    offloaded_bytes: dict[int, int]
    """By layer, what the latest pass with offloaded activations sent off the device."""
    layer_weights = LayerWeights()
    in_other_dtypes: frozenset[str] = frozenset()
    """The names of the few matrices that are not stored in the family's `matrix_dtype`."""
    packed_in_files: Mapping[str, SmallFloats] = {}
    """The linear layers' and experts' weights that a quantized release stores in a format that they can stay in."""
    slots: dict[str, Slot]
    """By the network's name for it, the place of each tensor that the checkpoint must have."""

    @abstractmethod
    def hidden_states(self, batch: Batch, attention: SegmentAttention) -> Tensor:
        """The last layer's normalized output, [tokens, hidden size], ready for `logits`."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor: ...

    @property
    def head(self) -> nn.Module:
        """The layer that `logits` applies, before `logit_scale` and `logit_cap`."""
        return self.module.get_submodule("lm_head")

    @abstractmethod
    def key_value_shapes(self) -> list[tuple[int, int]]:
        """(KV heads, head size) of layer 0's keys, then its values, then layer 1's, and so on; indexers last."""

    def recurrent_state_bytes(self, dtype: torch.dtype) -> int:
        """What one sequence's cache holds for all the recurrent layers, whatever its length."""
        return 0

    def head_sizes(self) -> Sizes:
        """Each distinct (key size, value size) of the heads, with a third entry if they have sinks."""
        sizes = [size for _, size in self.key_value_shapes()]
        return tuple(sorted(set(zip(sizes[::2], sizes[1::2], strict=True))))

    def splits(self) -> Mapping[str, Split]:
        """How tensor parallelism splits each linear module, by its path within a layer. Empty if it cannot."""
        return {}

    def gating_modules(self) -> list[nn.Module]:
        """The modules that choose experts or keys. LoRA and quantization leave them as they are."""
        return []

    def untrainable_weights(self) -> set[Tensor]:
        """The weights that the loss gives no gradient, so that no method trains them."""
        return set()

    def float32_weights(self) -> set[Tensor]:
        """The weights and buffers that stay in float32 when the other frozen ones are in half precision."""
        return set()

    def linear_layers(self) -> list[str]:
        """The paths of the linear modules inside the layers, without the head and `gating_modules`."""
        inside = {module for layer in self.layers for module in layer.modules()}
        inside -= {module for gating in self.gating_modules() for module in gating.modules()}
        return [name for name, module in self.module.named_modules() if module in inside and self.is_linear(module)]

    def feed_forward_blocks(self) -> list[nn.Module]:
        """The modules that widen each token on its own: routed experts without their router, and dense blocks."""
        experts = [mixture.experts for mixture in self.mixtures]
        blocks, inside = list(experts), {module for each in experts for module in each.modules()}
        for module in (module for layer in self.layers for module in layer.modules()):
            if type(module).__name__.endswith(_FEED_FORWARD_NAMES) and inside.isdisjoint(module.modules()):
                blocks.append(module)
                inside.update(module.modules())
        return blocks

    def use_fused_blocks(self, device: torch.device) -> None:  # noqa: B027
        """Replace blocks' forward passes with faster ones that keep less, for `device`, where there are such."""

    def is_linear(self, module: nn.Module) -> bool:
        return isinstance(module, nn.Linear)
