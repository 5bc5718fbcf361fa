"""Read a run's state, curves and results from its folder, whether the page or a terminal started it."""

import shutil
from collections import defaultdict
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
from pydantic import ValidationError

from glmtune.core.config.options import TrainOptions
from glmtune.core.config.resolve import read_config
from glmtune.core.errors import InputError
from glmtune.core.storage.manifest import MANIFEST, read_manifest
from glmtune.core.storage.run_results import LOCK_FILE, STATUS_FILE, last_checkpoint, option_that_loads
from glmtune.web.jobs.confinement import confine
from glmtune.web.jobs.job import ACTIVE, Job, Memory, State, holder_of, json_object, parsed_object, tail_lines
from glmtune.web.jobs.request import JobRequest, NeedsConsent
from glmtune.web.workspace import JOBS_FOLDER, Workspace

_MAX_POINTS = 400
_STEPS_TIMED = 20
_RECORD, _METRICS = "run.yaml", "metrics.jsonl"


class Run:
    """A reading of a run's folder at one moment."""

    def __init__(self, path: Path, workspace: Workspace) -> None:
        self.path, self._workspace, self.name = path, workspace, workspace.name_of(path)

    @cached_property
    def jobs(self) -> list[Job]:
        """The jobs that the page has started for it, the oldest first."""
        folders = sorted((self.path / JOBS_FOLDER).glob("*")) if self._workspace.holds(self.path / JOBS_FOLDER) else []
        return [job for folder in folders if (job := Job.open(folder, self._workspace))]

    @cached_property
    def training(self) -> Job | None:
        """The page's last training job, unless a terminal has trained here since."""
        job = next((job for job in reversed(self.jobs) if job.request.command == "train"), None)
        if job and job.state() not in ACTIVE:
            ended = max(_modified(path) for path in job.folder.iterdir())
            return job if ended >= _modified(self._file(_RECORD)) or job.record.pid == self._status.get("pid") else None
        return job

    @cached_property
    def record(self) -> dict[str, Any]:
        """`run.yaml`. Empty until training has begun, or if it cannot be read."""
        path = self._file(_RECORD)
        return _read_record(path, _modified(path))

    @cached_property
    def process(self) -> psutil.Process | None:
        """The process that is training here, once it has loaded the model."""
        is_running = self._status.get("state") == "running"
        return holder_of(self.path / LOCK_FILE, self._status.get("pid")) if is_running else None

    @cached_property
    def state(self) -> State:
        own = self.training.state() if self.training else None
        if own in ACTIVE:
            return own
        if self.process:
            return "running"
        if self._file("summary.json").is_file():
            return "finished"
        states: dict[str, State] = {"running": "killed", "failed": "failed"}
        recorded = states.get(str(self._status.get("state")), "stopped")
        # A job that a shutdown has stopped prints an error, although it has saved.
        is_recorded = own == "failed" and self.training and self.training.record.pid == self._status.get("pid")
        return recorded if not own or own == "finished" or (is_recorded and recorded == "stopped") else own

    @property
    def memory(self) -> Memory | None:
        """What its training needs, which also stands for the jobs that use its result."""
        planned = [job.record.memory for job in self.jobs if job.request.command == "train" and job.record.memory]
        predicted = {"device": self.record.get("device"), "peak_bytes": self._status.get("predicted_peak_bytes")}
        with suppress(ValidationError):
            return Memory.model_validate(predicted | {"usable_bytes": planned[-1].usable_bytes if planned else 0})
        return planned[-1] if planned else None

    def resuming(self, allows_code: bool) -> JobRequest:
        """The job that goes on from the last checkpoint, or tries again what never began."""
        if self.record:
            return JobRequest(command="train", run=self.name, options={"output": self.name}, allows_code=allows_code)
        if not self.training:
            raise InputError(f"{self.name} has no {_RECORD} that can be read.", "Start a new run.")
        options = self.training.request.options | {"output": self.name}
        if (code := confine(TrainOptions, options, self._workspace)) and not allows_code:
            raise NeedsConsent(self.name, code)
        return JobRequest(command="train", options=options)

    def discard(self) -> None:
        """Remove a run that never began, which is only its jobs' records."""
        if self._file(_RECORD).exists() or self.state in ACTIVE:
            raise InputError(f"{self.name} has begun, so the page does not remove it.", "Delete its folder yourself.")
        shutil.rmtree(self._workspace.inside(self.path / JOBS_FOLDER), ignore_errors=True)
        with suppress(OSError):
            (self.path / LOCK_FILE).unlink(missing_ok=True)
            self.path.rmdir()

    def overview(self) -> dict[str, Any]:
        rows = [row for row in map(parsed_object, tail_lines(self._file(_METRICS))) if isinstance(row.get("step"), int)]
        summary, settings = json_object(self._file("summary.json")), self._settings
        step, total = rows[-1]["step"] if rows else 0, self.record.get("total_steps")
        total = total if isinstance(total, int) else None
        seconds = [row["seconds"] for row in rows if isinstance(row.get("seconds"), float)][-_STEPS_TIMED:]
        last = {name: value for row in rows for name, value in row.items()} | summary
        return {
            "name": self.name,
            "state": self.state,
            "has_begun": bool(self.record),
            "holds_out": any(self.record.get(name) for name in ("eval_data", "eval_fraction", "eval_size")),
            "is_training": bool(self.process),
            **{name: str(settings.get(name) or "") or None for name in ("model", "task", "method")},
            "step": step,
            "total_steps": total,
            "seconds_left": fmean(seconds) * (total - step) if self.process and seconds and total else None,
            **{name: last.get(name) for name in ("loss", "eval_loss", "reward", "eval_reward", "train_seconds")},
            **{name: (summary or self._status).get(name) for name in ("peak_bytes", "predicted_peak_bytes")},
            "created": self.jobs[0].record.created if self.jobs else _modified(self._file(_RECORD)) / 1e9,
            "results": self._results(),
        }

    def details(self) -> dict[str, Any]:
        metrics, own = self._file(_METRICS), self.training.as_json() if self.training else None
        typed = [job.request for job in self.jobs if job.request.command == "train" and not job.request.run]
        error = self._status.get("error")
        refusals = own["refusals"] if own else [{"option": None, "message": error}] if error else []
        return self.overview() | {
            "curves": _curves(metrics, _modified(metrics)),
            "samples": json_object(self._file("samples.json")),
            "expects_samples": bool(self.record.get("sample_replies")),
            "groups": self._status.get("groups", []),
            "findings": self._status.get("findings", []),
            "refusals": refusals if self.state == "failed" else [],
            "training": own,
            "options": typed[-1].options if typed else None,
            "has_report": self._file("report.html").is_file(),
        }

    def _results(self) -> list[dict[str, Any]]:
        """The weights that can be tried, each with the option that loads it."""
        results = []
        for folder in filter(None, (self.path / "final", self.path / "best", last_checkpoint(self.path))):
            with suppress(InputError):
                if self._workspace.holds(folder / MANIFEST) and (manifest := read_manifest(folder)):
                    path, option = self._workspace.name_of(folder), option_that_loads(folder)
                    results.append({"name": folder.name, "path": path, "option": option, "labels": manifest.labels})
        return results

    @cached_property
    def _status(self) -> dict[str, Any]:
        return json_object(self._file(STATUS_FILE))

    @property
    def _settings(self) -> dict[str, Any]:
        return self.record or (self.training.request.options if self.training else {})

    def _file(self, name: str) -> Path:
        """One of its files. A link that leads out of the working folder counts as missing."""
        return self.path / name if self._workspace.holds(self.path / name) else self._workspace.scratch / "missing"


def all_runs(workspace: Workspace) -> list[Run]:
    return [Run(path, workspace) for path in workspace.contents().runs]


def open_run(name: str, workspace: Workspace) -> Run:
    path = workspace.inside(name)
    if not any((path / each).exists() for each in (_RECORD, JOBS_FOLDER)):
        raise InputError(f"There is no run in {name}.", "It may have been moved or deleted.")
    return Run(path, workspace)


def _modified(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_mtime_ns
    return 0


@lru_cache(maxsize=1024)
def _read_record(path: Path, modified: int) -> dict[str, Any]:
    with suppress(InputError):
        return read_config(path)[0]
    return {}


@lru_cache(maxsize=16)
def _curves(path: Path, modified: int) -> dict[str, list[tuple[float, float]]]:
    """Each metric as (step, value). A long curve becomes the means of neighbouring steps."""
    curves = defaultdict(list)
    with suppress(OSError), path.open("rb") as file:
        for row in map(parsed_object, file):
            step = row.pop("step", None)
            for name, value in row.items() if isinstance(step, int) else ():
                if isinstance(value, int | float) and name != "eval_set":  # That is a hash.
                    curves[name].append((step, value))
    return {name: _thinned(points) for name, points in curves.items()}


def _thinned(points: list[tuple[Any, float]]) -> list[tuple[float, float]]:
    size = -(-len(points) // _MAX_POINTS)
    parts = (points[start : start + size] for start in range(0, len(points), size))
    return [(part[-1][0], fmean(value for _, value in part)) for part in parts]
