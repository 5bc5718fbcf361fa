"""The model types that llama.cpp runs. For each, a function gives its settings and tensors, or refuses it."""

from collections.abc import Callable

import torch

from glmtune.exporting.gguf import gemma, tensors
from glmtune.exporting.gguf.conversion import Conversion
from glmtune.exporting.gguf.errors import cannot_hold
from glmtune.exporting.gguf.tensors import DECODER, MLP, OUTPUT, QK_NORMS, Target, affine, biases, weights
from glmtune.models.family import Family
from glmtune.models.hf.network import CausalNetwork
from glmtune.models.hf.support import declared_window

_SIGMOID = 2  # A value of expert_gating_func.


def convert(family: Family) -> Conversion:
    """Describe a model for llama.cpp, or refuse it. This reads no weights."""
    if family.architecture.has_bidirectional_prompt:
        name = family.architecture.release or family.folder.name
        raise cannot_hold(f"llama.cpp has no network for {name}, whose prompt is bidirectional")
    network = family.build(torch.float32)
    assert isinstance(network, CausalNetwork)
    if network.config.model_type not in _TYPES:
        known = "GLM, Llama, Mistral, Qwen, Gemma, Granite and DeepSeek-V3 models that llama.cpp runs"
        raise cannot_hold(f"{family.architecture.name} is not among the {known}")
    architecture, describe = _TYPES[network.config.model_type]
    shapes = {name: weight.shape for name, weight in network.module.named_parameters()}
    conversion = Conversion(architecture, network.config, shapes)
    if any(mixture.transposed for mixture in network.mixtures):
        raise conversion.lacking("transposed experts")
    describe(conversion)
    conversion.targets_of(shapes)
    return conversion


def _decoder(model: Conversion, takes_factors: bool = False) -> None:
    """What the types with SwiGLU and grouped-query attention share."""
    config = model.config
    model.require("hidden_act", "silu", "swish")
    model.add_attention(takes_factors=takes_factors)
    model.settings["feed_forward_length"] = getattr(config, "intermediate_size", None) or config.moe_intermediate_size
    model.targets |= DECODER
    if "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"]):
        model.note_full_attention(declared_window(config), "a sliding window")


def _llama(model: Conversion) -> None:
    config = model.config
    _decoder(model, takes_factors=True)
    model.targets |= biases(OUTPUT | MLP) | weights(MLP) | tensors.rotated_in_pairs(model.head_size)
    if count := getattr(config, "num_local_experts", 0) if config.model_type in ("mixtral", "granitemoe") else 0:
        model.add_experts(count, config.intermediate_size, config.num_experts_per_tok)
        model.targets |= tensors.experts() | tensors.experts("block_sparse_moe.experts", "block_sparse_moe.router")


def _ministral3(model: Conversion) -> None:
    _llama(model)
    rope = model.config.rope_parameters
    beta = float(rope.get("llama_4_scaling_beta") or 0)
    model.settings["attention.temperature_scale"] = beta
    for_ollama = {f"rope.scaling.{key}": float(rope.get(key) or 0) for key in ("mscale", "mscale_all_dim")}
    model.settings |= for_ollama | {"rope.scaling_beta": beta}
    if original := rope.get("original_max_position_embeddings"):
        model.settings["rope.scaling.original_context_length"] = original


def _granite(model: Conversion) -> None:
    _llama(model)
    config = model.config
    model.settings |= {
        "attention.scale": float(config.attention_multiplier),
        "embedding_scale": float(config.embedding_multiplier),
        "residual_scale": float(config.residual_multiplier),
        "logit_scale": float(config.logits_scaling),
    }


def _glm(model: Conversion) -> None:
    _decoder(model)
    model.targets |= weights({"mlp.gate_up_proj": "ffn_up", "mlp.down_proj": "ffn_down"})
    if model.architecture == "chatglm":
        model.require_square_attention()
    else:
        model.targets |= weights(
            {"post_self_attn_layernorm": "post_attention_norm", "post_mlp_layernorm": "post_ffw_norm"}
        )


def _sigmoid_experts(model: Conversion) -> None:
    """The mixture of GLM-4.5 and DeepSeek-V3: dense layers first, then routed experts beside shared ones."""
    config = model.config
    is_dense = [model.shape(layer, "mlp.down_proj.weight") is not None for layer in model.layers]
    if is_dense != sorted(is_dense, reverse=True):
        raise model.lacking("a dense layer after one with experts")
    if not config.n_shared_experts:
        raise model.lacking("layers without a shared expert")
    model.add_experts(config.n_routed_experts, config.moe_intermediate_size, config.num_experts_per_tok)
    model.settings |= {
        "leading_dense_block_count": sum(is_dense),
        "expert_shared_count": config.n_shared_experts,
        "expert_gating_func": _SIGMOID,
        "expert_weights_scale": float(config.routed_scaling_factor),
        "expert_weights_norm": bool(config.norm_topk_prob),
    }
    if config.topk_group < config.n_group:
        model.settings |= {"expert_group_count": config.n_group, "expert_group_used_count": config.topk_group}
    model.targets |= weights(MLP) | tensors.experts() | tensors.shared_expert("mlp.shared_experts")
    model.targets["mlp.gate.e_score_correction_bias"] = [Target("exp_probs_b.bias")]


def _glm4_moe(model: Conversion) -> None:
    _decoder(model)
    _sigmoid_experts(model)
    model.targets |= weights(tensors.POST_ATTENTION_NORMS | QK_NORMS)


def _latent(model: Conversion) -> None:
    """Multi-head latent attention, which llama.cpp runs as one key head of the latent's size."""
    config, rope = model.config, model.config.rope_parameters
    model.require("hidden_act", "silu", "swish")
    model.require("rope_interleave", True)
    if not config.q_lora_rank:
        raise model.lacking("queries without q_lora_rank")
    _sigmoid_experts(model)
    model.add_rope(rope, config.qk_rope_head_dim)
    if rope.get("rope_type") == "yarn":
        if model.architecture != "deepseek2" or (rope.get("mscale"), rope.get("mscale_all_dim")) != (1, 1):
            raise model.lacking("this form of YaRN")
        model.settings |= {"rope.scaling.attn_factor": 1.0, "rope.scaling.yarn_log_multiplier": 0.1}
    model.settings |= {
        "feed_forward_length": config.intermediate_size,
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": config.q_lora_rank,
        "attention.kv_lora_rank": config.kv_lora_rank,
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.kv_lora_rank,
        "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
        "attention.value_length_mla": config.v_head_dim,
    }
    model.targets |= weights(tensors.EMBEDDING | tensors.HEAD | tensors.NORMS | OUTPUT)
    model.targets |= tensors.latent_attention(config.num_attention_heads, config.qk_nope_head_dim, config.kv_lora_rank)


def _glm5(model: Conversion) -> None:
    _latent(model)
    config = model.config
    names = {"wq_b": "attn_q_b", "wk": "attn_k", "weights_proj": "proj", "k_norm": "k_norm"}
    indexer = weights({f"self_attn.indexer.{module}": f"indexer.{name}" for module, name in names.items()})
    indexer |= biases({"self_attn.indexer.k_norm": "indexer.k_norm"})
    has_own = [model.shape(layer, "self_attn.indexer.wk.weight") is not None for layer in model.layers]
    for layer in model.layers:  # llama.cpp wants an indexer in every layer, even one that reuses an earlier choice.
        for name in [] if has_own[layer] else indexer:
            model.lent.setdefault((max(each for each in range(layer) if has_own[each]), name), []).append(layer)
    model.targets |= indexer
    model.settings |= {
        "attention.indexer.head_count": config.index_n_heads,
        "attention.indexer.key_length": config.index_head_dim,
        "attention.indexer.top_k": config.index_topk,
        "attention.indexer.types": has_own,
    }
    model.note_full_attention(config.index_topk, "an indexer that chooses among them")


def _qwen(model: Conversion) -> None:
    config = model.config
    _decoder(model)
    if model.architecture.startswith("qwen2"):
        model.require_square_attention()
    else:
        model.targets |= weights(QK_NORMS)
    if not model.architecture.endswith(("moe", "next")):
        model.targets |= weights(MLP)
        return
    model.require("norm_topk_prob", model.architecture != "qwen2moe")
    if any(model.shape(layer, "mlp.down_proj.weight") for layer in model.layers):
        raise model.lacking("layers without experts")
    model.add_experts(config.num_experts, config.moe_intermediate_size, config.num_experts_per_tok)
    model.targets |= tensors.experts()
    model.needs_head = model.architecture == "qwen2moe"
    if model.architecture != "qwen3moe":
        model.settings["expert_shared_feed_forward_length"] = config.shared_expert_intermediate_size
        model.targets |= tensors.shared_expert("mlp.shared_expert")


def _recurrent_qwen(model: Conversion) -> None:
    _qwen(model)
    config = model.config
    size, key_heads, value_heads = (
        config.linear_key_head_dim,
        config.linear_num_key_heads,
        config.linear_num_value_heads,
    )
    if config.linear_value_head_dim != size:
        raise model.lacking("recurrent keys and values of different sizes")
    model.settings |= {
        "full_attention_interval": model.period("full_attention"),
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": size,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": size * value_heads,
    }
    delta_rule = tensors.fused_delta_rule if model.architecture == "qwen3next" else tensors.delta_rule
    model.targets |= delta_rule(key_heads, value_heads, size, config.linear_conv_kernel_dim)
    model.targets |= weights(tensors.POST_ATTENTION_NORMS | QK_NORMS, affine(shift=1))
    if model.architecture != "qwen3next":
        model.settings["rope.dimension_sections"] = [*config.rope_parameters.get("mrope_section", [11, 11, 10]), 0]
        model.settings |= {"rope.mrope_interleaved": True, "ssm.v_head_reordered": True}  # For Ollama's own engine.


_TYPES: dict[str, tuple[str, Callable[[Conversion], None]]] = {
    "glm": ("chatglm", _glm),
    # Without images, the rotary sections of a type with a tower all have the same positions, so it is the plain type.
    **dict.fromkeys(["glm4", "glm4v_text"], ("glm4", _glm)),
    **dict.fromkeys(["glm4_moe", "glm4v_moe_text"], ("glm4moe", _glm4_moe)),
    "glm4_moe_lite": ("deepseek2", _latent),
    "glm_moe_dsa": ("glm-dsa", _glm5),
    "deepseek_v3": ("deepseek2", _latent),
    **dict.fromkeys(["llama", "mistral", "ministral", "mixtral"], ("llama", _llama)),
    "ministral3": ("mistral3", _ministral3),
    "granite": ("granite", _granite),
    "granitemoe": ("granitemoe", _granite),
    **dict.fromkeys(["qwen2", "qwen2_5_vl_text"], ("qwen2", _qwen)),
    "qwen2_moe": ("qwen2moe", _qwen),
    **dict.fromkeys(["qwen3", "qwen3_vl_text"], ("qwen3", _qwen)),
    **dict.fromkeys(["qwen3_moe", "qwen3_vl_moe_text"], ("qwen3moe", _qwen)),
    "qwen3_next": ("qwen3next", _recurrent_qwen),
    "qwen3_5_text": ("qwen35", _recurrent_qwen),
    "qwen3_5_moe_text": ("qwen35moe", _recurrent_qwen),
    "gemma": ("gemma", gemma.gemma1),
    "gemma2": ("gemma2", gemma.gemma2_or_3),
    "gemma3_text": ("gemma3", gemma.gemma2_or_3),
    "gemma4_text": ("gemma4", gemma.gemma4),
}
"""By the language model's `model_type`: llama.cpp's name for its architecture, and the function that describes it."""
