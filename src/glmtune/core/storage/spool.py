"""A list kept in a temporary file, for data that is read several times and may not fit in memory."""

import pickle
from collections.abc import Iterator
from typing import IO, Generic, TypeVar

Item = TypeVar("Item")


class Spool(Generic[Item]):
    """Items in a file that only this process has written. Several iterations may be under way at once."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._length, self._end = file, 0, 0

    def append(self, item: Item) -> None:
        if self._file.tell() != self._end:
            self._file.seek(self._end)
        self._end += self._file.write(pickle.dumps(item))
        self._length += 1

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Item]:
        position = 0
        while position < self._end:
            self._file.seek(position)
            item, position = pickle.load(self._file), self._file.tell()
            yield item
