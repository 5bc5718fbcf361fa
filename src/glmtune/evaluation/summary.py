"""Judge a model's replies: each record by the metrics that fit its reference."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from statistics import fmean
from typing import Any, get_args

from glmtune.core.chat.parsing.reply import ParsedReply
from glmtune.core.chat.template import Template
from glmtune.evaluation.cases import Case, Kind
from glmtune.evaluation.classification import Confusion
from glmtune.evaluation.metrics import OVERLAPS, text_scores
from glmtune.evaluation.structured import call_scores, json_scores

FITTING: dict[Kind, tuple[str, ...]] = {
    "labels": ("accuracy", "macro_f1"),
    "json": ("json_valid", "json_match", "field_f1"),
    "calls": ("call_match", "call_name_match", "argument_f1"),
    "prose": ("exact_match", *OVERLAPS, "repetition"),
}
BUILT_IN = {"stopped", "unwanted_calls", *(name for names in FITTING.values() for name in names)}
_RIGHT_AND_CLOSE: dict[Kind, tuple[str, str]] = {
    "labels": ("accuracy", "accuracy"),
    "json": ("json_match", "field_f1"),
    "calls": ("call_match", "argument_f1"),
    "prose": ("exact_match", "rouge-l"),
}
"""For each kind, the score that says whether a reply is right, and the one that ranks the wrong ones."""


@dataclass(frozen=True)
class _Scored:
    case: Case
    reply: ParsedReply
    scores: dict[str, float]


class Summary:
    """The scores of one model's replies to `cases`."""

    def __init__(
        self,
        cases: Sequence[Case],
        replies: Sequence[ParsedReply],
        stopped: Sequence[bool],
        template: Template,
        trained_labels: Collection[str] = (),
    ) -> None:
        self._records = [
            _Scored(case, reply, _scores(case, reply, ended, template))
            for case, reply, ended in zip(cases, replies, stopped, strict=True)
        ]
        by_kind = {kind: [each for each in self._records if each.case.kind == kind] for kind in get_args(Kind)}
        self._kinds = {kind: records for kind, records in by_kind.items() if records}
        self._confusion = None
        if labelled := self._kinds.get("labels"):
            texts = [each.reply.shown for each in labelled], [each.case.reference.text for each in labelled]
            self._confusion = Confusion(*texts, trained_labels, template)
            for record, is_right in zip(labelled, self._confusion.is_right, strict=True):
                record.scores["accuracy"] = is_right

    def as_json(self) -> dict[str, Any]:
        """`metrics` has each score over all the records that have it. `kinds` has those that fit, kind by kind."""
        over_labels = {"macro_f1": self._confusion.macro_f1} if self._confusion else {}
        kinds = {}
        for kind, records in self._kinds.items():
            means = _means(records) | over_labels
            kinds[kind] = {"examples": len(records), "metrics": {name: means[name] for name in FITTING[kind]}}
        confusion = {"confusion": self._confusion.as_json()} if self._confusion else {}
        return {"metrics": _means(self._records) | over_labels, "kinds": kinds, **confusion}

    def worst(self, count: int) -> list[dict[str, str]]:
        """The `count` worst replies, of each kind in turn, since scores of different kinds do not compare."""
        ranked = []
        for kind, records in self._kinds.items():
            right, close = _RIGHT_AND_CLOSE[kind]
            wrong = [(each.scores[close], at, each) for at, each in enumerate(records) if not each.scores[right]]
            ranked.append([each for *_, each in sorted(wrong)[:count]])
        return [
            {
                "record": each.case.asked.origin,
                "prompt": each.case.question,
                "reference": each.case.reference.shown,
                "prediction": each.reply.shown,
            }
            for each in [each for row in zip_longest(*ranked) for each in row if each][:count]
        ]


def _scores(case: Case, reply: ParsedReply, stopped: bool, template: Template) -> dict[str, float]:
    scores = text_scores(reply.shown, case.reference.shown, stopped, template) if case.is_last else {}
    if case.kind == "calls":
        return scores | call_scores(reply.calls, case.reference.calls)
    if case.tools:
        scores["unwanted_calls"] = bool(reply.calls)
    return scores | json_scores(reply.shown, case.reference.text) if case.kind == "json" else scores


def _means(records: Iterable[_Scored]) -> dict[str, float]:
    columns: dict[str, list[float]] = {}
    for record in records:
        for name, score in record.scores.items():
            columns.setdefault(name, []).append(score)
    return {name: fmean(column) for name, column in columns.items()}
