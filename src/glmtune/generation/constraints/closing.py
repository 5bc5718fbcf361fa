"""Find a short way to finish a reply, so that it is still valid when its tokens run out."""

import string
from collections import Counter
from collections.abc import Sequence

from glmtune.generation.constraints.matcher import Matcher
from glmtune.generation.vocabulary import BYTES

_LONGEST = 4096
_CLOSERS = b'}])",'
_NOT_IN_JSON = 1
"""A byte that free text may hold, and a JSON string may not."""
_ONLY_IN_STRINGS = 0xE4
"""The first byte of a Chinese character."""
_MANY_BYTES = 100


def _ranks(*groups: str) -> dict[int, int]:
    return {ord(symbol): rank for rank, symbol in enumerate(dict.fromkeys("".join(groups)))}


_TO_BEGIN = _ranks(string.digits, "n", string.ascii_letters, string.punctuation)
_TO_MOVE_ON = _ranks("@.:-/", string.punctuation, string.digits, string.ascii_letters)


def find_closing(state: Matcher, exits: Sequence[str]) -> str | None:
    """Return symbols that take a matcher of symbols to its grammar's end, or None if none are found.

    The search is greedy: it closes whatever is open, and gives each value that is still owed its simplest form.
    """
    matcher, closing = state.deep_copy(), list[int]()
    taken = Counter[tuple[bytes, int]]()
    seen = set[bytes]()
    while not matcher.is_accepting():
        step = matcher.compute_ff_tokens()
        if not step:
            mask = matcher.compute_logit_bias()
            if matcher.is_error() or not any(mask):
                return None
            step = (mask[_NOT_IN_JSON] and _exit(matcher, exits)) or [_next_symbol(matcher, mask, mask in seen, taken)]
            seen.add(mask)
        closing += step
        if not matcher.consume_tokens(step) or len(closing) > _LONGEST:
            return None
    return "".join(map(chr, closing))


def _exit(matcher: Matcher, exits: Sequence[str]) -> list[int]:
    """Return the marker that ends the free text that the matcher is in."""
    for marker in ([*map(ord, each)] for each in exits):
        if matcher.validate_tokens([*marker, _NOT_IN_JSON]) == len(marker):
            return marker
    return []


def _next_symbol(matcher: Matcher, mask: bytes, is_repeated: bool, taken: Counter[tuple[bytes, int]]) -> int:
    allowed = [symbol for symbol, is_allowed in enumerate(mask) if is_allowed]
    in_string = sum(symbol < BYTES for symbol in allowed) > _MANY_BYTES
    if in_string:  # Brackets are text here.
        quotes = [quote for quote in b"\"'" if matcher.validate_tokens([quote, _ONLY_IN_STRINGS]) == 1]
        return next(symbol for symbol in (*quotes, ord("x"), *allowed) if mask[symbol])
    if closer := next((symbol for symbol in _CLOSERS if mask[symbol]), None):
        return closer
    # Within a pattern such as [a-z]+@[a-z]+, the same choice each time would never end.
    ranks = _TO_MOVE_ON if is_repeated else _TO_BEGIN
    symbol = min(allowed, key=lambda each: (chr(each).isspace(), taken[mask, each], ranks.get(each, len(ranks))))
    taken[mask, symbol] += 1
    return symbol
