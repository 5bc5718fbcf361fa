"""A sharded rank's memory. `benchmarks/memory.py sharded` compares it with real ranks."""

import numpy as np
import pytest

from glmtune.core.config.options import TrainOptions
from glmtune.core.parallel_layout import ParallelLayout
from glmtune.models.registry import open_family
from glmtune.planning.estimator.dry_run import DryRun
from glmtune.planning.estimator.sharding import ByStage, rank_memory
from glmtune.planning.job import Job
from glmtune.planning.workload import ExampleSize, MicroBatch

from support import build, tiny

FSDP, ZERO_3 = ParallelLayout(2, "fsdp"), ParallelLayout(2, "deepspeed", zero_stage=3)


@pytest.fixture(scope="module")
def dry_run(model_folder):
    family = open_family(str(model_folder("llama")))
    return DryRun(Job(family, None, None, TrainOptions(data="unread", method="full")), build.plan())


@pytest.fixture(scope="module")
def timeline(dry_run):
    return dry_run.training(build.plan(), MicroBatch((ExampleSize(40, 30),), follows_another=False))


def held(rank, timeline):
    passing = rank.gradients(timeline).sum(axis=1) + rank.gathered_in_a_pass.along(timeline)
    return rank.weights + rank.optimizer + passing


def test_a_pass_is_divided_into_its_stages():
    timeline = np.array([[0, 0, 0], [0, 1, 0], [0, 9, 0], [0, 9, 5], [3, 9, 5], [3, 4, 0], [6, 0, 0]])
    assert ByStage(1, 2, 3, 4, 5).along(timeline).tolist() == [2, 1, 2, 3, 3, 4, 5]


def test_fsdp_has_released_every_whole_weight_when_it_reduces_the_root(dry_run, timeline):
    matrix, norm = 4 * tiny.VOCAB * 32, 4 * 32
    shards = (2 * dry_run.weight_bytes + dry_run.optimizer_bytes) // 2  # Weights, gradients and moments.
    flattened_and_copied = 2 * (2 * matrix + norm)
    expected = shards + flattened_and_copied + matrix + timeline[-1, 1]
    assert held(rank_memory(dry_run, FSDP, False), timeline)[-1] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("layout", [FSDP, ZERO_3])
def test_a_gpu_is_never_estimated_lower_than_a_cpu(dry_run, timeline, layout):
    on_cpu, on_gpu = (held(rank_memory(dry_run, layout, on_gpu), timeline) for on_gpu in (False, True))
    assert (on_gpu >= on_cpu).all() and (on_gpu > on_cpu).any()


def test_zero_3_holds_a_trained_head_twice_beside_both_of_its_gradients(dry_run, timeline):
    rank, head = rank_memory(dry_run, ZERO_3, False), 4 * tiny.VOCAB * 32
    later_chunk = timeline[:, 2].argmax()
    beside = held(rank, timeline)[later_chunk] - rank.weights - rank.optimizer - timeline[later_chunk, 1]
    assert 4 * head <= beside < 5 * head


def test_zero_3_keeps_the_loss_stage_of_a_frozen_head_that_outweighs_its_chunks(dry_run, monkeypatch):
    monkeypatch.setattr(dry_run, "trainable", {})
    timeline = np.array([[0, 1, 0], [0, 100, 0], [0, 100, 8], [0, 50, 0], [0, 0, 0]])
    rank, head = rank_memory(dry_run, ZERO_3, False), 4 * tiny.VOCAB * 32
    shared = rank.gradients(timeline)
    assert shared[2, 2] == 8 and rank.gathered_in_a_pass.along(shared)[2] == 2 * head
