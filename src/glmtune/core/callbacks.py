"""The public interface of `train(callbacks=...)`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Event:
    """What a callback's hook is told."""

    step: int
    """The steps done so far, counted from the run's start, also after resuming."""
    total_steps: int
    metrics: dict[str, Any] = field(default_factory=dict)
    """The new line of `metrics.jsonl`, or in `on_end` the summary. Empty in `on_save`."""
    path: Path | None = None
    """The saved folder, in `on_save` and `on_end`."""
    asks_to_stop: bool = field(default=False, init=False, repr=False)

    def stop(self) -> None:
        """End training before the next step, with a checkpoint and `final/`. It counts only inside the hook."""
        self.asks_to_stop = True


class Callback:
    """The hooks that `train` calls. Subclassing is optional: any object with some of them will do.

    If a hook raises, training saves a checkpoint, and `train` then raises that exception.
    """

    def on_step(self, event: Event) -> None:
        """Called after each optimizer step, with `loss`, `learning_rate` and more in `event.metrics`."""

    def on_evaluate(self, event: Event) -> None:
        """Called after each evaluation, with `eval_loss` in `event.metrics`."""

    def on_save(self, event: Event) -> None:
        """Called when `event.path` is complete: a checkpoint, `best/` or `final/`."""

    def on_end(self, event: Event) -> None:
        """Called last, with the summary that `train` is about to return."""
