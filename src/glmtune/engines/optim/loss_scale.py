"""Dynamic loss scaling, which keeps float16 gradients from vanishing."""

from dataclasses import dataclass

_GROWTH_INTERVAL = 500
_LARGEST = 2.0**24


@dataclass
class LossScale:
    """A dynamic loss scale. Unlike torch's GradScaler it never skips a step: the engine redoes it at a lower one."""

    value: float = 2.0**16
    steady_steps: int = 0

    def lower(self) -> bool:
        """Halve the scale. Returns False if it is 1 already, so that it cannot be the cause of the overflow."""
        if self.value <= 1:
            return False
        self.value, self.steady_steps = self.value / 2, 0
        return True

    def step_succeeded(self) -> None:
        self.steady_steps += 1
        if self.steady_steps >= _GROWTH_INTERVAL:
            self.value, self.steady_steps = min(2 * self.value, _LARGEST), 0
