"""Progress on standard error: a bar in a terminal, plain lines anywhere else."""

import sys
import time
from datetime import timedelta
from typing import Self

from rich import progress as bars
from rich.console import Console

_SECONDS_BETWEEN_LINES = 5.0


class Progress:
    hidden = False
    """Set on every rank but one."""

    def __init__(self, unit: str, total: int, done: int = 0) -> None:
        self._unit, self._total, self._done_at_start = unit, total, done
        self._started = self._last_line = time.monotonic()
        self._bar = None
        self._begun = done
        console = Console(stderr=True)
        if not self.hidden and sys.stderr.isatty() and console.is_interactive:
            columns = unit, bars.MofNCompleteColumn(), bars.BarColumn(None), "{task.description}"
            self._bar = bars.Progress(*columns, console=console, expand=True, redirect_stdout=False)
            self._task = self._bar.add_task("", total=total, completed=done)

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        if kind is None and self._done_at_start < self._begun <= self._total:
            self.update(self._total)
        if self._bar:
            self._bar.stop()

    def count(self) -> None:
        """Record that another unit of work begins. The total may be an estimate."""
        if self._done_at_start < self._begun < self._total:
            self.update(self._begun)
        self._begun = min(self._begun + 1, self._total)

    def update(self, done: int, *figures: str) -> None:
        if self.hidden:
            return
        now = time.monotonic()
        left = (now - self._started) / (done - self._done_at_start) * (self._total - done)
        text = "  ".join([*figures, f"{timedelta(seconds=round(left))} left"])
        if self._bar:
            self._bar.update(self._task, completed=done, description=text)
        elif done in (self._done_at_start + 1, self._total) or now - self._last_line >= _SECONDS_BETWEEN_LINES:
            print(f"{self._unit} {done}/{self._total}  {text}", file=sys.stderr, flush=True)
            self._last_line = now
