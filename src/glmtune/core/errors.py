"""Errors that users see: each gives the place and the cause, then the remedy."""

import difflib
from collections.abc import Iterable, Sequence

from glmtune.core.system.messages import escape_controls, escape_line


class GlmtuneError(Exception):
    """Base of every error that glmtune raises on purpose."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(escape_controls(f"{cause}\n{remedy}" if remedy else cause))


class InputError(GlmtuneError):
    """The job was refused before any work."""


class RunError(GlmtuneError):
    """The job failed while running."""


class Stopped(GlmtuneError):
    """A signal stopped the job. The same call resumes it."""

    def __init__(self, cause: str, remedy: str = "", signal_number: int = 2) -> None:
        super().__init__(cause, remedy)
        self.signal_number = signal_number


class FailedOnOtherRank(SystemExit):
    """Exit silently, since another rank reports the failure."""


class BadRecord(ValueError):
    """One record cannot be used. The reader collects these into one `InputError`."""


class Tally:
    """Counts items and keeps only the first few, to be shown in a message."""

    def __init__(self, limit: int = 3) -> None:
        self._limit, self._count = limit, 0
        self._first: list[str] = []

    def add(self, item: str) -> None:
        self._count += 1
        if self._count <= self._limit:
            self._first.append(item)

    def __len__(self) -> int:
        return self._count

    def __str__(self) -> str:
        more = self._count - len(self._first)
        return first_few(self._first, self._limit) + f" and {more} more" * (more > 0)


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known word that was most likely meant, if any is close."""
    known = sorted(known)
    close = difflib.get_close_matches(word[:200], known, n=1, cutoff=0.6)
    containing = [name for name in known if len(word) > 2 and word in name]
    return next(iter(close + containing), None)


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def first_few(items: Iterable[object], limit: int = 3) -> str:
    """The first few items, and how many more there are."""
    listed = items if isinstance(items, Sequence) else list(items)  # A sequence may be lazy and long.
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return escape_line(", ".join(map(str, listed[:limit]))) + more
