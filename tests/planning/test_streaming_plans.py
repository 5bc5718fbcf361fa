"""When the planner streams weights, tiles or offloads, what it says that costs, and what it refuses."""

import json
from dataclasses import asdict, replace

import pytest
import torch
import yaml

import glmtune
from glmtune.cli.plan_text import plan_text
from glmtune.core.config.options import TrainOptions
from glmtune.core.plan import Streaming
from glmtune.core.system.sizes import GIB, MIB, show_size
from glmtune.devices import memory
from glmtune.engines.gradients import accumulate_gradients
from glmtune.models.registry import open_family
from glmtune.planning import disk
from glmtune.planning.budget import MemoryBudget, limit_for
from glmtune.planning.estimator.estimate import MemoryEstimator
from glmtune.planning.job import Job
from glmtune.planning.plans import fastest_plans, leanest_plan
from glmtune.planning.search import choose
from glmtune.planning.workload import ExampleSize

from support import build, runs, tiny

pytestmark = pytest.mark.planned

LAYERS = 6
LAYER_BYTES = 2 * (4 * 4096 * 4096 + 3 * 4096 * 11008)


@pytest.fixture(autouse=True)
def _steady_process(monkeypatch):
    monkeypatch.setattr(memory, "resident_bytes", lambda: 400 * MIB)
    monkeypatch.setattr(memory, "host_room", lambda: 16 * GIB)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    return tiny.write_causal(folder, "llama", num_hidden_layers=LAYERS, intermediate_size=4096)


@pytest.fixture(scope="module")
def large_config(tmp_path_factory):
    """2.26 GiB of layers and 0.49 GiB of embeddings."""
    folder = tmp_path_factory.mktemp("large")
    config = {"model_type": "llama", "dtype": "bfloat16", "num_hidden_layers": LAYERS, "hidden_size": 4096}
    config |= {"intermediate_size": 11008, "num_attention_heads": 32, "vocab_size": 32000}
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 32768}))
    return folder


def planner(folder, device, step, **given):
    """An estimator, and a function that chooses the plan for a budget."""
    options = TrainOptions(data="unread", **given)
    job = Job(open_family(str(folder)), None, None, options, [step], local_processes=options.nproc or 1)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    estimator, fastest = MemoryEstimator(job), fastest_plans(job, options, torch.device(device), dtype)

    def chosen(limit, **room):
        budget = MemoryBudget(int(limit), "the limit", **room)
        found = choose(estimator, options, fastest, budget)
        assert budget.holds(found)
        return found

    return estimator, fastest, chosen


def test_what_does_not_fit_is_streamed_learns_the_same_and_resumes_without(wide, data, tmp_path, caplog):
    job = {"model": wide, "data": data, "batch_size": 1, "max_length": 24, "save_steps": 1, "sample_replies": 0}
    job |= {"schedule": "constant", "warmup_steps": 0}
    estimator, fastest, _ = planner(wide, "cpu", [ExampleSize(24, 12)], stream_weights=False)
    limit = limit_for(estimator(leanest_plan(estimator.job, estimator.job.training, fastest[0]))) - 2 * MIB
    summary = glmtune.train(**job, max_steps=1, memory_limit=limit, output=tmp_path / "held")
    recorded = yaml.safe_load((tmp_path / "held" / "run.yaml").read_text(encoding="utf-8"))
    assert 0 < recorded["plan"]["streaming"]["layers"] < LAYERS and recorded["plan"]["dtype"] == "float32"
    assert recorded["quantize"] is None and summary["predicted_peak_bytes"] <= 0.97 * limit
    assert "from files in each step" in caplog.text and "times as long" in caplog.text
    glmtune.train(**job, max_steps=2, stream_weights=False, output=tmp_path / "held")
    glmtune.train(**job, max_steps=2, output=tmp_path / "free")
    assert runs.losses(tmp_path / "held") == pytest.approx(runs.losses(tmp_path / "free"), abs=1e-5)


def test_the_flag_streams_every_layer_unless_a_limit_lets_some_stay(llama, data, caplog):
    caplog.set_level("INFO", "glmtune")
    layers = open_family(str(llama)).architecture.layers
    glmtune.evaluate(model=llama, data=data, stream_weights=True)
    assert f"{layers} layers streamed from disk" in caplog.text
    glmtune.chat(model=llama, prompt="hi", max_new_tokens=2, stream_weights=True, memory_limit="8GiB")
    assert "1 layer streamed from disk" in caplog.text and "for each token of a reply" in caplog.text


def test_a_gpu_keeps_what_fits_and_streams_from_the_host_if_that_has_room(large_config):
    estimator, _, chosen = planner(large_config, "cuda", [ExampleSize(64, 64)])
    roomy = chosen(3.5 * GIB, host=64 * GIB)
    streaming = roomy.plan.streaming
    assert streaming == Streaming(streaming.layers, source="host") and streaming.layers < LAYERS
    one_more = replace(roomy.plan, streaming=replace(streaming, layers=streaming.layers - 1))
    assert limit_for(estimator(one_more)) > 3.5 * GIB
    cramped = chosen(3.5 * GIB, host=3 * GIB)
    assert cramped.plan.streaming == replace(streaming, source="disk")
    assert roomy.host_bytes - cramped.host_bytes == pytest.approx(streaming.layers * LAYER_BYTES, rel=0.1)
    tight = chosen(1.5 * GIB).plan.streaming
    assert tight.embeddings and not tight.whole_layers


def test_several_gpus_shard_what_fits_sharded_and_otherwise_stream(large_config):
    _, _, chosen = planner(large_config, "cuda", [ExampleSize(64, 64)] * 8, nproc=8)
    sharded, streamed = (chosen(limit * GIB).plan for limit in (3.6, 2.7))
    assert (sharded.layout.engine, sharded.layout.offload, sharded.streaming) == ("fsdp", False, None)
    assert streamed.layout.engine == "ddp" and streamed.streaming


def test_a_long_example_is_tiled_and_offloaded_before_any_weight_is_streamed(large_config):
    estimator, fastest, chosen = planner(large_config, "cuda", [ExampleSize(32768, 64)], stream_weights=False)
    leanest = estimator(leanest_plan(estimator.job, estimator.job.training, fastest[0]))
    found = chosen(limit_for(leanest) + 16 * MIB)
    assert found.plan.feed_forward_tokens and found.plan.offloaded_activations == "host" and not found.plan.streaming
    assert found.offloaded_bytes == pytest.approx(LAYERS * 32768 * 4096 * 2, rel=0.02)


@pytest.mark.parametrize("changes", [{}, {"checkpointed_layers": LAYERS, "offloaded_activations": "disk"}])
def test_the_estimate_counts_all_the_micro_batches_of_a_pass(wide, changes):
    step = [ExampleSize(100, 50)] * 6
    estimator, [plan], _ = planner(wide, "cpu", step, stream_weights=True, **build.METHODS["lora"])
    plan = replace(plan, micro_batch_tokens=200, **changes)
    model = build.tuned(wide, "lora")
    model.plan = plan
    with torch.profiler.profile(profile_memory=True) as profile:
        accumulate_gradients(model, [each.blank_example() for each in step])
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    real = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).cumsum(0)
    phase = estimator(plan).phases["train"]
    assert phase.gradients + phase.activations + phase.loss == pytest.approx(int(real.max()), rel=0.08)


def test_a_plan_for_another_machine_tells_both_ways(large_config):
    job = {"model": large_config, "device": "cuda", "max_length": 64, "batch_size": 1}
    answer = glmtune.plan(**job, stream_weights=True, quantize="int8")
    host, files = answer["streaming"]
    cached = LAYERS * LAYER_BYTES / 2
    assert files["disk_bytes"] - host["disk_bytes"] == pytest.approx(cached, rel=0.01)
    assert host["host_bytes"] - files["host_bytes"] == pytest.approx(cached, rel=0.1)
    assert host["read_bytes"] == pytest.approx(2 * cached, rel=0.01) and host["slowdown"] < files["slowdown"]
    assert answer["model_bytes"] == pytest.approx(LAYERS * LAYER_BYTES + 4 * 32000 * 4096, rel=0.01)
    text = plan_text(answer)
    assert f"from files: host memory {show_size(files['host_bytes'])}" in text and "not measured" in text


def test_a_disk_too_full_for_the_cache_is_refused_before_any_work(llama, data, tmp_path, monkeypatch):
    monkeypatch.setenv("GLMTUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(disk, "free_bytes", lambda _: 100)
    with pytest.raises(glmtune.InputError, match=r"(?s)for the streamed weights in .*GLMTUNE_CACHE"):
        glmtune.train(model=llama, data=data, stream_weights=True, quantize="int8", output=tmp_path / "run")
    assert not (tmp_path / "run").exists() and not (tmp_path / "cache" / "weights").exists()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"method": "full"}, "--method full trains them all"),
        ({"method": "freeze", "freeze_layers": 0}, "--freeze-layers 0 trains them all"),
        ({"engine": "fsdp"}, "whole layers at its own pace"),
        ({"zero_stage": 2}, "whole layers at its own pace"),
        ({"nproc": 2, "tensor_parallel": 2}, "whole layers at its own pace"),
        ({"offload": True}, "whole layers at its own pace"),
    ],
)
def test_what_cannot_stream_is_refused(llama, data, tmp_path, given, cause):
    with pytest.raises(glmtune.InputError, match=cause):
        glmtune.train(model=llama, data=data, stream_weights=True, output=tmp_path / "run", **given)


@pytest.mark.gpu
@pytest.mark.parametrize(("host_room", "source"), [(16 * GIB, "host"), (1850 * MIB, "disk")])
def test_a_gpu_trains_from_the_source_that_the_host_has_room_for(wide, data, tmp_path, monkeypatch, host_room, source):
    monkeypatch.setattr(memory, "host_room", lambda: host_room)
    job = {"model": wide, "data": data, "device": "cuda", "dtype": "float32", "max_steps": 2, "nproc": 1}
    glmtune.train(**job, stream_weights=True, output=tmp_path / "streamed")
    recorded = yaml.safe_load((tmp_path / "streamed" / "run.yaml").read_text(encoding="utf-8"))
    assert recorded["plan"]["streaming"] == asdict(Streaming(LAYERS, source=source))
    glmtune.train(**job, output=tmp_path / "resident")
    assert runs.losses(tmp_path / "streamed") == pytest.approx(runs.losses(tmp_path / "resident"), abs=1e-4)
