"""The user's own metrics, which `--metric FILE.py:NAME` names."""

import inspect
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from glmtune.core.config.user_code import UserCodeError, load_function, split_reference
from glmtune.core.errors import InputError
from glmtune.evaluation.cases import Case
from glmtune.evaluation.summary import BUILT_IN

_FOR_EACH = ("prediction", "reference", "prompt")
_FOR_ALL = ("predictions", "references", "prompts", "completions")  # The last is TRL's name for the first.
_SYNONYMS = {
    **dict.fromkeys(["pred", "output", "completion"], "prediction"),
    **dict.fromkeys(["ref", "target", "label", "gold", "expected"], "reference"),
    **dict.fromkeys(["preds", "outputs", "y_pred"], "predictions"),
    **dict.fromkeys(["refs", "targets", "labels", "golds", "y_true"], "references"),
}
_LIST_TYPE = re.compile(r"\b(list|sequence|iterable)\b", re.IGNORECASE)
_REMEDY = "Define it as NAME(prediction, reference) for one record, or as NAME(predictions, references) for them all."


class MetricError(Exception):
    """A user's metric raised an exception, or returned no number."""


class UserMetric:
    """A function of one record's texts, or of lists of them all. Its parameters' names tell which."""

    def __init__(self, reference: str, name: str) -> None:
        self.reference, self.name = reference, name
        self._function = load_function(reference, "--metric")
        try:
            signature = inspect.signature(self._function.function)
            required = [each for each in signature.parameters.values() if _is_required(each)]
            knows_all = all(each.name in (*_FOR_EACH, *_FOR_ALL, *_SYNONYMS) for each in required)
            synonyms = {_SYNONYMS[each.name]: each.name for each in required if knows_all and each.name in _SYNONYMS}
            named = {*signature.parameters, *synonyms}
            takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
            takes_only_any = takes_any and all(name.startswith("*") for name in map(str, signature.parameters.values()))
            self._takes_lists = takes_only_any or not named.isdisjoint(_FOR_ALL)
            # With other names, as in `f(got, wanted)`, the prediction and the reference go by position.
            self._positional = 0 if self._takes_lists or not named.isdisjoint(_FOR_EACH[:2]) else 2
            if self._positional and required:  # A text in a list's place would be scored letter by letter, unnoticed.
                self._takes_lists = all(map(_asks_for_a_list, required[:2]))
            offered = _FOR_ALL if self._takes_lists else _FOR_EACH
            wanted = [name for name in offered[self._positional :] if takes_any or name in named]
            self._keywords = {synonyms.get(name, name): name for name in wanted}
            signature.bind(*offered[: self._positional], **self._keywords)
        except (TypeError, ValueError) as error:
            raise InputError(f"--metric {reference} cannot be called: {error}.", _REMEDY) from error

    def __call__(self, cases: Sequence[Case], predictions: Sequence[str]) -> dict[str, float]:
        """Return the metric by its name, or each of a mapping's as `NAME.KEY`. Raises `MetricError`."""
        columns = [predictions, [case.reference.shown for case in cases], [case.question for case in cases]]
        if self._takes_lists:
            lists = dict(zip(_FOR_ALL, map(list, [*columns, predictions]), strict=True))
            found = self._named(self._call(lists, ""))
            return {name: _mean(value, len(cases)) for name, value in found.items()}
        scores: dict[str, list[float]] = {}
        for case, *texts in zip(cases, *columns, strict=True):
            place = f" on {case.asked.origin}"
            for name, value in self._named(self._call(dict(zip(_FOR_EACH, texts, strict=True)), place)).items():
                scores.setdefault(name, []).extend([] if value is None else [_number(value, place)])
        return {name: _mean(column, len(column)) for name, column in scores.items()}

    def _call(self, values: Mapping[str, Any], place: str) -> Any:
        leading = list(values.values())[: self._positional]
        try:
            return self._function(*leading, **{own: values[name] for own, name in self._keywords.items()})
        except UserCodeError as error:
            raise MetricError(f"{error}{place}") from error

    def _named(self, value: Any) -> dict[str, Any]:
        if isinstance(value, Mapping) and value:
            return {f"{self.name}.{key}": each for key, each in value.items()}
        return {self.name: value}


def load_metrics(references: Sequence[str]) -> list[UserMetric]:
    """Load and check the functions. One whose name is taken goes by its whole `FILE.py:NAME`."""
    names = {reference: split_reference(reference)[1] for reference in references}
    taken = [*BUILT_IN, "loss", *names.values()]
    return [UserMetric(reference, name if taken.count(name) == 1 else reference) for reference, name in names.items()]


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and not str(parameter).startswith("*")


def _asks_for_a_list(parameter: inspect.Parameter) -> bool:
    if parameter.annotation is not parameter.empty:
        return bool(_LIST_TYPE.search(str(parameter.annotation)))
    return parameter.name.endswith(("s", "_list")) and not parameter.name.endswith("ss")


def _mean(value: Any, count: int) -> float:
    """Average a score for each record, where None leaves a record out. One number stands for itself."""
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's, pandas's and torch's arrays.
    if not isinstance(value, list | tuple):
        return _number(value, "")
    if len(value) != count:
        raise MetricError(f"it returned {len(value)} scores for {count} records")
    if not (numbers := [_number(each, "") for each in value if each is not None]):
        raise MetricError("it returned None for every record")
    return math.fsum(number / len(numbers) for number in numbers)


def _number(value: Any, place: str) -> float:
    try:
        if not isinstance(value, str | bytes) and math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    raise MetricError(f"it returned {repr(value)[:60]}{place}, which is no finite number")
