"""`plan`'s time, and its plans for a named card."""

import json
import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import glmtune
from glmtune.builders import hardware
from glmtune.cli.plan_text import plan_text
from glmtune.core.config.options import TrainOptions
from glmtune.core.errors import InputError
from glmtune.core.parallel_layout import ParallelLayout
from glmtune.core.plan import Streaming
from glmtune.core.system.sizes import GIB, MIB
from glmtune.devices.rates import Rates
from glmtune.engines.gradients import add_gradients
from glmtune.models.registry import open_family
from glmtune.objectives.cross_entropy import CrossEntropy
from glmtune.ops.attention.registry import ATTENTION
from glmtune.ops.attention.varlen import VarlenAttention
from glmtune.ops.capability import planning_for
from glmtune.planning.estimator.estimate import MemoryEstimator
from glmtune.planning.forecast import forecast
from glmtune.planning.job import Generation, Job
from glmtune.planning.workload import ExampleSize, MicroBatch
from glmtune.training.schedule import Schedule

from support import build

pytestmark = pytest.mark.planned

ONLY_MATMULS = Rates(1, math.inf, math.inf, math.inf)
ROOMY = replace(build.plan(tokens=80, chunk=32), reuses_memory=True)
STEP = [ExampleSize(40, 10)] * 2


@pytest.fixture(scope="module")
def timed(llama):
    """Forecasts the tiny model's run of four steps to an epoch. By default, its seconds are matmuls' FLOPs."""
    estimators = {}

    def run(plan=ROOMY, rates=ONLY_MATMULS, held_out=0, method="lora", steps=STEP, generation=None, **more):
        options = TrainOptions(data="unread", method=method, batch_size=2, **{"epochs": 1} | more)
        job = Job(open_family(str(llama)), None, None, options, [steps], [STEP], generation)
        estimator = estimators.setdefault(method, MemoryEstimator(job)).on_other_data(job)
        return forecast(estimator, estimator(plan), Schedule(options, 8), rates, held_out)

    return run


@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_matmuls_of_a_step_are_those_that_torch_counts(llama, timed, method):
    model, examples = build.tuned(llama, method), [shape.blank_example() for shape in STEP]
    flops = {torch.ops.aten.addmm_: lambda _, left, right, **rest: 2 * math.prod(left) * right[1]}
    with FlopCounterMode(display=False, custom_mapping=flops) as counter:
        add_gradients(model, [examples], CrossEntropy().loss([examples], None), 1.0)
    counted = sum(
        n for op, n in counter.get_flop_counts()["Global"].items() if "mm" in str(op) and "bmm" not in str(op)
    )
    # With LoRA, the lowest layer's input needs no gradient.
    assert timed(method=method).step == pytest.approx(counted, rel=0.05 if method == "lora" else 1e-6)


def test_attention_counts_a_shared_prefix_once_and_a_bidirectional_prompt_whole():
    assert MicroBatch((ExampleSize(10, 1), ExampleSize(10, 1, shared=6)), False).attended_pairs == 50 + 50 - 18
    assert MicroBatch((ExampleSize(10, 1, bidirectional=4),), False).attended_pairs == 50 + 8


def test_a_run_has_the_evaluations_and_checkpoints_before_its_last_step(timed):
    every = timed(held_out=2, eval_steps=1, save_steps=1).parts
    assert timed(held_out=2).parts == {"steps": every["steps"], "reference": 0, "evaluation": 0, "checkpoints": 0}
    assert 0.4 < every["evaluation"] / 3 / (every["steps"] / 4) < 0.5
    assert timed(held_out=2, eval_steps=2, save_steps=2).parts["checkpoints"] == pytest.approx(every["checkpoints"] / 3)


def test_the_reference_scores_one_epoch_without_its_first_step(timed):
    plain, forward = timed().step, timed(held_out=2, eval_steps=3).parts["evaluation"]
    for epochs in (1, 3):
        dpo, kto = timed(task="dpo", epochs=epochs), timed(task="kto", epochs=epochs)
        assert (dpo.step, dpo.parts["reference"]) == pytest.approx((plain, 3 * forward))
        assert kto.parts["reference"] == pytest.approx(6 * forward)
        assert kto.parts["steps"] == pytest.approx(4 * epochs * plain + (4 * epochs - 1) * forward)


def test_sampling_reads_the_weights_for_each_token_of_a_batch_of_replies(timed):
    def reads(together):
        plan = replace(ROOMY, generation_batch_size=together)
        generation = Generation(ExampleSize(30, 1), 10, replies=2)
        return timed(plan, Rates(math.inf, math.inf, 1, math.inf), 3, task="grpo", generation=generation).step

    a_pass = timed(rates=Rates(math.inf, math.inf, 1, math.inf)).step / 2
    assert reads(1) - reads(2) == pytest.approx(10 * a_pass)


def test_processes_divide_a_step_and_wait_for_the_busiest_and_for_their_link(timed):
    whole, two = ROOMY, replace(ROOMY, layout=ParallelLayout(2))
    assert timed(two).step == pytest.approx(timed(whole).step / 2)
    assert timed(two, steps=[ExampleSize(80, 20)]).step == pytest.approx(timed(whole).step)
    only_the_link = Rates(*[math.inf] * 4, link=1)
    sharded = replace(two, layout=ParallelLayout(2, "fsdp"))
    assert timed(whole, only_the_link).step == 0 < timed(two, only_the_link).step < timed(sharded, only_the_link).step


def test_each_saving_of_memory_costs_time(timed):
    plan, rates = ROOMY, Rates(1e15, 1e15, 1e15, 1e15)
    for saving in ({"checkpointed_layers": 1}, {"streaming": Streaming(1)}, {"offloaded_activations": "disk"}):
        assert timed(replace(plan, **saving), rates).step > 1.05 * timed(plan, rates).step


def test_the_plan_does_not_depend_on_the_measured_rates(llama, monkeypatch):
    job = {"model": llama, "max_length": 32, "max_steps": 5, "memory_limit": "64GiB"}
    answer = glmtune.plan(**job)
    assert answer["estimated_seconds"] == pytest.approx(5 * answer["estimated_step_seconds"]) and answer["gpu"] is None
    assert "5 steps of" in plan_text(answer) and "measured on this machine" in plan_text(answer)
    monkeypatch.setattr("glmtune.commands.plan.measured_rates", lambda dtype: ONLY_MATMULS)
    slow = glmtune.plan(**job)
    assert slow["plan"] == answer["plan"] and slow["estimated_seconds"] > 1000 * answer["estimated_seconds"]


def test_a_named_card_gives_the_limit_the_dtype_and_the_speed(tmp_path):
    config = {"model_type": "llama", "torch_dtype": "bfloat16", "hidden_size": 1024, "num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_attention_heads": 8}))
    job = {"model": tmp_path, "max_length": 256, "batch_size": 4}
    new, old = glmtune.plan(**job, gpu="4090", nproc=2), glmtune.plan(**job, gpu="Tesla T4")
    assert (new["fits"], new["limit_bytes"], new["plan"]["dtype"]) == (True, 24564 * MIB, "bfloat16")
    assert (old["limit_bytes"], old["plan"]["dtype"]) == (15 * GIB, "float16")
    assert old["estimated_seconds"] > 2 * new["estimated_seconds"] and "bfloat16" not in old["gpu"]["dtypes"]
    assert all(words in plan_text(new) for words in ("on 2 x RTX 4090", "165.2 TFLOP/s", "never been checked", "PCIe"))
    json.dumps(new, allow_nan=False)
    with pytest.raises(InputError, match="the T4 has no bfloat16"):
        glmtune.plan(**job, gpu="T4", dtype="bfloat16")
    with pytest.raises(InputError, match="--device cpu"):
        glmtune.plan(**job, gpu="T4", device="cpu")


def test_the_dry_run_takes_flash_attention_only_from_ampere_on():
    def kernel(capability):
        with planning_for(capability):
            return ATTENTION.choose(torch.device("cuda"), torch.float16, ((64, 64),), check=False)

    assert [kernel((8, 6)), kernel((7, 5)), kernel((9, 0))] == [VarlenAttention, ATTENTION.plain, VarlenAttention]


def test_a_card_that_is_here_is_looked_up_by_its_name(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA H20")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=95 * GIB))
    assert hardware.present_gpu(torch.device("cuda")).name == "H20"
    assert hardware.present_gpu(torch.device("cpu")) is None
