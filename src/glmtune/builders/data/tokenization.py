"""What the jobs that tokenise share: the progress bar, and the refusal of bad records."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from glmtune.core.config.options.data import FileOptions
from glmtune.core.errors import InputError
from glmtune.core.system.progress import Progress
from glmtune.data.sources import Source
from glmtune.data.store.building import Unreadable, check_records

_BYTES_WORTH_A_BAR = 2**20


@contextmanager
def meter(size: int) -> Iterator[Callable[[float], None]]:
    if size < _BYTES_WORTH_A_BAR:
        yield lambda share: None
        return
    shown = 0

    def show(share: float) -> None:
        nonlocal shown
        if (percent := min(max(int(100 * share), 1), 99)) > shown:
            progress.update(shown := percent)

    with Progress("reading data, %", 100) as progress:
        yield show
        progress.update(100)


@contextmanager
def naming_bad_records(sources: Sequence[Source], options: FileOptions) -> Iterator[None]:
    """Tokenising stops at the first. The refusal counts those of all the files."""
    try:
        yield
    except Unreadable:
        check_records(sources, options)
        raise InputError("The data changed while it was read.", "Start again.") from None
