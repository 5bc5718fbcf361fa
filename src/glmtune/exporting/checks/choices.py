"""Make an export choose the experts and keys that the trained model chose, and count where it would not have.

A near tie can fall either way under rounding, and the logits then jump. With the choices held, they differ only by the
rounding itself.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from glmtune.models.network import Network
from glmtune.models.routing import gates_for_held
from glmtune.ops.attention.segments import Selection


class HeldChoices:
    """The first pass inside `holding` is the reference. Later ones must be of the same tokens."""

    def __init__(self) -> None:
        self._routes: dict[int, tuple[Tensor, Tensor]] = {}
        self._places: dict[int, Tensor] = {}
        self.changed = 0.0
        """The largest share of a layer's choices that the last pass would have made otherwise."""

    @contextmanager
    def holding(self, network: Network) -> Iterator[None]:
        self.changed = 0.0
        with ExitStack() as stack:
            for layer, mixture in enumerate(network.mixtures):
                stack.enter_context(mixture.experts.register_forward_pre_hook(partial(self._route, layer)))
            for layer, indexer in enumerate(network.indexers):
                stack.enter_context(indexer.register_forward_hook(partial(self._select, layer)))
            yield

    def _route(self, layer: int, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        hidden, choices, gates = inputs
        held, held_gates = self._routes.setdefault(layer, (choices, gates))
        self._count((held[:, :, None] == choices[:, None]).any(dim=2))
        return hidden, held, gates_for_held(held, held_gates, choices, gates)

    def _select(self, layer: int, _: nn.Module, __: Any, own: Selection | None) -> Selection | None:
        if own is None:
            return None
        held = self._places.setdefault(layer, own.places)
        is_kept = torch.stack([torch.isin(*pair) for pair in zip(held, own.places, strict=True)])
        self._count(is_kept[held >= 0])
        return own._replace(places=held)

    def _count(self, is_kept: Tensor) -> None:
        self.changed = max(self.changed, float((~is_kept).float().mean()))
