"""Remember small results between starts, such as a dry run's trace, by a hash of all that they depend on."""

import hashlib
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from glmtune.data.store.cache import DAYS_KEPT_UNUSED, cache_folder, code_digests

_FORMAT_VERSION = 1


def remembered(identity: object, compute: Callable[[], Any]) -> Any:
    """Return what `compute` gave for this identity and this code, or else call it. Both must be JSON.

    An entry that is damaged counts as absent, a cache that cannot be written is not used, and no error is remembered.
    """
    key = _digest(json.dumps([_FORMAT_VERSION, code_digests(), identity], sort_keys=True))
    path = cache_folder() / "start" / f"{key[:32]}.json"
    with suppress(OSError, ValueError):
        checksum, text = path.read_text(encoding="utf-8").split("\n")
        if checksum == _digest(key + text):
            with suppress(OSError):
                os.utime(path)
            return json.loads(text)
    text = json.dumps(compute())
    with suppress(OSError):
        _store(path, f"{_digest(key + text)}\n{text}")
    return json.loads(text)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _store(path: Path, text: str) -> None:
    """Write in place: the checksum shows an entry that is cut short, or that two processes wrote at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    too_old = time.time() - DAYS_KEPT_UNUSED * 86400
    for other in path.parent.glob("*.json"):
        if other.stat().st_mtime < too_old:
            other.unlink()
