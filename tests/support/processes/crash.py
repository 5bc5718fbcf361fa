"""Leave a run's folder as a crash would at each change to the disk. Run as a module, with the options as JSON.

The uninterrupted run, `whole`, is copied to `copy-n` before its n-th change, which is what SIGKILL would leave.
Then forks of this process get a real SIGKILL at every `stride`-th change, and leave `killed-n`.
"""

import gc
import itertools
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

import glmtune

from support import unplanned

CHANGES = ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.chmod")


def before_each_change(folder, action):
    """Call `action` with the number of each change in `folder`, until the returned list is cleared."""
    counter, active = itertools.count(1), [True]

    def hook(event, arguments):
        if not active or event not in CHANGES or (event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        if str(folder) in str(arguments[0]) or event == "os.remove":  # rmtree unlinks by bare name.
            action(next(counter))

    sys.addaudithook(hook)
    return active


def train_with_copies(options, folder):
    def copy(change):
        if folder.exists():
            shutil.copytree(folder, folder.with_name(f"copy-{change}"), symlinks=True)

    active = before_each_change(folder, copy)
    glmtune.train(**options, output=folder)
    active.clear()


def train_until_killed(options, folder, fatal):
    """Return the exit status of a fork that is killed at change number `fatal`, if it gets so far."""
    if not os.fork():
        before_each_change(folder, lambda change: change == fatal and os.kill(os.getpid(), signal.SIGKILL))
        glmtune.train(**options, output=folder)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.wait()[1])


if __name__ == "__main__":
    unplanned.take_all_shortcuts(pytest.MonkeyPatch())
    root, options, stride = Path(sys.argv[1]), json.loads(sys.argv[2]), int(sys.argv[3])
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads would not survive a fork.
    train_with_copies(options, root / "whole")
    gc.freeze()  # A collection in a fork would copy every page.
    for change in itertools.count(1, stride):
        if (status := train_until_killed(options, root / f"killed-{change}", change)) != -signal.SIGKILL:
            sys.exit(status)
