"""Checksum a saved folder's files, and tell corruption from deliberate edits.

CRC-32 is enough to notice accidents, and costs little beside writing the file.
"""

import json
import logging
import time
import zlib
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from glmtune.core.errors import InputError
from glmtune.core.storage.files import read_json_object
from glmtune.core.storage.manifest import MANIFEST, Manifest, read_manifest

log = logging.getLogger(__name__)

_BLOCK_BYTES = 2**20
_SETTLED_SECONDS = 3
_WEIGHT_SUFFIXES = (".safetensors", ".bin")
# Loading a result reads none of these, so people may also delete them.
_NOT_LOADED = ("optimizer*", "state.json", "loss_scale.json", "best.json", "export.json", "*.md")
LICENCE_FILES = ("LICEN[CS]E*", "[Ll]icen[cs]e*", "MODEL_LICEN[CS]E*", "NOTICE*", "COPYING*", "USE_POLICY*")
_EDITABLE_FILES = ("generation_config.json", "*.jinja")
# These say where the base is, how to chat, or how other tools load the folder. None changes the network.
_EDITABLE_KEYS = {
    MANIFEST: {"checksums", "base_model", "base_tokenizer"},
    "adapter_config.json": {"base_model_name_or_path", "revision", "inference_mode"},
    "config.json": {"_name_or_path", "auto_map", "use_cache", "transformers_version"},
    "tokenizer_config.json": {"chat_template", "auto_map", "padding_side", "pad_token", "model_max_length"},
}


class Damaged(InputError):
    """A file of a saved folder is not what was saved."""

    def __init__(self, path: Path, what: str = "is damaged: its checksum is not the one that was saved") -> None:
        remedy = "Copy it again, or use another checkpoint. A run's train command writes its final/ again."
        if path.name == MANIFEST or not is_weight_file(path.name):
            remedy += f' If you changed it on purpose, delete its line under "checksums" in {MANIFEST}.'
        super().__init__(f"{path} {what}.", remedy)
        self.path = path

    def __reduce__(self) -> tuple[type[InputError], tuple[str]]:
        """Pickle as a plain `InputError`, for rank 0 to broadcast."""
        return InputError, (str(self),)


def with_checksums(manifest: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A manifest's content, with the checksum of each file that it lists, and its own."""
    checksums = {name: _file_checksum(folder / name) for name in manifest["files"]}
    for name in checksums.keys() & _EDITABLE_KEYS.keys():
        checksums[name] += f" {_fixed_keys_checksum(name, read_json_object(folder / name))}"
    return {**manifest, "checksums": checksums | {MANIFEST: _fixed_keys_checksum(MANIFEST, manifest)}}


def check_checkpoint(folder: Path) -> None:
    """Raise InputError unless every file is as it was saved. Release 1 recorded only their sizes."""
    manifest = _checked_manifest(folder)
    for name, size in manifest.files.items():
        _check_size(folder / name, size)
        if not _is_unchanged(folder, name, manifest):
            raise Damaged(folder / name)


def check_result(folder: Path) -> None:
    """Raise InputError unless a result still has all its weights, and would load."""
    manifest = _checked_manifest(folder)
    for name in filter(is_weight_file, manifest.files):
        _check_size(folder / name, manifest.files[name])
    check_settings(folder, manifest)
    check_weights(folder, manifest)
    # Release 1 wrote no checksums.
    for name in manifest.files if not manifest.checksums else ():
        if not (folder / name).is_file() and not _matches(name, (*_NOT_LOADED, *_EDITABLE_FILES)):
            raise Damaged(folder / name, "is missing")


def check_settings(folder: Path, manifest: Manifest | None) -> None:
    """Check the files that loading reads, except weights. An allowed edit only gets a warning."""
    if not manifest or not manifest.checksums:
        return
    _check_own_checksum(folder, manifest)
    for name in sorted(manifest.files.keys() & manifest.checksums.keys()):
        path = folder / name
        if is_weight_file(name) or _matches(name, (*_NOT_LOADED, *LICENCE_FILES)):
            continue
        if path.is_file() and _is_unchanged(folder, name, manifest):
            continue
        if _matches(name, _EDITABLE_FILES) or _has_same_fixed_keys(path, manifest.checksums[name]):
            log.warning("%s has been %s since it was saved.", path, "changed" if path.exists() else "removed")
        else:
            raise Damaged(path) if path.is_file() else Damaged(path, "is missing")


def check_weights(folder: Path, manifest: Manifest | None) -> None:
    """Check the weight files that exist. The loader reports missing ones."""
    if not manifest:
        return
    for name in manifest.files:
        is_loaded = is_weight_file(name) and not _matches(name, _NOT_LOADED)
        if is_loaded and (folder / name).is_file() and not _is_unchanged(folder, name, manifest):
            raise Damaged(folder / name)


def check_file(folder: Path, name: str) -> None:
    if not _is_unchanged(folder, name, _checked_manifest(folder)):
        raise Damaged(folder / name)


def is_weight_file(name: str) -> bool:
    return name.endswith(_WEIGHT_SUFFIXES)


def json_checksum(value: Any) -> str:
    """A checksum that ignores formatting and key order."""
    return f"{zlib.crc32(json.dumps(value, sort_keys=True, default=str).encode()):08x}"


def _checked_manifest(folder: Path) -> Manifest:
    manifest = read_manifest(folder)
    if not manifest or not manifest.files:
        raise Damaged(folder / MANIFEST, "is missing, or lists no files")
    _check_own_checksum(folder, manifest)
    return manifest


def _check_own_checksum(folder: Path, manifest: Manifest) -> None:
    saved = manifest.checksums.get(MANIFEST)
    if saved is not None and saved != _fixed_keys_checksum(MANIFEST, read_json_object(folder / MANIFEST)):
        raise Damaged(folder / MANIFEST)


def _check_size(path: Path, size: int) -> None:
    if not path.is_file():
        raise Damaged(path, "is missing")
    if (found := path.stat().st_size) != size:
        raise Damaged(path, f"is cut off or damaged: it has {found:,} bytes, and had {size:,}")


def _is_unchanged(folder: Path, name: str, manifest: Manifest) -> bool:
    """Whether the file matches its checksum, or has none."""
    try:
        return name not in manifest.checksums or manifest.checksums[name][:8] == _file_checksum(folder / name)
    except OSError as error:
        raise InputError(f"{folder / name} cannot be read: {error.strerror}.", "Check the disk.") from error


def _has_same_fixed_keys(path: Path, saved: str) -> bool:
    if path.name not in _EDITABLE_KEYS or not path.is_file():
        return False
    return saved[9:] == _fixed_keys_checksum(path.name, read_json_object(path))


def _fixed_keys_checksum(name: str, content: Mapping[str, Any]) -> str:
    return json_checksum({key: value for key, value in content.items() if key not in _EDITABLE_KEYS[name]})


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(map(Path(name).match, patterns))


def _file_checksum(path: Path) -> str:
    """A file's checksum, cached unless a new write could get the same time stamp."""
    status = path.stat()
    if time.time() - max(status.st_ctime, status.st_mtime) < _SETTLED_SECONDS:
        return _read_checksum(path)
    return _cached_checksum(path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(maxsize=1024)
def _cached_checksum(path: Path, *identity: int) -> str:
    return _read_checksum(path)


def _read_checksum(path: Path) -> str:
    total = 0
    with path.open("rb", buffering=0) as file:
        while block := file.read(_BLOCK_BYTES):
            total = zlib.crc32(block, total)
    return f"{total:08x}"
