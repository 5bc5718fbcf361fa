"""`predict`'s output file: what may be replaced, what is resumed, and how rows are written as they come."""

import hashlib
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from filelock import FileLock

from glmtune.core.config.options import flag
from glmtune.core.errors import InputError, first_few
from glmtune.core.storage.cells import Column
from glmtune.core.storage.files import read_json_object
from glmtune.core.storage.locks import explaining_lock_failures
from glmtune.core.storage.spool import Spool
from glmtune.core.storage.table_files import TableFile, check_table_name
from glmtune.core.storage.table_formats import Columns, Row
from glmtune.data.schemas.prompts import PromptRecord
from glmtune.data.store.cache import cache_folder
from glmtune.prediction.answers import AnswerColumns, summarize
from glmtune.prediction.journal import Header, Journal
from glmtune.prediction.predictor import NumberedAnswer, in_order

_OR_ANOTHER = "Choose another --output, or pass --overwrite to replace it."


@dataclass(frozen=True)
class _Rows:
    """Rows that are read afresh for each pass."""

    read: Callable[[], Iterator[Row]]

    def __iter__(self) -> Iterator[Row]:
        return self.read()


class OutputFile:
    """A file to fill with predictions. Until it is finished, its journal holds the answers, and it is only a view."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        check_table_name(path, "--output")
        self.path, self._overwrite = path, overwrite
        self.table, self.journal = TableFile(path, "--output"), Journal(path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The operating system frees the lock if the process dies."""
        path = self.path.with_name(f".{self.path.name}.lock")
        lock = FileLock(path)
        with explaining_lock_failures(self.path, "writing"):
            lock.acquire(timeout=0)
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()
            lock.release()

    @contextmanager
    def spool(self) -> Iterator[Spool[PromptRecord]]:
        """Room for the records. It is beside the output, because the temporary folder may be in memory."""
        file = tempfile.TemporaryFile(dir=self.path.parent)  # noqa: SIM115
        try:
            yield Spool(file)
        finally:
            with suppress(OSError):  # A full disk has been reported already.
                file.close()

    def finished(self, job: Mapping[str, Any]) -> dict[str, Any] | None:
        """The counts of this very job, if it wrote the file that is there."""
        if self._overwrite or not self.path.exists() or self.journal.path.exists():
            return None
        with suppress(InputError, OSError):
            return read_json_object(self._receipt(job))
        return None

    def check(self, job: Mapping[str, Any], records: Iterable[PromptRecord], columns: Columns) -> bool:
        """Return whether the journal is this job's. Refuse to replace anything else, unless asked to."""
        header = self.journal.header()
        resumes = header is not None and header.job == job
        if self._overwrite:
            return resumes
        if header and not resumes:
            raise InputError(
                f"{self.path} is unfinished, and was begun with {_differences(header.job, job)}.",
                "Run the earlier command to finish it, pass --overwrite to start again, or choose another --output.",
            )
        if not header and self.journal.path.exists():
            raise InputError(f"{self.journal.path} is damaged, or is not glmtune's.", _OR_ANOTHER)
        if self.path.exists() and not (resumes and self._is_a_view(records, columns)):
            raise InputError(f"--output {self.path} exists, and is not this job's.", _OR_ANOTHER)
        return resumes

    def begin(self, header: Header) -> None:
        with self.table.explaining_failures():
            self.journal.begin(header)

    def fill(self, records: Iterable[PromptRecord], columns: Columns, answers: Iterable[NumberedAnswer]) -> list[str]:
        """Add `answers` to the journal, and rows to the file if its format has lines. Returns the added columns."""
        names = AnswerColumns(columns)
        added: list[str] = []
        lines = file = None
        with self.table.explaining_failures(), ExitStack() as view:
            for number, row in enumerate(self._rows(records, names, self.journal.recording(answers))):
                if not row.keys() - columns.keys() <= set(added):
                    added = [name for name in names.names.values() if name in row or name in added]
                    view.close()
                    if lines := self.table.lines(_widened(columns, added)):  # A new header, so it begins again.
                        file = view.enter_context(self.path.open("wb"))
                        file.write(lines.header())
                        file.writelines(map(lines.line, islice(self._rows(records, names), number)))
                if lines and file:
                    file.write(lines.line(row))
                    file.flush()
        return added

    def finish(
        self, header: Header, records: Iterable[PromptRecord], columns: Columns, added: list[str]
    ) -> dict[str, int]:
        """Write the whole file from the journal, remove that, and return the counts."""
        names = AnswerColumns(columns)
        self.table.write(_Rows(lambda: self._rows(records, names)), _widened(columns, added))
        counts = summarize(in_order(records, self.journal), names)
        with suppress(OSError):  # Without a receipt, the same command is refused, which does no harm.
            receipt = self._receipt(header.job)
            receipt.parent.mkdir(parents=True, exist_ok=True)
            receipt.write_text(json.dumps(counts), encoding="utf-8")
        self.journal.path.unlink()
        return counts

    def _rows(
        self, records: Iterable[PromptRecord], names: AnswerColumns, new: Iterable[NumberedAnswer] = ()
    ) -> Iterator[Row]:
        return (record.row | names.cells(answer) for record, answer in in_order(records, chain(self.journal, new)))

    def _is_a_view(self, records: Iterable[PromptRecord], columns: Columns) -> bool:
        """Whether the file begins as this job writes it, or the job was stopped as it finished."""
        if not (lines := self.table.lines(columns)):
            return sum(1 for _ in in_order(records, self.journal)) == sum(1 for _ in records)
        opening = (lines.header() or lines.line(next(iter(records)).row)).rstrip(b"}\r\n")
        with self.table.explaining_failures(), self.path.open("rb") as file:
            return opening.startswith(file.read(len(opening)))

    def _receipt(self, job: Mapping[str, Any]) -> Path:
        """Where the cache notes that `job` wrote the file's present content. Nothing is left beside the file."""
        with self.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        digest.update(json.dumps(job, sort_keys=True).encode())
        return cache_folder() / "predictions" / f"v1-{digest.hexdigest()[:32]}.json"


def _widened(columns: Columns, added: list[str]) -> Columns:
    return {**columns, **{name: Column(name) for name in added}}


def _differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    changed = [name for name in now if before.get(name) != now[name]]
    words = {"model": "another model", "adapter": "another adapter", "data": "other data", "allowed": "other bounds"}
    said = [words.get(name) or f"{flag(name)} {before.get(name)!r}" for name in changed if name != "prompts"]
    return first_few(said, 6) or "other prompts, from another tokenizer, template or converter"
