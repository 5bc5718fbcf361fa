"""Dynamic loss scaling, which keeps float16 gradients from vanishing."""

from dataclasses import dataclass

_GROWTH_INTERVAL = 500
_LARGEST = 2.0**24


@dataclass
class LossScale:
    """Unlike torch's GradScaler this never skips a step: the engine computes it again at a lower scale."""

    value: float = 2.0**16
    steady_steps: int = 0

    def lower(self) -> bool:
        """False when overflow can no longer be blamed on the scale."""
        if self.value <= 1:
            return False
        self.value, self.steady_steps = self.value / 2, 0
        return True

    def step_succeeded(self) -> None:
        self.steady_steps += 1
        if self.steady_steps >= _GROWTH_INTERVAL:
            self.value, self.steady_steps = min(2 * self.value, _LARGEST), 0
