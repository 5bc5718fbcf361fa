"""Train and decode a tiny model by each fast path, and compare with stock layers on one example at a time."""

import math
from dataclasses import dataclass, field, replace
from datetime import date
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glmtune.commands.check import plain
from glmtune.commands.check.bench import Bench
from glmtune.commands.check.catalogue import Outcome, verdict
from glmtune.core.config.options import DecodingOptions, MethodOptions
from glmtune.core.example import Example, causal_example, with_reply
from glmtune.core.plan import Plan, Streaming
from glmtune.data.batching.shared_prefix import with_shared_prefixes
from glmtune.engines.gradients import accumulate_gradients
from glmtune.generation.decoding import complete
from glmtune.generation.generator import Generator
from glmtune.generation.request import Request
from glmtune.generation.sampling import choose_tokens
from glmtune.methods.registry import make_method
from glmtune.methods.tuned import TunedModel
from glmtune.models.family import TemplateChoice
from glmtune.models.registry import open_family
from glmtune.ops.precision import without_tf32
from glmtune.weights.quantization.layers import PackedLinear

_SIZES = {"hidden_size": 64, "head_dim": 32, "num_hidden_layers": 2, "initializer_range": 0.1}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 32}
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_TIMES_THE_PLAIN_ROUNDING = 3


@dataclass(frozen=True)
class _Case:
    model_type: str = "glm4"
    method: dict[str, Any] = field(default_factory=dict)
    plan: dict[str, Any] = field(default_factory=dict)
    quantization: str | None = None
    shares: bool = False
    smoothing: float = 0.0


_CASES = {
    "packing": _Case(method={"method": "full"}),
    "shared-prefixes": _Case(shares=True),
    "chunked-loss": _Case(method={"method": "full"}, plan={"loss_chunk_tokens": 7}, smoothing=0.1),
    "fused-lora": _Case("llama"),
    "checkpointing": _Case(plan={"checkpointed_layers": 2, "feed_forward_tokens": 48}),
    "experts": _Case("qwen3_moe", {"method": "full"}),
    **{name: _Case(quantization=name) for name in ("int8", "int4", "nf4")},
    "streaming": _Case(plan={"streaming": Streaming(2, embeddings=True), "micro_batch_tokens": 64}),
}


@without_tf32()
def training(bench: Bench, name: str) -> Outcome:
    case, examples = _CASES[name], _examples()
    if name == "nf4" and not find_spec("bitsandbytes"):
        return Outcome("skipped", "bitsandbytes is not installed. In glmtune's folder: pip install '.[quantize]'")
    model = _model(bench, case, bench.dtype)
    losses = accumulate_gradients(model, with_shared_prefixes(examples) if case.shares else examples, case.smoothing)
    found = [losses.mean(), _joined([weight.grad for weight in model.trainable.values()])]

    def slowly(dtype: torch.dtype) -> list[Tensor]:
        reference = _reference(bench, case, model, dtype)
        with _autocast(reference):
            loss, gradients = plain.gradients_alone(reference, examples, case.smoothing)
        return [torch.tensor(loss, device=bench.device), _joined(list(gradients.values()))]

    exact = slowly(torch.float32)
    return _compared("loss and gradients", found, exact, bench.dtype, slowly)


@without_tf32()
def generation(bench: Bench) -> Outcome:
    """Decode more prompts than there are rows, with a prefix in common, and compare the logits of every token."""
    model = _model(bench, case := _Case(), bench.dtype)
    template = open_family(str(_folder(bench, case))).template(TemplateChoice("auto", date.today()))
    options = DecodingOptions(max_new_tokens=6, min_new_tokens=6, temperature=0)
    requests = [Request(template, example, options, None) for example in _examples()]
    seen: dict[object, list[Tensor]] = {request.sampler: [] for request in requests}

    def choose(samplers: Any, logits: Tensor) -> Any:
        for sampler, row in zip(samplers, logits, strict=True):
            seen[sampler].append(row.clone())
        return choose_tokens(samplers, logits)

    replied = []
    for request in complete(model, requests, 512, batch_size=3, generator=Generator([model], 512, 3, choose=choose)):
        if request.error:
            raise request.error
        assert request.reply
        replied.append((request, with_reply(request.prompt, request.reply.ids, template.position_step)))
    if not any(request.cached_tokens for request in requests):
        return verdict(False, "No prompt reused the cache.")

    def slowly(dtype: torch.dtype) -> list[Tensor]:
        reference = _reference(bench, case, model, dtype)
        with torch.no_grad(), _autocast(reference):
            return [
                _joined([plain.logits_alone(reference, whole)[len(each.prompt) - 1 : -1] for each, whole in replied])
            ]

    found = _joined([row for request, _ in replied for row in seen[request.sampler]])
    return _compared("logits", [found], slowly(torch.float32), bench.dtype, slowly)


def _compared(what: str, found: list[Tensor], exact: list[Tensor], dtype: torch.dtype, slowly: Any) -> Outcome:
    """In half precision, a difference is also only rounding if the plain path has a like one in that dtype."""

    def distance(results: list[Tensor]) -> float:
        return float(torch.stack([(a - b).norm() / b.norm() for a, b in zip(results, exact, strict=True)]).max())

    error, limit = distance(found), _TOLERANCES[dtype]
    if not math.isfinite(error):
        return verdict(False, f"The {what} are not finite.")
    if error > limit and dtype != torch.float32:
        limit = max(limit, _TIMES_THE_PLAIN_ROUNDING * distance(slowly(dtype)))
    detail = f"{what} differ from the plain path's by {error:.1e} (limit {limit:.1e})"
    return verdict(error <= limit, detail, difference=error, limit=limit)


def _examples() -> list[Example]:
    """Of uneven lengths. Three begin with the same 24 tokens."""
    chance = np.random.default_rng(0)
    common = chance.integers(10, 350, 24).tolist()
    rows = [
        common[:shared] + chance.integers(10, 350, own).tolist()
        for shared, own in ((24, 9), (0, 41), (24, 30), (24, 3))
    ]
    return [causal_example(ids, [place > len(ids) // 3 for place in range(len(ids))]) for ids in rows]


def _folder(bench: Bench, case: _Case) -> Any:
    return bench.model(case.model_type, **_SIZES, **(_EXPERTS if "moe" in case.model_type else {}))


def _model(bench: Bench, case: _Case, dtype: torch.dtype) -> TunedModel:
    family = open_family(str(_folder(bench, case)))
    plan = replace(Plan(bench.device, dtype, 4096, 4096), **case.plan)
    model = TunedModel(family, make_method(MethodOptions(**case.method), family, None), plan, case.quantization).load()
    generator = torch.Generator().manual_seed(1)
    for name, weight in model.trainable.items():
        if "lora_B" in name:  # It starts at zero, which would make A's gradient zero too.
            weight.data.copy_(torch.randn(weight.shape, generator=generator) * 0.05)
    return model


@torch.no_grad()
def _reference(bench: Bench, case: _Case, model: TunedModel, dtype: torch.dtype) -> TunedModel:
    """A resident, unquantized model with the weights of `model`."""
    reference = _model(bench, _Case(case.model_type, case.method), dtype)
    for name, weight in reference.trainable.items():
        weight.copy_(model.trainable[name])
    for name, layer in model.modules.named_modules() if case.quantization else ():
        if isinstance(layer, PackedLinear):
            weight, matrix = reference.modules.get_parameter(f"{name}.weight"), layer.matrix
            weight.copy_(matrix.codec.unpack(matrix.values, matrix.scales, torch.empty_like(weight)))
    return reference


def _autocast(model: TunedModel) -> torch.autocast:
    is_half = model.plan.dtype != torch.float32
    return torch.autocast(model.device.type, model.plan.dtype if is_half else None, is_half)


def _joined(tensors: list[Any]) -> Tensor:
    return torch.cat([each.flatten().float() for each in tensors])
