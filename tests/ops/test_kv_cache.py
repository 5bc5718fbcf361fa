"""The key-value cache: what it holds, when it allocates, and its forks."""

import torch

from glmtune.ops.attention.kv_cache import KVCache


def test_it_grows_by_blocks_and_allocates_no_more_than_its_limit():
    keys, values, cache = torch.randn(2, 601, 8), torch.randn(2, 601, 4), KVCache(600)
    capacities = []
    for end, new in enumerate(zip(keys.split(1, dim=1), values.split(1, dim=1), strict=True), start=1):
        held = cache.append(0, *new)
        assert torch.equal(held[0], keys[:, :end]) and torch.equal(held[1], values[:, :end])
        capacities.append(held[0].untyped_storage().nbytes() // new[0].nbytes)
    assert list(dict.fromkeys(capacities)) == [257, 514, 600, 601]


def test_a_fork_and_its_parent_go_on_independently():
    start, one, other = torch.randn(3, 2, 5, 8)
    parent = KVCache(20)
    for layer in (0, 3):
        parent.append(layer, start, -start)
    fork = parent.fork()
    held = parent.append(3, one, -one), fork.append(3, other, -other)
    for (keys, values), own in zip(held, (one, other), strict=True):
        assert torch.equal(keys, torch.cat([start, own], dim=1)) and torch.equal(values, -keys)
    assert [fork.length(layer) for layer in (0, 1, 3)] == [5, 0, 10]
