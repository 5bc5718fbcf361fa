"""Pack examples into micro-batches, and divide them among ranks. A shared prefix counts once."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, Protocol, TypeVar

_MAX_IMBALANCE = 1.2


class Packable(Protocol):
    @property
    def shared(self) -> int: ...

    @property
    def tied(self) -> bool: ...

    def __len__(self) -> int: ...


Item = TypeVar("Item", bound=Packable)


def computed_tokens(pack: Sequence[Packable]) -> int:
    return sum(map(len, pack)) - sum(example.shared for example in pack[1:])


def micro_batches(examples: Iterable[Item], budget: int) -> Iterator[list[Item]]:
    """Pack in order, without padding, up to `budget` tokens. A longer example goes alone.

    Tied examples stay in one micro-batch, unless they alone are over the budget.
    """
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


def tied_runs(examples: Sequence[Item]) -> list[Sequence[Item]]:
    """Cut before each example that is not tied to the one before it."""
    firsts = [index for index, example in enumerate(examples) if not (index and example.tied)]
    return [examples[first:end] for first, end in pairwise([*firsts, len(examples)])]


def divided_ties(examples: Sequence[Item], budget: int) -> list[Item]:
    """The tied examples that `micro_batches` cannot keep together."""
    runs = (run for run in tied_runs(examples) if len(run) > 1 and computed_tokens(run) > budget)
    return [example for run in runs for example in run]


def split_evenly(examples: Sequence[Item], ways: int) -> list[list[Item]]:
    """Divide into `ways` parts of similar cost, keeping the order. Some may be empty. Tied examples stay together."""
    if ways == 1:
        return [list(examples)]
    choices = [_balanced(examples, ways, max(map(len, examples), default=0))]
    if any(example.shared for example in examples[1:]):
        choices += [
            _balanced(examples, ways, min(example.shared for example in examples[1:])),
            _contiguous_runs(examples, ways),
        ]
    choices = [choice for choice in choices if not any(part and part[0].tied for part in choice)]
    return min(choices, key=lambda choice: max(map(computed_tokens, choice)))


def split_concurrent(examples: Sequence[Item], concurrency: int) -> list[list[Item]]:
    """Divide among concurrent micro-batches, or return one part if they would be too uneven."""
    divided = split_evenly(examples, concurrency)
    is_even = concurrency * max(map(computed_tokens, divided)) <= _MAX_IMBALANCE * computed_tokens(examples)
    return divided if is_even else [list(examples)]


def _cheapest_cut(pack: Sequence[Packable], tokens: int, budget: int) -> int:
    """Choose where to end a micro-batch: recompute the least shared prefix, but keep it half full if possible."""
    best = None
    for place in range(len(pack) - 1, 0, -1):
        tokens -= len(pack[place]) - pack[place].shared
        if best is not None and (2 * tokens < budget or not pack[best].shared):
            break
        if tokens <= budget and not pack[place].tied and (best is None or pack[place].shared < pack[best].shared):
            best = place
    return best or 1


def _balanced(examples: Sequence[Item], ways: int, most_repeated: int) -> list[list[Item]]:
    """Assign longest first to the lightest part. Neighbours sharing over `most_repeated` tokens stay together."""
    firsts = [
        index for index, each in enumerate(examples) if not index or (each.shared <= most_repeated and not each.tied)
    ]
    groups = {range(*ends): computed_tokens(examples[slice(*ends)]) for ends in pairwise([*firsts, len(examples)])}
    loads, chosen = [0] * ways, [0] * len(examples)
    for group in sorted(groups, key=lambda group: -groups[group]):
        way = loads.index(min(loads))
        chosen[group.start : group.stop] = [way] * len(group)
        loads[way] += groups[group]
    dealt: list[list[Any]] = [[] for _ in range(ways)]
    in_common = [0] * ways  # The prefix shared with each part's last example.
    for example, way in zip(examples, chosen, strict=True):
        in_common = [min(each, example.shared) for each in in_common]
        own: Any = example
        dealt[way].append(example if in_common[way] == example.shared else replace(own, shared=in_common[way]))
        in_common[way] = len(example)
    return dealt


def _contiguous_runs(examples: Sequence[Item], ways: int) -> list[list[Item]]:

    def runs(budget: int) -> list[list[Item]]:
        return list(micro_batches(examples, budget))

    whole = computed_tokens(examples)
    found = runs(bisect_left(range(whole), True, key=lambda budget: len(runs(budget)) <= ways))
    return found + [[] for _ in range(ways - len(found))]
