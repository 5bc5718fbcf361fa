"""Open a text file whatever its encoding, line ends and compression."""

import gzip
import io
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from glmtune.core.errors import InputError, first_line
from glmtune.core.storage.encodings import MARKED, guess_encoding
from glmtune.core.storage.files import did_you_mean_path
from glmtune.core.system.messages import escape_line
from glmtune.core.system.sizes import MIB
from glmtune.data.formats.decompression import check_unpacked_size
from glmtune.data.formats.records import MAX_CHARACTERS, ReadContext

_BLOCK = MIB
_FREE_GZIP_BYTES = 256 * MIB  # Room for several records of the largest size.
_BLANK, _MAX_BLANK_BYTES = b" \t\r\n\v\f\0,;|", 16 * MIB


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            yield file
    except FileNotFoundError as error:
        raise InputError(f"{path}: no such file.", did_you_mean_path(path)) from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is cut off or damaged ({first_line(error)}).", "Copy it again.") from error
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror or error}).", "Name a readable file.") from error


@contextmanager
def open_text(reading: ReadContext, path: Path | None = None) -> Iterator[IO[str]]:
    """Open with universal newlines. Invalid bytes become surrogates, spoiling only their record."""
    path = path or reading.path
    with open_bytes(path) as file:
        is_packed = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        raw: Any = gzip.GzipFile(fileobj=file) if is_packed else file
        name = escape_line(str(path))
        blocks = _blocks_within_limits(raw, file, name)
        encoding = guess_encoding(blocks)
        deque(blocks, maxlen=0)  # Here the limits cost milliseconds a megabyte, and line by line up to a second.
        if encoding not in MARKED:
            encoding = reading.settings.encoding or encoding
        if not encoding.startswith("utf-8"):
            is_guess = not (reading.settings.encoding or encoding in MARKED)
            reading.notes.say(
                f"{name} is read as {encoding.upper()}." + " If that is wrong, pass --encoding." * is_guess
            )
        raw.seek(0)
        reading.follow(file)
        errors = "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
        try:
            yield io.TextIOWrapper(raw, "utf-8-sig" if encoding == "utf-8" else encoding, errors)
        except UnicodeError as error:
            raise InputError(
                f"{path} is cut off, or is not {encoding.upper()} text.", "Copy it again, or pass --encoding."
            ) from error


def lines_of(text: IO[str]) -> Iterator[str | None]:
    """Yield each line, or None for one over the size limit."""
    while line := text.readline(MAX_CHARACTERS + 1):
        if len(line) <= MAX_CHARACTERS or line.endswith("\n"):
            yield line
            continue
        yield None
        while line and not line.endswith("\n"):
            line = text.readline(_BLOCK)


def _blocks_within_limits(raw: IO[bytes], file: IO[bytes], name: str) -> Iterator[bytes]:
    """Yield blocks of `raw`, the decompressed content of `file`."""
    size = blank = 0
    while block := raw.read(_BLOCK):
        size += len(block)
        blank = 0 if block.strip(_BLANK) else blank + len(block)
        if blank > _MAX_BLANK_BYTES:
            raise InputError(
                f"{name} has nothing but white space and separators for over {_MAX_BLANK_BYTES // MIB} MiB, "
                f"which is the limit, from about byte {size - blank:,}.",
                "Remove that padding, or copy the file again.",
            )
        check_unpacked_size(name, size, file.tell(), "If it really holds records, unpack it first.", _FREE_GZIP_BYTES)
        yield block
