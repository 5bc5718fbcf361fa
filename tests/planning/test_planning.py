"""The prediction, the choice of a plan, and the refusal when there is none. `benchmarks/` measures real memory."""

import functools
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import glmtune
from glmtune.cli.plan_text import plan_text
from glmtune.core.config.options import DecodingOptions, TrainOptions
from glmtune.core.system.sizes import GIB, MIB, parse_size, show_size
from glmtune.devices import memory
from glmtune.engines.gradients import accumulate_gradients
from glmtune.generation.decoding import complete
from glmtune.generation.request import Request
from glmtune.models.loading.weight_store import ResidentWeights
from glmtune.models.registry import open_family
from glmtune.planning import disk
from glmtune.planning.estimator.dry_run import DryRun
from glmtune.planning.estimator.estimate import MemoryEstimator
from glmtune.planning.job import Generation, Job
from glmtune.planning.workload import ExampleSize, MicroBatch
from glmtune.weights.quantization import layers

from support import build, runs, tiny
from support.plain import real_peak

pytestmark = pytest.mark.planned

PROCESS = 400 * MIB
PARTS = {"process", "weights", "gradients", "optimizer", "activations", "loss"}


@pytest.fixture(autouse=True)
def _steady_process(monkeypatch):
    """Fix the process's size, which would otherwise depend on earlier tests."""
    monkeypatch.setattr(memory, "resident_bytes", lambda: PROCESS)
    monkeypatch.setattr(memory, "host_room", lambda: 16 * GIB)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    return tiny.write_causal(folder, "llama", num_hidden_layers=10, max_position_embeddings=4096)


@pytest.fixture(scope="module")
def long_record(tmp_path_factory):
    rows = [*tiny.records(5), {"prompt": "why", "response": "the cat " * 1000}]
    return tiny.write_jsonl(tmp_path_factory.mktemp("long") / "long.jsonl", rows)


@pytest.fixture(scope="module")
def config_only(tmp_path_factory):
    folder = tmp_path_factory.mktemp("config")
    config = {"num_layers": 28, "hidden_size": 4096, "inner_hidden_size": 16384, "num_attention_heads": 32}
    config |= {"vocab_size": 130528, "model_type": "chatglm", "torch_dtype": "float16"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def plan_with_no_room(deep, long_record):
    """A function that returns the long record's plan under a limit that nothing fits."""
    return functools.cache(lambda: glmtune.plan(model=deep, data=long_record, max_length=4096, memory_limit="1MiB"))


@pytest.mark.parametrize(("shared", "beams", "mean"), [(0, 1, None), (50, 2, None), (90, 1, 10)])
def test_generation_stays_within_its_estimate(llama, shared, beams, mean):
    model, template = build.tuned(llama, dtype=torch.bfloat16, tokens=256), build.template_of(llama)
    model.plan = replace(model.plan, generation_batch_size=6)
    generation = Generation(ExampleSize(100, 1), 2, beams, 6, mean)
    phase = MemoryEstimator(Job(open_family(str(llama)), None, None)).generating(model.plan, generation)
    prompts = [build.example_of([5] * shared + [10 + n] * (100 - shared)) for n in range(7)]
    requests = [Request(template, each, DecodingOptions(max_new_tokens=2, num_beams=beams), None) for each in prompts]
    real = real_peak(lambda: list(complete(model, requests, generation.cache_tokens(model.plan))))
    assert all(request.reply for request in requests)
    assert (phase.activations + phase.loss) / 2 < real <= phase.activations + phase.loss


@pytest.mark.parametrize(
    ("method", "checkpointed"), [("lora", 0), ("lora", 5), ("ptuning", 5), ("freeze", 0), ("freeze", 10), ("full", 10)]
)
def test_the_short_dry_run_peaks_as_the_whole_one_and_the_real_step(deep, method, checkpointed):
    plan = replace(build.plan(chunk=128), checkpointed_layers=checkpointed)
    options = TrainOptions(data="unread", **build.METHODS[method])
    dry_run = DryRun(Job(open_family(str(deep)), None, None, options), plan)
    batch = MicroBatch((ExampleSize(150, 100),) * 12, follows_another=False)
    short, whole = (dry_run.training(plan, batch, every).sum(axis=1).max() for every in (False, True))
    assert short == pytest.approx(whole, rel=0.02)
    model = build.tuned(deep, method)
    model.plan = plan
    assert whole == pytest.approx(real_peak(lambda: accumulate_gradients(model, batch.blank_examples())), rel=0.05)
    assert dry_run.weight_bytes == sum(tensor.nbytes for tensor in model.tensors)


@pytest.mark.parametrize(("method", "checkpointed"), [("experts", 0), ("full", 6)])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gpt_oss", {"num_local_experts": 8, "sliding_window": 16}),
        ("qwen3_next", {"num_experts": 8, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 24}),
    ],
)
def test_the_dry_run_follows_experts_and_layers_of_alternating_kinds(
    model_type, settings, method, checkpointed, tmp_path
):
    linear = {f"linear_{name}": 4 for name in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")}
    settings = settings | (linear if model_type == "qwen3_next" else {})
    folder = tiny.write_causal(tmp_path, model_type, num_hidden_layers=12, num_experts_per_tok=2, **settings)
    plan = replace(build.plan(chunk=128), checkpointed_layers=checkpointed)
    options = TrainOptions(data="unread", **build.METHODS[method])
    dry_run = DryRun(Job(open_family(str(folder)), None, None, options), plan)
    batch = MicroBatch((ExampleSize(200, 100),) * 3, follows_another=False)
    model = build.tuned(folder, method)
    model.plan = plan
    real = real_peak(lambda: accumulate_gradients(model, batch.blank_examples()))
    assert dry_run.training(plan, batch).sum(axis=1).max() == pytest.approx(real, rel=0.05)


def test_the_first_tile_of_a_packed_matrix_shows_what_all_need(deep, monkeypatch):
    monkeypatch.setattr(layers, "_SMALL_TILE", 32 * 7)
    plan, batch = build.plan(chunk=128), MicroBatch((ExampleSize(150, 100),) * 12, follows_another=False)
    dry_run = DryRun(Job(open_family(str(deep)), None, "int8", TrainOptions(data="unread")), plan)
    model = build.tuned(deep, "lora", "int8", chunk=128)
    real = real_peak(lambda: accumulate_gradients(model, batch.blank_examples()))
    assert dry_run.training(plan, batch).sum(axis=1).max() == pytest.approx(real, rel=0.05)


def test_a_limit_changes_the_plan_and_not_the_result(deep, long_record, plan_with_no_room, tmp_path):
    job = {"model": deep, "data": long_record, "max_steps": 2, "max_length": 4096}
    free, leanest = glmtune.plan(**job), plan_with_no_room()
    assert (free["fits"], leanest["fits"], free["plan"]["recomputed_layers"]) == (True, False, 0)
    limit = int((free["peak_bytes"] + leanest["peak_bytes"]) / 2 / 0.97)
    held = glmtune.plan(**job, memory_limit=limit)
    assert held["fits"] and held["peak_bytes"] <= limit and 0 < held["plan"]["recomputed_layers"] < 10
    assert (free["costs"], leanest["costs"]) == ([], [])
    assert f"twice in {held['plan']['recomputed_layers']} of the 10 layers" in held["costs"][0]
    assert held["peak_bytes"] <= held["usable_bytes"] == int(0.97 * limit)
    assert "97% of the limit" in held["margin"] and leanest["margin"] in leanest["cause"]
    glmtune.train(**job, output=tmp_path / "free")
    summary = glmtune.train(**job, memory_limit=limit, output=tmp_path / "held")
    assert summary["predicted_peak_bytes"] == held["peak_bytes"]
    assert runs.losses(tmp_path / "held") == pytest.approx(runs.losses(tmp_path / "free"), abs=1e-5)


def test_what_cannot_fit_is_refused_before_loading_with_its_record(
    cli, deep, long_record, plan_with_no_room, tmp_path, monkeypatch
):
    job = {"model": deep, "data": long_record, "max_length": 4096}
    limit = int((plan_with_no_room()["peak_bytes"] - 2 * MIB) / 0.97)
    monkeypatch.setattr(ResidentWeights, "load_into", None)
    outcome = cli("train", *runs.flags(job), "--memory-limit", limit, "--output", tmp_path / "run")
    assert outcome.status == 2 and f"{long_record}:6" in outcome.err and "--max-length" in outcome.err
    assert not (tmp_path / "run").exists()
    answer = cli("plan", *runs.flags(job), "--memory-limit", limit, "--json")
    assert (answer.status, answer.json["fits"]) == (0, False)


def test_every_remedy_fits_as_it_says(cli, config_only):
    job = ["plan", "--model", config_only, "--device", "cuda", "--memory-limit", "12GiB", "--max-length", 64, "--json"]
    job += ["--no-offload", "--batch-size", 1]
    answer = cli(*job, "--method", "full").json
    assert answer["fits"] is False and "largest part is optimizer" in answer["cause"]
    assert any("--quantize int4" in remedy["flags"] for remedy in answer["remedies"])
    for remedy in answer["remedies"][-2:]:
        changed = cli(*job, "--method", "full", *remedy["flags"].partition(",")[0].split()).json
        assert changed["fits"] and changed["peak_bytes"] >= remedy["peak_bytes"]


def test_a_fit_that_needs_offloading_says_what_it_costs_and_how_to_do_without(config_only):
    job = {"model": config_only, "device": "cuda", "memory_limit": "24GiB", "max_length": 64, "batch_size": 1}
    answer = glmtune.plan(**job, method="full")
    assert answer["fits"] and answer["plan"]["layout"]["offload"]
    text = plan_text(answer)
    assert text.startswith("It fits, with offloading") and "only by offloading" in text
    assert f"needs {show_size(answer['host_bytes'])} of RAM" in text and "has not been measured" in text
    assert "92% of the limit, 22.08 GiB. The other 1.92 GiB is a margin" in text
    assert "--method lora" in [remedy["flags"] for remedy in answer["without_offload"]]
    lora = glmtune.plan(**job, method="lora")
    assert (lora["fits"], lora["costs"], lora["without_offload"]) == (True, [], [])


def test_it_plans_for_an_absent_gpu_from_a_config_alone(cli, config_only):
    job = ["plan", "--model", config_only, "--device", "cuda", "--memory-limit", "80GiB", "--method", "ptuning"]
    answer = cli(*job, "--json").json
    assert answer["fits"] and answer["trainable_parameters"] == 128 * 28 * 2 * 4096
    assert list(answer["phases"]) == ["load", "train", "evaluate", "generate", "save"]
    assert all(sum(phase[part] for part in PARTS) == phase["peak_bytes"] for phase in answer["phases"].values())
    assert answer["peak_bytes"] == answer["phases"]["train"]["peak_bytes"]
    assert answer["phases"]["load"]["weights"] == 2 * 6_173_286_400 + 4 * answer["trainable_parameters"]
    text = cli(*job).out
    assert "estimates" in text and "assumed to have --max-length 2048" in text


@pytest.mark.parametrize("name", ["chatglm-6b", "chatglm2-6b", "chatglm3-6b", "glm-4-9b", "glm-10b-chinese"])
def test_it_plans_for_each_published_config(shared, name):
    answer = glmtune.plan(model=shared / "reference" / name / "published", device="cuda", memory_limit="24GiB")
    assert answer["fits"] and 11 * GIB < answer["phases"]["load"]["weights"] < answer["peak_bytes"] < 24 * GIB


def test_a_larger_evaluation_set_needs_no_more(llama, data, tmp_path):
    sets = [tiny.write_jsonl(tmp_path / f"{count}.jsonl", tiny.records(count)) for count in (105, 1050)]
    few, many = (glmtune.plan(model=llama, data=data, eval_data=each)["phases"]["evaluate"] for each in sets)
    assert many["peak_bytes"] == pytest.approx(few["peak_bytes"], abs=MIB / 8)


def test_too_little_disk_is_refused_at_the_start(llama, data, tmp_path, monkeypatch):
    job = {"model": llama, "data": data, "method": "full", "max_steps": 2, "save_steps": 1}
    glmtune.train(**job, output=tmp_path / "run")
    written = sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors"))
    assert glmtune.plan(**job)["disk_bytes"] == pytest.approx(written, rel=0.05)
    usage = shutil.disk_usage(tmp_path)._replace(free=written // 2)
    monkeypatch.setattr(disk.shutil, "disk_usage", lambda _: usage)
    with pytest.raises(glmtune.InputError, match="--keep-checkpoints"):
        glmtune.train(**job, output=tmp_path / "other")


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/memory.max": 1000, "job/memory.current": 700, "job/step/memory.max": "max"}),
        (
            "4:cpu:/x\n3:memory:/job",
            {"memory/job/memory.limit_in_bytes": 1000, "memory/job/memory.usage_in_bytes": 700},
        ),
    ],
)
def test_a_cgroup_leaves_its_limit_less_what_cannot_be_reclaimed(membership, files, tmp_path):
    for name, value in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
        (tmp_path / name).with_name("memory.stat").write_text("inactive_file 200\ntotal_inactive_file 200\n")
    (tmp_path / "membership").write_text(membership)
    assert list(memory.cgroup_rooms(tmp_path / "membership", tmp_path)) == [500]


def test_sizes():
    assert [parse_size(text) for text in ("1.25GiB", "24 gib", "80GB", "512MiB")] == [
        *(5 * GIB // 4, 24 * GIB, 80 * 10**9, 512 * MIB)
    ]
    for text in ("24", "lots", "-1GiB", "0GiB"):
        with pytest.raises(ValueError, match=r"GiB|above zero"):
            parse_size(text)


def test_plain_lora_imports_no_library_that_it_does_not_use(llama, data, tmp_path):
    job = {"model": str(llama), "data": str(data), "max_steps": 1, "output": str(tmp_path)}
    unused = ["bitsandbytes", "datasets", "deepspeed", "jieba", "nltk", "pandas", "pyarrow", "tensorboard", "wandb"]
    script = f"import glmtune, sys; glmtune.train(**{job!r}); print(sorted(sys.modules.keys() & {unused}))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
