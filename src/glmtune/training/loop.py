"""The training loop. It names no model, method or engine."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from glmtune.core.errors import RunError, Stopped, first_few
from glmtune.core.example import Example
from glmtune.core.expert_load import ExpertLoad
from glmtune.core.storage.files import json_text, read_json_object
from glmtune.core.storage.manifest import Manifest
from glmtune.core.system.progress import Progress
from glmtune.engines.protocol import Engine, NotFinite, Poll
from glmtune.training.batch_source import BatchFailed, BatchSource
from glmtune.training.best import BestTracker
from glmtune.training.callback import Callback
from glmtune.training.checkpoint import saved_folders
from glmtune.training.checkpoint.run_folder import RunFolder
from glmtune.training.schedule import Schedule
from glmtune.training.signals import StopRequested, StopSignal
from glmtune.training.user_callbacks import Notice, Notifier, Verdict

log = logging.getLogger(__name__)

_STATE_FILE = "state.json"
_SHOWN = ("loss", "accuracy", "margin", "reward")
"""The figures that the terminal and the summary show, where the task has them."""


@dataclass
class TrainerState:
    """The loop's counters, which each checkpoint stores."""

    step: int = 0
    tokens: int = 0
    train_seconds: float = 0.0
    peak_bytes: int = 0
    shared_tokens: int = 0

    @classmethod
    def read(cls, checkpoint: Path | None) -> "TrainerState":
        return cls(**read_json_object(checkpoint / _STATE_FILE)) if checkpoint else cls()


@dataclass
class TrainingLoop:
    engine: Engine
    schedule: Schedule
    batches: BatchSource
    held_out: Sequence[Example]
    evaluate: Callable[[Poll], dict[str, float]]
    """Gives the "loss" on `held_out`, and the task's other figures."""
    folder: RunFolder
    manifest: Manifest
    save_weights: Callable[[Path], None]
    state: TrainerState
    predicted_peak_bytes: int | None = None
    callback: Callback = field(default_factory=Callback)
    expert_load: ExpertLoad = field(default_factory=ExpertLoad)
    notifier: Notifier = field(default_factory=Notifier)
    _saved_step: int = field(init=False)
    _best: BestTracker = field(init=False)

    def run(self) -> dict[str, Any]:
        """Train from `state` to the end, and return the summary."""
        self._saved_step = self.state.step
        rows = self.folder.metric_rows()
        self._best = BestTracker(self.schedule.options, self.held_out, rows)
        with StopSignal() as stop, self.callback.train_context(self.state.step, rows):
            del rows  # A long run has many.
            if self.expert_load.steps:
                self.callback.on_expert_load(self.expert_load)
            try:
                self._train(stop)
            except StopRequested:
                self._save()
                raise Stopped(
                    f"Stopped after step {self.state.step} of {self.schedule.total}, and saved.",
                    "Run the same command to go on.",
                    stop.number,
                ) from None
            except BatchFailed as error:
                self._save()
                saved = f"All up to step {self.state.step} is saved. " if self.state.step else ""
                remedy = f"{saved}Mend that, and run the same command to go on."
                raise BatchFailed(str(error), remedy) from error.__cause__
            if self.notifier.verdict is Verdict.FAILED:
                raise Stopped(f"Stopped after step {self.state.step}, and saved, because a callback raised an error.")
            return self._finish()

    def _train(self, stop: StopSignal) -> None:
        state, schedule = self.state, self.schedule
        if state.step and self.folder.last_metric("eval_loss").get("step") != state.step:
            self._evaluate_if_due(stop)  # The checkpoint is saved first, so its evaluation may be owed.
        self.callback.on_step_end(state.step, is_last=False)
        origin = self._clock() - state.train_seconds
        with Progress("step", schedule.total, state.step) as progress:
            for step in range(state.step + 1, schedule.total + 1):
                if self._best.is_out_of_patience or self.notifier.verdict:
                    break
                row = self._step(step, stop)
                if state.step == self._saved_step:
                    self._prune_checkpoints()
                state.step, state.tokens = step, state.tokens + row["tokens"]
                state.train_seconds = self._clock() - origin
                state.peak_bytes = max(state.peak_bytes, self.engine.peak_bytes())
                self._log(row)
                speed, memory = row["tokens"] / row["seconds"], state.peak_bytes / 2**30
                shown = [f"{name} {row[name]:.4f}" for name in _SHOWN if name in row]
                progress.update(step, *shown, f"{speed:.0f} tokens/s", f"memory {memory:.2f} GiB")
                self._notify("on_step", row)
                if schedule.saves(step):
                    self._save()
                self._evaluate_if_due(stop)
                paused = time.perf_counter()
                self.callback.on_step_end(step, is_last=False)
                origin += time.perf_counter() - paused
        self._save()  # After an early stop too, so that the run can go on.
        if self.notifier.verdict is Verdict.STOP and self.folder.last_metric("eval_loss").get("step") != state.step:
            self._evaluate(stop)  # The summary's loss must be that of the final weights.

    def _clock(self) -> float:
        return time.perf_counter() - self.notifier.seconds

    def _notify(self, hook: str, metrics: dict[str, Any] | None = None, path: Path | None = None) -> None:
        folder = str(path) if path else None
        self.notifier.notify(Notice(hook, self.state.step, self.schedule.total, metrics or {}, folder))

    def _step(self, step: int, stop: StopSignal) -> dict[str, Any]:
        started = time.perf_counter()
        groups = self.batches.groups(step, stop.poll)
        examples = list(chain(*groups))
        rate = self.schedule.learning_rate(step)
        try:
            result = self.engine.step(groups, rate, self.schedule.seed(step), stop.poll)
        except NotFinite as error:
            raise self._diverged(f"At step {step} the {error} is not finite", examples, error.culprits) from error
        tokens, seconds = result.tokens, time.perf_counter() - started
        self.state.shared_tokens += result.shared_tokens
        if result.expert_counts is not None:
            self.expert_load.add(result.expert_counts)
            self.callback.on_expert_load(self.expert_load)
        learnt: dict[str, Any] = {"step": step, **result.metrics, "grad_norm": result.grad_norm, "learning_rate": rate}
        return learnt | {"tokens": tokens} | self.batches.metrics() | {"seconds": seconds}

    def _evaluate_if_due(self, stop: StopSignal) -> None:
        if self.schedule.evaluates(self.state.step):
            self._evaluate(stop)

    def _evaluate(self, stop: StopSignal) -> None:
        if not self.held_out or self.notifier.verdict is Verdict.FAILED:
            return
        figures = self.evaluate(stop.poll)
        loss = figures["loss"]
        if is_best := self._best.note(loss):  # Before its row, so that after a crash both are owed.
            self.folder.save_best(self.state.step, loss, self.manifest, self.save_weights)
        logged = {f"eval_{name}": value if math.isfinite(value) else None for name, value in figures.items()}
        row = {"step": self.state.step, **logged, **self._best.tag}
        self._log(row)
        level = logging.INFO if math.isfinite(loss) else logging.WARNING
        shown = "  ".join(f"{name} {figures[name]:.4f}" for name in _SHOWN if name in figures)
        log.log(level, "step %d  evaluation %s", self.state.step, shown)
        self._notify("on_evaluate", row)
        if is_best:
            self._notify("on_save", path=self.folder.best)

    def _log(self, row: dict[str, Any]) -> None:
        self.folder.log_metrics(row)
        self.callback.on_log(row, self.state.peak_bytes)

    def _save(self) -> None:
        step = self.state.step
        if step == self._saved_step:
            return
        if not self.engine.weights_are_finite():  # It must not push out a good checkpoint.
            raise self._diverged(f"After step {step} the weights are not finite", self.batches.examples(step))

        def write(folder: Path) -> None:
            self.save_weights(folder)
            self.engine.save_state(folder)
            self.expert_load.save(folder)
            (folder / _STATE_FILE).write_text(json_text(asdict(self.state)), encoding="utf-8")

        saved = self.folder.save_checkpoint(step, self.manifest, write)
        self._saved_step = step
        self._notify("on_save", path=saved)

    def _prune_checkpoints(self) -> None:
        """Remove old checkpoints. Call it once the newest gave a finite loss: finite weights can still give NaN."""
        self.folder.remove_old_checkpoints(self._saved_step, self.schedule.options.keep_checkpoints)

    def _finish(self) -> dict[str, Any]:
        examples = self.batches.examples(self.state.step)
        if not math.isfinite(self.engine.evaluate([min(examples, key=len)], lambda: None)):
            raise self._diverged(f"After step {self.state.step} the loss is not finite", examples)
        self._prune_checkpoints()
        saved_folders.publish(self.folder.final, self.manifest, self.save_weights)
        self.callback.on_step_end(self.state.step, is_last=True)
        last = self.folder.last_metric("loss") | self.folder.last_metric("eval_loss")
        summary = {
            "steps": self.state.step,
            "tokens": self.state.tokens,
            "shared_tokens": self.state.shared_tokens,
            "train_seconds": self.state.train_seconds,
            "peak_bytes": max(self.state.peak_bytes, self.engine.peak_bytes()),
            "predicted_peak_bytes": self.predicted_peak_bytes,
            "loss": None,
            "eval_loss": None,
            **{name: value for name, value in last.items() if name.removeprefix("eval_") in _SHOWN},
            **self._best.conclude(self.folder, self.state.step, self.schedule.total),
        }
        if self.state.step < self.schedule.total and not self._best.is_out_of_patience:
            log.info("A callback stopped the run after step %d. The same call goes on.", self.state.step)
            summary |= {"stopped_early": True, "stopped_by_callback": True}
        self.callback.on_train_end(summary)
        self.folder.finish(summary)
        self._notify("on_save", path=self.folder.final)
        return summary

    def _diverged(self, what: str, examples: Sequence[Example], culprits: Sequence[Example] = ()) -> RunError:
        lines = [f"{what}. The step's records: {first_few(_origins(examples), 64)}."]
        if 0 < len(culprits) < len(examples):
            lines.append(f"It comes from {first_few(_origins(culprits), 16)}.")
        kept = f"The last good checkpoint is kept in {self.folder.checkpoints}. " if self._saved_step else ""
        remedy = "Lower --learning-rate, check those records, or change float16 for --dtype bfloat16 or float32."
        return RunError("\n".join(lines), kept + remedy)


def _origins(examples: Sequence[Example]) -> list[str]:
    return list(dict.fromkeys(example.origin for example in examples))
