"""Find a short way to finish a reply, so that it is still valid when its tokens run out."""

import string
from collections import Counter
from collections.abc import Sequence

from glmtune.generation.constraints.matcher import Matcher
from glmtune.generation.vocabulary import BYTES

_LONGEST, _MOST_CHOICES_IN_A_VALUE = 4096, 256
_CLOSERS = b'}])",'
_ENDLESS = 64
_AFTER_A_VALUE = {False: b'"', True: b'"}],\n<)'}
"""What can follow a value's last symbol, by whether that is a digit."""
_NOT_IN_JSON = 1
"""A byte that free text may hold, and a JSON string may not."""
_ONLY_IN_STRINGS = 0xE4
"""The first byte of a Chinese character."""
_MANY_BYTES = 100


def _ranks(*groups: str) -> dict[int, int]:
    return {ord(symbol): rank for rank, symbol in enumerate(dict.fromkeys("".join(groups)))}


_TO_BEGIN = _ranks(string.digits, "n", string.ascii_letters, string.punctuation)
_TO_MOVE_ON = _ranks("@.:-/", string.punctuation, string.digits, string.ascii_letters)


def find_closing(matcher: Matcher, exits: Sequence[str]) -> str | None:
    """Advance a matcher of symbols to its grammar's end. Return those symbols, or None if no way is found.

    The search is greedy: it closes whatever is open, and gives each value that is still owed its simplest form.
    """
    closing: list[int] = []
    taken = Counter[tuple[bytes, int]]()
    seen, choices = set[bytes](), 0
    while not matcher.is_accepting():
        step = matcher.compute_ff_tokens()
        if not step:
            mask = matcher.compute_logit_bias()
            if matcher.is_error() or not any(mask):
                return None
            if mask[_NOT_IN_JSON] or not _is_in_string(mask):
                step = _exit(matcher, exits)
            step = step or [_next_symbol(matcher, mask, mask in seen, taken)]
            seen.add(mask)
            choices += 1
        closing += step
        choices *= set(step).isdisjoint(b",>")  # Either separates two values.
        if not matcher.consume_tokens(step) or len(closing) > _LONGEST or choices > _MOST_CHOICES_IN_A_VALUE:
            return None
    return "".join(map(chr, closing))


def _is_in_string(mask: bytes) -> bool:
    return BYTES - mask.count(0, 0, BYTES) > _MANY_BYTES


def _exit(matcher: Matcher, exits: Sequence[str]) -> list[int]:
    """Return the marker that ends the free text or the value that the matcher is in, if there is one."""
    for marker in ([*map(ord, each)] for each in exits):
        if matcher.validate_tokens([*marker, _NOT_IN_JSON]) == len(marker):
            return marker
    return []


def _next_symbol(matcher: Matcher, mask: bytes, is_repeated: bool, taken: Counter[tuple[bytes, int]]) -> int:
    allowed = [symbol for symbol, is_allowed in enumerate(mask) if is_allowed]
    if _is_in_string(mask):
        quotes = [quote for quote in b"\"'" if matcher.validate_tokens([quote, _ONLY_IN_STRINGS]) == 1]
        return next(symbol for symbol in (*quotes, ord("x"), *allowed) if mask[symbol])

    def closes(symbol: int, *before: int) -> bool:
        """Whether `symbol` can come and ends something. One that can be repeated without end is only text."""
        return 0 < matcher.validate_tokens([*before, *[symbol] * _ENDLESS]) - len(before) < _ENDLESS

    if closer := next((each for each in _CLOSERS if mask[each] and closes(each)), None):
        return closer

    def is_last(symbol: int) -> bool:
        ends = _AFTER_A_VALUE[chr(symbol).isdigit()] if chr(symbol).isalnum() else b""
        return any(closes(end, symbol) for end in ends)

    # Within a pattern such as [a-z]+@[a-z]+, the same choice each time would never end.
    ranks = _TO_MOVE_ON if is_repeated else _TO_BEGIN
    allowed.sort(key=lambda each: (chr(each).isspace(), taken[mask, each], ranks.get(each, len(ranks))))
    symbol = next(filter(is_last, allowed), allowed[0]) if is_repeated else allowed[0]
    taken[mask, symbol] += 1
    return symbol
