"""Apply one function to chunks of work, in order, in other processes once that pays.

The workers are fresh interpreters. A fork is not safe beside torch's threads, and multiprocessing's other ways would
run the user's own script again.
"""

import os
import pickle
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from queue import SimpleQueue
from typing import Any, TypeVar

import psutil

from glmtune.core.errors import RunError
from glmtune.core.system.cores import usable_cores

Chunk = TypeVar("Chunk")
Result = TypeVar("Result")

_SECONDS_TO_JUDGE, _SECONDS_WORTH_WORKERS = 2.0, 20.0
_MOST_WORKERS = 16
_BYTES_A_WORKER = 2**30


def in_order(
    work: Callable[[Chunk], Result], chunks: Iterable[Chunk], workers: int | None, share_done: Callable[[], float]
) -> Generator[Result, None, None]:
    """With no number of `workers`, they start only if what is left would take long."""
    chunks, started, count = iter(chunks), time.monotonic(), workers or _affordable_workers()
    for number, chunk in enumerate(chunks):
        spent, done = time.monotonic() - started, share_done()
        is_slow = spent > _SECONDS_TO_JUDGE and spent * (1 - done) > _SECONDS_WORTH_WORKERS * done
        if count > 1 and number and (workers or is_slow):
            yield from _in_workers(work, chain([chunk], chunks), count)
            return
        yield work(chunk)


def _affordable_workers() -> int:
    return min(usable_cores(), _MOST_WORKERS, psutil.virtual_memory().available // _BYTES_A_WORKER)


def _in_workers(work: Callable[[Chunk], Result], chunks: Iterator[Chunk], count: int) -> Iterator[Result]:
    idle: SimpleQueue[_Worker] = SimpleQueue()

    def ask(chunk: Chunk) -> Result:
        worker = idle.get()
        try:
            return worker.ask(chunk)
        finally:
            idle.put(worker)

    greeting, workers, threads = pickle.dumps(work), [], ThreadPoolExecutor(count)
    pending: deque[Future[Result]] = deque()
    try:
        for _ in range(count):
            workers.append(_Worker(greeting))
            idle.put(workers[-1])
        for chunk in chunks:
            pending.append(threads.submit(ask, chunk))
            if len(pending) > 2 * count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for worker in workers:
            worker.process.kill()
        threads.shutdown(cancel_futures=True)
        for worker in workers:
            with suppress(OSError), worker.process:  # Closes its pipes, and waits for it.
                pass


class _Worker:
    """The pickles pass only between this process and its own child."""

    def __init__(self, greeting: bytes) -> None:
        self._greeting = greeting
        settings = {"PYTHONPATH": os.pathsep.join(sys.path), "TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | settings,
            start_new_session=True,  # Ctrl-C is for the parent, which ends its workers.
        )

    def ask(self, chunk: Any) -> Any:
        assert self.process.stdin and self.process.stdout
        try:
            self.process.stdin.write(self._greeting + pickle.dumps(chunk))
            self.process.stdin.flush()
            self._greeting = b""
            answer = pickle.load(self.process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise RunError(
                "A process that was tokenising died, perhaps for lack of memory.", "Lower --data-workers."
            ) from error
        if isinstance(answer, Exception):
            raise answer
        return answer


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must stay out of the answers.
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError), answers:  # The parent has gone.
        work = pickle.load(sys.stdin.buffer)
        while True:
            chunk = pickle.load(sys.stdin.buffer)
            try:
                answer = work(chunk)
            except Exception as error:
                answer = error
            pickle.dump(answer, answers)
            answers.flush()


if __name__ == "__main__":
    _serve()
