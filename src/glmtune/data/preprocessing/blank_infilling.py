"""Build GLM's blank-infilling examples: a bidirectional text with masks, then the masked spans."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

from glmtune.core.chat.template import Blanks
from glmtune.core.example import NO_TARGET, Example

Span = tuple[int, int]

SENTENCE_ENDS = frozenset(".?!;:。？！；…\n")
_TOKEN_SHARE, _SENTENCE_SHARE = 0.5, 0.3
_MASKED_SHARE, _LEAST_LONG_SHARE = 0.15, 0.25
_POISSON = np.cumprod(3 / np.arange(1, 40))
_SPAN_LENGTHS = _POISSON / _POISSON.sum()


def continuation(ids: NDArray[np.int32], start: int, blanks: Blanks, origin: str = "") -> Example:
    """Mask `ids[start:]` with `[gMASK]`, with no end token. The result is one token longer."""
    rest = len(ids) - start
    inputs = np.concatenate([ids[:start], [blanks.document_mask, blanks.start], ids[start:-1]], dtype=np.int32)
    targets = np.concatenate([np.full(start + 1, NO_TARGET), ids[start:]], dtype=np.int32)
    places = np.arange(start + 1 + rest, dtype=np.int32)
    positions = np.stack([np.minimum(places, start), np.maximum(places - start, 0)])
    return Example(inputs[: len(places)], targets, positions, start + 1, origin)


def long_span(tokens: int, random: RandomState) -> int:
    """Draw the length of a `[gMASK]` span."""
    least = max(int(_LEAST_LONG_SHARE * tokens), 1)
    return min(int(random.randint(least, max(tokens - 2, least) + 1)), tokens)


def with_blanks(ids: Sequence[int], spans: Sequence[Span], mask: int, blanks: Blanks, origin: str = "") -> Example:
    """Mask half-open `spans`, filled in the order given. Each adds two tokens."""
    context: list[int] = []
    mask_at, done = {}, 0
    for start, stop in sorted(spans):
        context += [*ids[done:start], mask]
        mask_at[start], done = len(context) - 1, stop
    context += ids[done:]
    inputs, targets = list(context), [NO_TARGET] * len(context)
    in_text, in_span = list(range(len(context))), [0] * len(context)
    for start, stop in spans:
        inputs += [blanks.start, *ids[start:stop]]
        targets += [*ids[start:stop], blanks.end]
        in_text += [mask_at[start]] * (stop - start + 1)
        in_span += range(1, stop - start + 2)
    table = np.array([inputs, targets, in_text, in_span], dtype=np.int32)
    return Example(table[0], table[1], table[2:], len(context), origin)


def room_for_text(max_length: int) -> int:
    """The longest document that leaves room for its spans."""
    return min(int(max_length / (1 + _MASKED_SHARE)), max_length - 2)


def infilling(
    ids: list[int],
    max_length: int,
    blanks: Blanks,
    ends_sentence: Callable[[int], bool],
    random: RandomState,
    origin: str = "",
) -> Example:
    """Mask random spans of `[CLS] text <|endoftext|>`, sparing both ends."""
    assert blanks.token_mask is not None and blanks.sentence_mask is not None
    mode, wanted, most = random.rand(), max(int(_MASKED_SHARE * len(ids)), 1), (max_length - len(ids)) // 2
    if mode < _TOKEN_SHARE:
        lengths: list[int] = []
        while sum(lengths) < wanted and len(lengths) < most:
            drawn = 1 + int(random.choice(len(_SPAN_LENGTHS), p=_SPAN_LENGTHS))
            lengths.append(min(drawn, len(ids) - 2 - sum(lengths) - len(lengths)))
        random.shuffle(lengths)
        mask, spans = blanks.token_mask, _placed(lengths, len(ids), random)
    elif mode < _TOKEN_SHARE + _SENTENCE_SHARE:
        cuts = [1, *(at + 1 for at in range(1, len(ids) - 2) if ends_sentence(ids[at])), len(ids) - 1]
        sentences = list(pairwise(cuts))
        mask, spans = blanks.sentence_mask, []
        for index in random.permutation(len(sentences))[:most]:
            if sum(stop - start for start, stop in spans) < wanted:
                spans.append(sentences[index])
    else:
        length = long_span(len(ids), random)
        if random.rand() < 0.5:
            return continuation(np.array(ids, dtype=np.int32), len(ids) - length, blanks, origin)
        mask, spans = blanks.document_mask, _placed([length], len(ids), random)
    return with_blanks(ids, [spans[index] for index in random.permutation(len(spans))], mask, blanks, origin)


def _placed(lengths: list[int], tokens: int, random: RandomState) -> list[Span]:
    """Place spans at random, at least one token apart and off both ends."""
    slack = tokens - 2 - sum(lengths) - (len(lengths) - 1)
    spans, taken = [], 1
    for length, gap in zip(lengths, sorted(random.randint(slack + 1, size=len(lengths)).tolist()), strict=True):
        spans.append((taken + gap, taken + gap + length))
        taken += length + 1
    return spans
