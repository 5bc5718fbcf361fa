"""Map a function over chunks in order, in worker processes once that pays.

The pool is loky's: a fork is unsafe beside torch's threads, and multiprocessing's spawn would rerun the user's script.
"""

import os
import pickle
import signal
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future
from itertools import chain
from multiprocessing import current_process
from threading import Thread
from typing import Any, TypeVar

import psutil

from glmtune.core.errors import RunError
from glmtune.core.system.cores import usable_cores

Chunk = TypeVar("Chunk")
Result = TypeVar("Result")

_TRIAL_SECONDS, _MIN_SECONDS_LEFT = 2.0, 20.0
_MAX_WORKERS = 16
_WORKER_BYTES = 2**30
_ENVIRONMENT = {"PYTHONSAFEPATH": "1", "TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}

_work: Callable[[Any], Any]  # Sent to each worker once, because it holds the tokenizer.


def in_order(
    work: Callable[[Chunk], Result], chunks: Iterable[Chunk], workers: int | None, share_done: Callable[[], float]
) -> Generator[Result, None, None]:
    """Yield each chunk's result. If `workers` is None, start them only when the rest would be slow."""
    chunks, started, count = iter(chunks), time.monotonic(), workers or _default_workers()
    for number, chunk in enumerate(chunks):
        spent, done = time.monotonic() - started, share_done()
        is_slow = spent > _TRIAL_SECONDS and spent * (1 - done) > _MIN_SECONDS_LEFT * done
        if count > 1 and number and (workers or is_slow) and not current_process().daemon:
            yield from _in_workers(work, chain([chunk], chunks), count)
            return
        yield work(chunk)


def _default_workers() -> int:
    return min(usable_cores(), _MAX_WORKERS, psutil.virtual_memory().available // _WORKER_BYTES)


def _in_workers(work: Callable[[Chunk], Result], chunks: Iterator[Chunk], count: int) -> Iterator[Result]:
    from joblib.externals.loky import ProcessPoolExecutor

    pool = ProcessPoolExecutor(count, initializer=_start, initargs=(pickle.dumps(work), os.getpid()), env=_ENVIRONMENT)
    pending: deque[Future[Result]] = deque()
    try:
        for chunk in chunks:  # Not pool.map, which would read all the data into memory first.
            pending.append(pool.submit(_run, chunk))
            if len(pending) > 2 * count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenExecutor as error:
        raise RunError("A tokenizer worker died, perhaps for lack of memory.", "Lower --data-workers.") from error
    finally:
        pool.shutdown(kill_workers=True)


def _start(work: bytes, parent: int) -> None:
    global _work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    Thread(target=_exit_with, args=(psutil.Process(parent),), daemon=True).start()
    _work = pickle.loads(work)


def _exit_with(parent: psutil.Process) -> None:
    parent.wait()  # loky's workers would outlive a parent that is killed.
    os._exit(1)


def _run(chunk: Any) -> Any:
    return _work(chunk)
