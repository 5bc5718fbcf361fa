"""A network with its method, on its device: the one forward path of training, evaluation and generation."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self
from weakref import WeakSet

import torch
from torch import Tensor, nn

from glmtune.compat.peft import has_adapter_switch, is_adapter_disabled, set_adapter_disabled
from glmtune.core.batch import Batch
from glmtune.core.chat.template import Template
from glmtune.core.plan import Plan
from glmtune.data.store.memo import remembered
from glmtune.methods.base import Method
from glmtune.methods.converters import model_converters
from glmtune.methods.lora.token_rows import EmbeddingRows
from glmtune.models.family import Family
from glmtune.models.identity import family_identity, machine_identity, module_identity, weights_identity
from glmtune.models.loading.placement import Placement
from glmtune.models.loading.streamed import deferred_weight, streamed_matrices
from glmtune.models.loading.weight_store import ResidentWeights, StreamedWeights, WeightStore
from glmtune.ops.attention.cached import CachedAttention
from glmtune.ops.attention.kv_cache import CachePath
from glmtune.ops.attention.registry import ATTENTION
from glmtune.ops.attention.segments import KeysValues, SegmentAttention
from glmtune.ops.chunked_head import ChunkedHead
from glmtune.ops.kernels import Sizes
from glmtune.ops.tiled_head import TiledHead
from glmtune.weights.quantization.layers import PackedLinear
from glmtune.weights.writing import DeferredTensor

loaded_modules: WeakSet[nn.Module] = WeakSet()
"""A layer of each model that was given weights, for as long as it is in memory."""


class TunedModel:
    """A model that is ready to train or to run. It is built on the meta device; `load` gives it its weights."""

    def __init__(
        self,
        family: Family,
        method: Method,
        plan: Plan,
        quantization: str | None = None,
        model_dropout: bool = False,
        placement: Placement | None = None,
        compiled: bool = False,
    ) -> None:
        self.placement = placement or Placement()
        self._family = family
        self._method, self._quantization = method, quantization
        self.network = network = family.build(plan.dtype)
        self.plan, self.is_compiled = plan, compiled
        self._kept_in_eval_mode = set() if model_dropout else set(network.module.modules())
        for convert in model_converters(family, method, plan, quantization, compiled):
            convert(network)
        network.module.eval()
        self._modules = nn.ModuleDict({"model": network.module})
        self._prefix_encoder: nn.Module | None = None
        self._fixed_prefix: Sequence[KeysValues] | None = None
        self.attention_kernel = ATTENTION.plain
        self.temperature = 1.0
        """What `head` divides the logits by. GRPO trains the distribution that it samples from."""

    def load(self, store: WeightStore | None = None, seed: int = 0) -> Self:
        """Load the base weights from `store` (default: the checkpoint), then initialize the adapter's weights."""
        store = store or (
            StreamedWeights(self._family, self.plan) if self.plan.streaming else ResidentWeights(self._family)
        )
        if store.has_values:
            loaded_modules.add(self.network.layers[0])
        store.load_into(self.network, self.placement, self.plan.device)
        if store.has_values:
            torch.manual_seed(seed)
            with torch.no_grad():
                for weight, value in self._method.starting_weights(self.network, self.placement):
                    self.placement.put(weight, value)
        if store.needs_probe:
            self._probe_unless_passed()
        self.attention_kernel = ATTENTION.choose(
            self.plan.device, self.plan.dtype, self._head_sizes(), store.has_values
        )
        if store.has_values:
            torch.manual_seed(seed)
        self._add_prefix()
        return self

    def _probe_unless_passed(self) -> None:
        """Skip the probe if these very files have passed it here, in this form. Ranks that share a pass all run it."""
        plan, module = self.plan, self.network.module
        if plan.layout.in_lockstep:
            self._probe()
            return
        form = [plan.device.type, plan.dtype, plan.narrow_dtype, plan.streaming, plan.feed_forward_tokens]
        form += [self._quantization, self.is_compiled]
        # An adapter's own biases stay in place while it is switched off.
        biases = [float(each.detach().sum()) for name, each in module.named_parameters() if name.endswith(".bias")]
        model = [family_identity(self._family), weights_identity(self._family), module_identity(module), biases]
        remembered(["probe", machine_identity(plan.device), repr(form), model], self._probe)

    def _probe(self) -> None:
        with torch.no_grad(), self._autocast(), self.without_adapter():
            self.placement.run(lambda: self._family.verify(self.network, self.plan.dtype))
        self.placement.release()

    def _head_sizes(self) -> Sizes:
        """The keys' and values' sizes. Observing them takes a forward pass, so only where a kernel depends on them."""
        if self.plan.device.type != "cuda" or self.plan.dtype == torch.float32:
            return ()
        with self._autocast():
            return self.network.head_sizes()

    def _add_prefix(self) -> None:
        with self._autocast():
            self._prefix_encoder = self._method.prefix_encoder(self.network)
        if self._prefix_encoder:
            self.placement.adopt_prefix(self._prefix_encoder, self.device)
            self._modules["prefix"] = self._prefix_encoder
        self._with_dropout = [module for module in self._modules.modules() if module not in self._kept_in_eval_mode]
        self._set_training(True)

    @property
    def device(self) -> torch.device:
        """Where the tensors are: the plan's device, except in a dry run, which is on the CPU."""
        return self.network.device

    @property
    def prefix_length(self) -> int:
        """The tokens of the P-tuning prefix that a pass sees now: none before `load`, or `without_adapter`."""
        return self._method.prefix_length if self._prefix_encoder else 0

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

    def hidden_states(self, batch: Batch, paths: Sequence[CachePath] = ()) -> Tensor:
        """In generation, `paths` has each segment's place in the cache."""
        attention = self._attention(batch, paths)
        self.network.checkpointed_layers = self.plan.checkpointed_layers
        self.network.feed_forward_tokens = self.plan.feed_forward_tokens
        with self._autocast():
            return self.placement.run(lambda: self.network.hidden_states(batch, attention))

    def target_states(self, batch: Batch) -> Tensor:
        """The hidden states of the tokens that have a target. Only these ever reach the head."""
        return self.hidden_states(batch).index_select(0, batch.target_index)

    def logits(self, hidden: Tensor) -> Tensor:
        with self._autocast():
            return self.network.logits(hidden)

    def head(self, targets: int, label_smoothing: float = 0.0) -> ChunkedHead:
        """The head, chunked for this many targets. Under ZeRO 3, all ranks must call it together."""
        chunks = self.placement.chunks(targets, self.plan.loss_chunk_tokens)
        network, layer = self.network, self.network.head
        if not isinstance(layer, PackedLinear) or not layer.matrix.is_streamed:
            is_frozen = not self._method.trains_base and not any(each.requires_grad for each in layer.parameters())
            return ChunkedHead(self.logits, chunks, label_smoothing, is_frozen, self.temperature)
        if (label_smoothing and network.logit_cap) or (layer.bias is not None and layer.bias.requires_grad):
            return ChunkedHead(self.logits, chunks, label_smoothing, temperature=self.temperature)
        rows = getattr(layer, "token_rows", None)
        return TiledHead(
            self.logits,
            chunks,
            label_smoothing,
            matrix=layer.matrix,
            bias=layer.bias,
            temperature=self.temperature,
            scale=network.logit_scale / self.temperature,
            cap=network.logit_cap and network.logit_cap / self.temperature,
            trained_rows=(rows.ids, rows.weight) if rows and not is_adapter_disabled(rows) else None,
        )

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switch off dropout and gradients, and compute the P-tuning prefix only once."""
        self._set_training(False)
        try:
            with torch.no_grad(), self.sharing_prefix():
                yield
        finally:
            self.placement.release()
            self._set_training(True)

    def freeze(self) -> None:
        """Switch off dropout and gradients for good. Unlike `evaluating`, this lets threads share the model."""
        self._set_training(False)
        self._modules.requires_grad_(False)
        self._fixed_prefix = self.prefix()

    @contextmanager
    def sharing_prefix(self) -> Iterator[None]:
        """Compute the P-tuning prefix once for all the forward passes inside, which must share a backward pass."""
        before = self._fixed_prefix
        self._fixed_prefix = self.prefix() if before is None else before
        try:
            yield
        finally:
            self._fixed_prefix = before

    @contextmanager
    def without_adapter(self) -> Iterator[None]:
        """Run the base model, without the LoRA adapter or prefix. Enter this before `evaluating`."""
        layers = list(filter(has_adapter_switch, self.network.module.modules()))
        encoder, self._prefix_encoder = self._prefix_encoder, None
        for layer in layers:
            set_adapter_disabled(layer, True)
        try:
            yield
        finally:
            self._prefix_encoder = encoder
            for layer in layers:
                set_adapter_disabled(layer, False)

    def result(self) -> Mapping[str, DeferredTensor]:
        """The tensors to save, by their names in the files: the adapter, or the whole model if that is trained."""
        deferred = self.placement.deferred
        if not self._method.trains_base:
            return {name: deferred(weight) for name, weight in self._method.adapter_tensors(self.network).items()}
        streamed, slots = streamed_matrices(self.network), self.network.slots.items()
        tensors = {name: deferred_weight(slot) if name in streamed else deferred(slot.tensor) for name, slot in slots}
        return self._family.state_dict_adapter.to_files(self.network, tensors)

    def save(self, template: Template, folder: Path) -> None:
        self.placement.write(self.result(), folder, self._method.file_stem, read_back=True)
        if self._method.trains_base:
            self._family.save_settings(self.network, template, folder)
        else:
            self._method.save_settings(folder)

    def _attention(self, batch: Batch, paths: Sequence[CachePath]) -> SegmentAttention:
        prefix = self.prefix() if self._fixed_prefix is None else self._fixed_prefix
        if not paths:
            return self.attention_kernel(batch.segments, prefix, target_device=self.plan.device)
        return CachedAttention(batch.segments, paths, self.device, prefix)

    def _set_training(self, training: bool) -> None:
        for module in self._with_dropout:
            module.training = training  # Not train(), which would reach the model's own modules too.

    def prefix(self) -> Sequence[KeysValues]:
        """Each layer's keys and values of a P-tuning prefix, or none for another method."""
        with self._autocast():
            pairs = self._prefix_encoder() if self._prefix_encoder else ()
        return [(self.placement.own_groups(keys), self.placement.own_groups(values)) for keys, values in pairs]

    def _autocast(self) -> torch.autocast:
        half = self.plan.dtype != torch.float32
        # Without its cache, a cast of a float32 weight lives no longer than the backward pass needs it.
        return torch.autocast(self.device.type, self.plan.dtype if half else None, half, cache_enabled=False)
