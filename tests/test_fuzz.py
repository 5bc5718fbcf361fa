"""A short run of each fuzzing target."""

import fuzz
import pytest


@pytest.mark.parametrize("target", fuzz.TARGETS)
def test_mutated_input_gives_a_result_or_a_refusal(target, tmp_path):
    assert sum(fuzz.run_once(target, seed, tmp_path) for seed in range(30))
