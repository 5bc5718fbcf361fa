"""`--compile`: each layer goes through `torch.compile`. Like layers share their graphs, so only a few are compiled."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from glmtune.compat.torch import compile_error, share_graphs_between_layers
from glmtune.core.batch import Batch
from glmtune.core.errors import InputError, first_line
from glmtune.core.example import Example
from glmtune.models.forwards import replace_forward, wrap_forward
from glmtune.models.loading.streamed import streamed_matrices
from glmtune.models.network import ROUNDING, Network
from glmtune.ops.attention.segments import SegmentAttention
from glmtune.ops.precision import without_tf32

if TYPE_CHECKING:
    from glmtune.methods.tuned import TunedModel

_REMEDY = "Leave it out: it changes only the speed."


def compile_layers(network: Network) -> None:
    """A model converter. Only passes with gradients use the compiled layers."""

    def in_training(compiled: Callable[..., Any], eager: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        return (compiled if torch.is_grad_enabled() else eager)(*arguments, **named)

    share_graphs_between_layers()
    routing = [module for mixture in network.mixtures for module in (mixture.router, mixture.experts)]
    for module in (*routing, *network.indexers):
        vars(module)["untraced_forward"] = module.forward
        replace_forward(module, _untraced_forward)
    for matrix in streamed_matrices(network).values():  # A fetch waits for another thread, which cannot be traced.
        for name in ("linear", "input_gradient", "unpacked"):
            vars(matrix)[name] = torch.compiler.disable(getattr(matrix, name))
    for layer in network.layers:
        wrap_forward(layer, partial(in_training, _compiled(layer.forward)))


def check_compiled(model: "TunedModel", example: Example) -> None:
    """Refuse compiled layers that fail on `example`, or differ there from the eager ones."""
    batch = Batch.of([example], model.device)
    with torch.no_grad():
        expected = _hidden_states(model, batch)
    try:
        found = _hidden_states(model, batch)
    except compile_error() as error:
        raise InputError(f"--compile failed: {first_line(error)}", _REMEDY) from error
    if not (difference := float((found - expected).norm() / expected.norm())) <= ROUNDING[model.plan.dtype]:
        raise InputError(f"--compile changes this model's hidden states by {difference:.2%}.", _REMEDY)


def _hidden_states(model: "TunedModel", batch: Batch) -> Tensor:
    torch.manual_seed(0)
    # Half precision rounds more than TF32 does, and a change of the setting would compile the layers twice.
    with without_tf32() if model.plan.dtype == torch.float32 else nullcontext():
        hidden = model.hidden_states(batch).detach().float()
    model.placement.release()
    return hidden


def _compiled(forward: Any) -> Any:
    compiled = torch.compile(forward, dynamic=True, options={"fallback_random": True})  # The same dropout as without.

    def outside_the_graph(argument: Any) -> Any:
        return _Untraced(argument) if isinstance(argument, SegmentAttention) else argument

    return lambda *arguments, **named: compiled(
        *map(outside_the_graph, arguments), **{name: outside_the_graph(each) for name, each in named.items()}
    )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _untraced_forward(module: Any, *arguments: Any, **named: Any) -> Any:
    """Keeps routers, experts and indexers out of the graph: their shapes and observer differ by micro-batch."""
    return module.untraced_forward(*arguments, **named)


class _Untraced:
    """Keeps attention out of the compiled graph, since it differs with every micro-batch's segments."""

    def __init__(self, attention: SegmentAttention) -> None:
        self._attention = attention

    def __getattr__(self, name: str) -> Any:
        return getattr(self._attention, name)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *arguments: Any, **named: Any) -> Tensor:
        return self._attention(*arguments, **named)
