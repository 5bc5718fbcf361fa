"""Repeating an operation from its earlier shapes gives the trace that torch's fake tensors give alone."""

import numpy as np
import pytest
import torch

from glmtune.core.config.options import TrainOptions
from glmtune.models.registry import open_family
from glmtune.planning.estimator import fake_outputs
from glmtune.planning.estimator.dry_run import DryRun
from glmtune.planning.job import Job
from glmtune.planning.workload import ExampleSize, MicroBatch

from support import build


@pytest.mark.parametrize(
    ("family", "method", "dtype"),
    [("llama", "lora", torch.float32), ("qwen3_moe", "full", torch.bfloat16), ("chatglm", "ptuning", torch.float32)],
)
def test_every_moment_of_a_trace_is_the_same(model_folder, monkeypatch, family, method, dtype):
    job = Job(open_family(str(model_folder(family))), None, None, TrainOptions(data="unread", **build.METHODS[method]))
    plan, batch = build.plan(dtype=dtype), MicroBatch((ExampleSize(30, 20, 5 * (family == "chatglm")),), False)
    repeated = DryRun(job, plan).training(plan, batch)  # The second layer repeats the first.
    assert fake_outputs._known
    monkeypatch.setattr(fake_outputs, "call", lambda func, args, kwargs: func(*args, **kwargs))
    np.testing.assert_array_equal(repeated, DryRun(job, plan).training(plan, batch))
