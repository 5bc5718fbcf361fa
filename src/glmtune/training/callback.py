"""What the loop tells whoever observes a run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any


class Callback:
    """This base class observes nothing. No watcher may change the run, or end it by failing."""

    @contextmanager
    def watching(self, step: int, rows: Sequence[dict[str, Any]]) -> Iterator[None]:
        """Around the run, which starts after `step` with these rows in its log."""
        yield

    def logged(self, row: dict[str, Any], peak_bytes: int) -> None:
        """A new row of the log."""

    def sample_if_due(self, step: int, is_last: bool) -> None:
        """The one moment to use the model: every process calls it, and its time is not training's."""

    def finished(self, summary: dict[str, Any]) -> None:
        """The result is saved."""
