"""The sizes of a job's examples, and the micro-batches among them that need the most memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from glmtune.core.example import NO_TARGET, Example
from glmtune.data.batching.packing import computed_tokens, divided_ties, micro_batches
from glmtune.data.batching.shared_prefix import with_shared_prefixes
from glmtune.data.dataset import Examples, Samples
from glmtune.training.schedule import Schedule

_PREFIX_COPY_COST = 0.15
_MOST_EXAMPLES_WALKED, _STEPS_AVERAGED = 50_000, 200
_MOST_SAMPLES_WALKED, _MOST_SAMPLE_TOKENS_WALKED = 2048, 2**19


@dataclass(frozen=True, slots=True)
class ExampleSize:
    tokens: int
    targets: int
    bidirectional: int = 0
    origin: str = ""
    parts: tuple[tuple[int, int], ...] = ()
    shared: int = 0
    tied: bool = False

    @classmethod
    def of(cls, example: Example) -> "ExampleSize":
        sizes = len(example), example.target_count, example.bidirectional
        return cls(*sizes, example.origin, example.parts, example.shared, example.tied)

    def __len__(self) -> int:
        return self.tokens

    @property
    def segments(self) -> int:
        return sum(1 + bool(bidirectional) for _, bidirectional in self.parts or [(self.tokens, self.bidirectional)])

    def cut_to(self, tokens: int) -> "ExampleSize":
        share = min(tokens / self.tokens, 1)
        targets, bidirectional = max(int(self.targets * share), 1), int(self.bidirectional * share)
        parts, room = [], tokens
        for length, seeing in self.parts:
            if room > 0:
                parts.append((min(length, room), min(seeing, room)))
            room -= length
        return ExampleSize(min(tokens, self.tokens), targets, bidirectional, self.origin, tuple(parts), tied=self.tied)

    def blank_example(self) -> Example:
        targets = np.full(self.tokens, NO_TARGET, dtype=np.int32)
        targets[self.tokens - self.targets :] = 0
        positions = np.zeros((2 if self.bidirectional else 1, self.tokens), dtype=np.int32)
        ids = np.zeros(self.tokens, dtype=np.int32)
        return Example(ids, targets, positions, self.bidirectional, self.origin, self.parts, self.shared)


@dataclass(frozen=True)
class MicroBatch:
    shapes: tuple[ExampleSize, ...]
    follows_another: bool
    """Whether it is not its step's first, so that gradients already exist."""

    @property
    def tokens(self) -> int:
        return computed_tokens(self.shapes)

    @property
    def load(self) -> float:
        """Its memory in tokens, with SDPA's copy of the shared prefix for each example."""
        return self.tokens + _PREFIX_COPY_COST * sum(shape.shared for shape in self.shapes[1:])

    @property
    def targets(self) -> int:
        return sum(shape.targets for shape in self.shapes)

    @property
    def attended_pairs(self) -> float:
        """Of a query and a key that it sees."""
        parts = (part for shape in self.shapes for part in shape.parts or [(shape.tokens, shape.bidirectional)])
        return (sum(size**2 + seeing**2 for size, seeing in parts) - sum(s.shared**2 for s in self.shapes[1:])) / 2

    def with_targets(self, most: int) -> "MicroBatch":
        shapes = []
        for shape in self.shapes:
            shapes.append(replace(shape, targets=min(shape.targets, most)))
            most -= shapes[-1].targets
        return replace(self, shapes=tuple(shapes))

    def blank_examples(self) -> list[Example]:
        return [shape.blank_example() for shape in self.shapes]


Steps = list[list[ExampleSize]]


@dataclass(frozen=True)
class StepWork:
    """The means over some steps."""

    tokens: float
    targets: float
    attended_pairs: float
    micro_batches: float
    passes: float
    """How often the step goes through the layers. With streaming, several micro-batches go together."""
    divided_tokens: float
    """Those of tied examples that no micro-batch holds together, which take one more forward pass."""


def steps_of(
    examples: Sequence[Example], schedule: Schedule, drawn: Callable[[list[int]], list[Example]] | None = None
) -> Steps:
    """The shapes of a short run's steps, or of a long run's first ones and its longest examples.

    `drawn` gives a step's examples from its indices, where those do not count single examples.
    """
    size = schedule.options.batch_size
    if isinstance(examples, Samples):
        return _steps_of_samples(examples, schedule.indices(1)[0], schedule.total * size, size)
    arrange = with_shared_prefixes if schedule.options.shares_prefixes else list
    drawn = drawn or (lambda indices: [examples[index] for index in indices])
    walked = min(schedule.total, max(_MOST_EXAMPLES_WALKED // max(size, len(drawn(schedule.indices(1)))), 1))
    in_steps = (drawn(schedule.indices(step)) for step in range(1, walked + 1))
    steps = [list(map(ExampleSize.of, arrange(step))) for step in in_steps]
    if walked < schedule.total:
        longest = [ExampleSize.of(example) for example in longest_examples(examples, len(steps[0]))]
        steps += [longest, longest[::-1]]
    return steps


def steps_of_scoring(examples: Sequence[Example]) -> Steps:
    if isinstance(examples, Samples):
        return _steps_of_samples(examples, 0, len(examples), len(examples))
    steps = [[ExampleSize.of(examples[index]) for index in range(min(len(examples), _MOST_EXAMPLES_WALKED))]]
    return [*steps, [ExampleSize.of(longest_examples(examples, 1)[0])]] if examples else []


def assumed_steps(max_length: int, batch_size: int, bidirectional: bool, in_pairs: bool = False) -> Steps:
    """The worst step without data: full-length examples with the most targets."""
    shape = (
        ExampleSize(max_length, max(max_length // 2, 1), max_length // 2)
        if bidirectional
        else ExampleSize(max_length, max_length)
    )
    return [([shape, replace(shape, tied=True)] if in_pairs else [shape]) * batch_size]


def heaviest(steps: Steps, budget: int, weight: Callable[[MicroBatch], float]) -> MicroBatch:
    return max(_micro_batches(steps, budget), key=weight)


def passes(step: list[ExampleSize], budget: int, most_tokens: int | None) -> Iterator[list[MicroBatch]]:
    """Group a step's micro-batches as the engine does, for one fetch of streamed weights."""
    together: list[MicroBatch] = []
    tokens = 0
    for batch in _micro_batches([step], budget):
        if together and most_tokens and tokens + batch.tokens > most_tokens:
            yield together
            together, tokens = [], 0
        together.append(batch)
        tokens += batch.tokens
    if together:
        yield together


def fullest_pass(steps: Steps, budget: int, most_tokens: int | None) -> tuple[int, int]:
    """The most tokens in a pass, and the most targets."""
    sizes = [
        (sum(batch.tokens for batch in each), sum(batch.targets for batch in each))
        for step in steps
        for each in passes(step, budget, most_tokens)
    ]
    return max(tokens for tokens, _ in sizes), max(targets for _, targets in sizes)


def mean_work(steps: Steps, budget: int, most_tokens: int | None) -> StepWork:
    steps = steps[:_STEPS_AVERAGED]
    grouped = [each for step in steps for each in passes(step, budget, most_tokens)]
    batches = [batch for each in grouped for batch in each]
    pairs = sum(batch.attended_pairs for batch in batches)
    totals = sum(b.tokens for b in batches), sum(b.targets for b in batches), pairs, len(batches), len(grouped)
    divided = sum(computed_tokens(divided_ties(step, budget)) for step in steps)
    return StepWork(*(total / max(len(steps), 1) for total in (*totals, divided)))


def longest(steps: Steps) -> ExampleSize:
    return max((shape for step in steps for shape in step), key=len)


def longest_examples(examples: Sequence[Example], count: int) -> list[Example]:
    return (
        examples.longest(count) if isinstance(examples, Examples) else sorted(examples, key=len, reverse=True)[:count]
    )


def _steps_of_samples(samples: Samples, first: int, count: int, batch_size: int) -> Steps:
    """Two worst steps: one long document is worst for attention, and many short ones for P-tuning."""
    tokens = samples.most_tokens
    walked = min(count, _MOST_SAMPLES_WALKED, _MOST_SAMPLE_TOKENS_WALKED // tokens + 1)
    shapes = [ExampleSize.of(samples[index]) for index in range(first, first + walked) if samples.has(index)]
    # Just past the middle, a bidirectional part makes its child need the largest mask.
    bidirectional = tokens // 2 + 1 if any(shape.bidirectional for shape in shapes) else 0
    whole = ExampleSize(tokens, max(tokens - bool(bidirectional), 1), min(bidirectional, tokens - 1), shapes[0].origin)
    # No micro-batch is larger than this, so more copies would tell nothing.
    copies = min(batch_size, _MOST_SAMPLE_TOKENS_WALKED // tokens + 2)
    return [[whole] * copies, [max(shapes, key=lambda shape: shape.segments)] * copies]


def _micro_batches(steps: Steps, budget: int) -> Iterator[MicroBatch]:
    for step in steps:
        for number, pack in enumerate(micro_batches(step, budget)):
            yield MicroBatch(tuple(pack), number > 0)
