"""The router loss and the experts' load are those of stock transformers on each example alone, under any plan."""

import functools
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import glmtune
from glmtune.builders import planner
from glmtune.core.batch import Batch
from glmtune.core.config.options import TrainOptions
from glmtune.core.example import causal_example, joined
from glmtune.core.expert_load import ExpertLoad, load_metrics
from glmtune.distributed.context import DistributedContext
from glmtune.engines.gradients import dummy_example
from glmtune.engines.native import NativeEngine
from glmtune.objectives.cross_entropy import CrossEntropy
from glmtune.ops.chunked_head import ChunkedHead
from glmtune.reporting import page
from glmtune.reporting.facts import RunFacts
from glmtune.reporting.findings import find_problems

from support import build, many, parity, runs, tiny

COEFFICIENT = 3.0
"""Large, so that the router loss is much of the gradient."""
SIGMOID = ("glm4_moe", "deepseek_v3", "glm5_next")
COLLAPSE = "Routing has collapsed onto few experts"

tuned = functools.cache(build.tuned)


def stock_step(stock, examples, model_type):
    """The mean cross-entropy, the mean router loss and the experts' tokens, from one example at a time."""
    seen, cross_entropy, router_loss, counts = [], 0, 0, 0
    routers = [module for module in stock.modules() if type(module).__name__.endswith("Router")]
    hooks = [router.register_forward_hook(lambda _, __, output: seen.append(output)) for router in routers]
    for example in examples:
        seen.clear()
        ids, targets = (torch.from_numpy(each).long() for each in (example.input_ids, example.target_ids))
        output = stock(input_ids=ids[None], use_cache=False, output_router_logits=True)
        cross_entropy += functional.cross_entropy(output.logits[0], targets, reduction="sum")
        scores, choices = (torch.stack([each[place] for each in seen]) for place in (0, 2))
        experts = scores.shape[2]
        chosen = functional.one_hot(choices, experts).sum(dim=2)  # [layers, tokens, experts]
        counts += chosen.sum(dim=1)
        if model_type in SIGMOID:
            shares = scores.sigmoid() / scores.sigmoid().sum(dim=2, keepdim=True)
            by_layer = (chosen.float().mean(dim=1) * shares.mean(dim=1)).sum(dim=1) * experts / choices.shape[2]
            router_loss += by_layer.mean()
        elif model_type.startswith("gemma4"):
            router_loss += experts * (chosen.float().mean(dim=(0, 1)) * scores.mean(dim=(0, 1))).sum()
        else:
            router_loss += output.aux_loss
    for hook in hooks:
        hook.remove()
    return cross_entropy / sum(each.target_count for each in examples), router_loss / len(examples), counts.numpy()


def our_step(model, examples, coefficient=COEFFICIENT, **recipe):
    """One step of the real engine: its result, and the gradients that it would have applied."""
    gradients = {}

    class Engine(NativeEngine):
        def _update(self, learning_rate):
            gradients.update({weight: weight.grad / self._scale_value for weight in self._weights.values()})
            return float(torch.nn.utils.get_total_norm(gradients.values()))

    options = TrainOptions(model="model", data=["data"], router_loss=coefficient, **recipe)
    engine = Engine(model, CrossEntropy(), options, DistributedContext())
    return engine.step([(example,) for example in examples], 0.0, 0, lambda: None), gradients


@pytest.fixture(scope="module")
def pair(current_model, tmp_path_factory):
    """A function that gives our model, the stock one, and our trained weights by their names there."""

    @functools.cache
    def make(model_type, method):
        model = build.tuned(folder := current_model(model_type), method)
        if method in ("full", "freeze"):
            return model, parity.stock_model(folder), {n.removeprefix("model."): w for n, w in model.trainable.items()}
        model.save(None, saved := tmp_path_factory.mktemp("adapter"))
        return model, parity.stock_model(folder, saved), model._method.adapter_tensors(model.network)

    return make


def check_step(model_type, model, stock, ours, examples, **recipe):
    result, gradients = our_step(model, examples, **recipe)
    stock.zero_grad()
    loss, router_loss, counts = stock_step(stock, examples, model_type)
    (loss + COEFFICIENT * router_loss).backward()
    np.testing.assert_array_equal(result.expert_counts, counts)
    wanted = {"loss": loss.item(), "router_loss": router_loss.item()} | load_metrics(counts)
    assert result.metrics == pytest.approx(wanted, rel=1e-5)
    theirs = {name.replace(".default", ""): w.grad for name, w in stock.named_parameters() if w.grad is not None}
    largest = max(float(gradient.abs().max()) for gradient in theirs.values())
    for name, weight in ours.items():
        scale = max(float(theirs[name].abs().max()), 1e-2 * largest)
        assert float((gradients[weight] - theirs[name]).abs().max()) <= 1e-4 * scale, name


@st.composite
def steps(draw):
    """Examples with none, one or two levels of shared prefix."""
    random = np.random.default_rng(draw(st.integers(0, 1000)))
    start, examples = random.integers(8, 300, 36).tolist(), []
    for _ in range(draw(st.integers(1, 5))):
        ids = start[: draw(st.sampled_from([17, 36, 0]))] + random.integers(8, 300, draw(st.integers(2, 12))).tolist()
        examples.append(causal_example(ids, [*(random.random(len(ids) - 1) < 0.5), True]))
    return examples


@pytest.mark.parametrize(
    ("model_type", "method"),
    [
        ("qwen3_moe", "lora"),
        ("mixtral", "full"),
        ("granitemoe", "experts"),
        ("glm4_moe", "lora"),
        ("deepseek_v3", "full"),
        ("mixtral", "freeze"),
    ],
)
@settings(max_examples=6)
@given(examples=steps(), drawn=st.data())
def test_any_plan_has_the_loss_and_load_of_each_example_alone(pair, model_type, method, examples, drawn):
    model, stock, ours = pair(model_type, method)
    model.plan = replace(
        model.plan,
        micro_batch_tokens=drawn.draw(st.sampled_from([200, 60, 1])),
        loss_chunk_tokens=drawn.draw(st.integers(4, 30)),
        checkpointed_layers=drawn.draw(st.integers(0, 3)),
        concurrency=drawn.draw(st.sampled_from([1, 2])),
    )
    check_step(model_type, model, stock, ours, examples)


def test_two_threads_keep_their_examples_apart(pair):
    model, stock, ours = pair("qwen3_moe", "lora")
    model.plan = replace(model.plan, micro_batch_tokens=20, checkpointed_layers=2, concurrency=2)
    examples = [causal_example(range(first, first + 9), [True] * 9) for first in range(10, 90, 10)]
    check_step("qwen3_moe", model, stock, ours, examples)


@pytest.mark.parametrize(
    ("model_type", "method"),
    [("gpt_oss", "full"), ("gemma4", "full"), ("qwen3_next", "lora"), ("glm5_next", "lora")],
)
def test_other_routers_and_layers(pair, model_type, method):
    """Gemma 4's router returns probabilities, and gpt-oss's has a bias."""
    model, stock, ours = pair(model_type, method)
    model.plan = replace(model.plan, checkpointed_layers=2)
    check_step(model_type, model, stock, ours, parity.tree_of_examples())


def test_a_dummy_counts_for_nothing(current_model):
    dummy = dummy_example(causal_example([9, 10], [True] * 2))
    model = tuned(current_model("glm4_moe"), "lora")
    real = causal_example(range(10, 20), [True] * 10)
    model.plan = replace(model.plan, micro_batch_tokens=1)
    alone, gradients = our_step(model, [real])
    # The dummy is among the step's examples here, which halves the mean.
    both, same = our_step(model, [real, dummy], 2 * COEFFICIENT)
    np.testing.assert_array_equal(both.expert_counts, alone.expert_counts)
    assert both.metrics["router_loss"] == alone.metrics["router_loss"] / 2
    assert all(torch.equal(gradients[weight], same[weight]) for weight in gradients)


def test_an_example_of_several_documents_has_all_their_tokens():
    first, second = causal_example([5, 6, 7], [True] * 3), causal_example([8, 9], [True] * 2)
    batch = Batch.of([joined([first, second], ""), first], torch.device("cpu"))
    assert [places.tolist() for places in batch.example_tokens] == [[0, 1, 2, 3, 4], [5, 6, 7]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_half_precision_and_its_loss_scale(current_model, device, dtype):
    def router_gradient(**plan):
        model = build.tuned(current_model("glm4_moe"), "lora", device=device, recompute=True, **plan)
        # So large that the cross-entropy's gradient is a small part.
        result, gradients = our_step(model, parity.tree_of_examples(), 1000.0)
        return result.metrics["router_loss"], torch.cat([each.flatten() for each in gradients.values()])

    (wanted_loss, wanted), (loss, found) = router_gradient(), router_gradient(dtype=dtype)
    assert loss == pytest.approx(wanted_loss, rel=1e-2)
    assert (found - wanted).norm() < 0.2 * wanted.norm()  # Rounding changes a few choices.


def test_compiled_layers(current_model, pair, monkeypatch):
    real = torch.compile  # Only tracing is under test, so no code is generated.
    monkeypatch.setattr(torch, "compile", lambda forward, **_: real(forward, dynamic=True, backend="eager"))
    model = build.tuned(current_model("mixtral"), "full", compiled=True, recompute=True)
    ours = {name.removeprefix("model."): weight for name, weight in model.trainable.items()}
    check_step("mixtral", model, pair("mixtral", "full")[1], ours, parity.tree_of_examples())


@pytest.fixture
def job(current_model, tmp_path):
    """An epoch's last step has one example, so that one of two ranks has only a dummy."""
    data = tiny.write_jsonl(tmp_path / "five.jsonl", tiny.records(5))
    job = {"model": current_model("qwen3_moe"), "data": data, "batch_size": 4, "max_steps": 3, "schedule": "constant"}
    job |= {"learning_rate": 0.01, "adam_epsilon": 1e-3, "router_loss": COEFFICIENT, "micro_batch_tokens": 60}
    return job | {"prompt_prefix": "the red cat sat under the tree ", "sample_replies": 0, "device": "cpu"}


def totals(run):
    return json.loads((run / "checkpoints" / runs.checkpoints(run)[-1] / "expert_load.json").read_text())


def test_a_resumed_run_has_the_same_rows_and_totals(job, tmp_path):
    summary = glmtune.train(**job, output=tmp_path / "whole")
    glmtune.train(**job | {"max_steps": 1}, output=tmp_path / "resumed")
    build.copy_of(tmp_path / "resumed", tmp_path / "older")
    glmtune.train(**job, output=tmp_path / "resumed")
    runs.assert_same_run(tmp_path / "resumed", tmp_path / "whole")
    assert totals(tmp_path / "resumed") == (whole := totals(tmp_path / "whole"))
    chosen = json.loads((job["model"] / "config.json").read_text())["num_experts_per_tok"]
    assert {sum(layer) for layer in whole["counts"]} == {chosen * summary["tokens"]}
    assert "Summed over 3 steps" in (tmp_path / "resumed" / "report.html").read_text(encoding="utf-8")

    checkpoint = tmp_path / "older" / "checkpoints" / "step-000001"
    (checkpoint / "expert_load.json").unlink()
    files = json.loads((checkpoint / "glmtune.json").read_text())["files"]
    del files["expert_load.json"]
    tiny.edit_json(checkpoint / "glmtune.json", files=files, checksums={})
    glmtune.train(**job, output=tmp_path / "older")
    runs.assert_same_run(tmp_path / "older", tmp_path / "whole")
    assert totals(tmp_path / "older")["steps"] == 2


def test_a_step_that_is_redone_counts_once(job, tmp_path, monkeypatch):
    glmtune.train(**job, output=tmp_path / "plain")
    real, calls = ChunkedHead.backward, iter(range(1000))

    def fail_once(*arguments):
        if next(calls) == 1:
            raise MemoryError
        return real(*arguments)

    monkeypatch.setattr(ChunkedHead, "backward", fail_once)
    monkeypatch.setattr(
        planner,
        "_choose",
        lambda job, options, plans, room: planner.PlanSelection(replace(plans[0], concurrency=2), room, None),
    )
    glmtune.train(**job, output=tmp_path / "failing")
    many.assert_close_run(tmp_path / "failing", tmp_path / "plain")
    assert totals(tmp_path / "failing") == totals(tmp_path / "plain")


def test_two_processes_equal_one(job, tmp_path):
    engines = {"ddp": {}, "fsdp": {"engine": "fsdp", "recompute": True}, "zero3": {"zero_stage": 3, "recompute": True}}
    sharded = ["fsdp", "zero3"]
    half = job | {"dtype": "float16", "max_steps": 1}
    jobs = [job | each | {"output": tmp_path / name} for name, each in engines.items()]
    jobs.append(half | {"zero_stage": 2, "output": tmp_path / "zero2"})
    jobs += [job | engines[name] | {"method": "full", "output": tmp_path / f"{name}-full"} for name in sharded]
    many.run_jobs(2, [("train", each) for each in jobs], tmp_path)
    glmtune.train(**job, output=tmp_path / "alone")
    for name in engines:
        many.assert_close_run(tmp_path / name, tmp_path / "alone")
        assert totals(tmp_path / name) == totals(tmp_path / "alone")
    glmtune.train(**job, method="full", output=tmp_path / "full")  # It trains the routers too.
    for name in sharded:
        many.assert_close_run(tmp_path / f"{name}-full", tmp_path / "full")
    glmtune.train(**half, output=tmp_path / "half")
    assert runs.logged(tmp_path / "zero2")[0] == pytest.approx(runs.logged(tmp_path / "half")[0], rel=1e-2)


def test_a_configs_own_loss_is_named_and_not_applied(cli, job, tmp_path):
    del job["router_loss"]
    job |= {"model": build.copy_of(job["model"], tmp_path / "model"), "max_steps": 1}
    for name, coefficient in (("without", 0.0), ("with", 0.9)):
        settings = {"router_aux_loss_coef": coefficient, "output_router_logits": bool(coefficient)}
        tiny.edit_json(job["model"] / "config.json", **settings)
        outcome = cli("train", *runs.flags(job), "--output", tmp_path / name)
        assert outcome.err.count("router_aux_loss_coef 0.9 and output_router_logits true") == bool(coefficient)
    runs.assert_same_run(tmp_path / "with", tmp_path / "without")
    assert {"router_loss", "idle_experts"} & runs.logged(tmp_path / "with")[0].keys() == {"idle_experts"}


def test_a_dense_model_refuses_the_loss_and_stores_no_load(cli, llama, data, tmp_path):
    flags = runs.flags({"model": llama, "data": data, "max_steps": 1, "output": tmp_path / "run"})
    outcome = cli("train", *flags, "--router-loss", 0.01)
    assert outcome.status == 2 and "has no routed experts" in outcome.err
    assert cli("train", *flags).status == 0
    assert runs.logged(tmp_path / "run")[0].keys() == {"step", "loss", "grad_norm", "learning_rate", "tokens"}
    assert not list(tmp_path.rglob("expert_load.json"))
    assert "xpert" not in (tmp_path / "run" / "report.html").read_text(encoding="utf-8").replace(str(llama), "")


def facts(counts_by_step):
    run = RunFacts("run", {}, len(counts_by_step), 64, {}, expert_layers=list(range(len(counts_by_step[0]))))
    run.expert_load = ExpertLoad()
    for step, counts in enumerate(counts_by_step, start=1):
        run.history.add({"step": step, "loss": 1 / step} | load_metrics(counts))
        run.expert_load.add(counts)
    return run


@pytest.mark.parametrize("shape", [(92, 160), (48, 512), (1, 3)])
def test_the_heat_map_stays_small(shape):
    counts = (np.random.default_rng(0).lognormal(4, 1.5, shape)).astype(np.int64)
    html = page.render(facts([counts]))
    assert "<path" in html and len(html) < 60_000


@pytest.mark.parametrize(
    ("first", "last", "evidence"),
    [
        ([9] * 8, [9] * 8, None),
        ([40, 9, 9, 9, 5, 0, 0, 0], [40, 9, 9, 9, 5, 0, 0, 0], None),
        ([9] * 8, [18] * 4 + [0] * 4, "and 50% now"),
        ([9] * 8, [30] + [6] * 7, "and 3.3 times now"),
        ([36] * 2 + [0] * 6, [36] * 2 + [0] * 6, "75% of the experts have got no token"),
    ],
)
def test_a_collapse_is_found_and_a_steady_imbalance_is_not(first, last, evidence):
    run = facts([np.array([each]) for each in [first] * 10 + [last] * 10 + [[1, 1] + [0] * 6]])
    found = [finding.evidence for finding in find_problems(run) if finding.title == COLLAPSE]
    assert len(found) == bool(evidence) and all(evidence in each for each in found)
