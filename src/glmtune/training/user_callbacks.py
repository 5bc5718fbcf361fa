"""Check and call the callbacks that a user gives to `train`, and share their verdict between ranks."""

import inspect
import logging
import time
from collections.abc import Callable
from copy import deepcopy
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from glmtune.core.callbacks import Callback, Event
from glmtune.core.errors import InputError, nearest
from glmtune.distributed.context import DistributedContext

log = logging.getLogger(__name__)

_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


class Notice(NamedTuple):
    """A hook to call and its event, as JSON values, since they may go to another process."""

    hook: str
    step: int
    total_steps: int
    metrics: dict[str, Any]
    path: str | None


class Verdict(IntEnum):
    GO_ON = 0
    STOP = 1
    FAILED = 2


Listener = Callable[[Notice, Callable[[], None]], Verdict]
"""Takes a notice, and a function to call while it waits for another process."""


class UserCallbacks:
    """A `Listener` that calls the user's hooks. It keeps their first exception, to be raised once the run is saved."""

    def __init__(self, given: Any) -> None:
        listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
        self._hooks = [_hooks_of(callback, f"callbacks[{number}]") for number, callback in enumerate(listed)]
        self._total: int | None = None
        self.error: BaseException | None = None

    def __bool__(self) -> bool:
        return bool(self._hooks)

    def __call__(self, notice: Notice, waiting: Callable[[], None] = lambda: None) -> Verdict:
        self._total = notice.total_steps
        if self.error:
            return Verdict.FAILED
        try:
            return Verdict.STOP if self._call(notice) else Verdict.GO_ON
        except BaseException as error:
            self.error = error
            return Verdict.FAILED

    def end(self, summary: dict[str, Any], final: Path) -> None:
        if self and self._total is None:
            log.warning("The run had finished already, so the callbacks get only on_end. overwrite=True starts again.")
        self._call(Notice("on_end", summary["steps"], self._total or summary["steps"], summary, str(final)))

    def _call(self, notice: Notice) -> bool:
        """Return whether any asks to stop."""
        stops, path = False, Path(notice.path) if notice.path else None
        for hooks in self._hooks:
            if notice.hook in hooks:
                hooks[notice.hook](event := Event(notice.step, notice.total_steps, deepcopy(notice.metrics), path))
                stops |= event.asks_to_stop
        return stops


class Notifier:
    """The training loop's side. Rank 0's listener gets the notices, and every rank follows its verdict."""

    def __init__(self, listener: Listener | None = None, world: DistributedContext | None = None) -> None:
        self._listener, self._world = listener, world or DistributedContext()
        self._is_heard = bool(self._world.numbers("whether there are callbacks", listener is not None)[0])
        self.verdict = Verdict.GO_ON
        self.seconds = 0.0
        """The time spent in callbacks."""

    def notify(self, notice: Notice) -> None:
        if not self._is_heard:
            return
        world, started = self._world, time.perf_counter()
        world.begin("running the callbacks")
        own = self._listener(notice, world.tick) if self._listener and world.is_main else Verdict.GO_ON
        self.verdict = max(self.verdict, Verdict(int(world.numbers("the callbacks' verdict", own)[0])))
        self.seconds += time.perf_counter() - started


def _hooks_of(callback: Any, place: str) -> dict[str, Callable[[Event], object]]:
    known = f"The hooks are {', '.join(_HOOKS)}."
    if isinstance(callback, type):
        raise InputError(f"{place} is the class {callback.__name__}.", f"Pass an instance: {callback.__name__}().")
    hooks = {
        name: hook for name in dir(callback) if name.startswith("on_") and callable(hook := getattr(callback, name))
    }
    if unknown := [name for name in hooks if name not in _HOOKS]:
        match = nearest(unknown[0], _HOOKS) if len(unknown) == 1 else None
        raise InputError(
            f"{place} has {unknown[0]}, which would never be called.", f"Did you mean {match}?" if match else known
        )
    if not hooks and not callable(callback):
        raise InputError(f"{place} is of type {type(callback).__name__}, which is no function and has no hook.", known)
    for name, hook in hooks.items():
        _check_hook(hook, f"{place}.{name}")
    if not hooks:
        _check_hook(callback, place)
    return hooks or {"on_step": callback}


def _check_hook(hook: Callable[..., object], place: str) -> None:
    if inspect.iscoroutinefunction(hook) or inspect.isgeneratorfunction(hook) or inspect.isasyncgenfunction(hook):
        raise InputError(f"{place} is async or a generator, so calling it would not run it.", "Use a plain function.")
    try:
        inspect.signature(hook).bind(None)
    except TypeError as error:
        raise InputError(f"{place} cannot be called with an event: {error}.", "Give it one parameter.") from error
    except ValueError:  # Some built-in functions have no signature.
        return
