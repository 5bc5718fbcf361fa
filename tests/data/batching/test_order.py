"""The order of examples, and the held-out split."""

import pytest

from glmtune import InputError
from glmtune.data.batching.order import held_out, step_indices


def test_each_epoch_has_every_example_once_in_a_new_order():
    steps = [step_indices(step, 10, 4, seed=1) for step in range(1, 7)]
    assert list(map(len, steps)) == [4, 4, 2] * 2
    first, second = ([index for step in epoch for index in step] for epoch in (steps[:3], steps[3:]))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert step_indices(1, 10, 4, seed=2) != steps[0]


def test_the_order_never_changes_because_stored_runs_resume_by_it():
    assert [step_indices(step, 10, 4, seed=42) for step in (1, 4)] == [[5, 0, 6, 4], [3, 1, 2, 9]]


def test_held_out_records_are_not_trained_on():
    assert held_out(20, 0.2, seed=0).nonzero()[0].tolist() == [1, 8, 18, 19]  # Stored runs resume by these too.
    with pytest.raises(InputError, match="leaves none"):
        held_out(1, 0.1, seed=0)
