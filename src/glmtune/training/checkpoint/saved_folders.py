"""Write and remove a checkpoint or a result atomically."""

import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from glmtune.core.errors import InputError
from glmtune.core.storage.checksums import with_checksums
from glmtune.core.storage.files import json_text, sync
from glmtune.core.storage.manifest import MANIFEST, Manifest, read_manifest

_SCRATCH = ".glmtune-scratch-"


def publish(target: Path, manifest: Manifest, write: Callable[[Path], None]) -> None:
    """Replace `target` with what `write` makes, once all of that is on disk."""
    staging = target.with_name(f"{_SCRATCH}new")
    staging.mkdir(parents=True)
    try:
        write(staging)
        files = _files(staging)
        sizes = {name: (staging / name).stat().st_size for name in files}
        content = with_checksums(manifest.model_dump() | {"files": sizes}, staging)
        (staging / MANIFEST).write_text(json_text(content), encoding="utf-8")
        for name in [*files, MANIFEST]:
            shutil.copymode(staging / MANIFEST, staging / name)  # safetensors leaves its files private.
            sync(staging / name)
        sync(staging)
        remove(target)
        if target.exists():  # The user keeps files of their own there. The manifest goes last: it commits.
            for name in [*files, MANIFEST]:
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                (staging / name).replace(target / name)
            sync(target)
        else:
            staging.rename(target)
        sync(target.parent)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def remove(folder: Path) -> None:
    """Remove only the files that the folder's manifest lists."""
    listed = _listed(folder)
    if not listed:
        return
    present = _files(folder)
    if set(present) <= {*listed, MANIFEST} and not folder.is_symlink():
        _discard(folder)
        return
    for name in [*(name for name in present if name in listed), MANIFEST]:
        (folder / name).unlink()
    with suppress(OSError):
        folder.rmdir()


def remove_scratch(parent: Path) -> None:
    """Remove what a killed process left half-written or half-removed."""
    for folder in parent.glob(f"{_SCRATCH}*"):
        _discard(folder)


def _discard(folder: Path) -> None:
    """Rename, then delete. On NFS an open file prevents deletion, so the next start tries again."""
    shutil.rmtree(folder.rename(folder.with_name(f"{_SCRATCH}old-{uuid.uuid4().hex[:8]}")), ignore_errors=True)


def _listed(folder: Path) -> dict[str, int]:
    try:
        manifest = read_manifest(folder)
    except InputError:
        return {}
    return manifest.files if manifest else {}


def _files(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)
