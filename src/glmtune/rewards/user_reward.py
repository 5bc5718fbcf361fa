"""A reward function of the user's own, which `--reward FILE.py:NAME` names. It is called as TRL calls it."""

import asyncio
import atexit
import copy
import inspect
import math
import sys
import traceback
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import Any

from glmtune.core.config.user_code import UserCodeError, UserFunction, load_function, split_reference
from glmtune.core.errors import InputError, first_few, nearest
from glmtune.rewards.records import Completion
from glmtune.training.batch_source import BatchFailed

_GIVEN = ("completions", "prompts", "completion_ids")
_SIGNATURE = "Define it as NAME(completions, prompts, **columns)."
_RESULT = "It must return a list with a finite number for each completion, or None where it does not apply."
_RECORDS_NAMED = 8
_NOT_MESSAGES = (
    'Each completion is text, also when its prompt is messages: use it in place of completion[0]["content"].'
)
_UNLIKE_TRL = {
    "string indices": _NOT_MESSAGES,
    "'str' object has no attribute 'get'": _NOT_MESSAGES,
    "KeyError: 'completion_ids'": "Only a function with a parameter called completion_ids is given them.",
}
"""By a part of the error, what to change in a function that was written for TRL."""
_CALLERS = ("glmtune", "concurrent", "asyncio")


class RewardError(BatchFailed):
    """A reward function raised an exception, or returned something other than its rewards."""


class UserReward:
    def __init__(self, reference: str, name: str) -> None:
        self.name, self._flag = name, f"--reward {reference}"
        self._function = _loaded(reference)
        function = self._function.function
        try:
            self._parameters = inspect.signature(function).parameters
        except (TypeError, ValueError) as error:
            raise InputError(f"{self._flag} cannot be called: {error}.", _SIGNATURE) from error
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in self._parameters.values())
        self._columns: dict[str, None] = {}
        if not self._takes_any and self._parameters.keys().isdisjoint(("completions", "completion_ids")):
            raise InputError(f"{self._flag} has no parameter called completions.", _SIGNATURE)
        self._function = replace(self._function, function=lambda **named: _finished(function(**named)))

    def use_columns(self, columns: Collection[str], data_name: str) -> None:
        """Note the columns of a data set, and refuse it if the function requires another."""
        for name, each in self._parameters.items():
            if each.kind is each.POSITIONAL_ONLY:
                raise InputError(f"{self._flag} takes {name} by position only.", _SIGNATURE)
            if each.default is each.empty and not str(each).startswith("*") and name not in (*_GIVEN, *columns):
                match = nearest(name, [*_GIVEN, *columns])
                raise InputError(
                    f"{self._flag} takes {name}, and {data_name} has no such column: it has {first_few(columns, 12)}.",
                    f"Did you mean {match}?" if match else "Add the column, or give the parameter a default.",
                )
        wanted = (name for name in columns if name in self._parameters or (self._takes_any and name != "prompt"))
        self._columns |= dict.fromkeys(name for name in wanted if name not in _GIVEN)

    def __call__(self, completions: Sequence[Completion]) -> list[float | None]:
        """Score all the completions in one call. Raises `RewardError`."""
        if isinstance(returned := self._call(completions), UserCodeError):
            blamed, error = self._culprit(completions) or (completions, returned)
            cause = f"{self._flag} failed on {_records(blamed)}:\n{_own_traceback(error)}"
            remedy = next((text for sign, text in _UNLIKE_TRL.items() if sign in str(error)), "")
            raise RewardError(cause, remedy) from error.__cause__
        values = returned.tolist() if hasattr(returned, "tolist") else returned  # NumPy's, pandas's, torch's arrays.
        if not isinstance(values, list | tuple):
            raise RewardError(f"{self._flag} returned {_shown(returned)} for {_records(completions)}. {_RESULT}")
        if len(values) != len(completions):
            counts = f"{len(values)} rewards for {len(completions)} completions"
            raise RewardError(f"{self._flag} returned {counts}, those of {_records(completions)}. {_RESULT}")
        return [self._number(value, completion) for value, completion in zip(values, completions, strict=True)]

    def _call(self, completions: Sequence[Completion]) -> Any:
        """What the function returns, or its `UserCodeError`."""
        named = {name: [each.prompt.columns.get(name) for each in completions] for name in self._columns}
        given: dict[str, list[Any]] = {
            "completions": [each.text for each in completions],
            "prompts": [each.prompt.prompt for each in completions],
            "completion_ids": [each.ids for each in completions],
        }
        for name, values in given.items():
            if name in self._parameters or (self._takes_any and name != "completion_ids"):
                named[name] = values
        # Copies, so that what a function changes in its arguments reaches no other completion or function.
        copies = {name: list(map(copy.deepcopy, values)) for name, values in named.items()}
        try:
            return self._function(**copies)
        except UserCodeError as error:
            return error

    def _culprit(self, completions: Sequence[Completion]) -> tuple[Sequence[Completion], UserCodeError] | None:
        """Find the record that the function fails on, by calling it for one at a time."""
        for _, same_record in groupby(completions, lambda each: id(each.prompt)):
            group = list(same_record)
            if isinstance(error := self._call(group), UserCodeError):
                return group, error
        return None

    def _number(self, value: Any, completion: Completion) -> float | None:
        if isinstance(value, list) and len(value) == 1:  # A row of a reward model's logits.
            [value] = value
        try:
            if value is None:
                return None
            if not isinstance(value, str | bytes) and math.isfinite(number := float(value)):
                return number
        except (TypeError, ValueError, OverflowError, RuntimeError):
            pass
        place = f"{completion.prompt.origin}, whose completion is {_shown(completion.text)}"
        raise RewardError(f"{self._flag} returned {_shown(value)} for {place}. {_RESULT}")


def _loaded(reference: str) -> UserFunction:
    """While the file runs, it can import the modules beside it, as a script can."""
    sys.path.append(folder := str(split_reference(reference)[0].absolute().parent))
    try:
        return load_function(reference, "--reward")
    finally:
        del sys.path[max(place for place, each in enumerate(sys.path) if each == folder)]


def _finished(returned: Any) -> Any:
    """Run what a function left to be done: a coroutine or a generator."""
    if inspect.isawaitable(returned):
        with ThreadPoolExecutor(1) as pool:  # A notebook's thread already runs an event loop.
            returned = pool.submit(_event_loop().run_until_complete, returned).result()
    return list(returned) if isinstance(returned, Iterator) else returned


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a client or a semaphore works only in the loop that first used it."""
    loop = asyncio.new_event_loop()
    atexit.register(loop.close)
    return loop


def _own_traceback(error: UserCodeError) -> str:
    """The traceback from the user's function on, without glmtune's frames."""
    raised = error.__cause__ or error
    frames = raised.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").partition(".")[0] in _CALLERS:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(raised), raised, frames, limit=-30)).rstrip()[-8000:]


def _records(completions: Sequence[Completion]) -> str:
    return first_few(dict.fromkeys(each.prompt.origin for each in completions), _RECORDS_NAMED)


def _shown(value: Any) -> str:
    text = repr(value)
    return text[:100] + "..." * (len(text) > 100)
