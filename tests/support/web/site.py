"""A running `glmtune ui` with its working folder."""

import json
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from support.processes.forks import Command

PATIENCE = 300
"""Seconds to wait for anything. On a busy machine a child process is very slow."""
UPLOAD_LIMIT = 2**21


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


class Site:
    def __init__(self, folder):
        self.folder, self.port = folder, 0

    def start(self):
        """Start the server, on the port that it had before."""
        logs = Path(tempfile.mkdtemp(dir=self.folder.parent))
        script, out = Path(__file__).with_name("forked_server.py"), logs / "out.log"
        command = [sys.executable, script, self.folder, "--port", self.port, "--max-upload-size", UPLOAD_LIMIT]
        self._server = Command(command, logs, os.environ | {"CUDA_VISIBLE_DEVICES": ""})
        until(lambda: not self._server.is_running() or (out.exists() and out.read_text().endswith("\n")))
        assert self._server.is_running(), self._server.finish()
        self.address, self.pid = out.read_text().split()[-1], self._server.pid
        url = httpx.URL(self.address)
        self.port, self.origin = url.port, f"http://127.0.0.1:{url.port}"
        self.client = self.stranger()
        self.client.get(self.address).raise_for_status()

    def stranger(self):
        """A client without the token."""
        return httpx.Client(base_url=self.origin, trust_env=False, verify=False, timeout=PATIENCE)

    def stop(self, number=signal.SIGTERM):
        """Return the server's exit status, standard output and standard error."""
        self.client.close()
        os.kill(self._server.pid, number)
        return self._server.finish()

    def get(self, route, **query):
        return self.client.get(f"/api/{route}", params=query).raise_for_status().json()

    def post(self, route, body=None, **query):
        return self.client.post(f"/api/{route}", params=query, json=body)

    def process_of(self, run):
        """The process of the last job that the page has started for `run`."""
        record = max((self.folder / run).glob(".jobs/*/job.json"))
        return psutil.Process(json.loads(record.read_text(encoding="utf-8"))["pid"])

    def kill_jobs(self):
        for record in self.folder.rglob(".jobs/*/job.json"):
            with suppress(psutil.Error):
                process = psutil.Process(json.loads(record.read_text(encoding="utf-8"))["pid"] or os.getpid())
                if str(record.with_name("log.txt")) in [file.path for file in process.open_files()]:
                    process.kill()
