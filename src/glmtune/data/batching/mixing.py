"""Interleave sources by weight, with random access."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate


class Mix:
    """A mix in which any run of examples has each source's share, within a few."""

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]  # 0.1 is a tenth, not the nearest float.
        self.shares = [weight / sum(exact) for weight in exact]
        scale = math.lcm(*(share.denominator for share in self.shares))
        self._totals = [0, *accumulate(int(share * scale) for share in self.shares)]

    def length_for(self, sizes: Sequence[int], until: str = "first") -> int:
        """Return the length of an epoch that uses up the first source, any source or all sources."""
        lengths = [math.ceil(size / share) for size, share in zip(sizes, self.shares, strict=True)]
        return {"first": lengths[0], "any": min(lengths), "all": max(lengths)}[until]

    def locate(self, index: int) -> tuple[int, int]:
        """Return an example's source, and how many that source gave before."""
        low, high, totals = 0, len(self.shares), self._totals
        while high - low > 1:
            middle = (low + high) // 2
            part, whole = totals[middle] - totals[low], totals[high] - totals[low]
            before, after = (-(-count * part // whole) for count in (index, index + 1))
            low, high, index = (low, middle, before) if after > before else (middle, high, index - before)
        return low, index
