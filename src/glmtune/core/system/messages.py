"""Log to standard error, escaping control characters from files and models."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# C0 except tab and newline, C1, bidirectional overrides, and surrogates.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    """Escape control characters, except tabs and newlines."""
    return _CONTROL_CHARACTER.sub(_escape, text)


def escape_line(text: str) -> str:
    """Escape control characters and newlines."""
    return escape_controls(text).replace("\n", "\\x0a")


def escape_json(text: str) -> str:
    """Escape the control characters that JSON encoders leave."""
    return _CONTROL_CHARACTER.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _escape(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}"


def make_log_records_inert() -> None:
    """Escape glmtune's log messages for every handler. A logger's filters would not see its children's records."""
    make = logging.getLogRecordFactory()

    def make_inert(*arguments: Any, **named: Any) -> logging.LogRecord:
        record = make(*arguments, **named)
        if str(record.name).partition(".")[0] == "glmtune" and _CONTROL_CHARACTER.search(text := record.getMessage()):
            record.msg, record.args = escape_controls(text), ()
        return record

    logging.setLogRecordFactory(make_inert)


def say(message: str) -> None:
    print(escape_controls(message), file=sys.stderr, flush=True)


class _StderrHandler(logging.Handler):
    """A handler that looks up `sys.stderr` each time, since a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        say(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


@contextmanager
def messages_on_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("glmtune"), _StderrHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
