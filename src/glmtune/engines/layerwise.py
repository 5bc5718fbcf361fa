"""Take several micro-batches through one layer after another, so that a layer's weights are fetched once for all.

A model owns its loop over the layers, so the first micro-batch leads: whenever its forward pass calls a layer, the
others follow through that layer. Their arguments come from a recording of the model's loop, in which stubs stand in for
the layers. The graph stays whole. Autograd runs its newest nodes first, so one backward pass goes layer by layer too.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from glmtune.compat.torch import tree_leaves
from glmtune.core.batch import Batch
from glmtune.core.errors import RunError
from glmtune.core.plan import Plan
from glmtune.distributed.context import Poll
from glmtune.engines.offload import ActivationStore
from glmtune.methods.tuned import TunedModel
from glmtune.models.forwards import restoring_forwards, wrap_forward
from glmtune.models.routing import RoutingObserver, observed_by

log = logging.getLogger(__name__)

_Call = dict[int | str, Any]
"""A layer's arguments, by position or name."""


def goes_layer_by_layer(plan: Plan) -> bool:
    return bool(plan.streaming or plan.offloaded_activations)


@dataclass(frozen=True)
class _Output:
    """Stands for one of a layer's outputs. It is no tensor, so a loop that computes with it fails."""

    layer: int
    place: int
    shape: torch.Size | None

    def __getitem__(self, key: Any) -> "_Output":
        """A slice of everything, such as Gemma 4 takes before the layers that share keys."""
        if not self.shape or torch.empty(self.shape, device="meta")[key].shape != self.shape:
            raise TypeError("Only the whole of an output can be passed on.")
        return self


class _Recorded(Exception):
    """Ends a recording at the last layer."""


@dataclass
class _Follower:
    batch: Batch
    observer: RoutingObserver | None
    calls: list[_Call] = field(default_factory=list)
    outputs: tuple[Any, ...] = ()
    """The latest layer's."""


class LayerwisePass:
    """One forward pass and its backward pass. Both must run inside `running`."""

    def __init__(self, model: TunedModel, poll: Poll) -> None:
        self._model, self._poll, self._last = model, poll, len(model.network.layers) - 1
        self._hold, self._store = ExitStack(), None
        if (tier := model.plan.offloaded_activations) and torch.is_grad_enabled():
            self._store = ActivationStore(tier, model.device, model.tensors, model, model.is_compiled)
            model.network.offloaded_bytes = {}
        self._followers: list[_Follower] = []
        self._stub: Callable[[int, _Call], Any] | None = None
        self._lead_outputs: tuple[Any, ...] = ()
        self._returns_tuples = False
        self._lowest_with_gradient = self._last

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            # A GPU's backward pass then stays on this thread too, where signals arrive and holds were entered.
            with self._hold, torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            self._followers, self._lead_outputs = [], ()
            if self._store:
                self._store.close()

    def target_states(self, batches: Sequence[Batch], observers: Sequence[RoutingObserver | None]) -> list[Tensor]:
        """Each micro-batch's hidden states at its targets; only the first's, if the model's loop cannot be recorded.

        `observers` are those of the micro-batches after the first.
        """
        self._followers = [_Follower(*each) for each in zip(batches[1:], observers, strict=True)]
        layers = self._model.network.layers
        with restoring_forwards(layers), self._model.sharing_prefix():
            for index, layer in enumerate(layers):
                wrap_forward(layer, partial(self._on_call, index))
            states = [self._model.target_states(batches[0])]
            self._hold.close()
            while self._followers:
                states.append(self._finish(self._followers.pop(0)))
        return states

    def _on_call(self, index: int, forward: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        call: _Call = dict([*enumerate(arguments), *named.items()])
        if self._stub:
            return self._stub(index, call)
        self._check_wiring(index, call)
        self._begin(index, index + 1 if index < self._last else index if torch.is_grad_enabled() else None)
        self._lead_outputs = self._run(index, forward, call)
        if index == 0 and not all(map(self._record, self._followers)):
            _warn_of_fetches(type(self._model.network.module).__name__)
            self._followers = []
        for follower in self._followers:
            self._poll()
            self._follow(follower, index, forward)
        if self._lead_outputs[0].requires_grad:
            self._mark_boundary(index)
        outputs = self._lead_outputs
        self._lead_outputs = outputs if self._followers and index < self._last else ()
        return self._as_returned(outputs)

    def _begin(self, index: int, following: int | None) -> None:
        self._hold.close()
        self._poll()
        self._hold.enter_context(self._model.network.layer_weights.holding(index, following))

    def _begin_backward(self, index: int) -> None:
        self._begin(index, index - 1 if index > self._lowest_with_gradient else None)

    def _run(self, index: int, forward: Callable[..., Any], call: _Call) -> tuple[Any, ...]:
        arguments = [value for key, value in call.items() if isinstance(key, int)]
        named = {key: value for key, value in call.items() if isinstance(key, str)}
        before = self._store.bytes_sent if self._store else 0
        with self._store.saving() if self._store else nullcontext():
            result = forward(*arguments, **named)
        if self._store:
            sent = self._model.network.offloaded_bytes
            sent[index] = sent.get(index, 0) + self._store.bytes_sent - before
        self._returns_tuples = isinstance(result, tuple)
        return result if self._returns_tuples else (result,)

    def _follow(self, follower: _Follower, index: int, forward: Callable[..., Any]) -> None:
        call = follower.calls.pop(0)
        call = {key: follower.outputs[each.place] if isinstance(each, _Output) else each for key, each in call.items()}
        with observed_by(follower.observer):
            follower.outputs = self._run(index, forward, call)

    def _mark_boundary(self, index: int) -> None:
        """Have the backward pass hold this layer when every micro-batch's gradient has reached it."""
        self._lowest_with_gradient = min(self._lowest_with_gradient, index)
        hidden = [self._lead_outputs[0], *(follower.outputs[0] for follower in self._followers)]
        lead, *others = _Boundary.apply(partial(self._begin_backward, index), *hidden)
        self._lead_outputs = lead, *self._lead_outputs[1:]
        for follower, own in zip(self._followers, others, strict=True):
            follower.outputs = own, *follower.outputs[1:]

    def _record(self, follower: _Follower) -> bool:
        """Note each layer's arguments. Returns whether the loop does no more than pass outputs on to the next layer."""

        def stub(index: int, call: _Call) -> Any:
            passed = [each for each in call.values() if isinstance(each, _Output) and each.layer == index - 1]
            found = [each for each in tree_leaves(list(call.values())) if isinstance(each, _Output)]
            if index != len(follower.calls) or passed != found or (index and not passed):
                raise _Recorded
            follower.calls.append(call)
            if index == self._last:
                raise _Recorded
            return self._placeholders(index, len(self._lead_outputs), call)

        with self._stubbed(stub), suppress(_Recorded, TypeError, AttributeError):
            self._model.hidden_states(follower.batch)
        return len(follower.calls) > self._last

    def _check_wiring(self, index: int, call: _Call) -> None:
        """The lead runs the model's real loop, which must pass on what the recording did."""
        if index and self._followers:
            calls = self._followers[0].calls
            passed = [(key, each.place) for key, each in calls[0].items() if isinstance(each, _Output)] if calls else []
            is_next = len(calls) == self._last + 1 - index
            if not is_next or not all(_is_same(call.get(key), self._lead_outputs[place]) for key, place in passed):
                raise RunError(
                    f"Layer {index} of this model gets inputs that depend on the data, so it cannot be streamed.",
                    "Use --no-stream-weights.",
                )

    def _finish(self, follower: _Follower) -> Tensor:
        """Run what comes after the last layer, such as the final norm."""

        def stub(index: int, call: _Call) -> Any:
            if index == self._last:
                return self._as_returned(follower.outputs)
            return self._placeholders(index, len(follower.outputs), call)

        with self._stubbed(stub):
            return self._model.target_states(follower.batch)

    def _placeholders(self, index: int, count: int, call: _Call) -> Any:
        """The first output is the hidden state, which has the shape of the first argument."""
        shapes = [getattr(call.get(0), "shape", None), *[None] * (count - 1)]
        return self._as_returned(tuple(_Output(index, *each) for each in enumerate(shapes)))

    def _as_returned(self, outputs: tuple[Any, ...]) -> Any:
        return outputs if self._returns_tuples else outputs[0]

    @contextmanager
    def _stubbed(self, stub: Callable[[int, _Call], Any]) -> Iterator[None]:
        self._stub = stub
        try:
            yield
        finally:
            self._stub = None


class _Boundary(torch.autograd.Function):
    """Passes on all the micro-batches' hidden states, and calls back when it has all their gradients."""

    @staticmethod
    def forward(ctx: Any, callback: Callable[[], None], *hidden: Tensor) -> tuple[Tensor, ...]:
        ctx.callback = callback
        return tuple(each.detach() for each in hidden)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        ctx.callback()
        return None, *gradients


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (isinstance(one, Tensor) and isinstance(other, Tensor) and one.is_set_to(other))


@cache
def _warn_of_fetches(model: str) -> None:
    log.warning(
        "%s computes between its layers, so streamed weights are fetched for each micro-batch instead of once a step. "
        "A larger --micro-batch-tokens makes that faster.",
        model,
    )
