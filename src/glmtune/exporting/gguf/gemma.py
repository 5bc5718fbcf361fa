"""The settings and tensors of each generation of Gemma in llama.cpp."""

import math

import torch

from glmtune.exporting.gguf import tensors
from glmtune.exporting.gguf.conversion import Conversion
from glmtune.exporting.gguf.tensors import MLP, OUTPUT, QK_NORMS, QKV, affine, weights

_NO_CAP = 1e6  # llama.cpp always soft-caps Gemma 2. This cap changes nothing.
_NOT_ROTATED = 1e30  # A divisor that makes a frequency zero.
_GEMMA_NORMS = tensors.POST_ATTENTION_NORMS | {
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


def _any_gemma(model: Conversion) -> None:
    key = "hidden_act" if model.architecture == "gemma" else "hidden_activation"
    model.require(key, "gelu_pytorch_tanh", "gelu_new", "gelu")
    model.require("use_bidirectional_attention", None, False, "vision")
    model.targets |= weights(tensors.EMBEDDING | QKV | OUTPUT | MLP)
    if model.architecture not in ("gemma", "gemma2"):
        model.targets |= weights(tensors.HEAD)


def gemma1(model: Conversion) -> None:
    _any_gemma(model)
    model.add_attention()
    model.settings["feed_forward_length"] = model.config.intermediate_size
    model.targets |= weights(tensors.NORMS, affine(shift=1))


def gemma2_or_3(model: Conversion) -> None:
    _any_gemma(model)
    config, is_2 = model.config, model.architecture == "gemma2"
    if is_2 or len(set(config.layer_types)) > 1:
        _require_both_layer_types(model)
        model.add_attention(None if is_2 else config.rope_parameters["full_attention"])
        model.settings["attention.sliding_window"] = config.sliding_window
        model.settings["attention.sliding_window_pattern"] = model.period("full_attention")
    else:
        model.add_attention(config.rope_parameters[config.layer_types[0]])
        if "sliding_attention" in config.layer_types:
            model.note_full_attention(config.sliding_window, "a sliding window")
    model.targets |= weights(_GEMMA_NORMS | QK_NORMS, affine(shift=1))
    model.settings |= {
        "feed_forward_length": config.intermediate_size,
        "final_logit_softcapping": float(config.final_logit_softcapping or _NO_CAP * is_2),
    }
    # llama.cpp has no key for the queries' scale, and knows the 27B models by their number of layers.
    is_27b = len(model.layers) == (46 if is_2 else 62)
    assumed = config.hidden_size // config.num_attention_heads if is_27b else model.head_size
    scale = math.sqrt(assumed / config.query_pre_attn_scalar)
    if is_2:
        model.settings["attn_logit_softcapping"] = float(config.attn_logit_softcapping or _NO_CAP)
        model.targets |= weights({"self_attn.q_proj": "attn_q"}, affine(scale=scale))
    else:
        model.require("attn_logit_softcapping", None)
        model.targets |= weights({"self_attn.q_norm": "attn_q_norm"}, affine(1, scale))
        _sliding_rope(model)


def _require_both_layer_types(model: Conversion) -> None:
    """llama.cpp keeps a cache for the sliding layers and one for the others, and crashes if either has no layer."""
    if len(set(model.config.layer_types)) == 1:
        raise model.lacking(f"only {model.config.layer_types[0]} layers")


def _sliding_rope(model: Conversion) -> None:
    rope = model.config.rope_parameters["sliding_attention"]
    if rope.get("rope_type", "default") != "default":
        raise model.lacking("rotary scaling in its sliding layers")
    # The second is Ollama's name.
    model.settings |= dict.fromkeys(["rope.freq_base_swa", "rope.local.freq_base"], float(rope["rope_theta"]))


def gemma4(model: Conversion) -> None:
    _any_gemma(model)
    _require_both_layer_types(model)
    _sliding_rope(model)
    config, rope = model.config, model.config.rope_parameters["full_attention"]
    is_sliding = [each == "sliding_attention" for each in config.layer_types]
    own = len(model.layers) - config.num_kv_shared_layers
    if config.num_kv_shared_layers and is_sliding[own - 2 : own] != [True, False]:
        raise model.lacking("this pattern of layers that share keys")
    if rope["rope_type"] not in ("default", "proportional") or rope.get("factor", 1) != 1:
        raise model.lacking("rotary scaling")
    # The sizes differ between the two types of layer, so they are read from the weights.
    sizes, heads = {}, {}
    for layer, slides in enumerate(is_sliding[:own]):
        sizes[slides] = _rows(model, layer, "self_attn.q_norm.weight")
        heads[slides] = _rows(model, layer, "self_attn.k_proj.weight") // sizes[slides]
    for slides, suffix in ((False, ""), (True, "_swa")):
        keys = "attention.key_length", "attention.value_length", "rope.dimension_count"
        model.settings |= {key + suffix: sizes.get(slides, sizes[False]) for key in keys}
    rotated = int(sizes[False] * rope.get("partial_rotary_factor", 1)) // 2
    model.computed["rope_freqs.weight"] = torch.where(torch.arange(sizes[False] // 2) < rotated, 1, _NOT_ROTATED)
    model.settings |= {
        "rope.freq_base": float(rope["rope_theta"]),
        "feed_forward_length": [_rows(model, layer, "mlp.up_proj.weight") for layer in model.layers],
        "attention.head_count_kv": [heads[slides] for slides in is_sliding],
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": is_sliding,
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input or 0,
        "final_logit_softcapping": float(config.final_logit_softcapping or 0),
    }
    if config.enable_moe_block:
        model.add_experts(config.num_experts, config.moe_intermediate_size, config.top_k_experts)
    model.differences.append(
        "Ollama builds Gemma 4's prompts with its own code, not with the Modelfile's template. It keeps SYSTEM, "
        "but has no prompt prefix, and thinks unless asked not to. llama.cpp uses the trained template."
    )
    model.targets |= tensors.experts("experts", "router.proj") | weights(_GEMMA_NORMS | QK_NORMS) | tensors.GEMMA4


def _rows(model: Conversion, layer: int, name: str) -> int:
    shape = model.shape(layer, name)
    assert shape
    return shape[0]
