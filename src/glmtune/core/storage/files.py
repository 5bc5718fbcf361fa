"""Read small files with short errors, and write files atomically."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from glmtune.core.errors import InputError, nearest
from glmtune.core.storage.encodings import guess_encoding
from glmtune.core.system.sizes import MIB

_MAX_BYTES, _MAX_JSON_VALUES = 64 * MIB, 2_000_000


def read_bytes(path: Path, max_bytes: int = _MAX_BYTES) -> bytes:
    """Read a whole file, up to a size limit."""
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except FileNotFoundError as error:
        raise InputError(f"{path}: no such file.", did_you_mean_path(path)) from error
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"{path}: cannot be read ({cause}).", "Name a readable file.") from error
    if len(raw) > max_bytes:
        raise InputError(
            f"{path} is over the limit of {max_bytes // MIB} MiB for such a file.", "Check that it is the right one."
        )
    return raw


def read_text(path: Path) -> str:
    """Read a machine-written file in UTF-8, UTF-16 or UTF-32. Any other byte is corruption."""
    raw = read_bytes(path)
    return decoded(raw, json.detect_encoding(raw), path)


def decoded(raw: bytes, encoding: str, path: Path) -> str:
    try:
        return raw.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}:{line}: not {encoding.removesuffix('-sig').upper()} text.",
            "Save the file as UTF-8. If it is GBK: iconv -f GB18030 -t UTF-8 OLD > NEW",
        ) from error


def read_json_object(path: Path, by_hand: bool = False) -> dict[str, Any]:
    """Read a JSON object. A file that people write `by_hand` may be in any encoding."""
    if by_hand:
        raw = read_bytes(path)
        remedy, text = "Correct it there.", decoded(raw, guess_encoding([raw]), path)
    else:
        remedy, text = "Copy or download the file again.", read_text(path)
    # Empty lists and objects take 30 times the memory of their text.
    if text.count(",") + text.count("[") + text.count("{") > _MAX_JSON_VALUES:
        raise InputError(
            f"{path} is over the limit of {_MAX_JSON_VALUES:,} values.", "Check that it is the right file."
        )
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: not valid JSON ({error.msg}).", remedy) from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} is nested too deeply, or has a number with thousands of digits.", remedy) from error
    if not isinstance(value, dict):
        raise InputError(f"{path}: expected a JSON object.", remedy)
    return value


def did_you_mean_path(path: Path) -> str:
    try:
        match = nearest(path.name, [entry.name for entry in path.parent.iterdir()])
    except (OSError, ValueError):
        match = None
    return f"Did you mean {path.parent / match}?" if match else "Check the path."


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, indent=2) + "\n"


def write_atomically(path: Path, content: str | bytes) -> None:
    with replacing(path) as file:
        file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of `path` once it is whole."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def sync(path: Path) -> None:
    """Flush a file or a folder to disk, with fsync."""
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder.
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def check_not_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(40).startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer, not the file itself.", "Run `git lfs pull` in its folder.")
