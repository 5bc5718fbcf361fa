"""The dataset that commands use. Its examples load on demand."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from glmtune.core.chat.columns import PromptColumns
from glmtune.core.chat.conversation import Conversation
from glmtune.core.chat.usage import PromptSettings
from glmtune.core.example import Example, Group
from glmtune.data.report import DataReport

Item = TypeVar("Item")


class LazySequence(Sequence[Item]):
    """A sequence computed on demand. If `endless`, indices past its length are in later epochs."""

    def __init__(self, length: int, get: Callable[[int], Item], endless: bool = False) -> None:
        self._length, self._get, self._endless = length, get, endless

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Item]:
        return map(self._get, range(self._length))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self._get(each) for each in range(self._length)[index]]
        return self._get(int(index) if self.has(index) else range(self._length)[index])

    def has(self, index: int) -> bool:
        return index >= 0 and (self._endless or index < self._length)


class Examples(LazySequence[Example]):
    """Stored examples, whose lengths are known without reading them."""

    def __init__(
        self, length: int, get: Callable[[int], Example], longest: Callable[[int], list[Example]], endless: bool = False
    ) -> None:
        super().__init__(length, get, endless)
        self.longest = longest


class Samples(LazySequence[Example]):
    """Examples cut from a pre-training corpus."""

    def __init__(self, length: int, get: Callable[[int], Example], most_tokens: int, endless: bool = False) -> None:
        super().__init__(length, get, endless)
        self.most_tokens = most_tokens


class RecordStats(NamedTuple):
    """Per-record lengths and hashes, for `inspect`."""

    lengths: NDArray[np.integer]
    """Lengths before truncation."""
    digests: NDArray[np.uint64]
    prompt_digests: NDArray[np.uint64]


@dataclass(frozen=True)
class Dataset:
    examples: Sequence[Example]
    conversations: Sequence[Conversation]
    """The records that gave an example, uncut and without `--prompt-prefix`."""
    report: DataReport
    count: Callable[[], tuple[int, int]]
    """Counts one epoch's tokens and targets."""
    fingerprint: Callable[[], str]
    """Hashes the tokens, ignoring file names and dates."""
    stats: Callable[[], RecordStats]
    usage: PromptSettings | None = None
    layouts: tuple[PromptColumns, ...] = ()
    group_size: int = 1
    """How many consecutive examples are scored together: 2 for a chosen reply and then its rejected one."""
    packs: Sequence[Sequence[int]] | None = None
    """With `--pack-examples`, the examples that are drawn together."""
    desirable: Sequence[Conversation] | None = None
    """Where replies have labels, the conversations with a desirable one."""

    @property
    def groups(self) -> Sequence[Group]:
        """What a step draws. Like `examples`, those of a mix go on past one epoch."""
        size, examples = self.group_size, self.examples
        if packs := self.packs:
            return LazySequence(len(packs), lambda index: tuple(examples[place] for place in packs[index]))
        return LazySequence(
            len(examples) // size,
            lambda index: tuple(examples[size * index + place] for place in range(size)),
            endless=isinstance(examples, LazySequence) and examples.has(len(examples)),
        )

    @property
    def exemplary(self) -> Sequence[Conversation]:
        """The conversations whose reply a generated one can be compared with."""
        return self.conversations if self.desirable is None else self.desirable

    @property
    def tokens(self) -> int:
        return self._counts[0]

    @property
    def target_tokens(self) -> int:
        return self._counts[1]

    @cached_property
    def _counts(self) -> tuple[int, int]:
        return self.count()
