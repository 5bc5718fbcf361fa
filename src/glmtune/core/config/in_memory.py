"""The names, such as `<data>`, that stand in the options for records passed from Python, and where those are kept."""

import os
import re
from contextvars import ContextVar
from pathlib import Path

_NAME = re.compile(r"<((?:eval_)?data)(?:\[(\d+)\])?>")
_FOR_WORKERS = "GLMTUNE_RECORDS"

RECORDS_FOLDER: ContextVar[Path | None] = ContextVar("records_folder", default=None)
"""The private folder with the current call's records."""


def is_in_memory(name: object) -> bool:
    return isinstance(name, str) and bool(_NAME.fullmatch(name))


def records_folder() -> Path | None:
    inherited = os.environ.get(_FOR_WORKERS)
    return RECORDS_FOLDER.get() or (Path(inherited) if inherited else None)


def records_path(name: str) -> Path | None:
    """The file of the records that `name` stands for. None if it is an ordinary name, or the call has no records."""
    match, folder = _NAME.fullmatch(name), records_folder()
    return folder / f"{match[1]}{match[2] or ''}.records" if match and folder else None


def worker_environment() -> dict[str, str]:
    """What a child process needs to find the current call's records."""
    return {_FOR_WORKERS: str(folder)} if (folder := records_folder()) else {}
