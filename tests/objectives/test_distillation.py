"""Distillation has the loss and the gradients of a plain loop, under any plan and on two processes."""

import functools
import itertools
import threading
from dataclasses import replace

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import PeftModel
from torch.nn import functional

import glmtune
from glmtune.builders import planner
from glmtune.core.example import blank_filling_example, causal_example
from glmtune.core.plan import Streaming, TeacherPlan
from glmtune.data.batching.packing import micro_batches, split_evenly
from glmtune.data.batching.shared_prefix import with_shared_prefixes
from glmtune.engines import base
from glmtune.engines.gradients import add_gradients
from glmtune.engines.teacher import Teacher
from glmtune.methods.base import Method
from glmtune.methods.tuned import TunedModel
from glmtune.models.loading.weight_store import ResidentWeights
from glmtune.models.registry import open_family
from glmtune.objectives.distillation import Distillation
from glmtune.ops.divergence_head import DivergenceHead

from support import build, many, plain, runs, tiny, unplanned

tuned = functools.cache(build.tuned)
tokens = st.lists(st.integers(3, 359), min_size=1, max_size=10)


def plain_losses(student, teacher, targets, temperature=1.0, share=0.0):
    """Each target's loss, from all the logits at once."""
    teacher = teacher[:, : student.shape[1]]
    ours = (student / temperature).log_softmax(1)[:, : teacher.shape[1]]
    divergence = functional.kl_div(ours, (teacher / temperature).softmax(1), reduction="none").sum(1)
    cross_entropy = functional.cross_entropy(student, targets, reduction="none")
    return ((1 - share) * temperature**2 * divergence + share * cross_entropy)[targets >= 0]


@pytest.fixture(scope="module")
def teachers(tmp_path_factory, model_folder):
    """Other architectures, widths and depths than the student's, with more and fewer padded ids."""
    folder = tmp_path_factory.mktemp("teachers")
    wide = {"hidden_size": 48, "num_hidden_layers": 4, "vocab_size": 400, "final_logit_softcapping": 3.0}
    experts = {"vocab_size": 368, "num_hidden_layers": 2, "num_experts": 8, "moe_intermediate_size": 24}
    return {
        "wide": tiny.write_causal(folder / "wide", "gemma2", seed=1, **wide),
        "experts": tiny.write_causal(folder / "experts", "qwen3_moe", seed=2, **experts),
        "chatglm": model_folder("chatglm"),
    }


@functools.cache
def teacher_of(folder, quantization=None, streaming=None, device="cpu"):
    plan = replace(build.plan(device), streaming=streaming)
    return Teacher(TunedModel(open_family(str(folder)), Method(), plan, quantization).load())


def check_a_plan(model, folder, drawn, device="cpu"):
    start = drawn.draw(st.sampled_from([[], list(range(10, 30))]))  # Long enough to be shared.
    texts = drawn.draw(st.lists(st.tuples(tokens, tokens), min_size=1, max_size=4))
    if model.network.module.__class__.__name__ == "ChatGLM":
        examples = [blank_filling_example(asked, [5, *reply], len(asked) - 1) for asked, reply in texts]
    else:
        learnt = ([False] * len(start + asked) + [True] * len(reply) for asked, reply in texts)
        examples = [
            causal_example(start + asked + reply, own) for (asked, reply), own in zip(texts, learnt, strict=True)
        ]
    recipe = drawn.draw(st.sampled_from([1.0, 2.5])), drawn.draw(st.sampled_from([0.0, 0.3]))
    quantization = drawn.draw(st.sampled_from([None, "int8"]))

    losses = []
    for example in examples:
        with torch.no_grad():
            taught = plain.logits_alone(teacher_of(folder, quantization, device=device).model, example)
        targets = torch.from_numpy(example.target_ids).long().to(device)
        losses.append(plain_losses(plain.logits_alone(model, example), taught, targets, *recipe))
    expected = torch.cat(losses).mean()
    gradients = torch.autograd.grad(expected, list(model.trainable.values()))

    streaming = drawn.draw(st.sampled_from([None, Streaming(2), Streaming(2, embeddings=True, whole_layers=False)]))
    model.plan = replace(
        model.plan,
        micro_batch_tokens=drawn.draw(st.integers(1, 80)),
        loss_chunk_tokens=drawn.draw(st.integers(1, 20)),
        checkpointed_layers=drawn.draw(st.integers(0, 3)),
        pass_tokens=drawn.draw(st.sampled_from([None, 1, 40])),
        offloaded_activations=drawn.draw(st.sampled_from([None, "disk"])),
        teacher=TeacherPlan(streaming=streaming),
    )
    model.modules.zero_grad()
    loss = Distillation(teacher_of(folder, quantization, streaming, device), *recipe).loss([examples], None)
    packs = micro_batches(with_shared_prefixes(loss.examples), model.plan.micro_batch_tokens)
    found = -add_gradients(model, packs, loss, 1 / loss.normalizer).mean()
    model.plan = replace(model.plan, checkpointed_layers=0, offloaded_activations=None)
    assert found.item() == pytest.approx(expected.item(), rel=1e-4, abs=1e-6)
    plain.assert_gradients(model, dict(zip(model.trainable, gradients, strict=True)), tolerance=2e-4)


@pytest.mark.parametrize(
    ("family", "method", "teacher"),
    [
        ("llama", "lora", "wide"),
        ("llama", "full", "experts"),
        ("llama", "ptuning", "experts"),
        ("qwen3", "freeze", "wide"),
        ("chatglm", "dora", "chatglm"),
    ],
)
@settings(max_examples=6)
@given(drawn=st.data())
def test_any_plan_has_the_gradients_of_a_plain_loop(model_folder, teachers, family, method, teacher, drawn):
    check_a_plan(tuned(model_folder(family), method), teachers[teacher], drawn)


@pytest.mark.gpu
@settings(max_examples=8)
@given(drawn=st.data())
def test_any_plan_on_cuda(llama, teachers, drawn):
    check_a_plan(tuned(llama, "lora", device="cuda"), teachers["wide"], drawn, "cuda")


def test_a_streamed_teacher_is_fetched_once_for_a_step(llama, teachers, monkeypatch):
    model, teacher = build.tuned(llama, "lora", tokens=1), teacher_of(teachers["wide"], None, Streaming(4))
    model.plan = replace(model.plan, teacher=TeacherPlan(streaming=Streaming(4)))
    fetcher, held = teacher.model.network.layer_weights.fetcher, []
    holding = fetcher.holding
    monkeypatch.setattr(fetcher, "holding", lambda layer, following: held.append(layer) or holding(layer, following))
    loss = Distillation(teacher).loss([[causal_example(range(5), [True] * 5)] * 3], None)
    add_gradients(model, micro_batches(loss.examples, 1), loss, 1.0)
    assert held == [0, 1, 2, 3]


@pytest.fixture(scope="module")
def job(llama, teachers, tmp_path_factory):
    """An epoch's last step has one example, so that a rank is idle."""
    data = tiny.write_jsonl(tmp_path_factory.mktemp("five") / "five.jsonl", tiny.records(5))
    job = {"task": "distill", "model": llama, "teacher": teachers["wide"], "data": data, "eval_data": data}
    job |= {"distill_temperature": 2, "cross_entropy_share": 0.25, "batch_size": 4, "max_steps": 3}
    job |= {"learning_rate": 0.01, "adam_epsilon": 1e-3, "schedule": "constant", "warmup_steps": 0, "device": "cpu"}
    return job | {"prompt_prefix": "the red cat sat under the tree " * 2, "micro_batch_tokens": 60}


@pytest.fixture(scope="module")
def alone(job, tmp_path_factory):
    run = tmp_path_factory.mktemp("alone")
    with pytest.MonkeyPatch.context() as patch:
        unplanned.take_all_shortcuts(patch)
        glmtune.train(**job, output=run)
    return run


@torch.no_grad()
def stock_figures(job, student, teacher):
    """What `eval` should give, from transformers' own models."""
    rows = glmtune.inspect(**{name: job[name] for name in ("model", "data", "prompt_prefix")})["rows"]
    targets = torch.cat([torch.tensor(row["target_ids"]) for row in rows])
    ours, theirs = (
        torch.cat([model(input_ids=torch.tensor([row["input_ids"]])).logits[0, :, : tiny.VOCAB] for row in rows])
        for model in (student, teacher)
    )
    return {
        "loss": plain_losses(ours, theirs, targets, job["distill_temperature"], job["cross_entropy_share"]).mean(),
        "divergence": plain_losses(ours, theirs, targets).mean(),
        "cross_entropy": functional.cross_entropy(ours, targets),
        "agreement": (ours.argmax(1) == theirs.argmax(1))[targets >= 0].float().mean(),
    }


def stock(folder, adapter=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    return PeftModel.from_pretrained(model, adapter) if adapter else model


def test_evaluation_gives_the_figures_of_transformers_and_they_improve(job, alone):
    expected = stock_figures(job, stock(job["model"], alone / "final"), stock(job["teacher"]))
    found, logged = glmtune.evaluate(config=alone / "run.yaml", compare_base=True), runs.logged(alone)[-1]
    for name, value in expected.items():
        assert found[name] == pytest.approx(float(value), rel=1e-4)
        assert logged[f"eval_{name}"] == pytest.approx(float(value), rel=1e-4)
    assert found["loss"] < found["base"]["loss"]
    assert glmtune.evaluate(config=alone / "run.yaml", task="sft")["loss"] == pytest.approx(found["cross_entropy"])


def test_the_teacher_may_be_a_runs_adapter_whose_dropout_is_off(job, alone, tmp_path):
    teacher = build.copy_of(alone / "final", tmp_path / "final")
    tiny.edit_json(teacher / "adapter_config.json", lora_dropout=0.5)
    (teacher / "glmtune.json").unlink()
    options = {name: job[name] for name in ("task", "model", "data", "prompt_prefix")}
    expected = stock_figures(job, stock(job["model"]), stock(job["model"], alone / "final"))["divergence"]
    assert glmtune.evaluate(**options, teacher=teacher)["divergence"] == pytest.approx(float(expected), rel=1e-3)
    assert glmtune.evaluate(**options, teacher=alone / "final", adapter=alone / "final")["divergence"] < 1e-6 < expected


def test_two_processes_equal_one(job, alone, tmp_path):
    engines = {
        "ddp": {"engine": "ddp", "stream_weights": True},
        "fsdp": {"engine": "fsdp", "stream_teacher": True},
        "tp": {"tensor_parallel": 2},
        "zero3": {"zero_stage": 3, "loss_chunk_tokens": 5},
    }
    many.run_jobs(2, [("train", job | own | {"output": tmp_path / name}) for name, own in engines.items()], tmp_path)
    for name in engines:
        many.assert_close_run(tmp_path / name, alone)


def test_concurrent_micro_batches_share_the_teacher(job, alone, tmp_path, monkeypatch):
    def choose(job, options, plans, room):
        return planner.PlanSelection(replace(plans[0], concurrency=2), room, None)

    read, threads = Teacher.read, set()
    monkeypatch.setattr(planner, "_choose", choose)
    monkeypatch.setattr(Teacher, "read", lambda *given: threads.add(threading.get_ident()) or read(*given))
    monkeypatch.setattr(base, "split_concurrent", split_evenly)  # However uneven the halves are.
    glmtune.train(**job | {"max_steps": 1}, output=tmp_path)
    assert len(threads) == 2
    assert runs.logged(tmp_path)[0] == pytest.approx(runs.logged(alone)[0], rel=1e-4)


def test_it_resumes_with_the_same_teacher_wherever_that_is(job, alone, teachers, tmp_path):
    job = job | {"output": tmp_path / "run"}
    glmtune.train(**job | {"max_steps": 2})
    with pytest.raises(glmtune.InputError, match=r"--teacher was .*wide, and its weights have changed"):
        glmtune.train(**job | {"teacher": teachers["experts"]})
    glmtune.train(**job | {"teacher": build.copy_of(job["teacher"], tmp_path / "moved")})
    assert runs.losses(tmp_path / "run") == runs.losses(alone)
    torch.testing.assert_close(runs.final_weights(tmp_path / "run"), runs.final_weights(alone), rtol=0, atol=0)


def test_running_out_of_memory_in_the_teacher_or_the_loss_changes_nothing(cli, job, alone, tmp_path, monkeypatch):
    def fail_once(kind, name, failing):
        real, calls = getattr(kind, name), itertools.count(1)

        def patched(*arguments):
            result = real(*arguments)
            if next(calls) == failing:
                raise MemoryError
            return result

        monkeypatch.setattr(kind, name, patched)

    fail_once(Teacher, "read", 2)
    fail_once(DivergenceHead, "backward", 7)
    outcome = cli("train", *runs.flags(job), "--stream-teacher", "--output", tmp_path)
    assert outcome.err.count("ran out in a step") == 2
    assert runs.losses(tmp_path) == pytest.approx(runs.losses(alone), rel=1e-4)
    torch.testing.assert_close(runs.final_weights(tmp_path), runs.final_weights(alone), rtol=0, atol=1e-5)


def test_an_unsuitable_teacher_is_refused_before_loading(job, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(ResidentWeights, "load_into", None)
    added = tiny.byte_tokenizer()
    added.add_tokens(["<think>"])
    refusals = {
        None: "--task distill needs a --teacher",
        tiny.write_causal(
            tmp_path / "added", "llama", added
        ): r"id 3\d\d is '<think>' there, and unused for the student",
        tiny.write_causal(tmp_path / "short", "gpt2", max_position_embeddings=16): "the teacher has 16",
        model_folder("chatglm"): "see a prompt differently",
        tmp_path: "--teacher .* has no config.json",
    }
    for teacher, message in refusals.items():
        with pytest.raises(glmtune.InputError, match=message):
            glmtune.train(**job | {"teacher": teacher}, output=tmp_path / "run")
    assert not (tmp_path / "run" / "run.yaml").exists()
