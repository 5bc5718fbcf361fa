"""The hooks through which the training loop reports a run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from glmtune.core.expert_load import ExpertLoad


class Callback:
    """Observes a run. A callback must not change the run or make it fail; this base class does nothing."""

    @contextmanager
    def train_context(self, step: int, rows: Sequence[dict[str, Any]]) -> Iterator[None]:
        """Wrap a run that starts after `step`, with `rows` already in its metrics log."""
        yield

    def on_expert_load(self, load: ExpertLoad) -> None:
        """Called with a mixture's totals: on resuming, and after each step, before its row."""

    def on_log(self, row: dict[str, Any], peak_bytes: int) -> None:
        """Called with each new row of the metrics log."""

    def on_step_end(self, step: int, is_last: bool) -> None:
        """Called on every rank before training, after each step, and with `is_last` once the result is saved.

        Only this hook may use the model. Its time does not count as training time.
        """

    def on_train_end(self, summary: dict[str, Any]) -> None:
        """Called once the final weights are saved."""
