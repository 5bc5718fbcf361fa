"""A model that runs straight from its files, so that checking an export takes little more memory than writing it."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from glmtune.core.batch import Batch
from glmtune.core.config.options import MethodOptions
from glmtune.core.example import Example
from glmtune.core.plan import Plan
from glmtune.core.system.sizes import MIB
from glmtune.methods.adapter import Adapter
from glmtune.methods.base import Method
from glmtune.methods.registry import make_method
from glmtune.methods.tuned import TunedModel
from glmtune.models.family import Family
from glmtune.models.loading.unloaded import unloaded_weights
from glmtune.models.loading.weight_store import LazyWeights
from glmtune.ops.experts.routed import experts_per_block
from glmtune.ops.precision import without_tf32
from glmtune.weights.lazy import LazyTensor
from glmtune.weights.writing import DeferredTensor

_POSITIONS_COMPARED = 16
_TILES = 64 * MIB


class StreamedModel:
    """A float32 model whose weights are read from disk on each use, with its adapter unmerged, as in training."""

    def __init__(
        self, family: Family, adapter: Adapter | None, quantization: str | None, device: torch.device, scratch: Path
    ) -> None:
        self.family, self.adapter = family, adapter
        self.base_weights = weights = unloaded_weights(family, quantization, scratch)
        method = make_method(MethodOptions.model_construct(**adapter.options), family, adapter) if adapter else Method()
        self.model = TunedModel(family, method, Plan(device, torch.float32, 1, 1)).load(LazyWeights(weights))

    def with_weights(self, weights: Mapping[str, DeferredTensor]) -> "StreamedModel":
        """This model's network, without an adapter, over other weights."""
        other = copy.copy(self)
        other.model = TunedModel(self.family, Method(), self.model.plan).load(LazyWeights(weights))
        network = other.model.network
        for name in dict(network.module.named_parameters(remove_duplicate=False)):
            if name in weights and name not in network.slots:  # A tied head, which a merge can untie.
                path, _, attribute = name.rpartition(".")
                own = nn.Parameter(LazyTensor(weights[name], network.device), requires_grad=False)
                setattr(network.module.get_submodule(path), attribute, own)
        return other

    def working_bytes(self, prompts: int) -> int:
        """The most that writing and checking hold at once: a whole weight, or tiles and both models' logits."""
        sizes = {name: 4 * self._values_at_once(weight) for name, weight in self.base_weights.items()}
        whole = (size for name, size in sizes.items() if name not in self._read_by_tiles)
        logits = 4 * prompts * _POSITIONS_COMPARED * self.family.architecture.vocab_size
        return max(*whole, min(_TILES, sum(sizes.values())) + 3 * logits)

    @cached_property
    def _read_by_tiles(self) -> set[str]:
        """The embeddings and the head, unless the adapter changes them. They can be larger than the memory."""
        network = self.model.network
        in_layers = {module for layer in network.layers for module in layer.modules()}
        paths = {name.removesuffix(".weight"): slot.owner for name, slot in network.slots.items()}
        modules = dict(network.module.named_modules())
        return {
            f"{path}.weight"
            for path, owner in paths.items()
            if isinstance(owner, nn.Embedding | nn.Linear) and owner not in in_layers and modules.get(path) is owner
        }

    def _values_at_once(self, weight: DeferredTensor) -> int:
        if not weight.matrix:
            return torch.Size(weight.shape).numel()
        each = torch.Size(weight.shape[1:]).numel()
        # A block of experts, and one more as it is read, and again as it is merged.
        return (min(experts_per_block(self.model.plan.device, each), weight.shape[0]) + 2) * each

    @cached_property
    def float32_names(self) -> set[str]:
        """The weights that a half-precision export keeps in float32, such as routers."""
        network, folder = self.family.build(torch.float32), self.family.folder
        wide = {name for name, weight in self.base_weights.items() if weight.dtype == torch.float32}
        usual = self.family.matrix_dtype
        # Beside half-precision matrices, float32 is the publisher's choice, unless training made it so.
        if usual and usual.itemsize == 2 and not folder.manifest:
            dequantized = {f"{path}.weight" for path in network.linear_layers()}
            dequantized |= {f"{each.path}.{name}" for each in network.mixtures for name in each.shapes}
            return wide - dequantized
        kept, tensors = network.float32_weights(), (*network.module.named_parameters(), *network.module.named_buffers())
        return wide & {name for name, tensor in tensors if tensor in kept}

    def logits(self, prompts: Sequence[Example]) -> Tensor:
        """The logits at the last positions of each prompt, from one pass through the files."""
        model = self.model
        with model.evaluating(), without_tf32():
            hidden = model.hidden_states(Batch.of(prompts, model.device)).split([len(prompt) for prompt in prompts])
            return model.logits(torch.cat([states[-_POSITIONS_COMPARED:] for states in hidden])).cpu()
