"""The entry point of each rank that `--nproc` starts."""

import ctypes
import logging
import os
import signal
import sys
from contextlib import redirect_stdout
from importlib import import_module

from glmtune.core.config.options import EvalOptions, RunEvalOptions, TrainOptions
from glmtune.core.errors import FailedOnOtherRank
from glmtune.core.system.extras import hide_triton_from_a_cpu_build
from glmtune.core.system.garbage_collection import collect_less_often
from glmtune.core.system.launcher_environment import rank_info
from glmtune.core.system.messages import messages_on_stderr

_PR_SET_PDEATHSIG = 1
_OPTIONS = {"train": TrainOptions, "eval": EvalOptions, "eval-run": RunEvalOptions}


def main() -> int:
    if sys.platform == "linux":  # Die with the launcher, even if stopped. Elsewhere the watchdog does this.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if str(os.getppid()) != os.environ["TORCHELASTIC_RUN_ID"] and sys.platform != "win32":
        return 1
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Until training begins, there is nothing to save.
    collect_less_often()
    hide_triton_from_a_cpu_build()
    from glmtune.launch.callback_relay import CallbackRelay
    from glmtune.launch.heartbeat_store import HeartbeatStore
    from glmtune.launch.rendezvous import rendezvous_store

    place = rank_info()
    assert place
    heartbeats = HeartbeatStore(rendezvous_store(place), place.size)
    job = heartbeats.read("job")
    module = import_module("glmtune.commands.train" if job["command"] == "train" else "glmtune.commands.evaluate")
    relayed = {"listener": CallbackRelay(heartbeats).ask} if job["has_callbacks"] else {}
    try:
        with messages_on_stderr(), redirect_stdout(sys.stderr):
            logging.getLogger("glmtune").setLevel(job["log_level"])
            result = module.run(_OPTIONS[job["command"]](**job["options"]), **relayed)
    except FailedOnOtherRank:
        return 1
    if place.rank == 0:
        heartbeats.post("result", result)
    return 0


if __name__ == "__main__":
    status = main()
    sys.stderr.flush()
    os._exit(status)  # Closing a process group can wait for a process that has gone.
