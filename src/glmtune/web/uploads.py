"""Store an uploaded data file under `uploads/`, within a size limit, and never over another file."""

import filecmp
import re
import uuid
from collections.abc import AsyncIterator
from itertools import count
from pathlib import Path

from glmtune.core.errors import InputError
from glmtune.core.system.messages import escape_line
from glmtune.core.system.sizes import show_size
from glmtune.data.formats.readers import data_suffixes, suffix_of
from glmtune.web.workspace import Workspace

_MAX_NAME_BYTES = 200
# What Windows forbids in a name, and its names for devices.
_FORBIDDEN = re.compile(r'[<>:"|?*]|^(?=(con|prn|aux|nul|com\d|lpt\d)\.)', re.IGNORECASE)


class TooLarge(InputError):
    def __init__(self, limit: int) -> None:
        super().__init__(
            f"The file is over the upload limit of {show_size(limit)}.",
            "Copy it into the working folder and pick it from the list, or raise --max-upload-size.",
        )


async def store_upload(workspace: Workspace, given_name: str, chunks: AsyncIterator[bytes], limit: int) -> Path:
    """Return where the file is stored. A file that is there already, with the same content, is not stored twice."""
    name, folder = _safe_name(given_name), workspace.inside(workspace.uploads)
    partial = folder / f".{uuid.uuid4().hex}.partial"
    try:
        folder.mkdir(exist_ok=True)
        with partial.open("xb") as file:
            async for chunk in chunks:
                if file.tell() + len(chunk) > limit:
                    raise TooLarge(limit)
                file.write(chunk)
        return partial.replace(_free_path(folder / name, partial))
    except OSError as error:
        raise InputError(f"{name} cannot be saved: {error.strerror}.", "Free some disk space.") from error
    finally:
        if partial.exists():
            partial.unlink()
        workspace.forget_contents()


def _safe_name(given: str) -> str:
    name = re.split(r"[/\\]", given)[-1].strip().lstrip(".~$")
    name = _FORBIDDEN.sub("_", "".join(each if escape_line(each) == each and each != "\t" else "_" for each in name))
    if suffix_of(Path(name)) not in data_suffixes():
        raise InputError(
            f"{name[:_MAX_NAME_BYTES]} is not a kind of data file that glmtune reads.",
            f"Save it as one of {', '.join(data_suffixes())}.",
        )
    if len(name.encode()) > _MAX_NAME_BYTES:
        raise InputError("The file's name is too long.", "Shorten it.")
    return name


def _free_path(wanted: Path, content: Path) -> Path:
    suffix = wanted.name[wanted.name.lower().rindex(suffix_of(wanted)) :]
    stem = wanted.name.removesuffix(suffix)
    paths = (wanted.with_name(f"{stem}-{number}{suffix}") if number > 1 else wanted for number in count(1))
    return next(
        path
        for path in paths
        if not path.is_symlink() and (not path.exists() or filecmp.cmp(path, content, shallow=False))
    )
