"""The request queue, and the one thread that generates for it."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from glmtune.core.errors import first_line
from glmtune.generation.generator import Generator
from glmtune.methods.tuned import TunedModel
from glmtune.serving.choice import Choice, Delta
from glmtune.serving.errors import ApiError

log = logging.getLogger(__name__)

Event = Delta | ApiError | None
"""A step of one choice, a failure, or None once all the choices have ended."""


@dataclass(eq=False)
class Task:
    name: str
    model: TunedModel
    choices: Sequence[Choice]
    notify: Callable[[Event], None]
    """Called on the worker's thread. It must not block."""
    finished: int = 0

    @property
    def tokens(self) -> int:
        return sum(choice.generated_tokens for choice in self.choices)


class Worker:
    def __init__(self, models: Sequence[TunedModel], cache_tokens: int, max_queue: int) -> None:
        self._models, self._cache_tokens = models, cache_tokens
        self._generator = Generator(models, cache_tokens)  # Used only on the worker's thread.
        self._capacity = models[0].plan.generation_batch_size + max_queue
        self._tasks: deque[Task] = deque()
        """Open requests, oldest first."""
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._work, name="glmtune-worker", daemon=True)
        self.replies = self.tokens = 0

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """Stop after the current step, and fail every open request."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def check_capacity(self) -> None:
        if self._closed:
            raise _shutting_down()
        if len(self._tasks) >= self._capacity:
            raise ApiError(429, f"The server is busy with {self._capacity} requests. Try again soon.", "queue_full")

    def submit(self, task: Task) -> None:
        with self._changed:
            self.check_capacity()
            self._tasks.append(task)
            self._changed.notify()

    def abort(self, task: Task) -> None:
        """Drop a task, if it is still open."""
        if self._remove(task):
            log.info("%s: the client disconnected after %d tokens.", task.name, task.tokens)

    def _work(self) -> None:
        try:
            with ExitStack() as evaluating:  # Here, because gradient mode is thread-local.
                for model in self._models:
                    evaluating.enter_context(model.evaluating())
                while self._step():
                    pass
        finally:
            with self._changed:
                self._closed = True
                while self._tasks:
                    self._tasks.popleft().notify(_shutting_down())

    def _step(self) -> bool:
        with self._changed:
            # An aborted task may still hold its part of the cache.
            self._changed.wait_for(lambda: self._generator.requests or self._tasks or self._closed)
            if self._closed:
                return False
            tasks = {choice: task for task in self._tasks for choice in task.choices if not choice.reply}
        for aborted in self._generator.requests.keys() - tasks.keys():
            self._generator.abort(aborted)
        for choice, task in tasks.items():
            if choice not in self._generator.requests:
                self._generator.add(choice, task.model)
        try:
            changed = self._generator.step()
        except Exception as error:  # No one request's failure, so all fail. The server goes on.
            self._generator, changed = Generator(self._models, self._cache_tokens), list(tasks)
            for request in changed:
                request.error = error
        for request in changed:
            assert isinstance(request, Choice)
            self._report(tasks[request], request)
        return True

    def _report(self, task: Task, choice: Choice) -> None:
        if choice.error:
            if self._remove(task):
                failure = f"Generation failed: {first_line(choice.error)}"
                log.warning("%s: %s", task.name, failure)
                task.notify(ApiError(500, failure))
            return
        if choice.delta:
            task.notify(choice.delta)
            if choice.delta.closed_early:
                log.warning("%s: a reply was closed early, to keep to its format within max_tokens.", task.name)
        task.finished += choice.reply is not None
        if task.finished == len(task.choices) and self._remove(task):
            self.replies += task.finished
            self.tokens += task.tokens
            log.info("%s: %d tokens in, %d out.", task.name, len(choice.prompt), task.tokens)
            task.notify(None)

    def _remove(self, task: Task) -> bool:
        with self._changed:
            if is_open := task in self._tasks:
                self._tasks.remove(task)
            return is_open


def _shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down.")
