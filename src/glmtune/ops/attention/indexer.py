"""The choice of keys in sparse attention: each token keeps the best-scoring ones on its path through the tree."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from glmtune.compat.torch import is_fake
from glmtune.ops.attention.segments import SegmentAttention, Selection

SCORES_AT_ONCE = 2**25
"""A block of queries has at most this many float32 scores, over all the indexer's heads."""


@dataclass(frozen=True)
class Indexer:
    """One layer's rule for choosing keys. A key's score is the weighted sum over heads of relu(query · key)."""

    layer: int
    budget: int
    """How many keys a token keeps."""
    pool_bias: Tensor | None = None
    """[tokens in a pool, size], if neighbouring keys are pooled and chosen together. Pools count from the path's start.
    A token also keeps the keys after its last whole pool, outside the budget."""

    @property
    def pool_size(self) -> int:
        return 1 if self.pool_bias is None else len(self.pool_bias)

    @property
    def dense_length(self) -> int:
        """The longest path on which every key is kept."""
        return (self.budget // self.pool_size + 1) * self.pool_size - 1

    @property
    def cache_key(self) -> int:
        """Where a `KVCache` holds the indexer's keys, apart from the layer's own."""
        return -1 - self.layer

    @torch.no_grad()
    def select(
        self,
        attention: SegmentAttention,
        keys: Callable[[int], tuple[Tensor, Tensor]],
        queries: Callable[[int], tuple[Tensor, Tensor]],
    ) -> Selection | None:
        """Return each token's keys, or None if every token keeps all that it sees.

        `keys(n)` gives the first n tokens' keys, and the gates that pool them, each [n, size]. `queries(n)` gives their
        queries, [n, heads, size], and the heads' weights, [n, heads]. Each is called once, if only for one token: under
        ZeRO 3 all ranks must call the same modules, however long their examples are.
        """
        lengths = [segment.length for segment in attention.segments]
        tokens, is_sparse = sum(lengths), attention.longest_path > self.dense_length
        key, gate = keys(tokens if is_sparse or attention.paths else 1)
        query, weight = queries(tokens if is_sparse else 1)
        if not is_sparse and not attention.paths:
            return None
        paths = attention.along_paths(self.cache_key, key[None], gate[None])  # A cache stores them now.
        if not is_sparse:
            return None
        places = key.new_full((tokens, self.dense_length), -1, dtype=torch.int32)
        with torch.autocast(key.device.type, enabled=False):
            for (seen, gates), *own in zip(
                paths, *(each.split(lengths) for each in (query, weight, places)), strict=True
            ):
                if seen.shape[1] > self.dense_length:
                    self._choose(seen[0], gates[0], *own)
        return Selection(places, self.dense_length)

    def _choose(self, keys: Tensor, gates: Tensor, queries: Tensor, weights: Tensor, places: Tensor) -> None:
        """Fill `places` for one segment, whose tokens are the last of `keys`."""
        own, earlier, size = len(queries), len(keys) - len(queries), self.pool_size
        candidates, kept = self._pooled(keys, gates).float(), self.budget // size
        numbers = torch.arange(len(keys), device=keys.device)
        step = max(SCORES_AT_ONCE // (queries.shape[1] * len(candidates)), 1)
        # A dry run needs only the block that takes the most memory.
        for start in [max(own - step, 0)] if is_fake(keys) else range(0, own, step):
            rows = slice(start, min(start + step, own))
            last = numbers[earlier:][rows, None]
            whole = (last + 1) // size  # The pools that each token sees.
            count = max((earlier + rows.stop) // size, kept)
            scores = (weights[rows, None].float() @ (queries[rows].float() @ candidates[:count].T).relu_()).squeeze(1)
            scores.masked_fill_(numbers[:count] >= whole, -torch.inf)
            # Unlike topk, a stable sort breaks ties the same way however the tokens are cut into segments and blocks.
            best = scores.sort(dim=1, descending=True, stable=True).indices[:, :kept]
            members = (best[..., None] * size + numbers[:size]).masked_fill_((best >= whole)[..., None], -1)
            rest = whole * size + numbers[: size - 1]
            places[rows] = torch.cat([members.flatten(1), rest.masked_fill_(rest > last, -1)], dim=1)

    def _pooled(self, keys: Tensor, gates: Tensor) -> Tensor:
        """Average each whole pool's keys, weighted by a softmax of their gates."""
        if self.pool_bias is None:
            return keys
        end = len(keys) - len(keys) % self.pool_size
        keys, gates = (each[:end].unflatten(0, (-1, self.pool_size)) for each in (keys, gates))
        return (functional.softmax(gates.float() + self.pool_bias.float(), dim=1).to(keys.dtype) * keys).sum(dim=1)
