"""Divide examples into micro-batches by a token budget, and among processes. A shared start counts once."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, Protocol, TypeVar

_MOST_UNEVEN = 1.2


class Packable(Protocol):
    @property
    def shared(self) -> int: ...

    def __len__(self) -> int: ...


Item = TypeVar("Item", bound=Packable)


def computed_tokens(pack: Sequence[Packable]) -> int:
    return sum(map(len, pack)) - sum(example.shared for example in pack[1:])


def micro_batches(examples: Iterable[Item], budget: int) -> Iterator[list[Item]]:
    """In order. Nothing is padded, so sorting by length would save nothing. An example over the budget goes alone."""
    pack: list[Item] = []
    tokens = 0
    for example in examples:
        tokens += len(example) - (example.shared if pack else 0)
        pack.append(example)
        while tokens > budget and len(pack) > 1:
            cut = _cheapest_cut(pack, tokens, budget)
            yield pack[:cut]
            pack = pack[cut:]
            tokens = computed_tokens(pack)
    if pack:
        yield pack


def shares(examples: Sequence[Item], ways: int) -> list[list[Item]]:
    """Of about the same work, each in the order given. Some may be empty."""
    if ways == 1:
        return [list(examples)]
    choices = [_dealt(examples, ways, max(map(len, examples), default=0))]
    if any(example.shared for example in examples[1:]):
        choices += [_dealt(examples, ways, min(example.shared for example in examples[1:])), _in_runs(examples, ways)]
    return min(choices, key=lambda choice: max(map(computed_tokens, choice)))


def in_lanes(examples: Sequence[Item], lanes: int) -> list[list[Item]]:
    """One share for each lane. Just one, if a lane would wait so long that all the threads on one are faster."""
    divided = shares(examples, lanes)
    is_even = lanes * max(map(computed_tokens, divided)) <= _MOST_UNEVEN * computed_tokens(examples)
    return divided if is_even else [list(examples)]


def _cheapest_cut(pack: Sequence[Packable], tokens: int, budget: int) -> int:
    """Where least is shared, as long as half the budget is used."""
    best = None
    for place in range(len(pack) - 1, 0, -1):
        tokens -= len(pack[place]) - pack[place].shared
        if best is not None and (2 * tokens < budget or not pack[best].shared):
            break
        if tokens <= budget and (best is None or pack[place].shared < pack[best].shared):
            best = place
    return best or 1


def _dealt(examples: Sequence[Item], ways: int, most_repeated: int) -> list[list[Item]]:
    """The longest first, each to the lightest share. Neighbours that share more than `most_repeated` go as one."""
    firsts = [index for index, example in enumerate(examples) if not index or example.shared <= most_repeated]
    groups = {range(*ends): computed_tokens(examples[slice(*ends)]) for ends in pairwise([*firsts, len(examples)])}
    loads, chosen = [0] * ways, [0] * len(examples)
    for group in sorted(groups, key=lambda group: -groups[group]):
        way = loads.index(min(loads))
        chosen[group.start : group.stop] = [way] * len(group)
        loads[way] += groups[group]
    dealt: list[list[Any]] = [[] for _ in range(ways)]
    in_common = [0] * ways  # With each share's last example: the least that any neighbours since have shared.
    for example, way in zip(examples, chosen, strict=True):
        in_common = [min(each, example.shared) for each in in_common]
        own: Any = example
        dealt[way].append(example if in_common[way] == example.shared else replace(own, shared=in_common[way]))
        in_common[way] = len(example)
    return dealt


def _in_runs(examples: Sequence[Item], ways: int) -> list[list[Item]]:
    """Neighbours stay together."""

    def runs(budget: int) -> list[list[Item]]:
        return list(micro_batches(examples, budget))

    whole = computed_tokens(examples)
    found = runs(bisect_left(range(whole), True, key=lambda budget: len(runs(budget)) <= ways))
    return found + [[] for _ in range(ways - len(found))]
