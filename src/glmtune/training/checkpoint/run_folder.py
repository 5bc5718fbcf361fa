"""A run's folder: its lock, record, metrics, checkpoints and results."""

import json
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from glmtune.core.config.recipe import checksum_comment, recipe_has_changed
from glmtune.core.config.resolve import read_config
from glmtune.core.errors import InputError, first_few, first_line
from glmtune.core.storage.checksums import check_checkpoint, check_file, check_result
from glmtune.core.storage.files import json_text, read_json_object, read_text, write_atomically
from glmtune.core.storage.locks import explaining_lock_failures
from glmtune.core.storage.manifest import MANIFEST, Manifest
from glmtune.core.storage.migration import RUN_FORMAT
from glmtune.core.storage.run_results import LOCK_FILE, STATUS_FILE
from glmtune.training.checkpoint import saved_folders
from glmtune.training.checkpoint.mirrored_file import MirroredFile

log = logging.getLogger(__name__)

_HEADER = "# The record of a glmtune run. `glmtune train` accepts it as a config.\n"
_CHECKPOINT = re.compile(r"step-(\d+)")
_BEST_FILE = "best.json"
EVENTS_SUFFIX = ".glmtune"
"""Marks the TensorBoard files that glmtune wrote."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.final = path / "final"
        self.best = path / "best"
        self.checkpoints = path / "checkpoints"
        self.data_report = path / "data-report.txt"
        self.report = path / "report.html"
        self.samples = path / "samples.json"
        self.reference = path / "reference-logprobs.npz"
        self.status = path / STATUS_FILE
        self.tensorboard = path / "tensorboard"
        self._record = path / "run.yaml"
        self._metrics = path / "metrics.jsonl"
        self._summary = path / "summary.json"
        self._metrics_file, self._summary_file = MirroredFile(self._metrics), MirroredFile(self._summary)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder. The operating system frees the lock if the process dies."""
        lock_file, is_new = self.path / LOCK_FILE, not self.path.exists()
        lock = FileLock(lock_file)
        with explaining_lock_failures(self.path, "training into"):
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        try:
            self._check_no_user_files()
            yield
        finally:
            if is_new and not self._record.exists():  # A refused job leaves nothing behind.
                with suppress(OSError):
                    lock_file.unlink()
                    self.path.rmdir()
            lock.release()

    @property
    def is_locked(self) -> bool:
        """Whether a process is training into the folder."""
        try:
            if (self.path / LOCK_FILE).exists():
                with FileLock(self.path / LOCK_FILE, timeout=0):
                    pass
        except OSError as error:  # Someone else's folder may not be writable.
            return isinstance(error, Timeout)
        return False

    def repair_logs(self) -> None:
        """Restore damaged metrics, which decide the best weights and early stopping."""
        if self._record.exists():
            self._metrics_file.repair()
            if self._summary.exists():
                self._summary_file.repair()

    def read_record(self) -> dict[str, Any] | None:
        """Read run.yaml, or None if no run has taken a step here."""
        if not self._record.exists() or not (self.metric_rows() or self.final.exists() or self._checkpoint_steps()):
            return None
        return RUN_FORMAT.migrate(read_config(self._record)[0], self._record)  # Refuses one without a version.

    def check_record_is_as_written(self, stored: dict[str, Any]) -> None:
        """Check the recipe's checksum, the only guard when run.yaml is also the config."""
        if recipe_has_changed(read_text(self._record), stored):
            raise InputError(
                f"{self._record} is damaged or edited: its recipe is not the one that the run began with.",
                "Restore it to resume, choose another --output, or pass --overwrite to start again.",
            )

    def read_summary(self) -> dict[str, Any] | None:
        """Read summary.json, or None if the run has not finished."""
        return read_json_object(self._summary) if self._summary.exists() else None

    def has_finished(self, summary: dict[str, Any], stored: dict[str, Any], wanted: dict[str, Any]) -> bool:
        """Whether the run `stored` has done all that `wanted` asks. Logs it if so."""
        if damage := _damage(check_result, self.final):
            log.warning("%s So %s is made again from a checkpoint.", damage, self.final)
            return False
        steps, total = summary.get("steps", 0), wanted["total_steps"]
        if steps == total:
            log.info("%s has already finished. Raise --max-steps or --epochs to go on.", self.path)
            return True
        same_rule = all(stored.get(name) == wanted[name] for name in ("patience", "eval_data"))
        if summary.get("stopped_early") and not summary.get("stopped_by_callback") and same_rule and steps < total:
            log.info("%s has already stopped early, after step %d. Raise --patience to go on.", self.path, steps)
            return True
        return False

    def latest_checkpoint(self) -> Path | None:
        for step in reversed(self._checkpoint_steps()):
            folder = self._checkpoint(step)
            if not (damage := _damage(check_checkpoint, folder)):
                return folder
            log.warning("%s is incomplete or damaged, so it is not used. %s", folder, damage)
        return None

    def warn_if_best_is_damaged(self) -> None:
        if (self.best / _BEST_FILE).exists() and (damage := _damage(check_result, self.best)):
            log.warning("%s So %s cannot be used, until a lower evaluation loss replaces it.", damage, self.best)

    def begin(self, record: dict[str, Any], step: int, data_report: list[str]) -> None:
        """Roll the folder back to just after `step`; 0 starts again."""
        for parent in (self.path, self.checkpoints):
            saved_folders.remove_scratch(parent)
        self._summary_file.remove()
        # Before the record changes, or a crash could leave one recipe's checkpoints under another's name.
        for later in reversed([number for number in self._checkpoint_steps() if number > step]):
            saved_folders.remove(self._checkpoint(later))
        if step == 0:
            saved_folders.remove(self.final)
            saved_folders.remove(self.best)
            self._metrics_file.remove()
            for path in (self.report, self.samples, *self.tensorboard.glob(f"*{EVENTS_SUFFIX}")):
                path.unlink(missing_ok=True)
        text = yaml.safe_dump(record, sort_keys=False, allow_unicode=True)
        write_atomically(self._record, _HEADER + text + checksum_comment(yaml.safe_load(text)))
        kept = [row for row in self.metric_rows() if row["step"] <= step]
        self._metrics_file.write("".join(json.dumps(row) + "\n" for row in kept))
        self.data_report.unlink(missing_ok=True)
        if data_report:
            write_atomically(self.data_report, "".join(line + "\n" for line in data_report))

    def log_metrics(self, row: dict[str, Any]) -> None:
        self._metrics_file.append(json.dumps(row) + "\n")

    def metric_rows(self) -> list[dict[str, Any]]:
        rows = []
        for line in self._metrics.read_bytes().splitlines() if self._metrics.exists() else []:
            with suppress(ValueError):  # A crash may have torn the last line.
                rows.append(json.loads(line))
        return [row for row in rows if isinstance(row, dict) and isinstance(row.get("step"), int)]

    def last_metric(self, name: str) -> dict[str, Any]:
        """The last row with this metric, or an empty one."""
        return next((row for row in reversed(self.metric_rows()) if name in row), {})

    def save_checkpoint(self, step: int, manifest: Manifest, write: Callable[[Path], None]) -> Path:
        self._metrics_file.sync()  # A checkpoint must never be ahead of the log.
        saved_folders.publish(self._checkpoint(step), manifest, write)
        return self._checkpoint(step)

    def save_best(self, step: int, loss: float, manifest: Manifest, save_weights: Callable[[Path], None]) -> None:
        def write(folder: Path) -> None:
            save_weights(folder)
            (folder / _BEST_FILE).write_text(json_text({"step": step, "eval_loss": loss}), encoding="utf-8")

        if (self.best / MANIFEST).exists() and not (self.best / _BEST_FILE).exists():  # The user copied it there.
            aside = self.best.rename(self.best.with_name(f"best-before-step-{step}"))
            log.warning("%s held weights that training did not put there. They are now in %s.", self.best, aside)
        saved_folders.publish(self.best, manifest, write)

    def read_best(self) -> dict[str, Any]:
        """The step and the evaluation loss of the weights in `best`. Empty if there are none, or they are damaged."""
        with suppress(InputError):
            check_result(self.best)
            check_file(self.best, _BEST_FILE)
            return read_json_object(self.best / _BEST_FILE)
        return {}

    def remove_old_checkpoints(self, step: int, keep: int) -> None:
        earlier = [number for number in self._checkpoint_steps() if number <= step]
        for old in earlier[:-keep] if keep else []:
            saved_folders.remove(self._checkpoint(old))

    def finish(self, summary: dict[str, Any]) -> None:
        self._metrics_file.sync()
        self._summary_file.write(json_text(summary))

    def _checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:06}"

    def _checkpoint_steps(self) -> list[int]:
        matches = (_CHECKPOINT.fullmatch(path.name) for path in self.checkpoints.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def _check_no_user_files(self) -> None:
        text = self._record.read_text(encoding="utf-8", errors="replace") if self._record.is_file() else ""
        if text.startswith(_HEADER) or re.search(r"^format_version:", text, re.MULTILINE):
            return
        ours = [self._record, self._metrics, self._summary, self.data_report, self.final]
        ours += [self.best, self.report, self.samples]
        ours += map(self._checkpoint, self._checkpoint_steps())
        if taken := [path.relative_to(self.path) for path in ours if path.exists()]:
            raise InputError(
                f"{self.path} is not a glmtune run, and has {first_few(taken)}, which training would replace.",
                "Move that away, or choose another --output.",
            )


def _damage(check: Callable[[Path], None], folder: Path) -> str | None:
    """What `check` finds wrong with a saved folder."""
    try:
        check(folder)
    except InputError as error:
        return first_line(error)
    return None
