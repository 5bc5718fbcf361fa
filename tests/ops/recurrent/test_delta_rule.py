"""The convolution and the delta rule over a forest equal a token-by-token recurrence along each path."""

import random
import sys
from dataclasses import replace
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import ModuleType

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from glmtune.compat.torch import FakeTensorMode
from glmtune.core.batch import Segment
from glmtune.ops.kernels import Operation
from glmtune.ops.recurrent import chunked, registry
from glmtune.ops.recurrent.chunked import chunked_delta_rule
from glmtune.ops.recurrent.convolution import causal_convolution
from glmtune.ops.recurrent.flash import flash_delta_rule
from glmtune.ops.recurrent.registry import DELTA_RULE, FLASH, delta_rule
from glmtune.ops.recurrent.rule import DeltaInputs
from glmtune.planning.estimator.memory_tracker import MemoryTracker

CPU = torch.device("cpu")
both_decays = pytest.mark.parametrize("per_channel", [False, True], ids=["scalar", "per_channel"])


def recurrence(inputs, state):
    """One sequence's outputs and final state, in float64."""
    outputs, state = [], state.double()
    for query, key, value, decay, beta in zip(*(each.double() for each in inputs), strict=True):
        query, key = (each / (each.square().sum(-1, keepdim=True) + 1e-6).sqrt() for each in (query, key))
        query, key = (each.repeat_interleave(len(value) // len(each), dim=0) for each in (query, key))
        state = decay.exp()[..., None] * state
        state = state + torch.einsum("hk,hv->hkv", key, beta * (value - torch.einsum("hk,hkv->hv", key, state)))
        outputs.append(torch.einsum("hk,hkv->hv", query, state) / key.shape[-1] ** 0.5)
    return torch.stack(outputs), state


def plain_delta_rule(inputs, segments, initial, wanted):
    outputs, final = [], {None: torch.zeros(inputs.state_shape)}
    parts = (each.split([segment.length for segment in segments]) for each in inputs)
    for index, (segment, *own) in enumerate(zip(segments, *parts, strict=True)):
        output, final[index] = recurrence(own, initial.get(index, final[segment.parent]))
        outputs.append(output)
    return torch.cat(outputs).float(), [final[index].float() for index in wanted]


def forest(seed, lengths=(1, 1, 2, 3, 7, 8, 9, 16, 21)):
    """Segments, those of them that follow a cache, and those whose ends are wanted."""
    rng = random.Random(seed)
    count = rng.randint(1, 8)
    segments = [
        Segment(rng.choice(lengths), parent=rng.choice([None, *range(n), *range(n)[-1:]])) for n in range(count)
    ]
    return segments, rng.sample(range(count), rng.randint(0, count // 2)), rng.sample(range(count), count // 2)


def drawn(tokens, per_channel, key_heads=2, heads=4, key_size=6, value_size=5, dtype=torch.float32):
    query, key = (torch.randn(tokens, key_heads, key_size, dtype=dtype) for _ in "qk")
    value, beta = torch.randn(tokens, heads, value_size, dtype=dtype), torch.rand(tokens, heads, 1, dtype=dtype)
    decay = -torch.rand(tokens, heads, key_size if per_channel else 1) / 5
    return DeltaInputs(*(each.requires_grad_() for each in (query, key, value, decay, beta)))


def assert_is_plain(rule, inputs, segments, cached=(), wanted=()):
    initial = {index: torch.randn(inputs.state_shape) for index in cached}
    gradient, results = torch.randn_like(inputs.value), []
    for each in (rule, plain_delta_rule):
        output, final = each(inputs, segments, initial, wanted)
        results.append([output, *final, *torch.autograd.grad(output, inputs, gradient)])
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


@both_decays
@pytest.mark.parametrize("seed", range(16))
def test_chunks_and_spans_follow_any_forest(seed, per_channel, monkeypatch):
    torch.manual_seed(seed)
    monkeypatch.setattr(chunked, "CHUNK_SIZE", [4, 8][seed % 2])
    monkeypatch.setattr(chunked, "SPAN_VALUES", [1, 600, 1300, 2**20][seed // 2 % 4])
    segments, cached, wanted = forest(seed)
    inputs = drawn(sum(segment.length for segment in segments), per_channel)
    assert_is_plain(chunked_delta_rule, inputs, segments, cached, wanted)


@both_decays
def test_a_strong_decay_costs_no_precision(per_channel):
    torch.manual_seed(0)
    inputs = drawn(150, per_channel)
    for strength, share in ((-20.0, 0.1), (-1e5, 0.03), (-torch.inf, 0.01)):
        inputs.decay.data.masked_fill_(torch.rand_like(inputs.decay) < share, strength)
    assert_is_plain(chunked_delta_rule, inputs, [Segment(80), Segment(70, parent=0)], wanted=[1])


@both_decays
def test_autocast_does_not_reach_inside(per_channel):
    inputs, segments = drawn(70, per_channel, dtype=torch.bfloat16), [Segment(70)]
    results = []
    for enabled in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled):
            output, final = chunked_delta_rule(inputs, segments, {}, [0])
            results.append([output, *final, *torch.autograd.grad(output, inputs, inputs.value)])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    torch.testing.assert_close(final, plain_delta_rule(inputs, segments, {}, [0])[1], rtol=1e-5, atol=1e-5)


@both_decays
@torch.no_grad()
def test_decoding_advances_a_batch_and_leaves_the_old_states(per_channel, monkeypatch):
    monkeypatch.setattr(registry, "DELTA_RULE", None)
    inputs, segments = drawn(3, per_channel), [Segment(1)] * 3
    initial = {index: torch.randn(inputs.state_shape) for index in (2, 0, 1)}
    ours = delta_rule(inputs, segments, initial, [1, 2, 0], CPU)
    torch.testing.assert_close(ours, plain_delta_rule(inputs, segments, initial, [1, 2, 0]))


@pytest.mark.parametrize("seed", range(20))
def test_the_convolution_sees_each_path(seed):
    torch.manual_seed(seed)
    (segments, cached, wanted), width = forest(seed, lengths=(1, 1, 1, 2, 5)), [4, 4, 2, 1, 6][seed % 5]
    lengths = [segment.length for segment in segments]
    inputs, weight = torch.randn(sum(lengths), 3, requires_grad=True), torch.randn(3, width, requires_grad=True)
    initial = {index: torch.randn(width - 1, 3) for index in cached}
    paths, outputs = {None: torch.zeros(width - 1, 3)}, []
    for index, (segment, own) in enumerate(zip(segments, inputs.split(lengths), strict=True)):
        paths[index] = torch.cat([initial.get(index, paths[segment.parent]), own])
        outputs.append(functional.conv1d(paths[index].T, weight[:, None], groups=3).T[-len(own) :])
    plain = functional.silu(torch.cat(outputs)), [paths[n][len(paths[n]) - width + 1 :] for n in wanted]
    gradient = torch.randn_like(inputs)
    results = [
        [output, *tails, *torch.autograd.grad(output, [inputs, weight], gradient)]
        for output, tails in (causal_convolution(inputs, weight, segments, initial, wanted), plain)
    ]
    torch.testing.assert_close(*results)


def traced_bytes(segments, per_channel, **sizes):
    """The forward pass's peak, what it leaves, and the backward pass's peak."""
    inputs = drawn(sum(segment.length for segment in segments), per_channel, dtype=torch.bfloat16, **sizes)
    with MemoryTracker(0, inputs) as tracker:
        output, _ = chunked_delta_rule(inputs, segments, {}, [])
        forward, kept = tracker.timeline().sum(axis=1), tracker.live
        torch.autograd.grad(output, inputs, inputs.value)
    return forward.max(), kept, tracker.timeline().sum(axis=1)[len(forward) :].max()


@both_decays
@pytest.mark.parametrize(
    ("lengths", "key_size", "value_size"), [([512], 128, 128), ([20] * 12, 128, 128), ([300, 100], 32, 64)]
)
def test_the_dry_run_claims_the_memory_of_a_real_one(lengths, key_size, value_size, per_channel, monkeypatch):
    monkeypatch.setattr(chunked, "SPAN_VALUES", 2**17)
    segments = [Segment(length) for length in lengths]
    sizes = {"key_heads": 1 + per_channel, "heads": 2, "key_size": key_size, "value_size": value_size}
    real = traced_bytes(segments, per_channel, **sizes)
    with FakeTensorMode():
        claimed = traced_bytes(segments, per_channel, **sizes)
    assert claimed[1] == pytest.approx(real[1], rel=0.01)
    assert all(0.98 * each <= claim <= 1.2 * each for claim, each in zip(claimed, real, strict=True)), (claimed, real)


@pytest.fixture
def fla_calls(monkeypatch):
    """Stands in for flash-linear-attention 0.6, with the shapes and checks that it documents. Lists the calls."""
    calls = []

    def chunk_kda(q, k, v, g, beta, *, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu, **switches):
        assert switches == {"use_qk_l2norm_in_kernel": True} and torch.equal(cu_seqlens, cu_seqlens_cpu)
        assert len(q) == 1 and q.shape == k.shape and beta.shape == v.shape[:3] == g.shape[:3] and g.ndim == 4
        assert cu_seqlens.dtype == torch.int64 and cu_seqlens[-1] == q.shape[1]
        shape = (len(cu_seqlens) - 1, v.shape[2], k.shape[3], v.shape[3])
        start = torch.zeros(shape) if initial_state is None else initial_state
        assert start.shape == shape and start.dtype == torch.float32
        calls.append(cu_seqlens.tolist())
        inputs = q[0], k[0], v[0], g[0], beta[0, ..., None]
        sequences = ([each[first:end] for each in inputs] for first, end in pairwise(calls[-1]))
        outputs, final = zip(*map(recurrence, sequences, start), strict=True)
        return torch.cat(outputs)[None].to(v.dtype), torch.stack(final).float() if output_final_state else None

    def chunk_gated_delta_rule(g, **others):
        return chunk_kda(g=g[..., None], **others)

    for name in ("fla", "fla.ops.kda", "fla.ops.gated_delta_rule"):
        monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
        module.__spec__ = ModuleSpec(name, None)
    sys.modules["fla.ops.kda"].chunk_kda = chunk_kda
    sys.modules["fla.ops.gated_delta_rule"].chunk_gated_delta_rule = chunk_gated_delta_rule
    on_cpu = Operation(DELTA_RULE.plain, DELTA_RULE.trial, [replace(FLASH, device_type="cpu")])
    monkeypatch.setattr(registry, "DELTA_RULE", on_cpu)
    return calls


@pytest.mark.parametrize("seed", range(10))
def test_flash_linear_attention_follows_any_forest(fla_calls, seed):
    torch.manual_seed(seed)
    segments, cached, wanted = forest(seed, lengths=(1, 2, 5))
    inputs = drawn(sum(segment.length for segment in segments), per_channel=seed % 2)
    assert_is_plain(flash_delta_rule, inputs, segments, cached, wanted)


def test_the_kernel_is_checked_even_inside_a_checkpoint_and_called_once_for_each_depth(fla_calls):
    segments = [Segment(3), Segment(2, parent=0), Segment(4), Segment(1, parent=0)]
    inputs = drawn(10, True, dtype=torch.bfloat16)
    output = checkpoint(lambda: delta_rule(inputs, segments, {}, [], CPU)[0], use_reentrant=False)
    assert fla_calls[-2:] == [[0, 3, 7], [0, 2, 3]]
    output.sum().backward()


@pytest.mark.parametrize("fault", ["raises", "no gradient for the state"])
def test_a_faulty_kernel_is_left_out(fla_calls, fault, caplog):
    module = sys.modules["fla.ops.gated_delta_rule"]
    sound = module.chunk_gated_delta_rule

    def faulty(**arguments):
        assert fault != "raises"
        output, final = sound(**arguments)
        return output, final.detach()

    module.chunk_gated_delta_rule = faulty
    assert registry.DELTA_RULE.choose(CPU, torch.bfloat16, ((1, 128), (2, 128), (2, 1))) is chunked_delta_rule
    assert "flash-linear-attention is off" in caplog.text


def test_a_dry_run_never_calls_the_kernel(fla_calls):
    with FakeTensorMode():
        inputs = drawn(10, False, dtype=torch.bfloat16)
        delta_rule(inputs, [Segment(10)], {}, [], CPU)[0].sum().backward()
    assert not fla_calls and inputs.key.grad.shape == inputs.key.shape


@pytest.mark.gpu
@both_decays
def test_the_chunked_form_on_a_gpu(per_channel):
    def on_gpu(inputs, segments, initial, wanted):
        moved = DeltaInputs(*(each.cuda() for each in inputs))
        with torch.autocast("cuda", torch.bfloat16):
            output, final = chunked_delta_rule(moved, segments, {n: s.cuda() for n, s in initial.items()}, wanted)
        return output.cpu(), [state.cpu() for state in final]

    segments = [Segment(70), Segment(3, parent=0), Segment(65, parent=0), Segment(9)]
    assert_is_plain(on_gpu, drawn(147, per_channel), segments, [3], [1, 2])


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [((16, 128), (32, 128), (32, 1)), ((32, 128),) * 3])
def test_flash_linear_attention_passes_its_self_check(sizes):
    pytest.importorskip("fla")
    assert DELTA_RULE.passes_check(FLASH, torch.device("cuda"), torch.bfloat16, sizes)
