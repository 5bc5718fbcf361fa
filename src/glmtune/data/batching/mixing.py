"""Which source gives example n of a mix, worked out without looking at the examples before it."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate


class Mix:
    """Every stretch has each source's share, to within a few examples."""

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]  # 0.1 is a tenth, not the nearest float.
        self.shares = [weight / sum(exact) for weight in exact]
        scale = math.lcm(*(share.denominator for share in self.shares))
        self._totals = [0, *accumulate(int(share * scale) for share in self.shares)]

    def length_for(self, first: int) -> int:
        """Of an epoch, which takes `first` examples from the first source."""
        return math.ceil(first / self.shares[0])

    def locate(self, index: int) -> tuple[int, int]:
        """The source, and how many examples it has given before."""
        low, high, totals = 0, len(self.shares), self._totals
        while high - low > 1:
            middle = (low + high) // 2
            part, whole = totals[middle] - totals[low], totals[high] - totals[low]
            before, after = (-(-count * part // whole) for count in (index, index + 1))
            low, high, index = (low, middle, before) if after > before else (middle, high, index - before)
        return low, index
