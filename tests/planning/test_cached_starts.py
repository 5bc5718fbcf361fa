"""A second start repeats neither the dry run nor the probe, unless something that they depend on has changed."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import glmtune
from glmtune.data.store import memo
from glmtune.devices import memory
from glmtune.models import identity
from glmtune.models.hf import family, probe
from glmtune.planning.estimator.dry_run import DryRun

from support import build, tiny

pytestmark = pytest.mark.planned


@pytest.fixture
def _patches_are_part_of_the_code():
    """Switch off the suite's fixture of this name, so that the keys are the real ones."""


@pytest.fixture
def patch(monkeypatch, tmp_path):
    """`monkeypatch`, with an empty cache."""
    monkeypatch.setenv("GLMTUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(memory, "resident_bytes", lambda: 2**29)
    return monkeypatch


def counted(patch, owner, name):
    calls, real = [], getattr(owner, name)
    patch.setattr(owner, name, lambda *given: calls.append(given) or real(*given))
    return calls


def test_traces_are_made_again_only_for_another_job(llama, patch, tmp_path):
    traces, model = counted(patch, DryRun, "_traced"), build.copy_of(llama, tmp_path / "model")
    job = {"model": model, "max_length": 16, "batch_size": 1, "memory_limit": "8GiB"}
    first = glmtune.plan(**job)
    assert traces
    traces.clear()
    assert glmtune.plan(**job | {"model": llama}, learning_rate=0.5) == first and not traces
    assert glmtune.plan(**job | {"memory_limit": "9GiB"})["limit_bytes"] == 9 * 2**30 and not traces
    assert glmtune.plan(**job, label_smoothing=0.1) and traces
    traces.clear()
    tiny.edit_json(model / "config.json", hidden_act="gelu")
    assert glmtune.plan(**job) and traces


def test_the_probe_runs_again_only_for_other_weights_or_arithmetic(llama, patch, tmp_path):
    probes, model = counted(patch, family, "probe"), build.copy_of(llama, tmp_path / "model")
    for settings, count in [({}, 1), ({"tokens": 7}, 1), ({"dtype": torch.bfloat16}, 2), ({"quantization": "int8"}, 3)]:
        build.tuned(model, "lora", **settings)
        assert len(probes) == count
    patch.setattr(identity, "_installed_packages", lambda: ["transformers-99.dist-info"])
    build.tuned(model, "lora")
    assert len(probes) == 4
    weights = load_file(model / "model.safetensors")
    weights["model.norm.weight"] = weights["model.norm.weight"] * torch.nan
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    for _ in range(2):  # A refusal is not remembered as a pass.
        with pytest.raises(glmtune.InputError, match="non-finite"):
            build.tuned(model, "lora")


def test_a_cpu_probes_every_layer_once_and_still_refuses_a_fault_in_the_last(patch, tmp_path):
    model, compared = tiny.write_causal(tmp_path / "deep", "llama", num_hidden_layers=8), []
    compare = probe._compare
    patch.setattr(probe, "_compare", lambda net, *more: compared.append(len(net.decoder.layers)) or compare(net, *more))
    network = build.tuned(model).network
    assert compared == [2] and len(network.decoder.layers) == 8
    network.layers[-1].mlp.forward = lambda hidden: hidden  # The stock pass goes back to its class's own.
    with pytest.raises(probe.Unsupported, match="logits that differ"):
        probe.probe(network, torch.float32, None)


@pytest.mark.parametrize(
    "damage", [lambda text: text[:-2], lambda text: text.replace(b"[7]", b"[8]"), lambda _: b"", lambda _: b"\xff\n\0"]
)
def test_a_damaged_entry_is_made_again(patch, damage, tmp_path):
    assert memo.remembered("key", lambda: [7]) == memo.remembered("key", lambda: [0]) == [7]
    [entry] = tmp_path.glob("cache/start/*")
    entry.write_bytes(damage(entry.read_bytes()))
    assert memo.remembered("key", lambda: [1]) == memo.remembered("key", lambda: [2]) == [1]


def test_other_code_has_other_entries(patch):
    memo.remembered("key", lambda: 1)
    patch.setattr(memo, "code_digests", lambda: ["changed"])
    assert memo.remembered("key", lambda: 2) == 2


def test_a_cache_that_cannot_be_written_is_no_error(patch, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert [memo.remembered("key", lambda n=n: n) for n in (1, 2)] == [1, 2]
