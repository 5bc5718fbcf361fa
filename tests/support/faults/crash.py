"""Kill a run at each change that it makes to the disk in turn. Run as a script, with the options as JSON.

This process first makes the uninterrupted run, `whole`. Each victim is a fork of it, so nothing is imported or compiled
again. Victim n gets SIGKILL at its n-th change, and leaves its folder as `killed-n`.
"""

import gc
import itertools
import json
import os
import signal
import sys
from pathlib import Path

import pytest

import glmtune

from support import unplanned

CHANGES = ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.chmod")


def die_at(change, folder):
    counter = itertools.count(1)

    def hook(event, arguments):
        if event not in CHANGES or (event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        # rmtree unlinks by bare name.
        if (str(folder) in str(arguments[0]) or event == "os.remove") and next(counter) == change:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


if __name__ == "__main__":
    unplanned.take_all_shortcuts(pytest.MonkeyPatch())
    root, options, stride = Path(sys.argv[1]), json.loads(sys.argv[2]), int(sys.argv[3])
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads would not survive a fork.
    glmtune.train(**options, output=root / "whole")
    gc.freeze()  # A collection in a fork would copy every page.
    for change in itertools.count(1, stride):
        folder = root / f"killed-{change}"
        if not os.fork():
            die_at(change, folder)
            glmtune.train(**options, output=folder)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.wait()[1])
        if status != -signal.SIGKILL:
            sys.exit(status)
