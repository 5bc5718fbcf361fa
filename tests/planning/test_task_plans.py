"""Plans for pairs, and for a student beside its teacher."""

import json
from dataclasses import replace

import pytest

import glmtune
from glmtune.cli.plan_text import plan_text
from glmtune.core.config.options import TrainOptions
from glmtune.core.plan import TeacherPlan
from glmtune.core.system.sizes import GIB, MIB
from glmtune.devices import memory
from glmtune.engines.gradients import add_gradients
from glmtune.engines.teacher import Teacher
from glmtune.models.registry import open_family
from glmtune.objectives.distillation import Distillation
from glmtune.planning import timing
from glmtune.planning.estimator.estimate import MemoryEstimator
from glmtune.planning.job import Job
from glmtune.planning.workload import ExampleSize, assumed_steps

from support import build, tiny
from support.plain import real_peak

pytestmark = pytest.mark.planned


@pytest.fixture(autouse=True)
def _steady_process(monkeypatch):
    monkeypatch.setattr(memory, "resident_bytes", lambda: 400 * MIB)
    monkeypatch.setattr(memory, "host_room", lambda: 16 * GIB)


def config_only(folder, **sizes):
    config = {"model_type": "llama", "torch_dtype": "bfloat16", "num_attention_heads": 8, "vocab_size": 32000}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 32768} | sizes))
    return folder


@pytest.mark.parametrize("teacher_sizes", [{"vocab_size": 4000}, {"intermediate_size": 2048}], ids=["loss", "layers"])
def test_the_estimate_counts_both_models_as_the_real_step_holds_them(tmp_path, teacher_sizes):
    folders = [
        tiny.write_causal(tmp_path / "student", "llama", vocab_size=3968),
        tiny.write_causal(tmp_path / "teacher", "qwen2", hidden_size=64, num_hidden_layers=5, **teacher_sizes),
    ]
    student, teacher = build.tuned(folders[0], "lora"), Teacher(build.tuned(folders[1]))
    student.plan = replace(build.plan(chunk=64), teacher=TeacherPlan())
    options = TrainOptions(data="unread", task="distill", teacher="unread", cross_entropy_share=0.5)
    job = Job(open_family(str(folders[0])), None, None, options, [[ExampleSize(150, 100)] * 4])
    estimate = MemoryEstimator(replace(job, teacher=Job(open_family(str(folders[1])), None, None)))(student.plan)
    loss, phase = (
        Distillation(teacher, 1, 0.5).trial_loss(estimate.worst_batch.blank_examples()),
        estimate.phases["train"],
    )
    real = real_peak(lambda: add_gradients(student, [loss.examples], loss, 1.0))
    assert phase.activations + phase.loss + phase.gradients == pytest.approx(real, rel=0.05)
    assert phase.weights == sum(tensor.nbytes for model in (student, teacher.model) for tensor in model.tensors)


def test_a_teacher_that_does_not_fit_is_streamed_as_little_as_it_must_be(tmp_path):
    job = {"model": config_only(tmp_path / "student", hidden_size=512, intermediate_size=1024, num_hidden_layers=1)}
    job["teacher"] = config_only(tmp_path / "teacher", hidden_size=4096, intermediate_size=32768, num_hidden_layers=12)
    job |= {"task": "distill", "device": "cuda", "memory_limit": "8GiB", "max_length": 512, "micro_batch_tokens": 1024}
    found = glmtune.plan(**job)
    assert found["fits"] and not found["plan"]["streaming"] and not found["plan"]["pass_tokens"]
    assert 0 < found["plan"]["teacher"]["streaming"]["layers"] < 12
    assert "with a streamed teacher" in plan_text(found) and "Streaming reads about" in plan_text(found)
    assert found["host_bytes"] > 5 * GIB


@pytest.fixture(scope="module")
def pairs_job(tmp_path_factory):
    folder = config_only(
        tmp_path_factory.mktemp("pairs") / "model", hidden_size=512, intermediate_size=4096, num_hidden_layers=2
    )
    return {"model": folder, "task": "dpo", "max_length": 1500, "batch_size": 2, "recompute": False, "offload": False}


def test_a_micro_batch_holds_the_largest_pair_if_memory_allows(pairs_job):
    whole = glmtune.plan(**pairs_job)
    assert whole["plan"]["micro_batch_tokens"] == 3000 and not whole["costs"]
    divided = glmtune.plan(**pairs_job, memory_limit=whole["peak_bytes"] - 200 * MIB, stream_weights=False)
    assert divided["fits"] and divided["plan"]["micro_batch_tokens"] < 3000
    assert "100% of the tokens are in pairs that no micro-batch holds" in plan_text(divided)


def test_the_time_of_a_step_counts_each_pass_without_gradients(llama):
    def seconds(task, budget, **options):
        steps = assumed_steps(200, 1, bidirectional=False, in_pairs=True)
        estimator = MemoryEstimator(
            Job(open_family(str(llama)), None, None, TrainOptions(data="unread", task=task, **options), steps)
        )
        estimator.dry_run(plan := build.plan(tokens=budget))
        return timing.computing_seconds(estimator, plan)

    plain = seconds("simpo", 400)
    a_pass = seconds("dpo", 400) - plain
    assert 0.3 * plain < a_pass < 0.5 * plain
    assert seconds("dpo", 400, epochs=4) - plain == pytest.approx(a_pass / 4)
    assert seconds("simpo", 200) - plain == pytest.approx(a_pass, rel=0.1)


def test_without_data_grpo_is_planned_for_the_longest_prompts_and_replies(llama):
    found = glmtune.plan(model=llama, task="grpo", batch_size=2, group_size=4, max_new_tokens=56, max_length=200)
    assert found["notes"] == ["There is no --data, so every prompt is assumed to have 200 tokens, and every reply 56."]
    assert found["plan"]["replies_at_once"] == 8 and found["phases"]["generate"]["optimizer"] > 0
