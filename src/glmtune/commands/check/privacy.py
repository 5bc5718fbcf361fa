"""Take what identifies a user or a machine out of a message, so that it can go into a public bug report."""

import getpass
import os
import platform
import re
from contextlib import suppress
from pathlib import Path

_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|_KEY", re.IGNORECASE)
_SHORTEST_SECRET = 8
_PATTERNS = {
    r"\b[a-z][a-z0-9+.-]*://\S+": "<address>",
    r"\b(hf_|ms-|sk-)[\w-]{16,}": "<secret>",
    r"\b(GPU|MIG)-[0-9a-f]{8}[0-9a-f-]*": "<card>",
    r"(?<![\w.])(?!127\.)(\d{1,3}\.){3}\d{1,3}(?![\w.+])": "<address>",
    # Of any other path than the system's, only the last name is kept.
    r"(?<![\w.>])(?!/(dev|usr|proc|lib)\b)(~|[A-Za-z]:)?([\\/]+[^\s\\/'\"]+)*[\\/]+(?=[^\s\\/'\"])": ".../",
}


def anonymous(text: str) -> str:
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "<secret>")
    with suppress(RuntimeError):  # No home folder, as in some containers.
        if (home := Path.home()).name:
            text = text.replace(str(home), "~").replace(repr(str(home))[1:-1], "~")
    for pattern, replacement in _PATTERNS.items():
        text = re.sub(pattern, replacement, text)
    names = {platform.node(): "<host>"}
    with suppress(OSError, KeyError):
        names[getpass.getuser()] = "<user>"
    for name in filter(None, names):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", names[name], text)
    return text
