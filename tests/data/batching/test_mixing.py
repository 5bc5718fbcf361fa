"""Interleaving sources by weight."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from glmtune.data.batching.mixing import Mix


@settings(max_examples=30)
@given(st.lists(st.sampled_from([0.05, 0.3, 1, 7.5]), min_size=1, max_size=5), st.sampled_from([0, 10**15]))
def test_a_mix_draws_each_sources_examples_in_turn_and_in_proportion(weights, start):
    located = [Mix(weights).locate(index) for index in range(start, start + 100)]
    for source, weight in enumerate(weights):
        drawn = [count for each, count in located if each == source]
        assert set(np.diff(drawn)) <= {1}
        assert abs(len(drawn) - 100 * weight / sum(weights)) <= 3
        assert start or drawn[:1] in ([], [0])
