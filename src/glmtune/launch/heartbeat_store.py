"""Share the ranks' heartbeats and the job's first failure through a torch store."""

import json
import os
import signal
import socket
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import psutil
from torch.distributed import Store

from glmtune.core.errors import GlmtuneError, InputError, RunError, Stopped


@dataclass(frozen=True)
class Heartbeat:
    rank: int
    count: int
    progress: int
    """Rises while the rank makes progress."""
    step: int
    phase: str
    stack: str
    is_waiting: bool
    """Whether its stack shows it waiting for other ranks."""
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    started: float = field(default_factory=lambda: psutil.Process().create_time())

    @property
    def place(self) -> str:
        return f"at step {self.step}, while {self.phase}"

    def process(self) -> psutil.Process | None:
        """The rank's process, if it is alive and on this machine."""
        with suppress(psutil.Error):
            if self.host == socket.gethostname() and abs(psutil.Process(self.pid).create_time() - self.started) < 0.1:
                return psutil.Process(self.pid)
        return None


@dataclass(frozen=True)
class Failure:
    status: int
    message: str
    author: int
    """The rank that prints it."""
    stacks: str = ""
    step: int = 0
    smaller_plan: dict[str, Any] | None = None
    """Options under which a restart may fit in memory."""

    def as_error(self, output: str | None) -> GlmtuneError:
        """The error to raise. Writes stacks.txt, so only one process may call it."""
        if self.status == 2:
            return InputError(self.message)
        if self.status > 128:
            return Stopped(self.message, signal_number=self.status - 128)
        if output and self.stacks:
            with suppress(OSError):
                (path := Path(output, "stacks.txt")).parent.mkdir(parents=True, exist_ok=True)
                path.write_text(self.stacks, encoding="utf-8")
                return RunError(self.message, f"Every process's stack is in {path}.")
        return RunError(self.message)


class HeartbeatStore:
    def __init__(self, store: Store, world_size: int) -> None:
        self._store, self._world_size = store, world_size

    def post(self, key: str, value: Any) -> None:
        self._store.set(key, json.dumps(value))

    def read(self, key: str) -> Any:
        return json.loads(self._store.get(key)) if self._store.check([key]) else None

    def post_beat(self, beat: Heartbeat) -> None:
        self.post(f"beat/{beat.rank}", asdict(beat))

    def beats(self) -> list[Heartbeat]:
        keys = [f"beat/{rank}" for rank in range(self._world_size)]
        if not self._store.check(keys):
            keys = [key for key in keys if self._store.check([key])]
        return [Heartbeat(**json.loads(text)) for text in self._store.multi_get(keys)] if keys else []

    def post_failure(self, failure: Failure) -> Failure:
        """Return the first failure that any rank posted."""
        return Failure(**json.loads(self._store.compare_set("failure", "", json.dumps(asdict(failure)))))

    def failure(self) -> Failure | None:
        return Failure(**found) if (found := self.read("failure")) else None


def describe_exit(exit_code: int) -> str:
    if exit_code >= 0:
        return f"ended with status {exit_code}"
    hint = " (the system sends it when memory runs out)" if exit_code == -signal.SIGKILL else ""
    return f"was killed by {signal.strsignal(-exit_code) or 'a signal'!r}, signal {-exit_code}{hint}"
