"""Refuse an output that another process has locked, or that cannot be written."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import Timeout

from glmtune.core.errors import InputError


@contextmanager
def explaining_lock_failures(output: Path, activity: str) -> Iterator[None]:
    """Turn a failure to lock `output` into a refusal. `activity` is what the lock's holder does, such as "writing"."""
    try:
        yield
    except Timeout as error:
        raise InputError(
            f"Another glmtune process is {activity} {output}.", "Wait for it, or choose another --output."
        ) from error
    except OSError as error:
        raise InputError(f"--output {output} cannot be written: {error.strerror}.", "Choose another.") from error
