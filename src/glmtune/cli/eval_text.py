"""`eval`'s result for a terminal: the metrics that fit the task, a classifier's confusions, and the worst records."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich.cells import cell_len, set_cell_size

from glmtune.core.system.messages import escape_line

_NOT_FIGURES = ("metrics", "base", "records", "kinds", "confusion", "worst")
_KINDS = {"labels": "labels", "json": "JSON", "calls": "tool calls", "prose": "prose"}
_TEXT_METRICS = ("exact_match", "rouge-1", "rouge-2", "rouge-l", "bleu-4", "bleu-4-words", "repetition")
_MAX_COLUMNS, _MAX_CONFUSIONS = 8, 10
_LABEL_WIDTH, _TEXT_WIDTH = 16, 200


def eval_lines(result: Mapping[str, Any]) -> Iterator[str]:
    """Yield the lines, with control characters escaped."""
    base, kinds = result.get("base", {}), result.get("kinds", {})
    yield from _figures({name: value for name, value in result.items() if name not in _NOT_FIGURES}, base)
    fitting = {*_TEXT_METRICS, *(name for scores in kinds.values() for name in scores["metrics"])}
    others = {name: value for name, value in result["metrics"].items() if name not in fitting}
    yield from _figures(
        {name: "failed" if value is None else value for name, value in others.items()}, base.get("metrics", {})
    )
    for kind, scores in kinds.items():
        yield from ("", f"Scored as {_KINDS[kind]} ({scores['examples']} record{'s' * (scores['examples'] > 1)}):")
        yield from _figures(scores["metrics"], base["kinds"][kind]["metrics"] if base else {})
    if confusion := result.get("confusion"):
        yield ""
        yield from (_table if len(confusion["labels"]) <= _MAX_COLUMNS else _frequent_confusions)(confusion)
    if result.get("worst"):
        yield from ("", "Some of the worst replies:")
    for record in result.get("worst", []):
        yield escape_line(record["record"])
        for name in ("prompt", "reference", "prediction"):
            yield f"  {name + ':':<12}{_clipped(record[name], _TEXT_WIDTH) or '(empty)'}"


def _figures(figures: Mapping[str, Any], base: Mapping[str, Any]) -> Iterator[str]:
    for name, value in figures.items():
        if value is not None:
            beside = f"  (base model: {base[name]:.4f})" if base.get(name) is not None else ""
            yield escape_line(f"{name}: {value:.4f}{beside}" if isinstance(value, float) else f"{name}: {value}")


def _table(confusion: Mapping[str, Any]) -> Iterator[str]:
    labels = [_clipped(label, _LABEL_WIDTH) for label in confusion["labels"]]
    if len(set(labels)) < len(labels):  # They differ only in what was cut.
        labels = [f"{number}. {label}" for number, label in enumerate(labels, 1)]
    rows = [["reference \\ prediction", *labels, "(no label)", "precision", "recall", "F1"]]
    for at, label in enumerate(labels):
        counts = map(str, [*confusion["counts"][at], confusion["no_label"][at]])
        rows.append([label, *counts, *(f"{confusion[name][at]:.2f}" for name in ("precision", "recall", "f1"))])
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for first, *cells in rows:
        padded = (" " * (width - cell_len(cell)) + cell for cell, width in zip(cells, widths[1:], strict=True))
        yield "  ".join([set_cell_size(first, widths[0]), *padded])


def _frequent_confusions(confusion: Mapping[str, Any]) -> Iterator[str]:
    labels = [_clipped(label, _TEXT_WIDTH) for label in confusion["labels"]]
    given = [*labels, "(no label)"]
    mistakes = [
        (count, labels[row], given[column])
        for row, counts in enumerate(confusion["counts"])
        for column, count in enumerate([*counts, confusion["no_label"][row]])
        if count and row != column
    ]
    yield f"The most frequent confusions among {len(labels)} labels; --json has the whole table:"
    for count, wanted, predicted in sorted(mistakes, key=lambda each: -each[0])[:_MAX_CONFUSIONS]:
        yield f"{count:>6}  {wanted} -> {predicted}"
    if not mistakes:
        yield "  none"


def _clipped(text: str, width: int) -> str:
    """Put a text on one line of at most `width` columns."""
    line = escape_line(" ".join(text.split()))
    return line if cell_len(line) <= width else set_cell_size(line, width - 3).rstrip() + "..."
