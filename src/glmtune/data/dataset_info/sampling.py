"""Take part of a data set's records: `--max-samples`, and `num_samples` in `dataset_info.json`."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat

import numpy as np

from glmtune.core.errors import InputError
from glmtune.data.formats.readers import read_records
from glmtune.data.formats.records import DataFile, Notes, ReadContext, Record
from glmtune.data.settings import ReadSettings

# Not --seed, so that `eval` draws the records that `train` drew.
_SEED = 42
_MAX_DRAWN = 10**8


class RecordSampler:
    """Passes on the chosen records of one data set, whose files must come in order."""

    def __init__(self, files: Sequence[DataFile], settings: ReadSettings) -> None:
        self._files, self._settings = files, settings
        self._wanted = files[0].entry.num_samples if files and files[0].entry else None
        self._copies: Iterator[int] | None = None
        self.is_active = bool(self._wanted or settings.max_samples)
        self.is_done = False
        """Whether a record has been left out, and so will all after it."""

    def take(self, records: Iterable[Record], notes: Notes) -> Iterator[Record]:
        if not self.is_active:
            yield from records
            return
        limit = self._settings.max_samples or _MAX_DRAWN
        if self._copies is None:
            self._copies = self._drawn(min(self._wanted, limit), notes) if self._wanted else repeat(1, limit)
        for record in records:
            if (copies := next(self._copies, None)) is None:
                notes.say(f"--max-samples {limit} leaves out {record.origin} and all records after it.")
                self.is_done = True
                return
            yield from repeat(record, copies)

    def _drawn(self, wanted: int, notes: Notes) -> Iterator[int]:
        """How often each record is drawn. None is drawn twice before all are drawn once."""
        name = self._files[0].name
        if (self._wanted or 0) > _MAX_DRAWN:
            raise InputError(f"{name}: num_samples is over the limit of {_MAX_DRAWN:,}.", "Lower it.")
        count = sum(1 for file in self._files for _ in read_records(self._scratch_reading(file)))
        notes.say(f"{name}: num_samples draws {wanted} of the {count} records.")
        random = np.random.RandomState(_SEED)
        drawn = random.permutation(count)[:wanted]
        if wanted > count > 0:
            drawn = np.concatenate([drawn, random.choice(count, wanted - count)])
        return map(int, np.bincount(drawn, minlength=count))

    def _scratch_reading(self, file: DataFile) -> ReadContext:
        return ReadContext.of(file, self._settings, lambda _: False, Notes())
