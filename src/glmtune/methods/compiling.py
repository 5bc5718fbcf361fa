"""`--compile`: each layer goes through `torch.compile`. Like layers share their graphs, so only a few are compiled."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from glmtune.core.batch import Batch
from glmtune.core.errors import InputError, first_line
from glmtune.core.example import Example
from glmtune.methods.tuned import TunedModel
from glmtune.models.network import ROUNDING
from glmtune.ops.attention.segments import SegmentAttention
from glmtune.ops.precision import without_tf32

_REMEDY = "Leave it out: it changes only the speed."


def compile_layers(model: TunedModel, example: Example) -> None:
    """And check on `example` that they compute what they did."""
    torch._dynamo.config.allow_unspec_int_on_nn_module = True  # Or each layer's number would make a graph of its own.
    batch, network = Batch.of([example], model.device), model.network
    expected = _hidden_states(model, batch)
    network.training_forwards = [_compiled(forward) for forward in network.training_forwards]
    try:
        found = _hidden_states(model, batch)
    except torch._dynamo.exc.TorchDynamoException as error:
        raise InputError(f"--compile failed: {first_line(error)}", _REMEDY) from error
    if not (difference := float((found - expected).norm() / expected.norm())) <= ROUNDING[model.plan.dtype]:
        raise InputError(f"--compile changes this model's hidden states by {difference:.2%}.", _REMEDY)


def _hidden_states(model: TunedModel, batch: Batch) -> Tensor:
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


class _Untraced:
    """Attention differs with every micro-batch's segments."""

    def __init__(self, attention: SegmentAttention) -> None:
        self._attention = attention

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *arguments: Any, **named: Any) -> Tensor:
        return self._attention(*arguments, **named)
