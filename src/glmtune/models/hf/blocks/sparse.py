"""Run transformers' latent attention with an indexer over the segment tree. Its own pass builds a quadratic mask."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from glmtune.models.forwards import replace_forward
from glmtune.models.hf.support import SPARSE, Unsupported
from glmtune.ops.attention.indexer import Indexer
from glmtune.ops.attention.segments import SegmentAttention, Selection

_BLOCK_PARTS = {"q_a_proj", "q_a_layernorm", "q_b_proj", "kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj", "o_proj"}
_INDEXER_PARTS = {"wq_b", "wk", "k_norm", "weights_proj"}

CosSin = tuple[Tensor, Tensor]


def find_sparse(layers: Sequence[nn.Module]) -> list[Any]:
    """The attention blocks that have an indexer, or that reuse an earlier layer's choice of keys."""
    blocks: list[Any] = [block for layer in layers for block in layer.children() if hasattr(block, "indexer")]
    for block in blocks:
        is_known = _parts(block) - {"indexer"} == _BLOCK_PARTS and hasattr(block, "expand_kv")
        if not is_known or (block.indexer is not None and _parts(block.indexer) != _INDEXER_PARTS):
            raise Unsupported(SPARSE)
    return blocks


def use_sparse_attention(block: Any) -> None:
    replace_forward(block, _attention)
    if block.indexer is not None:
        replace_forward(block.indexer, _select)


def pool_size(indexer: nn.Module) -> int:
    """How many neighbouring keys an indexer scores as one."""
    return getattr(indexer, "index_kpool", 1)


def cached_shapes(indexer: Any) -> list[tuple[int, int]]:
    """(heads, size) of the keys and of the pooling gates that a cache holds for each token."""
    return [(1, indexer.head_dim), (1, indexer.head_dim if hasattr(indexer, "index_kpool_compress_gate") else 0)]


def _parts(module: nn.Module) -> set[str]:
    return {name for name, _ in module.named_children()}


def _attention(
    module: Any,
    hidden_states: Tensor,
    position_embeddings: CosSin | None = None,
    *,
    segment_attention: SegmentAttention,
    prev_topk_indices: Selection | None = None,
    **_: Any,
) -> tuple[Any, ...]:
    query_latent = module.q_a_layernorm(module.q_a_proj(hidden_states))
    query = module.q_b_proj(query_latent).unflatten(-1, (-1, module.qk_head_dim)).transpose(1, 2)
    sizes = module.kv_lora_rank, module.qk_rope_head_dim
    latent, rotary_key = module.kv_a_proj_with_mqa(hidden_states)[:, None].split(sizes, dim=-1)
    if position_embeddings is not None:
        fixed, rotary = query.split([module.qk_nope_head_dim, module.qk_rope_head_dim], dim=-1)
        rotary, rotary_key = _source(module).apply_rotary_pos_emb_interleave(rotary, rotary_key, *position_embeddings)
        query = torch.cat([fixed, rotary], dim=-1)
    key, value = module.expand_kv(module.kv_a_layernorm(latent), rotary_key)
    selection = prev_topk_indices
    if module.indexer is not None:
        selection = module.indexer(
            hidden_states.detach(), query_latent.detach(), position_embeddings, segment_attention
        )
    mixed = segment_attention(
        module.layer_idx,
        *(each.squeeze(0) for each in (query, key, value)),
        scale=module.scaling,
        dropout=module.attention_dropout if module.training else 0.0,
        selection=selection,
    )
    output = module.o_proj(mixed.flatten(1)[None])
    # Only the models whose layers can share a choice pass it on.
    return (output, None, selection) if hasattr(module, "skip_topk") else (output, None)


def _select(
    module: Any, hidden: Tensor, query_latent: Tensor, rotation: CosSin | None, attention: SegmentAttention
) -> Selection | None:
    pool_bias = getattr(module, "index_kpool_compress_ape", None)

    def keys(tokens: int) -> tuple[Tensor, Tensor]:
        key = _rotated(module, module.k_norm(module.wk(hidden[0, :tokens]))[:, None], rotation).squeeze(1)
        if pool_bias is None:
            return key, key[:, :0]
        return key, functional.linear(hidden[0, :tokens], module.index_kpool_compress_gate)

    def queries(tokens: int) -> tuple[Tensor, Tensor]:
        # transformers also scales the scores by a positive constant, which changes no choice.
        query = module.wq_b(query_latent[0, :tokens]).unflatten(1, (module.n_heads, -1))
        return _rotated(module, query, rotation), module.weights_proj(hidden[0, :tokens])

    return Indexer(module.layer_idx, module.index_topk, pool_bias).select(attention, keys, queries)


def _rotated(indexer: Any, heads: Tensor, rotation: CosSin | None) -> Tensor:
    """Rotate the first part of [tokens, heads, size]."""
    if rotation is None:
        return heads
    # A model defines the rotation of halves only if its indexer uses it. The probe checks the outcome.
    source, size = _source(indexer), indexer.qk_rope_head_dim
    rotate = getattr(source, "apply_rotary_pos_emb", None) or source.apply_rotary_pos_emb_interleave
    rotary = heads[None, ..., :size]
    rotary, _ = rotate(rotary, rotary[:, :, :0], *(each[:, : len(heads)] for each in rotation), unsqueeze_dim=2)
    return torch.cat([rotary[0], heads[..., size:]], dim=-1)


def _source(module: nn.Module) -> Any:
    """The Python module in which transformers defines this one."""
    return sys.modules[type(module).__module__]
