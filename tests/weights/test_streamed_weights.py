"""Streamed weights give the resident ones' results, are read as seldom as promised, and fail with their file's name."""

import errno
import os
import shutil
import threading
import weakref
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

import glmtune
from glmtune.core.batch import Batch
from glmtune.core.config.options import MethodOptions
from glmtune.core.errors import InputError, RunError
from glmtune.core.example import blank_filling_example, causal_example
from glmtune.core.plan import Streaming
from glmtune.devices import memory
from glmtune.engines.gradients import accumulate_gradients
from glmtune.engines.native import NativeEngine
from glmtune.methods.registry import make_method
from glmtune.methods.tuned import TunedModel
from glmtune.models.hf.network import CausalNetwork
from glmtune.models.loading.streamed import streamed_matrices, streaming_needs
from glmtune.models.loading.weight_store import SharedWeights
from glmtune.models.registry import open_family
from glmtune.ops.tiled_head import TiledHead
from glmtune.weights import located
from glmtune.weights.files import read_tensors
from glmtune.weights.quantization import layers
from glmtune.weights.streaming import rows as stored_rows
from glmtune.weights.streaming.fetcher import Fetcher

from support import build, many, plain, runs, tiny, unplanned
from support.data import checkpoints

ALL, BY_TILES, FROM_HOST = Streaming(99, True), Streaming(99, True, whole_layers=False), Streaming(2, True, "host")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ROWS = [torch.randint(8, 300, (n,), generator=torch.Generator().manual_seed(n)).tolist() for n in (23, 9, 14)]
EXAMPLES = [causal_example(ids, [True] * len(ids)) for ids in ROWS]


@pytest.fixture(autouse=True)
def _small_tiles_and_own_cache(monkeypatch, tmp_path):
    for name in ("_SMALL_TILE", "_MEDIUM_TILE"):
        monkeypatch.setattr(layers, name, 1200)
    monkeypatch.setattr(located, "SCRATCH_BYTES", 1000)
    monkeypatch.setattr(stored_rows, "_SMALLEST_PINNED", 500)
    monkeypatch.setenv("GLMTUNE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def reads(monkeypatch):
    """How often each (file's name, offset, size) is read, and by which threads."""
    seen, real = SimpleNamespace(counts=Counter(), threads=set()), located.WatchedFile._read

    def read(self, file, offset, out):
        seen.counts[self.path.name, offset, out.nbytes] += 1
        seen.threads.add(threading.current_thread())
        real(self, file, offset, out)

    monkeypatch.setattr(located.WatchedFile, "_read", read)
    return seen


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Six layers in bfloat16, dealt to three shards."""
    root = tmp_path_factory.mktemp("deep")
    source = tiny.write_causal(root / "source", "llama", num_hidden_layers=6)
    return checkpoints.rewritten(source, root / "model", checkpoints.in_bfloat16, shards=3)


def unloaded(folder, streaming, method="lora", quantization=None, options=(), **plan):
    family = open_family(str(folder))
    method = make_method(MethodOptions(**build.METHODS[method], **dict(options)), family, None)
    quantization = quantization or family.architecture.stored_quantization
    return TunedModel(family, method, replace(build.plan(**plan), streaming=streaming), quantization)


def tuned(*arguments, **named):
    model, generator = unloaded(*arguments, **named).load(), torch.Generator().manual_seed(1)
    for name, weight in model.trainable.items():
        if "lora_B" in name or "token_rows" in name:
            weight.data.copy_(torch.randn(weight.shape, generator=generator) * 0.1)
    return model


def needs_of(model, **changes):
    plan = replace(model.plan, streaming=replace(model.plan.streaming, **changes))
    return streaming_needs(model.network, model._family, plan)


def assert_same_step(ours, resident, examples=EXAMPLES, smoothing=0.0, tolerance=1e-4):
    losses = []
    for model in (ours, resident):
        model.modules.zero_grad()
        losses.append(accumulate_gradients(model, examples, smoothing))
    torch.testing.assert_close(*losses, rtol=0, atol=tolerance)
    plain.assert_gradients(ours, {name: weight.grad for name, weight in resident.trainable.items()}, tolerance)


def plain_pass(model):
    """A forward and a backward pass that nobody holds a layer for."""
    model.modules.zero_grad()
    model.hidden_states(Batch.of(EXAMPLES, model.device))[:, 0].sum().backward()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "method", "quantization", "streaming"),
    [
        ("llama", "dora", None, BY_TILES),
        ("llama", "lora", "int4", FROM_HOST),
        ("gpt2", "freeze", None, BY_TILES),
        ("chatglm", "ptuning", None, ALL),
        ("gemma2", "lora", None, ALL),
        ("qwen3_moe", "experts", "int8", ALL),
        ("qwen3_moe", "freeze", None, FROM_HOST),
    ],
)
def test_a_streamed_step_is_the_resident_one(model_folder, family, method, quantization, streaming, device):
    folder, examples = model_folder(family), EXAMPLES
    if family == "chatglm":
        examples = [blank_filling_example(ids[:-2], [5, *ids[-2:]], len(ids) - 3) for ids in ROWS]
    ours = tuned(folder, streaming, method, quantization, device=device, tokens=24, recompute=True)
    resident = tuned(folder, None, method, quantization, device=device)
    assert sum(each.numel() for each in ours.tensors) < sum(each.numel() for each in resident.tensors) - 12_000
    assert_same_step(ours, resident, examples)
    assert bool(needs_of(ours).cache_bytes) == (quantization == "int8")
    if method == "freeze":
        saved = [{name: each.whole().cpu() for name, each in model.result().items()} for model in (ours, resident)]
        torch.testing.assert_close(*saved, rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "settings", "smoothing"),
    [("granite", {"logits_scaling": 3.0}, 0.1), ("phi", {}, 0.1), ("gemma2", {}, 0)],
)
def test_the_tiled_head_has_the_plain_gradient_with_trained_rows(family, settings, smoothing, device, tmp_path):
    settings = settings | {"final_logit_softcapping": 2.0} if family == "gemma2" else settings

    def with_bias(tensors):
        return tensors | {"lm_head.bias": torch.linspace(-1, 1, tiny.VOCAB)} if family == "phi" else tensors

    source = tiny.write_causal(tmp_path / "source", family, num_hidden_layers=1, **settings)
    folder, options = checkpoints.rewritten(source, tmp_path / "model", with_bias), {"trainable_tokens": ROWS[0][2:5]}
    ours, resident = (tuned(folder, each, options=options, device=device, chunk=1) for each in (ALL, None))
    assert isinstance(ours.head(1, smoothing), TiledHead)
    assert_same_step(ours, resident, smoothing=smoothing)


def test_a_step_reads_each_layer_once_a_pass_and_the_head_once(deep, reads):
    model = tuned(deep, ALL, tokens=24, chunk=4, recompute=True)
    needs = needs_of(model)
    reads.counts.clear()
    accumulate_gradients(model, EXAMPLES)
    rows = {key: count for key, count in reads.counts.items() if key[2] == 64}  # Looked up by token.
    total = sum(key[2] * count for key, count in reads.counts.items() if key not in rows)
    assert sum(needs.layer_bytes) < total <= 2 * sum(needs.layer_bytes) + needs.embedding_bytes / 2
    assert len(rows) <= 2 * sum(map(len, ROWS))
    assert needs.device_buffers == 2 * needs.layer_bytes[0] == 2 * 2 * 32 * (2 * 32 + 2 * 16 + 3 * 48)
    assert needs_of(model, layers=1).device_buffers == needs.layer_bytes[0]


def test_passes_without_holding_are_right_and_fetch_ahead(deep, reads):
    ours, resident = tuned(deep, Streaming(6), recompute=True), tuned(deep, None)
    reads.threads.clear()
    plain_pass(ours)
    reads.counts.clear()
    plain_pass(ours)
    plain_pass(resident)
    plain.assert_gradients(ours, {name: weight.grad for name, weight in resident.trainable.items()})
    assert max(reads.counts.values()) == 2
    assert threading.current_thread() not in reads.threads


def test_the_probe_reads_the_upper_layers_once_and_still_refuses(deep, reads, monkeypatch):
    model = tuned(deep, Streaming(6))
    assert sum(key[2] * count for key, count in reads.counts.items()) < 5 * sum(needs_of(model).layer_bytes)
    top = model.network.slots["model.layers.4.mlp.up_proj.weight"].owner.source._stored[0].parts[0]
    assert reads.counts[top.file.path.name, top.offset, 2 * 32 * 48] == 1
    assert list(model.network.decoder.layers) == model.network.layers
    monkeypatch.setattr(CausalNetwork, "logits", lambda network, hidden: 2 * network.head(hidden))
    with pytest.raises(InputError, match="cannot reproduce"):
        tuned(deep, Streaming(6))


@pytest.mark.parametrize("whole_layers", [True, False])
def test_only_experts_with_tokens_are_read(model_folder, reads, whole_layers):
    model = tuned(model_folder("qwen3_moe"), Streaming(3, whole_layers=whole_layers))
    experts, hidden = model.network.mixtures[0].experts, torch.ones(3, 32, requires_grad=True)
    reads.counts.clear()
    with model.network.layer_weights.holding(0, None):
        for _ in range(2):
            experts(hidden, torch.tensor([[0, 5], [5, 7], [0, 7]]), torch.ones(3, 2)).sum().backward()
    own = [count for key, count in reads.counts.items() if key[2] == 4 * 24 * 32]
    assert own == [1 if whole_layers else 4] * 3 * 3


@pytest.mark.parametrize("name", ["weights.safetensors", "weights.bin"])
def test_any_view_of_a_file_is_read_plainly(name, tmp_path):
    whole = torch.randn(40, 30).half()
    if name.endswith(".bin"):
        torch.save({"a": torch.ones(3), "none": torch.ones(0), "b": whole[3:], "tied": whole}, tmp_path / name)
    else:
        save_file({"a": torch.ones(3), "b": whole[3:]}, tmp_path / name)
    mapped = dict(read_tensors([tmp_path / name]))["b"]
    for view in (mapped, mapped[5:], mapped.T, mapped[2:, 4:20].T, mapped[::2, ::3], mapped[:, :1], mapped[:1].T):
        for dtype in (torch.float16, torch.float32):
            located.locate(view).read([(1, out := torch.empty(len(view) - 1, view.shape[1], dtype=dtype))])
            assert torch.equal(out, view[1:].to(dtype))
    assert located.locate(mapped.clone()) is None


def test_quantized_weights_are_cached_once_and_made_again_if_damaged_or_stale(llama, tmp_path, caplog):
    def entries():
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").rglob("*.rows")}

    folder = build.copy_of(llama, tmp_path / "model")
    model = unloaded(folder, ALL, quantization="int8")
    predicted = needs_of(model).cache_bytes_to_write
    model.load()
    first = entries()
    assert sum(path.stat().st_size - 4 for path in first) == predicted > needs_of(model).cache_bytes_to_write == 0
    damaged = min(first)
    damaged.write_bytes(bytes(8) + damaged.read_bytes()[8:])
    assert_same_step(tuned(folder, ALL, quantization="int8"), tuned(folder, None, quantization="int8"))
    assert [path for path, time in entries().items() if time != first[path]] == [damaged]
    assert "damaged" in caplog.text
    os.utime(folder / "model.safetensors", ns=(0, 0))
    tuned(folder, ALL, quantization="int8")
    assert len(entries()) == len(first) and entries().keys().isdisjoint(first)


def test_a_bare_pickle_is_cached_and_too_little_disk_is_refused(model_folder, tmp_path, monkeypatch):
    folder = build.copy_of(model_folder("chatglm"), tmp_path / "model")
    weights = torch.load(path := folder / "pytorch_model.bin")
    torch.save(weights, path, _use_new_zipfile_serialization=False)
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"need .* in .*cache.*room for"):
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        tuned(folder, ALL)
    assert not (tmp_path / "cache").exists()
    matrices = streamed_matrices(tuned(folder, ALL).network)
    assert len(matrices) == 13 and all(each.unpacked().equal(weights[name].float()) for name, each in matrices.items())


def rewrite(path, monkeypatch):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def fail_to_read(path, monkeypatch):
    real = located.WatchedFile._read

    def read(self, file, offset, out):
        if self.path == path and threading.current_thread() is not threading.main_thread():
            raise OSError(errno.EIO, "Input/output error")
        real(self, file, offset, out)

    monkeypatch.setattr(located.WatchedFile, "_read", read)


FAULTS = {
    "has changed": rewrite,
    "has changed,": lambda path, _: shutil.copy2(path, path.with_suffix(".new")).replace(path),
    "has (changed|been cut short)": lambda path, _: os.truncate(path, 100),
    "has vanished": lambda path, _: path.unlink(),
    "cannot be read .Input/output": fail_to_read,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_file_is_named(deep, fault, tmp_path, monkeypatch):
    folder = build.copy_of(deep, tmp_path / "model")
    model, path = tuned(folder, ALL), folder / "model-00002-of-00003.safetensors"
    os.link(path, tmp_path / "backup")  # That is no change.
    accumulate_gradients(model, EXAMPLES)
    FAULTS[fault](path, monkeypatch)
    with pytest.raises(RunError, match=f"{path.name} {fault}"):
        accumulate_gradients(model, EXAMPLES)


def test_a_failed_read_is_tried_again_by_the_next_pass(deep, monkeypatch):
    """A server goes on after a failed reply."""
    model = tuned(deep, Streaming(6))
    with monkeypatch.context() as patch, pytest.raises(RunError, match="Input/output"):
        for path in deep.glob("*.safetensors"):
            fail_to_read(path, patch)
        plain_pass(model)
    plain_pass(model)
    assert_same_step(model, tuned(deep, None))


def test_a_stop_drops_the_reads_that_have_not_begun(deep, reads, monkeypatch):
    """Python would wait for them before it exits."""
    model, real, has_stopped = tuned(deep, Streaming(6)), located.WatchedFile._read, threading.Event()
    weights = model.network.layer_weights
    weights.fetcher._reader.submit(reads.counts.clear).result()
    monkeypatch.setattr(located.WatchedFile, "_read", lambda *given: has_stopped.wait(30) and real(*given))
    with pytest.raises(KeyboardInterrupt), weights.holding(2, 3):
        raise KeyboardInterrupt
    has_stopped.set()
    weights.fetcher._reader.submit(int).result()
    assert reads.counts.total() <= 1
    assert_same_step(model, tuned(deep, None))


@pytest.mark.skipif(os.name == "nt", reason="Windows has no ctime, so the number must tell")
def test_a_new_inode_number_alone_is_no_change(tmp_path):
    (path := tmp_path / "weights").write_bytes(b"")
    watched, fields = located.WatchedFile(path), [name for name in dir(os.stat_result) if name.startswith("st_")]
    now = {name: getattr(path.stat(), name) for name in fields}
    watched._compare(SimpleNamespace(**now | {"st_ino": 1}))
    with pytest.raises(RunError, match="has changed"):
        watched._compare(SimpleNamespace(**now | {"st_ino": 2, "st_ctime_ns": 0, "st_mode": 0}))


@pytest.fixture
def streaming(monkeypatch):
    """Set `.value` to give every model that is built that streaming."""
    chosen, real = SimpleNamespace(value=ALL), TunedModel.__init__

    def built(self, family, method, plan, *arguments, **named):
        real(self, family, method, replace(plan, streaming=chosen.value), *arguments, **named)

    monkeypatch.setattr(TunedModel, "__init__", built)
    return chosen


@pytest.mark.parametrize("method", [{"method": "lora"}, {"method": "freeze", "freeze_layers": 4}])
def test_a_run_that_lost_its_file_resumes(deep, data, method, streaming, tmp_path, monkeypatch):
    folder = build.copy_of(deep, tmp_path / "model")
    path, run = folder / "model-00001-of-00003.safetensors", tmp_path / "run"
    job = {"model": str(folder), "data": str(data), "batch_size": 2, "max_steps": 4, "save_steps": 1, **method}
    job |= {"keep_checkpoints": 1}
    real, steps = NativeEngine.step, iter(range(9))

    def step(*arguments):
        if next(steps) == 1:
            path.rename(tmp_path / "away")
        return real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(RunError, match=f"{path.name} has vanished"):
        patch.setattr(NativeEngine, "step", step)
        glmtune.train(**job, output=run)
    assert len(runs.losses(run)) == len(runs.checkpoints(run)) == 1
    (tmp_path / "away").rename(path)
    glmtune.train(**job, output=run)  # It removes the checkpoint that it began from.
    streaming.value = None
    glmtune.train(**job, output=tmp_path / "resident")
    many.assert_close_run(run, tmp_path / "resident")


@pytest.mark.planned
def test_a_job_is_planned_without_the_model_of_the_one_before(deep, streaming, monkeypatch):
    unplanned.take_the_fastest_plan(monkeypatch)
    fetchers, real, alive = weakref.WeakSet(), Fetcher.__init__, []
    monkeypatch.setattr(Fetcher, "__init__", lambda self, *a, **k: fetchers.add(self) or real(self, *a, **k))
    monkeypatch.setattr(memory, "host_room", lambda: alive.append(len(fetchers)) or 2**34)
    for _ in range(2):
        glmtune.chat(model=str(deep), prompt="a cat", max_new_tokens=1)
    assert alive == [0, 0]


def test_adapters_share_a_streamed_base(deep):
    base, resident = tuned(deep, ALL, "ptuning"), tuned(deep, None, "dora")
    shared = unloaded(deep, ALL, "dora").load(SharedWeights(base.network))
    for name, weight in shared.trainable.items():
        weight.data.copy_(resident.trainable[name])
    assert shared.network.layer_weights is base.network.layer_weights
    assert_same_step(shared, resident)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A function from a model type to a bfloat16 model whose layers take long enough to copy for a race to show."""

    def make(model_type):
        folder = tmp_path_factory.getbasetemp() / f"large-{model_type}"
        sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 6, "vocab_size": 50_000}
        sizes |= {"num_attention_heads": 16, "head_dim": 128, "initializer_range": 0.02, "dtype": "bfloat16"}
        sizes |= {"num_experts": 32, "moe_intermediate_size": 512} if model_type == "qwen3_moe" else {}
        if not folder.exists():
            with torch.device("cuda"):
                tiny.write_causal(folder, model_type, **sizes)
        return folder

    return make


@pytest.mark.gpu
@pytest.mark.parametrize("streaming", [ALL, BY_TILES, Streaming(5, True, "host")], ids=["disk", "tiles", "host"])
@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_copies_and_kernels_wait_for_each_other(large, model_type, streaming, monkeypatch):
    """With a slow GPU a fetch could overwrite a layer in use, and with a fast one a kernel could outrun its layer."""
    monkeypatch.undo()  # The real sizes of tiles and of pinned parts.
    ours, resident = (tuned(large(model_type), each, device="cuda", recompute=True) for each in (streaming, None))

    def stall(*_):
        busy = torch.ones(8192, 8192, device="cuda")
        for _ in range(4):
            busy @ busy

    assert_same_step(ours, resident, tolerance=1e-3)
    for layer in ours.network.layers:
        layer.self_attn.o_proj.register_forward_pre_hook(stall)
    assert_same_step(ours, resident, tolerance=1e-3)
    for model in (ours, resident):
        plain_pass(model)
    plain.assert_gradients(ours, {name: weight.grad for name, weight in resident.trainable.items()}, 1e-3)


@pytest.mark.gpu
def test_the_grouped_matmul_takes_experts_straight_from_their_buffer(large, monkeypatch):
    """In bfloat16 nothing is unpacked. Both plans call the same kernels, so they choose the same experts."""
    monkeypatch.undo()
    held, tiled = (tuned(large("qwen3_moe"), each, device="cuda", dtype=torch.bfloat16) for each in (ALL, BY_TILES))
    assert_same_step(held, tiled, tolerance=5e-2)


@pytest.mark.parametrize("device", DEVICES)
def test_half_precision_is_as_near_to_float32_as_the_resident_model(deep, device):
    def error(model):
        losses = accumulate_gradients(model, EXAMPLES)
        return (losses - exact_losses).norm(), (flat_gradient(model) - flat_gradient(exact)).norm()

    def flat_gradient(model):
        return torch.cat([weight.grad.flatten() for weight in model.trainable.values()])

    exact_losses = accumulate_gradients(exact := tuned(deep, None, device=device), EXAMPLES)
    ours, resident = (error(tuned(deep, each, device=device, dtype=torch.bfloat16)) for each in (ALL, None))
    assert ours[0] < 1.5 * resident[0] and ours[1] < 1.5 * resident[1]
