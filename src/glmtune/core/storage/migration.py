"""The versions of the stored formats, and the upgrade of older files as they are read."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from glmtune.core.errors import InputError

Content = dict[str, Any]


class StoredFormat:
    """A versioned file format. Each migration takes the content up one version, starting from 1."""

    def __init__(self, *migrations: Callable[[Content], Content]) -> None:
        self.migrations = migrations

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def migrate(self, content: Content, path: Path) -> Content:
        """The content of `path` in the current version. The file is left as it is."""
        version = content.get("format_version")
        if not isinstance(version, int) or version < 1:
            raise InputError(f"{path} is damaged: it has no valid format_version.", "Restore it from a copy.")
        if version > self.version:
            raise InputError(
                f"{path} has format version {version}, and this glmtune reads up to version {self.version}.",
                "Upgrade glmtune. If this one wrote the file, it is damaged: restore it from a copy.",
            )
        for number, migration in enumerate(self.migrations[version - 1 :], start=version + 1):
            content = migration(content) | {"format_version": number}
        return content


RUN_FORMAT, MANIFEST_FORMAT, JOURNAL_FORMAT = StoredFormat(), StoredFormat(), StoredFormat()
