"""Make every pass of the probe choose the experts and keys that its reference chose.

A near tie can fall either way under rounding, and the logits then jump. With the choices held, they are continuous in
the rounding. Each expert also gets the same number of rows whatever a neighbour's tokens are, so it rounds the same.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from glmtune.models.hf.blocks.sparse import pool_size
from glmtune.models.hf.network import CausalNetwork
from glmtune.models.routing import gates_for_held
from glmtune.ops.attention.segments import Selection

_BUDGET = 8


def probed_budget(indexer: Any) -> int:
    """How many keys an indexer keeps during the probe, whose examples are far shorter than a real budget."""
    size = pool_size(indexer)
    return min(indexer.index_topk, max(_BUDGET // size, 2) * size)


class Replay:
    """The first pass inside `holding` is the reference. Call `start_pass` before each later one."""

    def __init__(self, network: CausalNetwork) -> None:
        self._network = network
        self._routes: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        self._places: dict[nn.Module, Tensor] = {}
        self.start_pass(slice(None))

    def start_pass(self, positions: Tensor | slice) -> None:
        """Each token of the next pass takes the choices of the reference's token at its position."""
        self._positions = positions
        self.own_choices: list[Tensor] = []
        """What each router and indexer would have chosen in this pass, [tokens, choices]."""
        self.selections_differ: list[Tensor] = []
        """For each of our indexers, whether each token that had a choice would have made another."""

    @contextmanager
    def holding(self) -> Iterator[None]:
        with ExitStack() as stack:
            for mixture in self._network.mixtures:
                stack.enter_context(mixture.experts.register_forward_pre_hook(self._route))
            for indexer in self._network.indexers:
                stack.enter_context(indexer.register_forward_hook(self._select))
                stack.callback(setattr, indexer, "index_topk", indexer.index_topk)
                indexer.index_topk = probed_budget(indexer)  # type: ignore[assignment]
            yield

    def _route(self, experts: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        hidden, choices, gates = inputs
        held, held_gates = (each[self._positions] for each in self._routes.setdefault(experts, (choices, gates)))
        self.own_choices.append(choices)
        return hidden, held, gates_for_held(held, held_gates, choices, gates)

    def _select(self, indexer: nn.Module, _: Any, own: Selection | Tensor | None) -> Selection | Tensor | None:
        if isinstance(own, Tensor):  # transformers' indexer, with a batch of one.
            return self._places.setdefault(indexer, own[0])[None]
        if own is None:
            return None
        held = self._places[indexer][self._positions]
        self.own_choices.append(own.places)
        is_kept = (own.places[:, :, None] == held[:, None]).any(dim=2) | (own.places < 0)
        self.selections_differ.append(~is_kept.all(dim=1)[own.dense_length :])
        return own._replace(places=held)
