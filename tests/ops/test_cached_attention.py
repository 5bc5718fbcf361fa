"""Attention through the cache, against attention over whole sequences."""

import numpy as np
import pytest
import torch

from glmtune.core.batch import Segment
from glmtune.ops.attention import cached, decoding
from glmtune.ops.attention.cached import CachedAttention
from glmtune.ops.attention.kv_cache import CachePath, KVCache
from glmtune.ops.attention.segments import SegmentAttention

GPU = pytest.mark.gpu
KERNELS = [
    ("cpu", torch.float32, decoding.InPlaceDecoding),
    ("cpu", torch.float32, decoding.GatheredDecoding),
    pytest.param("cuda", torch.float32, decoding.GatheredDecoding, marks=GPU),
    pytest.param("cuda", torch.bfloat16, decoding.GatheredDecoding, marks=GPU),
]


@pytest.mark.parametrize(("device", "dtype", "kernel"), KERNELS)
@pytest.mark.parametrize(("learnt", "value_size"), [(0, 8), (2, 16)])
@pytest.mark.parametrize("settings", [{}, {"window": 3}, {"softcap": 2.0}, {"sinks": True, "window": 4}], ids=str)
def test_scattered_and_shared_slots_give_what_whole_sequences_give(
    device, dtype, kernel, learnt, value_size, settings, monkeypatch
):
    calls = []
    monkeypatch.setattr(decoding.DECODING, "choose", lambda *_: lambda *given: calls.append(given) or kernel(*given))
    monkeypatch.setattr(cached, "MASKED_QUERIES", 2)
    torch.manual_seed(0)
    shapes, device = [(6, 8), (2, 8), (2, value_size)], torch.device(device)
    heads = [torch.randn(count, 30, size, device=device, dtype=dtype) for count, size in shapes]
    prefix = [tuple(torch.randn_like(each[:, :learnt]) for each in heads[1:])] if learnt else []
    settings = settings | ({"sinks": torch.randn(6, device=device)} if "sinks" in settings else {})
    sequences = [[*range(12)], [*range(8), *range(12, 18)], [*range(18, 21)]]  # The first two have 8 tokens in common.
    whole = torch.empty(30, 6, value_size, device=device, dtype=dtype)
    for tokens in sequences:
        whole[tokens] = SegmentAttention([Segment(len(tokens))], prefix)(0, *(h[:, tokens] for h in heads), **settings)

    cache, slots = KVCache(40), torch.randperm(40).numpy()
    cache.store(0, torch.arange(40, device=device), *(h[:, :1].expand(-1, 40, -1) * torch.nan for h in heads[1:]))
    places = []
    for spans in (  # Each is (sequence, first token, end).
        [(0, 0, 9), (1, 8, 11)],
        [(0, 9, 10), (1, 11, 12), (2, 0, 2)],
        [(0, 10, 11), (1, 12, 13), (2, 2, 3)],
    ):
        own = [token for n, first, end in spans for token in sequences[n][first:end]]
        paths = [CachePath(cache, slots[np.r_[30 : 30 + learnt, sequences[n][:end]]]) for n, _, end in spans]
        attention = CachedAttention([Segment(end - first) for _, first, end in spans], paths, device, prefix)
        tolerance = {"atol": 4e-2, "rtol": 2e-2} if dtype == torch.bfloat16 else {}
        torch.testing.assert_close(attention(0, *(h[:, own] for h in heads), **settings), whole[own], **tolerance)
        places.append([each.data_ptr() for each in cache.layers[0]])
    assert [len(rows) for rows, _ in calls] == [2, 3]  # One call for each decoding batch.
    assert places[0] == places[-1]


def test_the_in_place_kernel_passes_its_check():
    assert decoding.DECODING.passes_check(decoding.IN_PLACE, torch.device("cpu"), torch.float32, ())
