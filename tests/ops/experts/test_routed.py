"""The routed experts equal a sum over every expert under plain autograd, for any routing and any size of block."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from glmtune.ops.experts import grouped
from glmtune.ops.experts.routed import Experts, Projection
from glmtune.weights.quantization.codecs import codec_named
from glmtune.weights.quantization.layers import PackedExperts

COUNT, HIDDEN, INNER, RANK = 5, 16, 24, 8


def activation(projected):
    return projected[:, ::2].tanh() * projected[:, 1::2]


def projection(outputs, inputs, device, trained, has_bias, has_lora, transposed):
    def drawn(*shape, trained=True):
        return (torch.randn(shape, device=device) / shape[-1] ** 0.5).requires_grad_(trained)

    weight = drawn(COUNT, *(inputs, outputs) if transposed else (outputs, inputs), trained=trained)
    factors = (drawn(COUNT * RANK, inputs), drawn(outputs, RANK * COUNT)) if has_lora else (None, None)
    return Projection(weight, drawn(COUNT, outputs, trained=trained) if has_bias else None, *factors, 0.5, transposed)


def plain(first, second, hidden, choices, gates):
    def apply(each, expert, rows):
        weight = each.weight[expert].T if each.transposed else each.weight[expert]
        if each.lora_a is not None:
            weight = weight + each.lora_scale * each.lora_b[:, expert::COUNT] @ each.lora_a.split(RANK)[expert]
        return rows @ weight.T + (0 if each.bias is None else each.bias[expert])

    shares = [(gates * (choices == expert)).sum(dim=1, keepdim=True) for expert in range(COUNT)]
    return sum(share * apply(second, e, activation(apply(first, e, hidden))) for e, share in enumerate(shares))


def check(tokens, chosen, per_block, kinds, device="cpu", dtype=torch.float32, tolerance=1e-5, pack=lambda each: each):
    torch.manual_seed(0)
    first, second = projection(2 * INNER, HIDDEN, device, *kinds), projection(HIDDEN, INNER, device, *kinds)
    hidden = torch.randn(tokens, HIDDEN, device=device, requires_grad=True)
    gates = torch.rand(tokens, chosen, device=device, requires_grad=True)
    choices = torch.rand(tokens, COUNT, device=device).topk(chosen).indices
    inputs = [
        each for each in (hidden, gates, *first.tensors, *second.tensors) if each is not None and each.requires_grad
    ]
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        ours = Experts(COUNT, pack(first), activation, pack(second), per_block)(hidden, choices, gates)
    wanted = plain(first, second, hidden, choices, gates)
    upstream = torch.randn_like(wanted)
    gradients = [torch.autograd.grad(output, inputs, upstream) for output in (ours, wanted)]
    for mine, theirs in [(ours, wanted), *zip(*gradients, strict=True)]:
        assert (mine - theirs).norm() <= tolerance * theirs.norm()


CASES = st.integers(1, 12), st.integers(1, 3), st.integers(1, 6), st.tuples(*[st.booleans()] * 4)


@settings(max_examples=120)
@given(*CASES)
def test_any_routing_bias_lora_and_layout(tokens, chosen, per_block, kinds):
    check(tokens, chosen, per_block, kinds)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@settings(max_examples=25)
@given(st.integers(4, 40), st.integers(1, 3), st.integers(2, 6), CASES[3])
def test_torchs_grouped_matmul_in_bfloat16(device, monkeypatch, tokens, chosen, per_block, kinds):
    kernel = replace(grouped.TORCH_GROUPED_MM, device_type=device)
    monkeypatch.setattr(grouped, "GROUPED_MATMUL", replace(grouped.GROUPED_MATMUL, kernels=[kernel], _chosen={}))
    assert grouped.GROUPED_MATMUL.choose(torch.device(device), torch.bfloat16) is kernel.run
    check(tokens, chosen, per_block, kinds, device, torch.bfloat16, 4e-2)


@pytest.mark.parametrize("fault", ["leaves an idle expert unwritten", "refuses a later layout"])
def test_a_faulty_grouped_matmul_does_not_reach_the_gradients(fault, monkeypatch, caplog):
    def faulty(left, right, offs):
        if fault == "refuses a later layout" and left.shape[1] == 9:
            raise RuntimeError("expected data_ptr to be aligned to 16 bytes")
        product = real(left, right, offs=offs)
        if left.shape[1] == 9:
            product[1] = torch.nan
        return product

    real, kernel = torch.nn.functional.grouped_mm, replace(grouped.TORCH_GROUPED_MM, device_type="cpu")
    monkeypatch.setattr(torch.nn.functional, "grouped_mm", faulty)
    monkeypatch.setattr(grouped, "GROUPED_MATMUL", replace(grouped.GROUPED_MATMUL, kernels=[kernel], _chosen={}))
    left, right = torch.ones(9, 8, dtype=torch.bfloat16).T, torch.ones(9, 16, dtype=torch.bfloat16)
    product = grouped.grouped_matmul(left, right, grouped.Block(0, [0, 4, 4, 9], left.device))
    assert [each.unique().tolist() for each in product] == [[4], [0], [5]]
    assert ("grouped matmul is off" in caplog.text) == (fault == "refuses a later layout")


@pytest.mark.parametrize("per_block", [1, 2])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("quantization", ["int8", "int4", "nf4"])
def test_packed_experts_compute_with_the_weights_that_they_stand_for(quantization, transposed, per_block):
    def pack(each):
        matrices = each.weight.mT if transposed else each.weight
        packed = PackedExperts(*matrices.shape, transposed, codec_named(quantization), torch.float32).to_empty(
            device="cpu"
        )
        for index, matrix in enumerate(matrices):
            packed.fill_expert(index, matrix)
            assert 0 < (packed[index] - each.weight[index]).norm() < 0.2 * matrix.norm()
            each.weight[index] = packed[index]
        return replace(each, weight=packed)

    check(9, 2, per_block, (False, True, True, transposed), pack=pack)


def test_decoding_unpacks_only_the_chosen_experts():
    class Noting:
        def expect(self, experts):
            pass

        def matrices(self, experts, needed, spent):
            unpacked.extend(range(64)[experts])
            return torch.ones(experts.stop - experts.start, HIDDEN, HIDDEN)

    unpacked, each = [], Projection(Noting())
    Experts(64, each, torch.tanh, each, per_block=32)(torch.ones(1, HIDDEN), torch.tensor([[40, 3]]), torch.ones(1, 2))
    assert unpacked == [3, 3, 40, 40]
