"""One job: a folder with its request, its log and its result, and a process that outlives the server."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

import psutil
from pydantic import BaseModel, ValidationError

from glmtune.core.errors import InputError
from glmtune.core.storage.files import json_text, read_bytes, write_atomically
from glmtune.web.jobs.request import JobRequest
from glmtune.web.refusals import refusals_in
from glmtune.web.workspace import Workspace

State = Literal["waiting", "running", "stopping", "finished", "failed", "stopped", "killed"]
ACTIVE = ("waiting", "running", "stopping")

_RECORD, _LOG, _RESULT = "job.json", "log.txt", "result.json"
_TAIL_BYTES = 2**16
_FETCHING = "Fetching "
_PROGRESS = re.compile(r".+? (\d+)/(\d+)  .*?(?:(\d+) days?, )?(\d+):(\d\d):(\d\d) left")
# In a group of its own, a job gets neither the terminal's Ctrl-C nor its hang-up.
_DETACHED: dict[str, Any] = {"start_new_session": True}
if sys.platform == "win32":
    _DETACHED = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW}


class Memory(BaseModel):
    """What a job is predicted to need, and how much was found to be usable when it was planned."""

    device: str
    peak_bytes: int
    usable_bytes: int = 0


class JobRecord(BaseModel):
    format_version: Literal[1] = 1
    request: JobRequest
    memory: Memory | None = None
    created: float
    place: str
    """Identifies the folder, so that a waiting job in a copied or downloaded run never starts by itself."""
    pid: int | None = None
    is_stopped: bool = False


class Job:
    def __init__(self, folder: Path, record: JobRecord, workspace: Workspace) -> None:
        self.folder, self.record, self._workspace = folder, record, workspace
        self.request, self.id = record.request, workspace.name_of(folder)

    @classmethod
    def create(cls, parent: Path, request: JobRequest, memory: Memory | None, workspace: Workspace) -> Self:
        folder = workspace.inside(parent) / f"{time.time_ns()}-{request.command}"
        try:
            folder.mkdir(parents=True)
            record = JobRecord(request=request, memory=memory, created=time.time(), place=_place(folder))
            job = cls(folder, record, workspace)
            job._save()
        except OSError as error:
            raise InputError(
                f"--output {workspace.name_of(parent.parent)} cannot be written: {error.strerror}.", "Choose another."
            ) from error
        return job

    @classmethod
    def open(cls, folder: Path, workspace: Workspace) -> Self | None:
        """Return None if `folder` is not a job that this release can read."""
        if all(workspace.holds(folder / name) for name in (_RECORD, _LOG, _RESULT)):
            with suppress(InputError, ValidationError):
                return cls(folder, JobRecord.model_validate_json(read_bytes(folder / _RECORD)), workspace)
        return None

    def start(self, environment: Mapping[str, str]) -> subprocess.Popen[bytes] | None:
        """Start the process, or store why it could not be."""
        try:
            self.request.checked(self._workspace)  # Again, since the files may have changed while it waited.
            # -P keeps the working folder off the import path, so no file in it can stand in for a library.
            command = [sys.executable, "-P", "-m", "glmtune", *self.request.arguments(), "--json"]
            with (self.folder / _RESULT).open("wb") as result, (self.folder / _LOG).open("wb") as log:
                streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": result, "stderr": log}
                process = subprocess.Popen(command, cwd=self._workspace.root, env=environment, **streams, **_DETACHED)
        except Exception as error:  # Whatever it is, the job must leave the queue.
            with suppress(OSError):  # The folder is gone.
                write_atomically(self.folder / _RESULT, json_text({"error": str(error)}))
            return None
        self.record.pid = process.pid
        self._save()
        return process

    def stop(self) -> None:
        """Cancel a waiting job, or ask a running one to save and end. Asked twice, it is killed."""
        state = self.state()
        if state in ACTIVE:
            self.record.is_stopped = True
            self._save()
        if process := holder_of(self.folder / _LOG, self.record.pid):
            with suppress(psutil.Error):
                for each in [*process.children(recursive=True), process] if state == "stopping" else [process]:
                    each.kill() if state == "stopping" else each.terminate()

    def state(self) -> State:
        record = self.record
        if holder_of(self.folder / _LOG, record.pid):
            return "stopping" if record.is_stopped else "running"
        if (result := self.result()) and "error" not in result:
            return "finished"
        if record.is_stopped:
            return "stopped"
        if result:
            return "failed"
        if record.pid:
            return "killed"
        return "waiting" if record.place == _place(self.folder) else "stopped"

    def result(self) -> dict[str, Any]:
        """What the command printed under `--json`. Empty until it has ended."""
        return json_object(self.folder / _RESULT)

    def as_json(self) -> dict[str, Any]:
        state, lines = self.state(), tail_lines(self.folder / _LOG)
        result = {} if state in ACTIVE else self.result()
        error = str(result.get("error", "")) if state == "failed" else ""
        return {
            "id": self.id,
            "command": self.request.command,
            "options": self.request.options,
            "command_line": self.request.command_line(),
            "created": self.record.created,
            "state": state,
            "progress": _progress(lines[-1]) if lines and state in ACTIVE else None,
            "fetched_bytes": self._written_bytes() if lines and lines[-1].startswith(_FETCHING) else None,
            "log": lines,
            "result": result if state == "finished" else None,
            "refusals": refusals_in(error, self.request.options) if error else [],
        }

    def _written_bytes(self) -> int | None:
        """What the process has written. It stands for a download's progress, which no hub's client gives a log."""
        with suppress(psutil.Error, AttributeError):  # macOS does not count it.
            if process := holder_of(self.folder / _LOG, self.record.pid):
                counters = process.io_counters()
                return int(getattr(counters, "write_chars", counters.write_bytes))
        return None

    def _save(self) -> None:
        write_atomically(self.folder / _RECORD, self.record.model_dump_json(indent=2))


def holder_of(path: Path, pid: Any) -> psutil.Process | None:
    """The process `pid`, if it has `path` open. A number alone may since have gone to another process."""
    with suppress(psutil.Error, ValueError, OverflowError):
        process = psutil.Process(pid) if isinstance(pid, int) else None
        if process and any(Path(file.path) == path for file in process.open_files()):
            return process
    return None


def json_object(path: Path) -> dict[str, Any]:
    """Read a file that may be missing or half written, which gives an empty object."""
    with suppress(InputError):
        return parsed_object(read_bytes(path))
    return {}


def parsed_object(text: str | bytes) -> dict[str, Any]:
    """Parse a JSON object. NaN and infinity, which a browser cannot parse, become None."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text, parse_constant=lambda _: None), dict):
            return value
    return {}


def tail_lines(path: Path) -> list[str]:
    """The last lines of a file that may be missing or huge."""
    with suppress(OSError), path.open("rb") as file:
        start = file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        lines = re.split(r"[\r\n]+", file.read().decode(errors="replace"))
        return [line for line in lines[start > 0 :] if line.strip()]
    return []


def _progress(line: str) -> dict[str, int] | None:
    """Read a line that `core.system.progress` has written."""
    if not (match := _PROGRESS.fullmatch(line)):
        return None
    done, total, days, hours, minutes, seconds = (int(number or 0) for number in match.groups())
    return {"done": done, "total": total, "seconds_left": ((days * 24 + hours) * 60 + minutes) * 60 + seconds}


def _place(folder: Path) -> str:
    with suppress(OSError):
        return f"{folder}:{folder.stat().st_ino}"
    return ""
