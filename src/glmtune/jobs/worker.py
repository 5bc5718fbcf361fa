"""One of the processes that `--nproc` starts."""

import ctypes
import logging
import os
import signal
import sys
from contextlib import redirect_stdout
from importlib import import_module

from glmtune.core.collector import collect_less_often
from glmtune.core.errors import Elsewhere
from glmtune.core.launched import launched
from glmtune.core.messages import messages_on_stderr
from glmtune.core.options import EvalOptions, RunEvalOptions, TrainOptions

_PR_SET_PDEATHSIG = 1
_OPTIONS = {"train": TrainOptions, "eval": EvalOptions, "eval-run": RunEvalOptions}


def main() -> int:
    if sys.platform == "linux":  # It reaches even a process that is stopped. Elsewhere the watchdog sees to it.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if str(os.getppid()) != os.environ["TORCHELASTIC_RUN_ID"] and sys.platform != "win32":
        return 1
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Until training begins, there is nothing to save.
    collect_less_often()
    from glmtune.supervision.board import Board
    from glmtune.supervision.joining import meeting_place

    place = launched()
    assert place
    board = Board(meeting_place(place), place.size)
    job = board.read("job")
    module = import_module("glmtune.jobs.train" if job["command"] == "train" else "glmtune.jobs.evaluate")
    try:
        with messages_on_stderr(), redirect_stdout(sys.stderr):
            logging.getLogger("glmtune").setLevel(job["log_level"])
            result = module.run(_OPTIONS[job["command"]](**job["options"]))
    except Elsewhere:
        return 1
    if place.rank == 0:
        board.post("result", result)
    return 0


if __name__ == "__main__":
    status = main()
    sys.stderr.flush()
    os._exit(status)  # Closing a process group can wait for a process that has gone.
