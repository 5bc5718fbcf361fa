"""Mirror a run's log and summary in hidden copies with a checksum per line, to repair them from.

Other tools read the originals, so those cannot hold checksums. The copy is always written first.
"""

import logging
import zlib
from pathlib import Path

from glmtune.core.storage.files import sync, write_atomically

log = logging.getLogger(__name__)


class MirroredFile:
    def __init__(self, path: Path) -> None:
        self.path, self._spare = path, path.with_name(f".glmtune-spare-{path.stem}")

    def write(self, text: str) -> None:
        write_atomically(self._spare, _with_checksums(text.encode()))
        write_atomically(self.path, text)

    def append(self, line: str) -> None:
        for path, content in ((self._spare, _with_checksums(line.encode())), (self.path, line.encode())):
            with path.open("ab") as file:
                file.write(content)

    def sync(self) -> None:
        sync(self._spare)
        sync(self.path)

    def remove(self) -> None:
        self._spare.unlink(missing_ok=True)
        self.path.unlink(missing_ok=True)

    def repair(self) -> None:
        """Restore the file, if it differs from a spare copy that is intact."""
        spare = self._spare.read_bytes() if self._spare.is_file() else b""
        spare = spare[: spare.rfind(b"\n") + 1]  # A crash may have torn the last line.
        saved = b"".join(line[9:] for line in spare.splitlines(keepends=True))
        found = self.path.read_bytes() if self.path.is_file() else b""
        if _with_checksums(saved) != spare or found.startswith(saved):
            return
        was_torn = saved.startswith(found) and saved.count(b"\n", len(found)) == 1
        write_atomically(self.path, saved)
        if not was_torn:
            log.warning("%s was damaged, and has been restored from its spare copy.", self.path)


def _with_checksums(content: bytes) -> bytes:
    return b"".join(b"%08x %s" % (zlib.crc32(line), line) for line in content.splitlines(keepends=True))
