"""`glmtune ui` in the folder that is its first argument. Under `forks.Command`, its jobs are forks of it."""

import logging
import os
import signal
import sys

from glmtune.cli.main import main


def _as_if_new():
    """Undo in a fork what the server has set, and a new interpreter would not have."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    logging.getLogger("glmtune").handlers.clear()
    for name in ("glmtune.core", "glmtune.data"):
        logging.getLogger(name).setLevel(logging.NOTSET)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    os.register_at_fork(after_in_child=_as_if_new)
    sys.exit(main(["ui", "--no-browser", *sys.argv[2:]]))
