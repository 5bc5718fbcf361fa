"""Fetch the files of a model or an adapter from Hugging Face or ModelScope. Python files are never fetched."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from glmtune.core.errors import InputError, first_line
from glmtune.core.hub_names import HubName
from glmtune.core.storage.checksums import LICENCE_FILES
from glmtune.core.storage.files import did_you_mean_path
from glmtune.hubs.choice import chosen_hub
from glmtune.hubs.connection import Outage, huggingface_outage
from glmtune.hubs.modelscope import Repository

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
SMALL_FILES = ("*.json", "*.model", "*.txt", "*.jinja", "*.tiktoken", *LICENCE_FILES)
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin", "prefix.safetensors")
_RESULTS = ("final", "best")
_NEVER_FETCHED = ("*/*", "*.py")
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN to a token that may read it."


def check_hub_name(option: str, name: str) -> None:
    """Refuse a name that is no folder here, if no hub could have it either."""
    if not _HUB_NAME.fullmatch(name):
        raise InputError(f"{option} {name}: no such folder.", did_you_mean_path(Path(name)))


def download(
    option: str, name: str, patterns: Sequence[str], revision: str | None, hub: HubName, show_bars: bool = False
) -> Path:
    """Download the matching files, and return their folder, which Hugging Face names after its commit.

    If the hub cannot be reached, return its folder in the cache, whatever that holds.
    """
    check_hub_name(option, name)
    fetch = _from_modelscope if hub == "modelscope" else _from_huggingface
    return fetch(option, name, patterns, revision, show_bars)


def is_hub_adapter(name: str) -> bool:
    """Whether `--adapter` is `OWNER/NAME[@REVISION]`, rather than a path that may be mistyped."""
    path = Path(name)
    return bool(_HUB_NAME.fullmatch(name.partition("@")[0])) and not (path.parent.exists() or path.name in _RESULTS)


def adapter_folder(name: str, hub: HubName | None) -> Path:
    """The folder of `--adapter`, which is fetched if it is on a hub."""
    if not is_hub_adapter(name):
        return Path(name)
    repository, _, revision = name.partition("@")
    return download("--adapter", repository, (*SMALL_FILES, *_ADAPTER_FILES), revision or None, chosen_hub(hub))


def outage_of(name: str, hub: HubName) -> Outage | None:
    return Repository(name, name, "model").outage if hub == "modelscope" else huggingface_outage()


def cached_snapshot(name: str, revision: str | None, hub: HubName | None) -> Path | None:
    """Find a model's folder in the local hub cache, without a request."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError, InputError):  # It is not a hub name, or ModelScope's client is not installed.
        if hub == "modelscope":
            return Repository(name, name, "model", revision).cached_folder
        if isinstance(config := try_to_load_from_cache(name, "config.json", revision=revision), str):
            return Path(config).parent
    return None


def _from_modelscope(option: str, name: str, patterns: Sequence[str], revision: str | None, show_bars: bool) -> Path:
    def matches(path: str, patterns: Sequence[str]) -> bool:
        return any(fnmatchcase(path, pattern) for pattern in patterns)

    repository = Repository(f"{option} {name}", name, "model", revision)
    if repository.outage and (cached := repository.cached_folder):
        return cached
    wanted = [path for path in repository.sizes if matches(path, patterns) and not matches(path, _NEVER_FETCHED)]
    return repository.fetch(wanted, show_bars)


def _from_huggingface(option: str, name: str, patterns: Sequence[str], revision: str | None, show_bars: bool) -> Path:
    from huggingface_hub import snapshot_download

    outage = huggingface_outage()
    try:
        with _progress_bars(shown=show_bars):
            folder = snapshot_download(
                name,
                allow_patterns=list(patterns),
                ignore_patterns=list(_NEVER_FETCHED),
                revision=revision,
                local_files_only=outage is not None,
            )
    except Exception as error:  # The hub's client raises its HTTP library's errors as well as its own.
        # Offline, a cache that another library filled may lack only files that we never open.
        if partial := getattr(error, "snapshot_path", None):
            return Path(partial)
        raise outage.error(f"{option} {name}") if outage else _download_error(option, name, revision, error) from error
    return Path(str(folder))


def _download_error(option: str, name: str, revision: str | None, error: Exception) -> InputError:
    from huggingface_hub import constants, errors

    causes = [error, error.__cause__]
    if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
        return InputError(
            f"{option} {name} is gated: the hub gives it only to people who have accepted its terms.",
            f"Accept them at {constants.ENDPOINT}/{name}. Then {_LOG_IN}",
        )
    if any(isinstance(cause, errors.RevisionNotFoundError) for cause in causes):
        return InputError(
            f"{option} {name}: the hub has no revision {revision or 'main'} of it.",
            "Give one of its branches, tags or commits as --revision.",
        )
    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
    remedy = "Otherwise use ModelScope with --hub modelscope, set HF_ENDPOINT to a mirror, or give a local folder."
    if statuses & {401, 403, 404}:
        remedy = f"If it is private or gated, {_LOG_IN} {remedy}"
    return InputError(
        f"{option} {name} is not a folder here, and the hub did not give it: {first_line(error)}",
        f"{did_you_mean_path(Path(name))} {remedy}",
    )


@contextmanager
def _progress_bars(shown: bool) -> Iterator[None]:
    from huggingface_hub import utils

    hide = not (shown and sys.stderr.isatty()) and not utils.are_progress_bars_disabled()
    if hide:
        utils.disable_progress_bars()
    try:
        yield
    finally:
        if hide:
            utils.enable_progress_bars()
