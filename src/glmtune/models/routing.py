"""Let an observer see a mixture's routing during a forward pass, and add a gradient at each router's scores.

The gradient joins the layer's own backward pass, and no tensor with a graph leaves the layer by a second way. So
gradient checkpointing, FSDP2 and ZeRO see the same single backward pass as without it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from glmtune.models.forwards import wrap_forward
from glmtune.models.network import Network


@dataclass(frozen=True)
class Scoring:
    """What a router's scores, [tokens, experts], mean."""

    is_sigmoid: bool
    are_logits: bool

    def probabilities(self, scores: Tensor) -> Tensor:
        """Each token's distribution over the experts, in float32."""
        scores = scores.float()
        if not self.are_logits:
            return scores / scores.sum(dim=1, keepdim=True) if self.is_sigmoid else scores
        return (functional.logsigmoid(scores) if self.is_sigmoid else scores).softmax(dim=1)


class RoutingObserver(Protocol):
    """`layer` is a place in `Network.mixtures`. A layer that is recomputed for the backward pass is not seen again."""

    @property
    def wants_scores(self) -> bool: ...

    def on_choices(self, layer: int, choices: Tensor) -> None:
        """Called with the experts that each token goes to, [tokens, chosen]."""

    def on_scores(self, layer: int, scores: Tensor, scoring: Scoring) -> None: ...

    def score_gradient(self, layer: int, scores: Tensor) -> Tensor:
        """What to add to the gradient of the scores. Called in the backward pass, if `wants_scores`."""


_observer: ContextVar[RoutingObserver | None] = ContextVar("routing_observer", default=None)


@contextmanager
def observed_by(observer: RoutingObserver | None) -> Iterator[None]:
    """Show this thread's forward passes to `observer`. Leave it before the backward pass."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def gates_for_held(held: Tensor, held_gates: Tensor, choices: Tensor, gates: Tensor) -> Tensor:
    """The gates for a reference's `held` experts. A token that chose the same keeps its own, to be checked too."""
    same = held[:, :, None] == choices[:, None]
    agrees = same.any(dim=2).all(dim=1, keepdim=True)
    return torch.where(agrees, (same * gates[:, None]).sum(dim=2), held_gates).to(gates.dtype)


def make_routing_observable(network: Network) -> None:
    """A model converter."""
    for layer, mixture in enumerate(network.mixtures):
        wrap_forward(mixture.router, partial(_route, layer, mixture.count))
        wrap_forward(mixture.experts, partial(_run_experts, layer))


def _run_experts(layer: int, forward: Callable[..., Tensor], hidden: Tensor, choices: Tensor, gates: Tensor) -> Tensor:
    if observer := _observer.get():
        observer.on_choices(layer, choices)
    return forward(hidden, choices, gates)


def _route(layer: int, experts: int, forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    observer, activations = _observer.get(), _Activations()
    if observer and observer.wants_scores:
        with activations:
            result = forward(*arguments, **named)
    else:
        observer, result = None, forward(*arguments, **named)
    outputs = list(result) if isinstance(result, tuple) else [result]
    floats = [place for place, each in enumerate(outputs) if isinstance(each, Tensor) and each.is_floating_point()]
    floats.sort(key=lambda place: outputs[place].shape[-1] != experts)  # The scores come first.
    if not floats or (scores := outputs[floats[0]]).shape[-1] != experts:
        return result
    if observer:
        observer.on_scores(layer, scores.detach().flatten(end_dim=-2), activations.scoring(scores))
    # Also without an observer: a recomputed layer has none, and must save the same tensors as it did at first.
    if scores.requires_grad:
        passed = _AddGradient.apply(observer, layer, *(outputs[place] for place in floats))
        for place, tensor in zip(floats, passed, strict=True):
            outputs[place] = tensor
    return tuple(outputs) if isinstance(result, tuple) else outputs[0]


class _Activations(TorchFunctionMode):
    """Notes a router's calls of sigmoid and softmax. No config says which it uses, or which values it returns."""

    def __init__(self) -> None:
        super().__init__()
        self._results: list[tuple[str, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (name := getattr(func, "__name__", "")) in ("sigmoid", "softmax"):
            self._results.append((name, result))
        return result

    def scoring(self, scores: Tensor) -> Scoring:
        return Scoring(
            is_sigmoid=any(name == "sigmoid" for name, _ in self._results),
            are_logits=all(result is not scores for _, result in self._results),
        )


class _AddGradient(torch.autograd.Function):
    """Passes on a router's outputs, the scores first. Its backward pass runs if any of them is used."""

    @staticmethod
    def forward(ctx: Any, observer: RoutingObserver | None, layer: int, *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.observer, ctx.layer = observer, layer
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(outputs[0])
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, *others: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.observer:
            [scores] = ctx.saved_tensors
            added = ctx.observer.score_gradient(ctx.layer, scores.detach().flatten(end_dim=-2)).view_as(scores)
            gradient = added if gradient is None else gradient + added
        return None, None, gradient, *others
