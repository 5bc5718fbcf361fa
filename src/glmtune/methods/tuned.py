"""A network with its method, on its device: the one forward path of training, evaluation and generation."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from glmtune.core.batch import Batch
from glmtune.core.chat.template import Template
from glmtune.core.plan import Plan
from glmtune.methods.base import Method
from glmtune.methods.lora.token_rows import EmbeddingRows
from glmtune.models.family import Family
from glmtune.models.loading.loader import fill, lay_out
from glmtune.models.loading.placement import Placement
from glmtune.ops import matmul
from glmtune.ops.attention import varlen
from glmtune.ops.attention.blocked import BlockedAttention
from glmtune.ops.attention.segments import Cache, KeysValues, SegmentAttention
from glmtune.weights.writing import Pending


class TunedModel:
    """Made without memory for its weights. `load` gives it that, and fills it."""

    def __init__(
        self,
        family: Family,
        method: Method,
        plan: Plan,
        quantization: str | None = None,
        model_dropout: bool = False,
        placement: Placement | None = None,
    ) -> None:
        self.placement = placement or Placement()
        self._family = family
        self._method = method
        self.network = network = family.build(plan.dtype)
        self.plan = plan
        self.slots = lay_out(network, set(method.base_weights(network)), plan, quantization)
        network.module.eval()
        self._kept_in_eval_mode = set() if model_dropout else set(network.module.modules())
        method.adapt(network)
        network.module.eval()
        network.take_over_layers()
        matmul.take_over_linear_layers(network.module)
        self._modules = nn.ModuleDict({"model": network.module})
        self._prefix_encoder: nn.Module | None = None
        self._fixed_prefix: Sequence[KeysValues] | None = None
        self.uses_varlen = False

    def load(self, seed: int = 0) -> Self:
        self.allocate(self.plan.device)
        fill(self._family, self.slots, self.placement)
        torch.manual_seed(seed)
        self.put_starting_weights()
        with torch.no_grad(), self._autocast():
            self.placement.run(lambda: self._family.verify(self.network, self.plan.dtype))
        self.placement.release()
        self.uses_varlen = self.may_use_varlen() and all(
            varlen.passes_check(self.device, self.plan.dtype, size) for _, size in self.network.key_value_shapes()
        )
        torch.manual_seed(seed)
        self.add_prefix()
        return self

    def put_starting_weights(self) -> None:
        with torch.no_grad():
            for weight, value in self._method.starting_weights(self.network, self.placement):
                self.placement.put(weight, value)

    def may_use_varlen(self) -> bool:
        if self.plan.device.type != "cuda":
            return False
        with self._autocast():
            return varlen.may_suit(self.plan.device, self.plan.dtype, self.network.key_value_shapes())

    def allocate(self, device: torch.device) -> None:
        self.placement.allocate(self.network, device)
        self.network.device = device

    def add_prefix(self) -> None:
        """The last part: its shape is observed in a forward pass."""
        with self._autocast():
            self._prefix_encoder = self._method.prefix_encoder(self.network)
        if self._prefix_encoder:
            self.placement.adopt_prefix(self._prefix_encoder, self.device)
            self._modules["prefix"] = self._prefix_encoder
        self._with_dropout = [module for module in self._modules.modules() if module not in self._kept_in_eval_mode]
        self._set_training(True)

    @property
    def device(self) -> torch.device:
        """The plan's, except in a rehearsal on the CPU."""
        return self.network.device

    @property
    def prefix_length(self) -> int:
        return self._method.prefix_length

    @property
    def tensors(self) -> list[Tensor]:
        return [*self._modules.parameters(), *self._modules.buffers()]

    @property
    def modules(self) -> nn.Module:
        """The network and the prefix encoder."""
        return self._modules

    @property
    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self._modules.named_parameters() if weight.requires_grad}

    @property
    def embeddings(self) -> set[Tensor]:
        """The weights that are looked up by token or position: embeddings, trained rows of them, and LoRA's tables."""
        tables: set[Tensor] = set()
        for name, module in self._modules.named_modules():
            if isinstance(module, nn.Embedding | EmbeddingRows) or name.endswith("lora_embedding_A"):
                tables.update(module.parameters(recurse=False))
        return tables

    def hidden_states(self, batch: Batch, caches: Mapping[int, Cache] | None = None) -> Tensor:
        attention = self._attention(batch, caches)
        self.network.recomputed_layers = self.plan.recomputed_layers
        with self._autocast():
            return self.placement.run(lambda: self.network.hidden_states(batch, attention))

    def target_states(self, batch: Batch) -> Tensor:
        """The hidden states that have a target: only these ever reach the head."""
        return self.hidden_states(batch).index_select(0, batch.target_index)

    def logits(self, hidden: Tensor) -> Tensor:
        with self._autocast():
            return self.network.logits(hidden)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """No dropout and no gradients, and the prefix is computed once."""
        self._set_training(False)
        try:
            with torch.no_grad():
                self._fixed_prefix = self._prefix()
                yield
        finally:
            self._fixed_prefix = None
            self.placement.release()
            self._set_training(True)

    @contextmanager
    def without_adapter(self) -> Iterator[None]:
        """Around `evaluating`: the model that a new LoRA adapter or prefix started from."""
        # Not peft's enable_adapters, which also changes what needs gradients.
        layers = [vars(module) for module in self.network.module.modules() if hasattr(module, "_disable_adapters")]
        encoder, self._prefix_encoder = self._prefix_encoder, None
        for layer in layers:
            layer["_disable_adapters"] = True
        try:
            yield
        finally:
            self._prefix_encoder = encoder
            for layer in layers:
                layer["_disable_adapters"] = False

    def result(self) -> Mapping[str, Pending]:
        """The adapter, or the whole model if that is what is trained, by the names in the files."""
        pending = self.placement.pending
        if not self._method.trains_base:
            return {name: pending(weight) for name, weight in self._method.adapter_tensors(self.network).items()}
        return self._family.to_stored(self.network, {name: pending(slot.tensor) for name, slot in self.slots.items()})

    def save(self, template: Template, folder: Path) -> None:
        self.placement.write(self.result(), folder, self._method.file_stem, read_back=True)
        if self._method.trains_base:
            self._family.save_settings(self.network, template, folder)
        else:
            self._method.save_settings(folder)

    def _attention(self, batch: Batch, caches: Mapping[int, Cache] | None) -> SegmentAttention:
        prefix = self._prefix() if self._fixed_prefix is None else self._fixed_prefix
        if not caches and self.uses_varlen:
            return varlen.VarlenAttention(batch.segments, prefix, self.device)
        if not caches and (self.plan.device.type, self.plan.dtype) == ("cpu", torch.float32):
            return BlockedAttention(batch.segments, prefix)
        return SegmentAttention(batch.segments, prefix, caches, self.plan.device)

    def _set_training(self, training: bool) -> None:
        for module in self._with_dropout:
            module.training = training  # Not train(), which would reach the model's own modules too.

    def _prefix(self) -> Sequence[KeysValues]:
        with self._autocast():
            pairs = self._prefix_encoder() if self._prefix_encoder else ()
        return [(self.placement.own_groups(keys), self.placement.own_groups(values)) for keys, values in pairs]

    def _autocast(self) -> torch.autocast:
        half = self.plan.dtype != torch.float32
        # Without its cache, a cast of a float32 weight lives no longer than the backward pass needs it.
        return torch.autocast(self.device.type, self.plan.dtype if half else None, half, cache_enabled=False)
