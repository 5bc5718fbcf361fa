"""Going layer by layer, offloading activations and tiling feed-forward blocks all give the plain loop's results."""

import errno
import functools
import gc
import tempfile
import weakref
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers

from glmtune.compat.torch import FakeTensorMode, TorchDispatchMode
from glmtune.core.config.options import MethodOptions
from glmtune.core.errors import RunError, Stopped
from glmtune.core.example import blank_filling_example, causal_example
from glmtune.core.plan import Streaming
from glmtune.distributed.context import DistributedContext
from glmtune.engines import offload
from glmtune.engines.gradients import add_gradients, summed_loss
from glmtune.engines.routing import StepRouting
from glmtune.methods.registry import make_method
from glmtune.methods.tuned import TunedModel
from glmtune.models.loading.weight_store import FakeWeights
from glmtune.models.network import LayerWeights
from glmtune.models.registry import open_family
from glmtune.objectives.cross_entropy import CrossEntropyLoss
from glmtune.planning.estimator.memory_tracker import MemoryTracker

from support import build, plain, tiny

STREAMED = {"streaming": Streaming(1000)}
SAVINGS = [
    STREAMED | {"checkpointed_layers": 2, "offloaded_activations": "disk"},
    STREAMED | {"checkpointed_layers": 1, "offloaded_activations": "host", "feed_forward_tokens": 7},
]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
tuned = functools.cache(build.tuned)


class CountingWeights(LayerWeights):
    """Notes each hold, and each matmul of a layer, forward or backward, outside that layer's hold."""

    def __init__(self, network):
        self.holds, self.held, self.outside = [], None, []
        for index, layer in enumerate(network.layers):
            for module in filter(network.is_linear, layer.modules()):
                module.register_forward_hook(functools.partial(self._on_use, index))
        network.layer_weights = self

    @contextmanager
    def holding(self, layer, following):
        assert self.held is None
        self.holds.append((layer, following))
        self.held = layer
        try:
            yield
        finally:
            self.held = None

    def _on_use(self, index, module, inputs, output):
        def check(*_):
            self.outside += [index] * (self.held != index)

        check()
        if output.requires_grad:
            output.register_hook(check)


class MatmulCounter(TorchDispatchMode):
    flops = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket is torch.ops.aten.mm:
            self.flops += 2 * args[0].numel() * args[1].shape[1]
        return func(*args, **(kwargs or {}))


def micro_batches_for(family=""):
    rows = [torch.randint(8, 300, (n,), generator=torch.Generator().manual_seed(n)).tolist() for n in (23, 17, 30, 4)]
    if family in ("chatglm", "glm10b"):
        examples = [blank_filling_example(ids[:-2], [5, *ids[-2:]], len(ids) - 3) for ids in rows]
    else:
        examples = [causal_example(ids, [False] * 2 + [True] * (len(ids) - 2)) for ids in rows]
    return [examples[:1], examples[1:3], examples[3:]]


@contextmanager
def under(model, **changes):
    before = model.plan
    model.plan = replace(before, **changes)
    try:
        yield
    finally:
        model.plan = before


def step(model, packs, poll=lambda: None, **changes):
    """The log-probabilities, the routing's metrics and counts, and the gradients."""
    model.modules.zero_grad()
    routing = StepRouting(model, 0.5)
    with under(model, **changes):
        logprobs = add_gradients(model, packs, CrossEntropyLoss(), 0.1, routing, poll=poll)
    gradients = {name: weight.grad for name, weight in model.trainable.items()}
    return logprobs, *routing.summed(DistributedContext(), 4), gradients


def check_savings(model, packs, savings=SAVINGS, tolerance=1e-4):
    logprobs, metrics, counts, gradients = step(model, packs)
    for changes in savings:
        found = step(model, packs, **changes)
        torch.testing.assert_close(found[0], logprobs, atol=tolerance, rtol=0)
        assert found[1] == pytest.approx(metrics, rel=1e-5)
        assert counts is None or (found[2] == counts).all()
        plain.assert_gradients(model, gradients, tolerance)
    with under(model, **savings[-1]):
        assert float(summed_loss(model, packs)) == pytest.approx(-float(logprobs.sum()), rel=tolerance)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "method"),
    [
        *(("llama", method) for method in ("lora", "dora", "projected", "freeze", "full")),
        *(("chatglm", "ptuning"), ("chatglm", "lora"), ("glm10b", "full"), ("gpt2", "lora"), ("mistral", "ptuning")),
    ],
)
def test_dense_models(model_folder, family, method, device, caplog):
    model = tuned(model_folder(family), method, device=device)
    check_savings(model, micro_batches_for(family))
    assert len(model.network.feed_forward_blocks()) == len(model.network.layers)
    assert "between its layers" not in caplog.text


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "model_type", ["glm4_moe", "glm_moe_dsa", "glm5_next", "qwen3_next", "gpt_oss", "gemma4", "granitemoe"]
)
def test_mixtures_and_sparse_and_recurrent_models(current_model, model_type, device):
    model = build.tuned(current_model(model_type), "experts", device=device)
    weights, layers = CountingWeights(model.network), len(model.network.layers)
    check_savings(model, micro_batches_for(), SAVINGS[1:])
    assert len(weights.holds) == 3 * layers
    blocks = set(model.network.feed_forward_blocks())
    assert all(blocks.intersection(layer.modules()) for layer in model.network.layers)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("checkpointed", [0, 2])
def test_a_layer_is_held_once_forward_and_once_backward(llama, checkpointed, device):
    model, packs = build.tuned(llama, "lora", device=device), micro_batches_for()
    weights, calls = CountingWeights(model.network), []
    for index, layer in enumerate(model.network.layers):
        layer.input_layernorm.register_forward_hook(lambda *_, index=index: calls.append(index))
    step(model, packs, **STREAMED, checkpointed_layers=checkpointed)
    assert weights.holds == [(0, 1), (1, 2), (2, 2), (2, 1), (1, 0), (0, None)]
    assert not weights.outside and weights.held is None
    assert calls == [index for index in (0, 1, 2, *reversed(range(checkpointed))) for _ in packs]


def test_layers_that_share_keys_and_have_embeddings_of_their_own(tmp_path):
    config = transformers.Gemma4TextConfig(
        **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], tiny.VOCAB),
        **dict.fromkeys(["head_dim", "global_head_dim", "hidden_size_per_layer_input"], 8),
        **{"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "num_kv_shared_layers": 2},
        layer_types=["sliding_attention", "full_attention"] * 2,
    )
    transformers.Gemma4ForCausalLM(config).save_pretrained(tmp_path)
    model = build.tuned(tmp_path, "full")
    weights = CountingWeights(model.network)
    step(model, micro_batches_for(), **SAVINGS[0])
    assert len(weights.holds) == 8 and not weights.outside
    check_savings(model, micro_batches_for(), SAVINGS[1:])


def test_frozen_layers_below_the_trained_ones_are_not_held_again(llama):
    model = build.tuned(llama, "freeze")
    weights = CountingWeights(model.network)
    step(model, micro_batches_for(), **STREAMED)
    assert weights.holds == [(0, 1), (1, 2), (2, 2), (2, 1), (1, None)]


def test_a_pass_has_a_bounded_number_of_tokens(llama):
    model, packs = build.tuned(llama, "lora"), micro_batches_for()
    weights = CountingWeights(model.network)
    check_savings(model, packs, [STREAMED | {"pass_tokens": 70}])
    assert len(weights.holds) == 2 * (6 + 3)
    weights.holds.clear()
    with under(model, **STREAMED):
        summed_loss(model, [[causal_example([9] * 250, [True] * 250)]] * 17)
    assert weights.holds == [(0, 1), (1, 2), (2, None)] * 2


def test_a_loop_that_computes_between_layers_takes_one_micro_batch_at_a_time(llama, caplog):
    model = build.tuned(llama, "lora")
    model.network.layers[1].register_forward_hook(lambda module, inputs, output: output * 0.5)
    weights = CountingWeights(model.network)
    check_savings(model, micro_batches_for(), [STREAMED])
    assert len(weights.holds) == 3 * (6 + 3)
    assert caplog.text.count("fetched for each micro-batch") == 1


def test_a_loop_that_treats_the_recording_differently_is_refused(llama):
    model = build.tuned(llama, "lora")
    model.network.layers[1].register_forward_hook(lambda _, __, output: output * 2 if torch.is_tensor(output) else None)
    with pytest.raises(RunError, match=r"Layer 2 .* cannot be streamed"):
        step(model, micro_batches_for(), **STREAMED)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tile", [None, 7])
def test_recomputation_repeats_the_dropout(model_folder, tile, device):
    """The gradient must be the slope of the loss that the same seed gives."""
    family, packs = open_family(str(model_folder("glm10b"))), micro_batches_for("glm10b")
    method = make_method(MethodOptions(method="lora", lora_dropout=0.3), family, None)
    model = TunedModel(family, method, build.plan(device), model_dropout=True).load()

    def seeded(seed=0):
        torch.manual_seed(seed)
        return step(model, packs, **SAVINGS[0], feed_forward_tokens=tile)

    logprobs, *_, gradients = seeded()
    assert not torch.allclose(logprobs, seeded(1)[0], atol=1e-3)
    norm, losses = float(torch.nn.utils.get_total_norm(gradients.values())), []
    for distance in (2e-3, -4e-3):
        for name, weight in model.trainable.items():
            weight.data += distance / norm * gradients[name]
        losses.append(-0.1 * float(seeded()[0].sum()))
    assert (losses[0] - losses[1]) / 4e-3 == pytest.approx(norm, rel=5e-3)


@pytest.mark.parametrize("polls", [2, 11])
def test_a_stop_between_layers_leaves_the_model_usable(llama, polls):
    model, packs, calls = build.tuned(llama, "lora"), micro_batches_for(), []
    weights = CountingWeights(model.network)

    def poll():
        calls.append(len(weights.holds))
        if len(calls) == polls:
            raise Stopped("Stopped.")

    with pytest.raises(Stopped):
        step(model, packs, poll, **SAVINGS[0])
    assert weights.held is None and calls[-1] == (1 if polls == 2 else 4)
    check_savings(model, packs, SAVINGS[:1])


@pytest.mark.parametrize("tier", ["host", "disk"])
@pytest.mark.parametrize("checkpointed", [0, 3])
def test_offloaded_activations_are_freed(llama, tier, checkpointed, monkeypatch):
    monkeypatch.setattr(offload, "PIECE_BYTES", 2048)
    model, packs, inputs, alive = build.tuned(llama, "lora"), micro_batches_for()[1:2], [], []
    for layer in model.network.layers[1:]:
        layer.register_forward_pre_hook(lambda _, given: inputs.append(weakref.ref(given[0].untyped_storage())))
    model.network.decoder.norm.register_forward_hook(lambda *_: alive.append([bool(each()) for each in inputs[-2:]]))
    check_savings(model, packs, [{"offloaded_activations": tier, "checkpointed_layers": checkpointed}])
    assert alive[:2] == [[True, True], [False, False]]
    sent, one_input = model.network.offloaded_bytes[2], 47 * 32 * 4
    assert sent == one_input if checkpointed else sent > 8 * one_input


def test_a_full_disk_is_a_short_error(llama, monkeypatch):
    class Full(tempfile.SpooledTemporaryFile):
        def flush(self):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: Full())
    with pytest.raises(RunError, match=r"cache\d*: activations could not be written .*No space.*\n.*GLMTUNE_CACHE"):
        step(tuned(llama, "lora"), micro_batches_for(), offloaded_activations="disk")


def test_passes_overwrite_one_file_which_goes_with_the_model(llama, monkeypatch):
    files, sizes, real = [], [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **named: files.append(real(**named)) or files[-1])
    model, packs = build.tuned(llama, "lora"), micro_batches_for()
    for own in (packs, packs[:1], packs):
        step(model, own, offloaded_activations="disk")
        sizes.append(files[0].seek(0, 2))
    assert len(files) == 1 and sizes[0] == sizes[2] > 0
    del model
    gc.collect()
    assert files[0].closed


def test_a_folder_in_ram_is_not_used(tmp_path, monkeypatch):
    mounts = [SimpleNamespace(mountpoint=str(tmp_path / "ram"), fstype="tmpfs")]
    monkeypatch.setattr(offload.psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr(tempfile, "gettempdir", lambda: str(tmp_path))
    for cache, expected in (("ram/cache", tmp_path), ("disk/cache", tmp_path / "disk/cache")):
        monkeypatch.setenv("GLMTUNE_CACHE", str(tmp_path / cache))
        assert offload.offload_folder() == expected


@pytest.mark.parametrize("device", DEVICES)
def test_half_precision(llama, device):
    model = build.tuned(llama, "lora", device=device, dtype=torch.bfloat16)
    check_savings(model, micro_batches_for(), tolerance=5e-2)


def test_a_layers_last_matmul_and_its_tiles_are_not_recomputed_with_it(llama):
    model, packs = tuned(llama, "lora"), micro_batches_for()[:1]

    def flops(**changes):
        with MatmulCounter() as counter:
            step(model, packs, **changes)
        return counter.flops

    # Each is that of one pass through the three layers' frozen matrices and the first of LoRA's factors.
    rank = model.network.layers[0].mlp.up_proj.r["default"]
    attention, widening = (2 * 23 * 3 * 32 * outputs for outputs in (96 + 4 * rank, 96 + 2 * rank))
    last_factor = 2 * 23 * 3 * 48 * rank
    assert flops(checkpointed_layers=3) - flops() == attention + widening + last_factor
    assert flops(checkpointed_layers=3, feed_forward_tokens=7) - flops(feed_forward_tokens=7) == attention


def traced_peak(folder, example, **changes):
    """The most bytes that a step holds, with the model's dropout."""
    family, plan = open_family(str(folder)), replace(build.plan(chunk=2**16), **changes)
    model = TunedModel(family, make_method(MethodOptions(method="lora"), family, None), plan, model_dropout=True)
    with FakeTensorMode(allow_non_fake_inputs=True):
        with MemoryTracker(0, []):
            model.load(FakeWeights())
        with MemoryTracker(0, model.tensors) as tracker:
            add_gradients(model, [[example]], CrossEntropyLoss(), 1.0)
    return tracker.timeline().sum(axis=1).max()


@pytest.mark.parametrize("family", ["chatglm", "glm10b", "gemma2"])
def test_a_long_prompt_dropout_and_capped_scores_need_nothing_quadratic(model_folder, family, tmp_path):
    if family == "gemma2":
        folder = tiny.write_causal(tmp_path, family, num_hidden_layers=1, layer_types=["full_attention"])
        example = causal_example([9] * 32_768, [True] * 32_768)
    else:
        folder, example = model_folder(family), blank_filling_example([9] * 20_000, [9] * 12_768, 0)
    assert traced_peak(folder, example) < 4 * 12_768 * 32_768 / 2


def test_tiles_and_offloading_leave_no_wide_tensor_of_all_the_tokens(tmp_path):
    folder = tiny.write_causal(tmp_path, "llama", intermediate_size=4096)
    example = causal_example([9] * 32_768, [False] * 32_767 + [True])
    peak = traced_peak(folder, example, feed_forward_tokens=512, offloaded_activations="disk")
    assert peak < 4 * 32_768 * 4096 / 6


@pytest.mark.gpu
@pytest.mark.parametrize("tier", ["host", "disk"])
def test_large_activations_come_back_whole_and_free_the_gpu(tmp_path, tier):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "head_dim": 128, "num_hidden_layers": 6}
    folder = tiny.write_causal(tmp_path, "llama", **sizes, initializer_range=0.02, max_position_embeddings=8192)
    model, peaks = build.tuned(folder, "lora", device="cuda", chunk=4096), []
    packs = [[causal_example(torch.randint(8, 300, (n,)).tolist(), [True] * n)] for n in (6000, 5000)]
    offloaded = STREAMED | {"offloaded_activations": tier}
    check_savings(model, packs, [offloaded, offloaded | {"checkpointed_layers": 6, "feed_forward_tokens": 1024}], 1e-3)
    for changes in (STREAMED, offloaded):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step(model, packs, **changes)
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[1] < peaks[0] / 3


def test_offloading_is_not_compiled_with_its_layer(monkeypatch):
    traced, real = [], offload._is_plain
    monkeypatch.setattr(offload, "_is_plain", lambda each: traced.append(torch.compiler.is_compiling()) or real(each))

    class Uncompiled(torch.autograd.Function):
        forward = staticmethod(torch.compiler.disable(lambda ctx, each: ctx.save_for_backward(each) or each.sin()))

    with offload.ActivationStore("host", torch.device("cpu"), [], owner=None, compiled=True).saving():
        torch.compile(lambda each: Uncompiled.apply(each), backend="eager")(torch.ones(512, requires_grad=True))
    assert traced == [False]
