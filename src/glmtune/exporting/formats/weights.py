"""A whole model's tensors, merged and under the names of its layout. None is computed before it is written."""

from dataclasses import dataclass, replace

import torch

from glmtune.core.errors import InputError
from glmtune.exporting.checks.streamed import StreamedModel
from glmtune.exporting.form import Form
from glmtune.methods.lora.merging import merged_weights
from glmtune.models.family import Family
from glmtune.models.glm.chatglm.family import ChatGLM
from glmtune.models.glm.chatglm6b.family import ChatGLM6B
from glmtune.models.hf.family import Causal
from glmtune.models.network import Network
from glmtune.weights.writing import Pending

_ORIGINAL_ROTARY_BASE = 10000


@dataclass(frozen=True)
class Weights:
    tensors: dict[str, Pending]
    dtype: torch.dtype
    is_tied: bool
    network: Network
    """Without weights, and without the adapter."""


def whole_model(trained: StreamedModel, form: Form, wanted_dtype: str) -> Weights:
    family = trained.family
    network = family.build(torch.float32)
    own = trained.base_weights
    aliases = [name for name, _ in network.module.named_parameters(remove_duplicate=False) if name not in own]
    merged = merged_weights(trained.model.network.module, [*own, *aliases])
    is_tied = all(any(merged[alias] is merged[name] for name in own) for alias in aliases)
    if not is_tied and not isinstance(family, Causal):
        raise InputError(
            "The adapter changes the head or the embedding, and this model's code keeps one matrix for both.",
            "Use --no-merge, or glmtune serve.",
        )
    dtype = _lossless_dtype(trained) if wanted_dtype == "auto" else getattr(torch, wanted_dtype)
    tensors = {
        name: replace(tensor, dtype=dtype) if tensor.dtype.is_floating_point else tensor
        for name, tensor in merged.items()
        if name in own or not is_tied
    }
    if form.is_original:
        tensors = {**family.to_stored(network, tensors), **_stored_but_unused(family, tensors, dtype)}
    elif not isinstance(family, ChatGLM):  # Whose network already has transformers' names.
        tensors = dict(family.to_stored(network, tensors))
    return Weights(tensors, dtype, is_tied and bool(aliases), network)


def _lossless_dtype(trained: StreamedModel) -> torch.dtype:
    """An update is often smaller than a 16-bit weight's last digit, so a merge needs float32."""
    stored = {tensor.dtype for tensor in trained.base_weights.values() if tensor.dtype.is_floating_point}
    return stored.pop() if len(stored) == 1 and not trained.adapter else torch.float32


def _stored_but_unused(family: Family, tensors: dict[str, Pending], dtype: torch.dtype) -> dict[str, Pending]:
    """The original code reports these as missing if the files lack them."""

    def frequencies(head_size: int) -> Pending:
        return Pending.of((_ORIGINAL_ROTARY_BASE ** -(torch.arange(0, head_size // 2, 2) / (head_size // 2))).to(dtype))

    config = family.folder.config
    if isinstance(family, ChatGLM):
        return {"transformer.rotary_pos_emb.inv_freq": frequencies(config["kv_channels"])}
    if isinstance(family, ChatGLM6B):
        names = (f"transformer.layers.{n}.attention.rotary_emb.inv_freq" for n in range(family.architecture.layers))
        rotary = dict.fromkeys(names, frequencies(config["hidden_size"] // config["num_attention_heads"]))
        return rotary | {"lm_head.weight": tensors["transformer.word_embeddings.weight"]}
    return {}
