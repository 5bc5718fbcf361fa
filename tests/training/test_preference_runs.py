"""Whole runs of DPO, ORPO, SimPO and KTO: the reference, resuming, `eval`, and the engines."""

import math
import shutil

import pytest
import torch
from torch.nn.functional import logsigmoid

import glmtune
from glmtune.training.reference import ReferenceLogprobs

from support import build, many, parity, runs, tiny

ROWS = tiny.records(9)
PAIRS = [
    {"prompt": row["prompt"], "chosen": row["response"], "rejected": f"no {ROWS[number - 1]['response']}"}
    for number, row in enumerate(ROWS)
]
LABELLED = [
    {"prompt": pair["prompt"], "completion": pair["chosen" if number % 3 else "rejected"], "label": number % 3 > 0}
    for number, pair in enumerate(PAIRS)
]
FIRST_LOSS = {"dpo": math.log(2), "kto": 0.5}


@pytest.fixture(scope="module")
def job(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("preferences")
    pairs, labelled = tiny.write_jsonl(folder / "pairs.jsonl", PAIRS), tiny.write_jsonl(folder / "kto.jsonl", LABELLED)

    def make(task, method="lora", **more):
        data = labelled if task == "kto" else pairs
        recipe = {"batch_size": 4, "max_steps": 4, "learning_rate": 0.01, "adam_epsilon": 1e-3, "schedule": "constant"}
        recipe["prompt_prefix"] = "the red cat sat under the tree " * 2
        recipe |= {"sample_replies": 0, "device": "cpu", "eval_data": data}
        return {"model": llama, "task": task, "data": data} | recipe | build.METHODS[method] | more

    return make


@pytest.fixture
def scored(monkeypatch):
    """How many examples the reference has scored."""
    counts, add = [], ReferenceLogprobs._add
    monkeypatch.setattr(
        ReferenceLogprobs, "_add", lambda own, new, score: counts.append(len(new)) or add(own, new, score)
    )
    return counts


@pytest.mark.parametrize("task", ["dpo", "orpo", "simpo", "kto"])
def test_it_learns_and_eval_gives_the_runs_figures(job, task, tmp_path):
    summary = glmtune.train(**job(task, max_steps=9, output=tmp_path, **{"beta": 0.2}))
    assert runs.losses(tmp_path)[0] == pytest.approx(FIRST_LOSS.get(task, runs.losses(tmp_path)[0]), abs=1e-5)
    result = glmtune.evaluate(tmp_path / "run.yaml", compare_base=True)
    for name in ("loss", "accuracy", "margin"):
        assert result[name] == pytest.approx(summary[f"eval_{name}"], abs=1e-4)
    assert result["examples"] == 9 and result["margin"] > result["base"]["margin"] + 0.01
    assert result["loss"] < result["base"]["loss"] and result["accuracy"] > 0.5


def test_the_reference_is_the_starting_adapter_or_the_named_one_as_stock_peft_runs_it(job, llama, data, tmp_path):
    glmtune.train(model=llama, data=data, output=tmp_path / "sft", max_steps=2, learning_rate=0.05, sample_replies=0)
    start, options = tmp_path / "sft" / "final", job("dpo", output=tmp_path / "dpo")
    summary = glmtune.train(**options, adapter=start)
    assert runs.losses(tmp_path / "dpo")[0] == pytest.approx(math.log(2), abs=1e-5)
    rows = glmtune.inspect(**options, limit=9)["rows"]

    @torch.no_grad()
    def differences(adapter):
        model, sums = parity.stock_model(llama, adapter), []
        for row in rows:
            logits = model(input_ids=torch.tensor([row["input_ids"]])).logits[0]
            sums.append(-torch.nn.functional.cross_entropy(logits, torch.tensor(row["target_ids"]), reduction="sum"))
        return torch.stack(sums[::2]) - torch.stack(sums[1::2])

    final = tmp_path / "dpo" / "final"
    wanted = -logsigmoid(0.1 * (differences(final) - differences(start))).mean().item()
    scoring = {"adapter": final, "task": "dpo", "data": options["data"]}
    assert summary["eval_loss"] == pytest.approx(wanted, abs=1e-5) == glmtune.evaluate(**scoring)["loss"]

    glmtune.export(adapter=final, output=tmp_path / "merged")
    merged = glmtune.evaluate(model=tmp_path / "merged", data=options["data"])
    assert (merged["reference"], merged["loss"]) == (str(start), pytest.approx(wanted, abs=1e-5))

    # Without the starting adapter, as in LLaMA-Factory. The second attempt scores the pairs that the first did not.
    options |= {"adapter": start, "reference": llama, "output": (other := tmp_path / "other")}
    glmtune.train(**options | {"max_steps": 1, "eval_data": []})
    summary = glmtune.train(**options | {"max_steps": 2})
    plain = -logsigmoid(0.1 * (differences(other / "final") - differences(None))).mean().item()
    assert summary["eval_loss"] == pytest.approx(plain, abs=1e-5) == glmtune.evaluate(other / "run.yaml")["loss"]
    assert glmtune.evaluate(**scoring | {"adapter": other / "final"})["loss"] == pytest.approx(plain, abs=1e-5)
    assert abs(runs.losses(other)[0] - math.log(2)) > 1e-3
    with pytest.raises(glmtune.InputError, match="--reference was"):
        glmtune.train(**options | {"reference": start})

    start.rename(moved := tmp_path / "moved")
    with pytest.raises(glmtune.InputError, match="--reference"):
        glmtune.evaluate(**scoring)
    assert glmtune.evaluate(**scoring, reference=moved)["loss"] == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize(("task", "method"), [("dpo", "full"), ("kto", "ptuning")])
def test_the_reference_is_computed_once_and_again_only_if_it_is_lost(job, task, method, scored, tmp_path):
    whole, run = tmp_path / "whole", tmp_path / "run"
    options = job(task, method, max_steps=7, eval_data=[], save_steps=1)
    glmtune.train(**options, output=whole)
    assert runs.losses(whole)[0] == pytest.approx(FIRST_LOSS[task], abs=1e-5) and 9 < sum(scored) <= 18
    once, scored[:] = sum(scored), []
    for steps in (1, 2, 6):  # Each longer run needs more of the reference, and so the starting weights.
        glmtune.train(**options | {"max_steps": steps}, output=run)
    assert sum(scored) == once
    damaged, scored[:] = shutil.copytree(run, tmp_path / "damaged"), []
    glmtune.train(**options, output=run)
    assert not scored
    file = damaged / "reference-logprobs.npz"
    file.write_bytes(file.read_bytes().replace(b"sums", b"suns", 1))
    glmtune.train(**options, output=damaged)
    assert scored
    for each in (run, damaged):
        assert_close(each, whole)


def test_a_whole_model_is_compared_with_the_one_it_started_from(job, llama, tmp_path):
    options = job("dpo", "full", output=tmp_path)
    summary = glmtune.train(**options)
    result = glmtune.evaluate(model=tmp_path / "final", task="dpo", data=options["data"])
    assert (result["reference"], result["loss"]) == (str(llama), pytest.approx(summary["eval_loss"], abs=1e-5))
    glmtune.train(**job("dpo", max_steps=1, output=tmp_path / "lora"))
    named = options | {"reference": tmp_path / "lora" / "final", "max_steps": 1, "output": tmp_path / "named"}
    loss = glmtune.train(**named)["eval_loss"]  # That adapter is of the first weights, not of the trained ones.
    assert glmtune.evaluate(tmp_path / "named" / "run.yaml")["loss"] == pytest.approx(loss, abs=1e-5)
    alone = glmtune.evaluate(model=llama, task="dpo", data=options["data"])
    assert (alone["margin"], alone["accuracy"]) == (pytest.approx(0, abs=1e-5), 0.5)


@pytest.mark.parametrize(("kind", "recipe"), [("model", {"method": "full"}), ("adapter", {"quantize": "int4"})])
def test_an_export_has_the_reference_of_training(job, kind, recipe, tmp_path):
    options = job("dpo", max_steps=1, output=tmp_path, **recipe)
    loss = glmtune.train(**options)["eval_loss"]
    glmtune.export(**{kind: tmp_path / "final"}, output=tmp_path / "export")
    assert glmtune.evaluate(model=tmp_path / "export", data=options["data"])["loss"] == pytest.approx(loss, abs=1e-5)


def test_a_reference_of_another_shape_is_refused(job, model_folder, tmp_path):
    with pytest.raises(glmtune.InputError, match="differs from the trained model"):
        glmtune.train(**job("dpo", reference=model_folder("qwen3"), output=tmp_path))


def test_a_result_is_scored_with_its_own_loss_on_data_of_its_kind(job, data, tmp_path):
    options = job("simpo", beta=0.7, simpo_gamma=0.2, max_steps=1, output=tmp_path)
    loss, scoring = glmtune.train(**options)["eval_loss"], {"adapter": tmp_path / "final", "data": options["data"]}
    assert glmtune.evaluate(**scoring)["loss"] == pytest.approx(loss, abs=1e-5)
    assert glmtune.evaluate(**scoring, task="simpo")["loss"] == pytest.approx(loss, abs=1e-5)
    assert glmtune.evaluate(**scoring, task="simpo", simpo_gamma=0.3)["loss"] > loss + 0.01
    for supervised in ({"data": data}, {"response_column": "chosen"}):
        assert "margin" not in glmtune.evaluate(**scoring | supervised)


def test_no_generated_reply_is_compared_with_an_undesirable_one(llama, tmp_path):
    scoring = {"model": llama, "task": "kto", "max_new_tokens": 1, "predictions": tmp_path / "replies.jsonl"}
    with pytest.raises(glmtune.InputError, match="no desirable reply"):
        glmtune.evaluate(**scoring, data=LABELLED[::3])
    assert glmtune.evaluate(**scoring, data=LABELLED)["examples"] == 9
    references = [row["reference"] for row in tiny.read_jsonl(scoring["predictions"])]
    assert references == [row["completion"] for row in LABELLED if row["label"]]


def test_a_reference_that_cannot_be_saved_is_named(job, tmp_path):
    (tmp_path / "reference-logprobs.npz").mkdir()
    with pytest.raises(glmtune.RunError, match=r"Could not write .*reference-logprobs"):
        glmtune.train(**job("dpo", output=tmp_path))


def assert_close(run, reference):
    for row, expected in zip(runs.logged(run), runs.logged(reference), strict=True):
        assert row == pytest.approx(expected, rel=1e-4, abs=2e-5)
    torch.testing.assert_close(runs.final_weights(run), runs.final_weights(reference), rtol=0, atol=1e-5)


@pytest.mark.parametrize("recipe", [{}, {"trainable_tokens": "5,6"}], ids=["frozen-head", "trained-rows"])
def test_streaming_and_divided_pairs_change_nothing(job, recipe, tmp_path):
    plans = {"whole": {}, "divided": {"micro_batch_tokens": 1}, "streamed": {"stream_weights": True}}
    for name, plan in plans.items():
        glmtune.train(**job("dpo", max_steps=2, output=tmp_path / name), **recipe, **plan)
        assert_close(tmp_path / name, tmp_path / "whole")


def test_two_processes_equal_one(job, llama, tmp_path):
    """The last step of an epoch has one pair, which leaves a rank idle. A budget of 40 divides some pairs."""
    cells = [
        ("dpo", "lora", {"engine": "ddp", "micro_batch_tokens": 40}),
        ("dpo", "full", {"engine": "fsdp", "micro_batch_tokens": 40}),
        ("dpo", "lora", {"zero_stage": 3, "micro_batch_tokens": 40}),
        ("kto", "ptuning", {"zero_stage": 3}),
        ("orpo", "full", {"zero_stage": 2}),
        ("simpo", "lora", {"tensor_parallel": 2}),
        ("kto", "lora", {"engine": "fsdp", "micro_batch_tokens": 40}),
    ]
    more = {("kto", "lora"): {"reference": llama}, ("dpo", "lora"): {"lora_plus_ratio": 2}}
    recipes = [job(task, method, **more.get((task, method), {})) for task, method, _ in cells]
    jobs = [recipes[at] | plan | {"output": tmp_path / str(at)} for at, (_, _, plan) in enumerate(cells)]
    # Made longer, it loads the starting weights and then the checkpoint.
    first = jobs[1] | {"max_steps": 1, "eval_data": [], "output": tmp_path / "longer"}
    many.run_jobs(2, [("train", each) for each in (*jobs, first, first | {"max_steps": 4})], tmp_path)
    for number, (task, method, _) in enumerate(cells):
        glmtune.train(**recipes[number], output=(alone := tmp_path / f"{task}-{method}"))
        assert_close(tmp_path / str(number), alone)
    assert runs.losses(tmp_path / "longer") == pytest.approx(runs.losses(tmp_path / "dpo-full"), rel=1e-4)
