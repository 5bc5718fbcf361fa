"""A transformers model, run with our attention and with its head applied apart."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.pytorch_utils import Conv1D

from glmtune.compat.transformers import float32_patterns, torch_recurrences
from glmtune.core.batch import Batch, Segment
from glmtune.core.example import causal_example
from glmtune.models.forwards import original_forwards, wrap_forward
from glmtune.models.hf.blocks.experts import find_mixtures, use_routed_experts
from glmtune.models.hf.blocks.fused import use_fused_blocks
from glmtune.models.hf.blocks.recurrent import find_recurrent, state_bytes, use_delta_rule
from glmtune.models.hf.blocks.sparse import cached_shapes, find_sparse, use_sparse_attention
from glmtune.models.hf.support import Unsupported, expert_count
from glmtune.models.hf.towers import language_model
from glmtune.models.network import Network
from glmtune.models.splits import Split, llama_splits
from glmtune.ops.attention.segments import SegmentAttention
from glmtune.ops.kernels import Sizes

# No mask function is registered under this name, so transformers builds no mask.
ATTENTION = "glmtune"
LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3", "glm", "glm4", "gemma", "gemma2", "gemma3_text", "granite")
"""The model types that tensor parallelism can split: they infer the number of heads from the weights' shapes."""
_GATING_NAMES = (".indexer", ".shared_expert_gate")
_EXTRA_INPUTS = {"position_bias": "an attention bias"}


@dataclass(frozen=True)
class AttentionCall:
    layer: int
    key_shape: tuple[int, int]
    value_shape: tuple[int, int]
    window: int | None
    has_sinks: bool


class CausalNetwork(Network):
    module: Any

    def __init__(self, module: Any) -> None:
        self.module = module
        self.decoder = language_model(module)
        # Nothing is padded, and looking for padding would wait for the device.
        self.decoder.warn_if_padding_and_no_attention_mask = lambda *_: None
        module.set_attn_implementation(ATTENTION)
        self.config = config = module.config.get_text_config()
        self.layers = _find_layers(module.get_decoder(), config.num_hidden_layers)
        self.mixtures = find_mixtures(module)
        if expert_count(config) and not self.mixtures and any(map(_has_experts, self.layers)):
            raise Unsupported("experts that lack transformers' common interface")
        self._sparse = find_sparse(self.layers)
        self.indexers = [block.indexer for block in self._sparse if block.indexer is not None]
        self.recurrent = find_recurrent(self.layers, config)
        self.logit_scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self.logit_cap = getattr(config, "final_logit_softcapping", None)

    def hidden_states(self, batch: Batch, attention: SegmentAttention) -> Tensor:
        output = self.decoder(
            input_ids=batch.input_ids[None], position_ids=batch.positions, use_cache=False, segment_attention=attention
        )
        return output.last_hidden_state.squeeze(0)

    @property
    def head(self) -> nn.Module:
        return self.module.get_output_embeddings()

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.head(hidden)
        if self.logit_scale != 1:
            logits = logits * self.logit_scale
        if self.logit_cap:
            logits = torch.tanh(logits / self.logit_cap) * self.logit_cap
        return logits

    def key_value_shapes(self) -> list[tuple[int, int]]:
        shapes = [shape for call in self.attention_calls for shape in (call.key_shape, call.value_shape)]
        shapes += [shape for indexer in self.indexers for shape in cached_shapes(indexer)]
        # A split layer shows only its own groups.
        return [(self.config.num_key_value_heads, size) for _, size in shapes] if self.splits() else shapes

    def recurrent_state_bytes(self, dtype: torch.dtype) -> int:
        return sum(state_bytes(block, dtype) for block in self.recurrent.values())

    def head_sizes(self) -> Sizes:
        sizes = {(call.key_shape[1], call.value_shape[1], *[1] * call.has_sinks) for call in self.attention_calls}
        return tuple(sorted(sizes))

    def splits(self) -> dict[str, Split]:
        config = self.config
        if config.model_type not in LLAMA_LIKE:
            return {}
        return llama_splits(config.num_attention_heads, config.num_key_value_heads, config.intermediate_size)

    def is_linear(self, module: nn.Module) -> bool:
        return isinstance(module, nn.Linear | Conv1D)

    def gating_modules(self) -> list[nn.Module]:
        named = (module for path, module in self.module.named_modules() if path.endswith(_GATING_NAMES))
        return [*(mixture.router for mixture in self.mixtures), *named]

    def untrainable_weights(self) -> set[Tensor]:
        return {weight for name, weight in self.module.named_parameters() if ".indexer." in name}

    def float32_weights(self) -> set[Tensor]:
        parts = float32_patterns(self.module)
        tensors = *self.module.named_parameters(), *self.module.named_buffers()
        named = {tensor for name, tensor in tensors if any(part in name for part in parts)}
        # Qwen3.5 publishes its decay rates in float32.
        return named | {weight for block in self.recurrent.values() for weight in block.parameters() if weight.ndim < 2}

    def use_fused_blocks(self, device: torch.device) -> None:
        use_fused_blocks(self.module)
        for mixture in self.mixtures:
            use_routed_experts(mixture, device)
        for block in self.recurrent.values():
            use_delta_rule(block, device)
        for block in self._sparse:
            use_sparse_attention(block)
        for module in self.module.modules():
            if type(module).__name__.endswith("HyperConnection"):  # It mixes the residual streams in float32.
                wrap_forward(module, _without_autocast)

    @contextmanager
    def as_stock(self) -> Iterator[None]:
        """Run `module` as transformers and peft wrote it, with eager attention."""
        self.module.set_attn_implementation("eager")
        try:
            with original_forwards(self.module), torch_recurrences(self.recurrent.values()):
                yield
        finally:
            self.module.set_attn_implementation(ATTENTION)

    @cached_property
    def attention_calls(self) -> list[AttentionCall]:
        """Each layer's attention shapes and window, observed in a forward pass: configs name them in many ways."""
        recorder = _Recorder([Segment(2)])
        with torch.no_grad():
            self.hidden_states(Batch.of([causal_example([0, 1], [False, False])], self.device), recorder)
        return recorder.calls


class _Recorder(SegmentAttention):
    def __init__(self, segments: list[Segment]) -> None:
        super().__init__(segments)
        self.calls: list[AttentionCall] = []

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, **settings: Any) -> Tensor:
        shapes = (key.shape[0], key.shape[2]), (value.shape[0], value.shape[2])
        self.calls.append(AttentionCall(layer, *shapes, settings.get("window"), "sinks" in settings))
        return super().__call__(layer, query, key, value, **settings)


def _without_autocast(forward: Callable[..., Any], hidden: Tensor, *arguments: Any, **named: Any) -> Any:
    with torch.autocast(hidden.device.type, enabled=False):
        return forward(hidden, *arguments, **named)


def _find_layers(decoder: nn.Module, count: int) -> list[nn.Module]:
    stacks = [module for module in decoder.modules() if isinstance(module, nn.ModuleList) and len(module) == count]
    if not stacks:
        raise Unsupported("layers that are not one plain stack")
    return list(max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters())))


def _has_experts(layer: nn.Module) -> bool:
    return any("expert" in f"{path} {type(module).__name__}".lower() for path, module in layer.named_modules())


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    segment_attention: SegmentAttention | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **other: Any,
) -> tuple[Tensor, None]:
    layer = getattr(module, "layer_idx", None)
    if segment_attention is None or layer is None:
        raise Unsupported("layers that do not tell their attention where examples begin and end")
    if attention_mask is not None:
        raise Unsupported("an attention mask of its own")
    for name, extra in other.items():
        if isinstance(extra, Tensor) and name not in ("position_ids", "cache_position"):
            raise Unsupported(_EXTRA_INPUTS.get(name, f"attention with an extra input, {name}"))
    query, key, value = query.squeeze(0), key.squeeze(0), value.squeeze(0)
    settings: dict[str, Any] = {"scale": scaling, "dropout": dropout, "window": sliding_window, "softcap": softcap}
    if s_aux is not None:
        if s_aux.numel() != len(query):
            raise Unsupported("attention sinks that are not one score for each head")
        settings["sinks"] = s_aux.flatten()
    return segment_attention(layer, query, key, value, **settings)[None], None


AttentionInterface.register(ATTENTION, _attend)
