"""A list kept in a temporary file, for data that is read several times and may not fit in memory."""

import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterator
from typing import IO, Generic, Self, TypeVar

Item = TypeVar("Item")


class Spool(Generic[Item]):
    """Items in a file that only this process has written. Several iterations may be under way at once."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._starts, self._end = file, array("q"), 0

    @classmethod
    def temporary(cls) -> Self:
        """A spool with a file of its own, which goes when the spool does."""
        spool = cls(file := tempfile.TemporaryFile(prefix="glmtune-"))  # noqa: SIM115
        weakref.finalize(spool, file.close)
        return spool

    def append(self, item: Item) -> None:
        if self._file.tell() != self._end:
            self._file.seek(self._end)
        written = self._file.write(pickle.dumps(item))
        self._starts.append(self._end)
        self._end += written

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Item:
        self._file.seek(self._starts[index])
        return pickle.load(self._file)

    def __iter__(self) -> Iterator[Item]:
        position = 0
        while position < self._end:
            self._file.seek(position)
            item, position = pickle.load(self._file), self._file.tell()
            yield item
