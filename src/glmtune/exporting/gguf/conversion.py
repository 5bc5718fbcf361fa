"""What a GGUF file says of a model's architecture, and the settings that most architectures share."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from glmtune.core.errors import InputError
from glmtune.exporting.gguf.errors import cannot_hold
from glmtune.exporting.gguf.tensors import Target, Targets

Setting = bool | int | float | str | list[bool] | list[int] | list[float] | list[str]
_NAME = re.compile(r"(?:model\.)?(?:language_model\.)?(?:layers\.(\d+)\.)?(.*)")


class Conversion:
    """One model's settings and tensor names in llama.cpp. A function of `architectures.py` fills it in."""

    def __init__(self, architecture: str, config: Any, shapes: Mapping[str, Sequence[int]]) -> None:
        """`config` is the language model's, and `shapes` has the network's weights."""
        self.architecture, self.config = architecture, config
        self._shapes = {_parsed(name): shape for name, shape in shapes.items()}
        self.layers = range(config.num_hidden_layers)
        self.settings: dict[str, Setting] = {
            "vocab_size": config.vocab_size,
            "block_count": len(self.layers),
            "context_length": config.max_position_embeddings,
            "embedding_length": config.hidden_size,
            "attention.head_count": config.num_attention_heads,
            "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        }
        """By their keys, without the architecture's name in front."""
        self.targets: Targets = {}
        self.lent: dict[tuple[int, str], list[int]] = {}
        """By a layer and a weight's name in it, the other layers that get a copy of that weight."""
        self.computed: dict[str, Tensor] = {}
        """Tensors that no weight holds."""
        self.needs_head = False
        """Whether llama.cpp wants a copy of a tied embedding as the head."""
        self.differences: list[str] = []

    def shape(self, layer: int, name: str) -> Sequence[int] | None:
        return self._shapes.get((layer, name))

    def targets_of(self, names: Iterable[str]) -> dict[str, list[Target]]:
        """Return the file's tensors for each of these weights, or refuse one that llama.cpp has no place for."""
        found = {}
        for name in names:
            layer, own = _parsed(name)
            if own not in self.targets:
                raise self.lacking("a head that differs from the embedding" if own == "lm_head.weight" else own)
            if layer is None:
                found[name] = self.targets[own]
            else:
                layers = layer, *self.lent.get((layer, own), [])
                found[name] = [target.in_layer(each) for each in layers for target in self.targets[own]]
        if self.needs_head and "lm_head.weight" not in found:
            embedding = next(name for name in found if name.endswith("embed_tokens.weight"))
            found[embedding] = [*found[embedding], *self.targets["lm_head.weight"]]
        return found

    def lacking(self, feature: str) -> InputError:
        kind = self.config.model_type
        return cannot_hold(f"this {kind} model has {feature}, and llama.cpp's {self.architecture} has not")

    def require(self, key: str, *allowed: object) -> None:
        """Refuse a config whose `key`, if it has one, is not what llama.cpp assumes."""
        if (value := getattr(self.config, key, allowed[0])) not in allowed:
            raise self.lacking(f"{key} = {value}")

    @property
    def head_size(self) -> int:
        return getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads

    def require_square_attention(self) -> None:
        if self.head_size * self.config.num_attention_heads != self.config.hidden_size:
            raise self.lacking("heads whose sizes do not add up to the hidden size")

    def period(self, layer_type: str) -> int:
        """Return n, where every nth layer has `layer_type` and no other layer has."""
        is_one = [each == layer_type for each in self.config.layer_types]
        period = [*is_one, True].index(True) + 1
        if is_one != [(layer + 1) % period == 0 for layer in self.layers]:
            raise self.lacking("layer_types without a regular pattern")
        return period

    def add_attention(self, rope: dict[str, Any] | None = None, takes_factors: bool = False) -> None:
        """Add the heads' sizes and the rotary settings. An architecture that `takes_factors` can scale as Llama 3."""
        rope, size = rope or self.config.rope_parameters, self.head_size
        self.settings |= {
            "attention.head_count_kv": self.config.num_key_value_heads,
            "attention.key_length": size,
            "attention.value_length": size,
        }
        is_partial = self.architecture.startswith(("chatglm", "glm", "qwen3next", "qwen35"))  # Others ignore the key.
        self.add_rope(rope, int(size * rope.get("partial_rotary_factor", 1)) if is_partial else size, takes_factors)

    def add_rope(self, rope: dict[str, Any], size: int, takes_factors: bool = False) -> None:
        self.settings |= {"rope.dimension_count": size, "rope.freq_base": float(rope["rope_theta"])}
        kind = rope.get("rope_type", "default")
        if kind == "linear":
            self.settings |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
        elif kind == "yarn":
            self._add_yarn(rope)
        elif kind == "llama3" and takes_factors:
            scaled, _ = ROPE_INIT_FUNCTIONS[kind](self.config)
            plain = scaled.new_tensor([rope["rope_theta"] ** (-at / size) for at in range(0, size, 2)])
            self.computed["rope_freqs.weight"] = plain / scaled
        elif kind not in ("default", "dynamic"):  # Dynamic scaling begins only past the context length.
            raise self.lacking(f"{kind} rotary scaling")

    def _add_yarn(self, rope: dict[str, Any]) -> None:
        for key, usual in {"beta_fast": 32, "beta_slow": 1, "truncate": True}.items():
            if rope.get(key) not in (None, usual):
                raise self.lacking(f"YaRN with {key} = {rope[key]}")
        original = rope["original_max_position_embeddings"]
        factor = float(rope.get("factor") or self.config.max_position_embeddings / original)
        layer_type = None if rope is self.config.rope_parameters else "full_attention"
        _, attention_factor = ROPE_INIT_FUNCTIONS["yarn"](self.config, layer_type=layer_type)
        self.settings |= {
            "context_length": max(self.config.max_position_embeddings, int(original * factor)),
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": factor,
            "rope.scaling.original_context_length": original,
            # llama.cpp multiplies this by YaRN's usual factor.
            "rope.scaling.attn_factor": attention_factor / (1 + 0.1 * math.log(max(factor, 1))),
        }

    def add_experts(self, count: int, width: int, used: int) -> None:
        self.settings |= {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": width}

    def note_full_attention(self, tokens: int | None, instead_of: str) -> None:
        """Note that llama.cpp attends to every token, which is the model's own result up to `tokens` of them."""
        if tokens and tokens < self.config.max_position_embeddings:
            self.differences.append(
                f"llama.cpp attends to all earlier tokens, where the model has {instead_of}. Replies can differ once "
                f"a chat has over {tokens} tokens; a context of that size (-c, or Ollama's num_ctx) prevents that."
            )


def _parsed(name: str) -> tuple[int | None, str]:
    """Split a weight's name into its layer's number, if it has one, and the rest."""
    match = _NAME.fullmatch(name)
    assert match
    return int(match[1]) if match[1] else None, match[2]
