"""Scores for replies that should be labels."""

from collections import Counter
from collections.abc import Collection, Sequence
from statistics import fmean
from typing import Any

from glmtune.core.chat.template import Template


class Confusion:
    """How often each label was given for each reference. A reply that is no label is wrong, and forms no class.

    The classes are the labels of the references, and those other `known` labels that were predicted.
    """

    def __init__(
        self, predictions: Sequence[str], references: Sequence[str], known: Collection[str], template: Template
    ) -> None:
        wanted = [reference.strip() for reference in references]
        # The tokenizer may normalize a label, and no reply can be closer than that.
        every = sorted({*wanted, *known})
        reachable = {label: template.round_trip(label).strip() for label in every}
        spellings = {spelling: label for label, spelling in reachable.items()} | {label: label for label in every}
        given = [
            label if text == reachable[label] else spellings.get(text)
            for text, label in zip(map(str.strip, predictions), wanted, strict=True)
        ]
        self.is_right = [label == own for label, own in zip(given, wanted, strict=True)]
        self.labels = sorted({*wanted, *filter(None, given)})
        self._pairs = Counter(zip(wanted, given, strict=True))
        self._wanted, self._given = Counter(wanted), Counter(given)

    @property
    def macro_f1(self) -> float:
        return fmean(map(self._f1, self.labels))

    def as_json(self) -> dict[str, Any]:
        """Lists in the order of `labels`. In `counts`, a row is a reference and a column is a prediction."""
        pairs, labels = self._pairs, self.labels
        return {
            "labels": labels,
            "counts": [[pairs[wanted, given] for given in labels] for wanted in labels],
            "no_label": [pairs[wanted, None] for wanted in labels],
            "precision": [pairs[label, label] / max(self._given[label], 1) for label in labels],
            "recall": [pairs[label, label] / max(self._wanted[label], 1) for label in labels],
            "f1": list(map(self._f1, labels)),
        }

    def _f1(self, label: str) -> float:
        return 2 * self._pairs[label, label] / (self._wanted[label] + self._given[label])
