"""Start jobs in the order they were asked for, each as soon as it fits beside those that are running."""

import logging
import os
import secrets
import shutil
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import psutil

from glmtune.core.errors import InputError
from glmtune.web.jobs.job import ACTIVE, Job, Memory
from glmtune.web.jobs.request import JobRequest
from glmtune.web.runs import Run, all_runs, open_run
from glmtune.web.workspace import JOBS_FOLDER, Workspace

log = logging.getLogger(__name__)

_WITHOUT_WEIGHTS = ("inspect", "plan", "compare")
_PREVIEWS_KEPT = 40
_SECONDS_BETWEEN_LOOKS = 0.5
_IDLE_CHAT_SECONDS = 15 * 60


def fits_beside(job: Memory | None, running: Sequence[Memory | None]) -> bool:
    """Whether the predicted peaks fit together in the most memory that any of the jobs' plans found usable.

    A job whose need is unknown runs alone.
    """
    known = [each for each in (job, *running) if each and job and each.device == job.device]
    if not running or len(known) <= len(running):
        return not running
    return sum(each.peak_bytes for each in known) <= max(each.usable_bytes for each in known)


class JobQueue:
    """Within a `with` block, a thread starts the waiting jobs. All that it knows is read back from the run folders."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._previews = workspace, workspace.scratch / JOBS_FOLDER
        self.chat_key = secrets.token_urlsafe(32)
        defaults = {"GLMTUNE_CACHE": str(workspace.scratch / "cache")}
        fixed = {"PYTHONSAFEPATH": "1", "PYTHONIOENCODING": "utf-8", "GLMTUNE_API_KEY": self.chat_key}
        self._environment = defaults | dict(os.environ) | fixed
        self._active: dict[str, Job] = {}
        self._chat_used: dict[str, float] = {}
        self._children: list[subprocess.Popen[bytes]] = []
        self._lock, self._closing = threading.RLock(), threading.Event()
        self._thread = threading.Thread(target=self._keep_looking)

    def __enter__(self) -> Self:
        jobs = [job for run in all_runs(self._workspace) for job in run.jobs if job.state() in ACTIVE]
        self._active = {job.id: job for job in sorted(jobs, key=lambda job: job.record.created)}
        self._stop_chats()  # Those of a server that was killed, whose key is lost.
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._closing.set()
        self._thread.join()
        self._stop_chats()

    def submit(self, request: JobRequest, memory: Memory | None = None) -> Job:
        """Check and store a job. `memory` is a new run's plan."""
        options = request.checked(self._workspace)
        with self._lock:
            if request.command in _WITHOUT_WEIGHTS:
                self._remove_old_previews()
                job = Job.create(self._previews, request, None, self._workspace)
                self._start(job)
                return job
            if request.command == "train":
                run = self._run_to_train(request, getattr(options, "output", None))
            elif request.run:
                run = open_run(request.run, self._workspace)
            else:
                raise InputError("No run is chosen.", "Choose the run whose result to use.")
            job = Job.create(run.path / JOBS_FOLDER, request, memory or run.memory, self._workspace)
            self._active[job.id] = job
            self._workspace.forget_contents()
            self._look()
            return job

    def find(self, name: str) -> Job:
        folder = self._workspace.inside(name)
        with self._lock:  # A job that is being started has a result file, and no process yet.
            job = self._active.get(name) or (folder.parent.name == JOBS_FOLDER and Job.open(folder, self._workspace))
        if not job:
            raise InputError("That job is gone.", "Start it again.")
        return job

    def stop(self, name: str) -> None:
        with self._lock:
            self.find(name).stop()

    def stop_training(self, run: Run) -> None:
        """Stop a run, whoever started it."""
        if run.training and run.training.state() in ACTIVE:
            self.stop(run.training.id)
        elif run.process:
            with suppress(psutil.Error):
                run.process.terminate()

    def chats(self) -> list[Job]:
        """The chats' servers that are running or waiting."""
        with self._lock:
            servers = [job for job in self._active.values() if job.request.command == "serve"]
            return [job for job in servers if job.state() in ("waiting", "running")]

    def note_use(self, chat: Job) -> None:
        self._chat_used[chat.id] = time.monotonic()

    def _run_to_train(self, request: JobRequest, output: str | None) -> Run:
        if not output:
            raise InputError("--output is missing.", "Name a folder for the run.")
        run = Run(self._workspace.inside(output), self._workspace)
        if run.state in ACTIVE:
            raise InputError(f"--output {output} is being trained already.", "Choose another name for this run.")
        if run.record and not request.run and not request.options.get("overwrite"):
            raise InputError(f"--output {output} holds a run already.", "Choose another name, or resume that run.")
        return run

    def _keep_looking(self) -> None:
        while not self._closing.wait(_SECONDS_BETWEEN_LOOKS):
            try:
                with self._lock:
                    self._look()
            except OSError as error:  # A full disk, or a folder that was deleted just now.
                log.warning("A waiting job could not be started: %s", error)

    def _look(self) -> None:
        self._children = [child for child in self._children if child.poll() is None]
        states = {job: job.state() for job in self._active.values()}
        self._active = {job.id: job for job, state in states.items() if state in ACTIVE}
        running = [job for job, state in states.items() if state in ("running", "stopping")]
        chats = [job for job in running if job.request.command == "serve" and states[job] == "running"]
        for chat in chats:
            if time.monotonic() - self._chat_used.setdefault(chat.id, time.monotonic()) > _IDLE_CHAT_SECONDS:
                chat.stop()
        for job in (job for job, state in states.items() if state == "waiting"):
            others = [other for other in running if not _is_same_chat(job, other)]
            elsewhere = self._started_elsewhere(running)
            if not fits_beside(job.record.memory, [other.record.memory for other in others] + elsewhere):
                rest = [other.record.memory for other in others if other not in chats] + elsewhere
                for chat in chats if fits_beside(job.record.memory, rest) else ():
                    if chat in others:  # A chat never ends by itself, so it gives way.
                        chat.stop()
                break
            self._start(job)
            running.append(job)

    def _started_elsewhere(self, running: Sequence[Job]) -> list[Memory | None]:
        """The memory of the runs that a terminal is training."""
        own = {job.folder.parent.parent for job in running if job.request.command == "train"}
        return [run.memory for run in all_runs(self._workspace) if run.path not in own and run.process]

    def _start(self, job: Job) -> None:
        if child := job.start(self._environment):
            self._children.append(child)

    def _stop_chats(self) -> None:
        for job in self.chats():
            job.stop()

    def _remove_old_previews(self) -> None:
        for folder in sorted(self._workspace.inside(self._previews).glob("*"))[:-_PREVIEWS_KEPT]:
            shutil.rmtree(folder, ignore_errors=True)


def _is_same_chat(first: Job, second: Job) -> bool:
    """Whether they are a chat's two servers. Neither waits for the other, and `serve` refuses what does not fit."""
    return first.request.command == second.request.command == "serve" and first.request.run == second.request.run
