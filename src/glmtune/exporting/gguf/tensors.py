"""Where a network's weights go in a GGUF file: llama.cpp's names for them, and its order of their values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor


class Change(NamedTuple):
    """A change to each value of a tensor, with its inverse."""

    apply: Callable[[Tensor], Tensor]
    undo: Callable[[Tensor], Tensor]


UNCHANGED = Change(lambda values: values, lambda values: values)
NEGATIVE_EXPONENTIAL = Change(lambda values: -values.exp(), lambda values: (-values).log())


def affine(shift: float = 0, scale: float = 1) -> Change:
    return Change(lambda values: (values + shift) * scale, lambda values: values / scale - shift)


@dataclass(frozen=True)
class Target:
    """One tensor of the file, made from one weight. For a stack of experts, it describes one expert's matrix."""

    name: str
    views: Callable[[Tensor], Sequence[Tensor]] | None = None
    """Views of the weight, whose values are stored one after another. Copying into them restores the weight."""
    shape: tuple[int, ...] | None = None
    """The stored shape, if more than the number of rows differs from the weight's."""
    change: Change = UNCHANGED

    def arranged(self, weight: Tensor) -> Tensor:
        values = torch.cat([view.reshape(-1) for view in self.views(weight)]) if self.views else weight
        return self.change.apply(values).reshape(self.shape or (-1, *weight.shape[1:]))

    def restore(self, stored: Tensor, weight: Tensor) -> None:
        views = self.views(weight) if self.views else [weight]
        parts = self.change.undo(stored).reshape(-1).split([view.numel() for view in views])
        for view, part in zip(views, parts, strict=True):
            view.copy_(part.view(view.shape))

    def in_layer(self, layer: int) -> "Target":
        return replace(self, name=f"blk.{layer}.{self.name}")


Targets = dict[str, list[Target]]
"""By a weight's name, without the path of its layer or of the language model."""


def weights(names: dict[str, str], change: Change = UNCHANGED) -> Targets:
    """Return the targets of modules whose `weight` is only renamed."""
    return {f"{module}.weight": [Target(f"{name}.weight", change=change)] for module, name in names.items()}


def biases(names: dict[str, str]) -> Targets:
    return {f"{module}.bias": [Target(f"{name}.bias")] for module, name in names.items()}


QKV = {f"self_attn.{each}_proj": f"attn_{each}" for each in "qkv"}
OUTPUT = {"self_attn.o_proj": "attn_output"}
QK_NORMS = {f"self_attn.{each}_norm": f"attn_{each}_norm" for each in "qk"}
MLP = {f"mlp.{each}_proj": f"ffn_{each}" for each in ("gate", "up", "down")}
NORMS = {"norm": "output_norm", "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
# GLM-4.5 and Qwen3-Next have the same norms, but llama.cpp gives one of them another name.
POST_ATTENTION_NORMS = NORMS | {"post_attention_layernorm": "post_attention_norm"}
EMBEDDING, HEAD = {"embed_tokens": "token_embd"}, {"lm_head": "output"}
DECODER = weights(EMBEDDING | HEAD | NORMS | QKV | OUTPUT) | biases(QKV)
"""What a layer of nearly every type has, apart from its feed-forward block."""
GEMMA4 = weights(
    {
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
    }
) | {
    "layer_scalar": [Target("layer_output_scale.weight")],
    "router.scale": [Target("ffn_gate_inp.scale")],
    "router.per_expert_scale": [Target("ffn_down_exps.scale")],
}


def rotated_in_pairs(head_size: int) -> Targets:
    """Reorder queries and keys: transformers rotates a head's two halves, and llama.cpp's Llama its neighbours."""

    def views(weight: Tensor) -> list[Tensor]:
        return [weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2)]

    return {
        f"self_attn.{each}_proj.{kind}": [Target(f"attn_{each}.{kind}", views)]
        for each in "qk"
        for kind in ("weight", "bias")
    }


def experts(path: str = "mlp.experts", router: str = "mlp.gate") -> Targets:
    gate = Target("ffn_gate_exps.weight", lambda matrix: matrix.chunk(2)[:1])
    up = Target("ffn_up_exps.weight", lambda matrix: matrix.chunk(2)[1:])
    routed = {f"{path}.gate_up_proj": [gate, up], f"{path}.down_proj": [Target("ffn_down_exps.weight")]}
    return routed | weights({router: "ffn_gate_inp"})


def shared_expert(path: str) -> Targets:
    gate = {"mlp.shared_expert_gate.weight": [Target("ffn_gate_inp_shexp.weight", shape=(-1,))]}
    return gate | weights({f"{path}.{each}_proj": f"ffn_{each}_shexp" for each in ("gate", "up", "down")})


def latent_attention(heads: int, key_size: int, rank: int) -> Targets:
    """llama.cpp attends in the latent space, so it takes each head's key and value matrices apart."""

    def by_head(weight: Tensor) -> Tensor:
        return weight.unflatten(0, (heads, -1))

    keys = Target("attn_k_b.weight", lambda weight: [by_head(weight)[:, :key_size].mT], (heads, rank, key_size))
    values = Target("attn_v_b.weight", lambda weight: [by_head(weight)[:, key_size:]], (heads, -1, rank))
    names = {"q_a_proj": "q_a", "q_b_proj": "q_b", "kv_a_proj_with_mqa": "kv_a_mqa"}
    names |= {"q_a_layernorm": "q_a_norm", "kv_a_layernorm": "kv_a_norm"}
    renamed = weights({f"self_attn.{module}": f"attn_{name}" for module, name in names.items()})
    return renamed | {"self_attn.kv_b_proj.weight": [keys, values]}


def fused_delta_rule(key_heads: int, value_heads: int, size: int, kernel: int) -> Targets:
    """Qwen3-Next's recurrent layer. Its projection holds each key head's query, key, values and gates together."""
    widths = [size, size, *[size * value_heads // key_heads] * 2]

    def parts(weight: Tensor) -> Sequence[Tensor]:
        return weight.unflatten(0, (key_heads, -1)).split(widths, dim=1)

    projections = [
        Target("attn_qkv.weight", lambda weight: parts(weight)[:3]),
        Target("attn_gate.weight", lambda weight: parts(weight)[3:]),
    ]
    names = {"in_proj_ba": "ssm_ba", "norm": "ssm_norm", "out_proj": "ssm_out"}
    return weights({f"linear_attn.{module}": name for module, name in names.items()}) | {
        "linear_attn.in_proj_qkvz.weight": projections,
        "linear_attn.conv1d.weight": [Target("ssm_conv1d.weight", shape=(-1, kernel))],
        "linear_attn.dt_bias": [Target("ssm_dt.bias")],
        "linear_attn.A_log": [Target("ssm_a", change=NEGATIVE_EXPONENTIAL)],
    }


def delta_rule(key_heads: int, value_heads: int, size: int, kernel: int) -> Targets:
    """Qwen3.5's recurrent layer. transformers groups value heads by key head; llama.cpp cycles through those."""
    queries_and_keys = 2 * key_heads * size

    def cycled(weight: Tensor, dim: int = 0) -> list[Tensor]:
        return [weight.unflatten(dim, (key_heads, value_heads // key_heads, -1)).transpose(dim, dim + 1)]

    def values_cycled(weight: Tensor) -> list[Tensor]:
        return [weight[:queries_and_keys], *cycled(weight[queries_and_keys:])]

    targets = {
        "in_proj_qkv.weight": Target("attn_qkv.weight", values_cycled),
        "in_proj_z.weight": Target("attn_gate.weight", cycled),
        "in_proj_a.weight": Target("ssm_alpha.weight", cycled),
        "in_proj_b.weight": Target("ssm_beta.weight", cycled),
        "conv1d.weight": Target("ssm_conv1d.weight", values_cycled, (-1, kernel)),
        "dt_bias": Target("ssm_dt.bias", cycled),
        "A_log": Target("ssm_a", cycled, change=NEGATIVE_EXPONENTIAL),
        "norm.weight": Target("ssm_norm.weight"),
        "out_proj.weight": Target("ssm_out.weight", lambda weight: cycled(weight, 1)),
    }
    return {f"linear_attn.{name}": [target] for name, target in targets.items()}
