"""Fetch files from ModelScope into its own cache, with `modelscope_hub`. That client runs nothing that it fetches."""

import hashlib
import io
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stderr, suppress
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from glmtune.compat.modelscope import set_user_agent
from glmtune.core.errors import InputError, first_line
from glmtune.core.storage.files import write_atomically
from glmtune.core.system.extras import import_extra
from glmtune.core.version import VERSION
from glmtune.hubs.connection import Outage, find_outage

DEFAULT_REVISION = "master"
_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_UNSAFE_PATH = re.compile(r"^/|\\|:|(^|/)\.\.(/|$)")


class _File(BaseModel):
    size: int | None
    sha256: str | None
    verified_at: int | None = None
    """The modification time, in nanoseconds, of the cached copy when the client found it to match."""


class _Listing(BaseModel):
    """A repository's files as the hub last listed them, kept for use offline."""

    format_version: Literal[1] = 1
    files: dict[str, _File] = {}


def revision_name(revision: str | None) -> str:
    """ModelScope's name for a revision. Its default branch is not called main."""
    return DEFAULT_REVISION if revision in (None, "", "main") else str(revision)


class Repository:
    """A model or a data set on ModelScope. `what` is how messages name it."""

    def __init__(self, what: str, name: str, kind: Literal["model", "dataset"], revision: str | None = None) -> None:
        self._what, self._name, self._kind, self._revision = what, name, kind, revision_name(revision)
        if not _NAME.fullmatch(name) or _UNSAFE_PATH.search(self._revision):
            raise InputError(
                f"{what} is not a folder here, nor a name on ModelScope.", "Write OWNER/NAME, and a plain --revision."
            )
        os.environ.setdefault("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")  # It would probe for Alibaba Cloud.
        os.environ.setdefault("MODELSCOPE_LOG_LEVEL", "WARNING")
        self._client = import_extra("modelscope_hub", "modelscope", f"{what} from ModelScope")
        self._config = self._client.HubConfig()
        self._api = self._client.HubApi(self._config)
        set_user_agent(self._api, f"modelscope_hub/{self._client.__version__}; glmtune/{VERSION}")
        cache = Path(self._config.cache_dir)
        key = hashlib.sha256(f"{kind} {name} {self._revision}".encode()).hexdigest()[:16]
        self._listing_file = cache / "glmtune" / f"{key}.json"
        # The client's older layout has one folder for all revisions, so it is used only for the default.
        own = cache / f"{kind}s" / name.replace("/", "--") / "snapshots" / self._revision
        self._own_folder = None if self._revision == DEFAULT_REVISION else own

    @cached_property
    def outage(self) -> Outage | None:
        return find_outage("modelscope", self._config.endpoint, import_module("requests").head)

    @property
    def cached_folder(self) -> Path | None:
        """The folder in the cache, found without a request. Another tool may have filled it."""
        with suppress(self._client.errors.CacheNotFound):
            return self._download(local_files_only=True)
        return None

    @property
    def sizes(self) -> dict[str, int]:
        """The size of each of its files, by path."""
        return {path: file.size or 0 for path, file in self._listing.files.items()}

    def fetch(self, paths: Sequence[str], show_bars: bool = False) -> Path:
        """Make sure that these files are in the cache, and return the folder that they are under."""
        files, folder = self._listing.files, self.cached_folder
        # The client would hash every cached file at every start.
        needed = [path for path in paths if not (folder and _is_verified(folder / path, files[path]))]
        if folder and not needed:
            return folder
        if self.outage:
            if folder and all(_has_size(folder / path, files[path]) for path in needed):
                return folder
            raise self.outage.error(self._what)
        listed = [{"Path": path, "Size": files[path].size, "Sha256": files[path].sha256} for path in needed]
        bars = nullcontext() if show_bars and sys.stderr.isatty() else redirect_stderr(io.StringIO())
        with self._explaining_errors(), bars:
            folder = self._download(file_list=listed)
        for path in needed:
            files[path].verified_at = (folder / path).stat().st_mtime_ns
        self._save(self._listing)
        return folder

    def _download(self, **settings: Any) -> Path:
        place = {"revision": self._revision, "local_dir": self._own_folder}
        return Path(self._api.download_repo(self._name, self._kind, **place, **settings))

    @cached_property
    def _listing(self) -> _Listing:
        before = _Listing()
        with suppress(OSError, ValueError):
            before = _Listing.model_validate_json(self._listing_file.read_bytes())
        if self.outage:
            if not before.files:
                raise self.outage.error(self._what)
            return before
        listing = _Listing()
        with self._explaining_errors():
            for each in self._api.list_repo_files(self._name, self._kind, revision=self._revision):
                if each.type != "tree" and not _UNSAFE_PATH.search(each.path):
                    file, known = _File(size=each.size or None, sha256=each.sha256), before.files.get(each.path)
                    is_same = known and (known.size, known.sha256) == (file.size, file.sha256)
                    listing.files[each.path] = known if known and is_same else file
        if not listing.files:
            raise self._not_found("it lists no files")
        if listing != before:
            self._save(listing)
        return listing

    def _save(self, listing: _Listing) -> None:
        with suppress(OSError):  # The cache may be read-only, or another rank may be writing the same.
            self._listing_file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._listing_file, listing.model_dump_json())

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        errors = self._client.errors
        try:
            yield
        except Exception as error:  # The client raises its HTTP library's errors as well as its own.
            cause = next(iter(getattr(error, "failed_files", {}).values()), error)
            if isinstance(cause, errors.NetworkError | errors.ServerError):
                raise Outage("modelscope", self._config.endpoint, first_line(cause)).error(self._what) from error
            if isinstance(cause, errors.APIError):
                raise self._not_found(first_line(cause)) from error
            raise InputError(
                f"{self._what} could not be fetched from ModelScope: {first_line(cause)}",
                "The same command goes on where it stopped. MODELSCOPE_CACHE chooses another disk.",
            ) from error

    def _not_found(self, cause: str) -> InputError:
        return InputError(
            f"{self._what} is not a folder here, and ModelScope did not give its revision {self._revision}: {cause}",
            "Check the revision, and the name, whose owner may differ from Hugging Face's: GLM is under ZhipuAI. "
            "If it is private or gated, set MODELSCOPE_API_TOKEN.",
        )


def _has_size(path: Path, file: _File) -> bool:
    return path.is_file() and file.size in (None, path.stat().st_size)


def _is_verified(path: Path, file: _File) -> bool:
    return _has_size(path, file) and path.stat().st_mtime_ns == file.verified_at
