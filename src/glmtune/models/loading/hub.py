"""Fetch a model's files from the hub, at one commit. Python files are never fetched."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from glmtune.core.errors import InputError, first_line
from glmtune.core.storage.checksums import LICENCE_FILES
from glmtune.core.storage.files import did_you_mean_path

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
SMALL_FILES = ("*.json", "*.model", "*.txt", "*.jinja", "*.tiktoken", *LICENCE_FILES)
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN to a token that may read it."


def check_hub_name(option: str, name: str) -> None:
    """Refuse a name that is no folder here, if no hub could have it either."""
    if not _HUB_NAME.fullmatch(name):
        raise InputError(f"{option} {name}: no such folder.", did_you_mean_path(Path(name)))


def download(option: str, name: str, patterns: Sequence[str], revision: str | None, show_bars: bool = False) -> Path:
    """Download the matching files, and return their folder, which is named after its commit."""
    from huggingface_hub import snapshot_download

    check_hub_name(option, name)
    try:
        with _progress_bars(shown=show_bars):
            folder = snapshot_download(
                name, allow_patterns=list(patterns), ignore_patterns=["*/*", "*.py"], revision=revision
            )
    except Exception as error:  # The hub's client raises its HTTP library's errors as well as its own.
        # Offline, a cache that another library filled may lack only files that we never open.
        if partial := getattr(error, "snapshot_path", None):
            return Path(partial)
        raise _download_error(option, name, revision, error) from error
    return Path(str(folder))


def cached_snapshot(name: str, revision: str | None) -> Path | None:
    """Find a model's folder in the local hub cache, without a request."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # It is not a hub name.
        if isinstance(config := try_to_load_from_cache(name, "config.json", revision=revision), str):
            return Path(config).parent
    return None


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
    remedy = "Behind a firewall, set HF_ENDPOINT to a mirror, or download the folder."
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
