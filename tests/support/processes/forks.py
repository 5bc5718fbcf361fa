"""Run Python commands in forks of a server that has made the slow imports, which take a new interpreter 5 s."""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import traceback
from contextlib import suppress

import psutil

from support.processes import faults

_SLOW_IMPORTS = [
    *("joblib", "peft", "pytest", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.run"),
    *("transformers.models.llama.modeling_llama", "transformers.models.auto.tokenization_auto"),
    *("glmtune.cli.main", "glmtune.commands.train", "glmtune.launch.launcher", "glmtune.launch.rendezvous"),
    "glmtune.models.hf.family",
]


def fork(function, arguments, environment, out, err):
    """Start a process that calls `function`, with its standard output and error appended to two files."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_SLOW_IMPORTS)
    process = context.Process(target=_call, args=(function, arguments, environment, out, err))
    process.start()
    return process


def _call(function, arguments, environment, *logs):
    for stream, path in enumerate(logs, 1):
        with path.open("a") as log:
            os.dup2(log.fileno(), stream)
    _take_over(environment)
    function(*arguments)


def _take_over(environment):
    gc.freeze()  # A collection in a fork would copy every page.
    os.environ.clear()
    os.environ.update(environment)


class Command:
    """A running `python -m module ...` or `python script ...`, with its output in files under `logs`.

    It is a fork, as are the Python processes that it starts, unless `spawn` asks for new interpreters.
    In a fork, rank 1 suffers the fault that $FAULT names.
    """

    def __init__(self, command, logs, environment=None, spawn=False):
        self._logs = logs / "out.log", logs / "err.log"
        arguments = [str(word) for word in command], spawn
        self._process = fork(_start, arguments, dict(environment or os.environ), *self._logs)
        self.pid = self._process.pid

    def is_running(self):
        return self._process.is_alive()

    def finish(self, timeout=240):
        """Return its exit status, standard output and standard error. Fails if a process that it started lives on."""
        try:
            self._process.join(timeout)
            assert not self.is_running(), self._logs[1].read_text()
        finally:
            self._process.kill()
        assert not psutil.wait_procs(_writing_to(self._logs[1]), timeout=10)[1]
        return self._process.exitcode, *(path.read_text() for path in self._logs)


def _writing_to(log):
    found = []
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            if log.samefile(f"/proc/{pid}/fd/2"):
                found.append(psutil.Process(pid))
    return found


def _start(command, spawn):
    if spawn:
        os.execv(command[0], command)
    real = subprocess.Popen.__init__

    def popen(self, args, *more, **named):
        if args[0] == sys.executable and "-m" in args[:3]:
            named["preexec_fn"] = lambda: _instead_of_exec(list(args), dict(named.get("env") or os.environ))
        real(self, args, *more, **named)

    subprocess.Popen.__init__ = popen
    _run(command)


def _instead_of_exec(command, environment):
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # As exec would. Popen returns when its own pipe closes.
    _take_over(environment)
    gc.enable()  # Popen turns it off around the fork.
    _run(command)


def _run(command):
    try:
        if os.environ.get("RANK") == "1" and os.environ.get("FAULT"):
            faults.inject(os.environ["FAULT"])
        if "-m" in command[:3]:
            sys.argv = command[command.index("-m") + 1 :]
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            sys.argv = command[1:]
            runpy.run_path(sys.argv[0], run_name="__main__")
        status = 0
    except SystemExit as error:
        status = error.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status if isinstance(status, int) else 1)
