"""Reading text with short errors, and writing so that a crash leaves the old file or the new one."""

import codecs
import json
import os
from pathlib import Path
from typing import Any

from glmtune.core.errors import InputError, nearest

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
BYTE_ORDER_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except FileNotFoundError as error:
        raise InputError(f"{path}: no such file.", did_you_mean_path(path)) from error
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).", "Name a readable file.") from error
    encoding = next((name for mark, name in BYTE_ORDER_MARKS if raw.startswith(mark)), "utf-8")
    try:
        return raw.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}:{line}: not {encoding.upper()} text.",
            "Save the file as UTF-8. If it is GBK: iconv -f GB18030 -t UTF-8 OLD > NEW",
        ) from error


def read_json_object(path: Path) -> dict[str, Any]:
    remedy = "Copy or download the file again."
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: not valid JSON ({error.msg}).", remedy) from error
    if not isinstance(value, dict):
        raise InputError(f"{path}: expected a JSON object.", remedy)
    return value


def did_you_mean_path(path: Path) -> str:
    try:
        match = nearest(path.name, [entry.name for entry in path.parent.iterdir()])
    except OSError:
        match = None
    return f"Did you mean {path.parent / match}?" if match else "Check the path."


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, indent=2) + "\n"


def write_atomically(path: Path, content: str | bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder.
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
